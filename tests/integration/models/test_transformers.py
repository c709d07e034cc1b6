"""`hf:` backbones, compared with transformers' own image processor and model."""

import json
import shutil

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from oodscope import OodscopeError, load_guard, open_study
from support.factories import PickleCanary, append_to_study, replace_in_study, write_image_study
from support.networks import assert_close, outputs_of
from support.photo_studies import read_id_outputs, write_photo_study

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

CLASS_NAMES = {0: "Dog", 1: "bird", 2: "cat"}
# The settings of microsoft/resnet-50 and google/vit-base-patch16-224.
RESNET_PROCESSOR = {
    "crop_pct": 0.875,
    "feature_extractor_type": "ConvNextFeatureExtractor",
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "resample": 3,
    "size": 224,
}
VIT_PROCESSOR = {"do_normalize": True, "do_resize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 224}
BGR_PROCESSOR = {"image_processor_type": "MobileViTImageProcessor", "size": 40, "crop_size": 32}


def build_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[2, 2], id2label=CLASS_NAMES)
    return transformers.ResNetForImageClassification(config)


def build_vit(model_class_name="ViTForImageClassification"):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.ViTConfig(patch_size=32, initializer_range=0.2, id2label=CLASS_NAMES, **sizes)
    return getattr(transformers, model_class_name)(config)


def save_checkpoint(directory, build_model=build_resnet, processor_settings=RESNET_PROCESSOR, seed=0, **options):
    """Save a model with random weights in `directory`/checkpoint, and return the model."""
    torch.manual_seed(seed)
    model = build_model().eval()
    model.save_pretrained(directory / "checkpoint", **options)
    (directory / "checkpoint/preprocessor_config.json").write_text(json.dumps(processor_settings))
    return model


def preprocess_images(checkpoint, images, **options):
    return transformers.AutoImageProcessor.from_pretrained(checkpoint)(images, return_tensors="pt", **options)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("build_model", "processor_settings"),
    [(build_resnet, RESNET_PROCESSOR), (build_vit, VIT_PROCESSOR), (build_resnet, BGR_PROCESSOR)],
)
def test_outputs_equal_those_of_transformers(tmp_path, build_model, processor_settings):
    model = save_checkpoint(tmp_path, build_model, processor_settings)
    run, outputs, images = read_id_outputs(write_photo_study(tmp_path, 'backbone = "hf:./checkpoint"'))
    classifier_inputs = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: classifier_inputs.append(inputs[0].flatten(1)))
    with torch.no_grad():
        logits = model(**preprocess_images(tmp_path / "checkpoint", images)).logits
    assert_allclose(outputs.logits, logits, atol=1e-5)
    assert_allclose(outputs.features, classifier_inputs[0], atol=1e-5)
    assert run.classes == ["dog", "bird", "cat"]
    assert {"early", "middle", "late"} <= outputs.layers.keys()


def test_hub_model_gives_logits_of_transformers(tmp_path):
    study_path = write_photo_study(tmp_path, 'backbone = "microsoft/resnet-50"', class_names=["photos"])
    run, outputs, images = read_id_outputs(study_path)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    with torch.no_grad():
        logits = model(**preprocess_images("microsoft/resnet-50", images)).logits
    assert_allclose(outputs.logits, logits, atol=1e-4)
    assert run.classes[281] == "tabby, tabby cat"


def test_base_model_gives_pooled_features_at_another_size(tmp_path):
    model = save_checkpoint(tmp_path, lambda: build_vit("ViTModel"), VIT_PROCESSOR, max_shard_size="20KB")
    settings = 'backbone = "./checkpoint"\nimage_size = [480, 512]\ninterpolation = "bilinear"'
    _, outputs, images = read_id_outputs(write_photo_study(tmp_path, settings))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "checkpoint", backend="pil")
    inputs = processor(images, size={"height": 480, "width": 512}, return_tensors="pt")
    assert_close(outputs.features, model(**inputs, interpolate_pos_encoding=True).pooler_output)
    assert outputs.logits is None


def test_numeric_labels_are_logit_indices(tmp_path):
    save_checkpoint(tmp_path)
    run, outputs, _ = read_id_outputs(write_photo_study(tmp_path, 'backbone = "hf:./checkpoint"', ["0", "2"]))
    assert run.classes == ["0", "1", "2"]
    assert outputs.codes.tolist() == [0, 0, 0, 2, 2, 2]


def test_overwritten_checkpoint_is_embedded_again(tmp_path):
    study_path = write_photo_study(tmp_path, 'backbone = "hf:./checkpoint"')
    for seed in (0, 1):
        model = save_checkpoint(tmp_path, seed=seed)
        _, outputs, images = read_id_outputs(study_path)
        assert_close(outputs.logits, model(**preprocess_images(tmp_path / "checkpoint", images)).logits)


@pytest.mark.parametrize("fit", ['fit = "none"', 'fit = "finetune"\nmax_steps = 2'])
def test_guard_reproduces_scores_without_checkpoint(tmp_path, fit):
    save_checkpoint(tmp_path, processor_settings=RESNET_PROCESSOR | {"size": 32})
    results = open_study(write_image_study(tmp_path, f'[models.m]\nbackbone = "hf:./checkpoint"\n{fit}', 8))
    assert len(results.table()) > 1
    results.save_guard(tmp_path / "guard")
    shutil.rmtree(tmp_path / "checkpoint")
    guard = load_guard(tmp_path / "guard")
    scores = guard.check([tmp_path / "id" / name for name in results.sets["id"].image_names])["score"]
    assert_allclose(scores, guard.id_scores, rtol=1e-3, atol=1e-3)


def test_function_may_return_model_output(tmp_path):
    model = save_checkpoint(tmp_path)
    (tmp_path / "hf.py").write_text(
        "import transformers\n\ndef build():\n"
        f"    return transformers.AutoModelForImageClassification.from_pretrained({str(tmp_path / 'checkpoint')!r})"
    )
    outputs, inputs = outputs_of(tmp_path, "hf:build", model, 32)
    assert_close(outputs.logits, model(inputs).logits)


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}),
        ("preprocessor_config.json", {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "custom.Own"}}),
    ],
)
def test_code_in_checkpoint_is_not_run(tmp_path, file_name, changes):
    save_checkpoint(tmp_path)
    marker_path = tmp_path / "marker"
    (tmp_path / "checkpoint/custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    update_json(tmp_path / "checkpoint" / file_name, **changes)
    with pytest.raises(OodscopeError, match="never run"):
        open_study(write_photo_study(tmp_path, 'backbone = "hf:./checkpoint"'))
    assert not marker_path.exists()


def test_pickled_object_in_weights_is_not_run(tmp_path):
    model = save_checkpoint(tmp_path)
    (tmp_path / "checkpoint/model.safetensors").unlink()
    torch.save(
        model.state_dict() | {"extra": PickleCanary(tmp_path / "marker")}, tmp_path / "checkpoint/pytorch_model.bin"
    )
    with pytest.raises(OodscopeError, match="cannot be loaded"):
        open_study(write_photo_study(tmp_path, 'backbone = "hf:./checkpoint"'))
    assert not (tmp_path / "marker").exists()


def test_incomplete_checkpoint_is_rejected_with_cause(tmp_path):
    save_checkpoint(tmp_path, processor_settings=BGR_PROCESSOR)
    checkpoint = tmp_path / "checkpoint"
    study_path = write_photo_study(tmp_path, 'backbone = "checkpoint"')

    def assert_rejected(message):
        with pytest.raises(OodscopeError, match=message):
            open_study(study_path)

    assert_rejected('Write backbone = "hf:./checkpoint"')
    replace_in_study(study_path, '"checkpoint"', '"hf:./checkpoint"')
    append_to_study(study_path, "image_size = 64")
    assert_rejected("reorders the colour channels")
    (checkpoint / "preprocessor_config.json").unlink()
    assert_rejected("has no preprocessor_config.json.*Add mean, std")
    state = load_file(checkpoint / "model.safetensors")
    save_file({name: state[name] for name in state if "classifier" not in name}, checkpoint / "model.safetensors")
    assert_rejected("lacks 2 of the weights.*classifier")
    update_json(checkpoint / "config.json", architectures=["DetrForObjectDetection"])
    assert_rejected("is a DetrForObjectDetection")
    (checkpoint / "model.safetensors").unlink()
    assert_rejected("no complete model.safetensors")
