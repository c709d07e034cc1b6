"""Studies of an `nn.Module` and torch datasets."""

import json
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms

import oodscope
from oodscope import ConfigError, InvalidInputError, UserCodeError, analysis, create_study
from support.torch_sets import MEAN, STD, TRANSFORM, ShapeDataset, SmallClassifier, compute_logits, make_shape_sets

TEMPERATURE = 1.0


def get_logits(results, set_name="id"):
    return np.asarray(results.model_run().get_outputs(results.sets[set_name]).logits)


@pytest.fixture
def sets():
    return make_shape_sets()


@pytest.fixture(scope="module")
def audited_study(tmp_path_factory):
    """Return a study whose audit sets are the same images as tensors and as files, and those images."""
    directory = tmp_path_factory.mktemp("audited")
    incoming = ShapeDataset((0, 3), 6, 3)
    audit_sets = {"tensors": incoming, "files": incoming.write_files(directory / "incoming")}
    results = create_study(
        **make_shape_sets(), audit=audit_sets, model=SmallClassifier(), detectors=["msp"], directory=directory / "run"
    )
    return results, incoming


def test_aurocs_equal_those_of_pytorch_ood(sets):
    from pytorch_ood.detector import EnergyBased, MaxLogit, MaxSoftmax
    from sklearn.metrics import roc_auc_score

    model = SmallClassifier().eval()
    loaders = [DataLoader(data, 7, shuffle=True) for data in (sets["train"], sets["id"], sets["ood"]["novel"])]
    peers = {"msp": MaxSoftmax(model), "energy": EnergyBased(model), "max-logit": MaxLogit(model)}
    table = create_study(*loaders, model=model, detectors=list(peers)).table().set_index("detector")
    for name, peer in peers.items():
        with torch.no_grad():
            scores = torch.cat([peer(images) for loader in loaders[1:] for images, _ in loader])
        expected = roc_auc_score([0] * 24 + [1] * 16, scores)
        assert table.loc[name, "auroc"] == pytest.approx(expected, abs=1e-4)


def test_scores_equal_those_of_the_same_study_from_files(sets, tmp_path):
    detectors = ["msp", "knn-distance", "mahalanobis", "fused"]
    for name, dataset in {"train": sets["train"], "id": sets["id"], **sets["ood"]}.items():
        dataset.write_files(tmp_path / name)
    (tmp_path / "shape_network.py").write_text(
        "from support.torch_sets import SmallClassifier\ndef build():\n    return SmallClassifier()\n"
    )
    (tmp_path / "study.toml").write_text(
        '[data]\ntrain = "train"\nid = "id"\nood.novel = "novel"\n'
        f'[models.model]\nbackbone = "shape_network:build"\nimage_size = 24\nmean = {list(MEAN)}\nstd = {list(STD)}\n'
        f"[detectors]\nuse = {json.dumps(detectors)}\n"
    )
    expected = oodscope.open_study(tmp_path / "study.toml").scores()
    actual = create_study(**sets, model=SmallClassifier(), detectors=detectors).scores()
    assert actual["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(actual[detectors], expected[detectors], rtol=2e-3, atol=1e-4)


def test_module_is_left_as_it_was_found(sets):
    model = SmallClassifier().double().train()
    model.body[1].eval()
    model.body[0].weight.requires_grad_(False)
    model.last_output = model(torch.ones(2, 3, 24, 24, dtype=torch.float64))  # part of an autograd graph

    def describe_model():
        layers = [(type(layer), layer.training, len(layer._forward_hooks)) for layer in model.modules()]
        parameters = [(value.requires_grad, value.grad, value.dtype) for value in model.parameters()]
        return layers, parameters, {name: value.tolist() for name, value in model.state_dict().items()}

    expected = describe_model()
    random_state = torch.get_rng_state()
    create_study(**sets, model=model, detectors=["odin", "react"]).table()
    assert describe_model() == expected
    assert torch.equal(torch.get_rng_state(), random_state)


def test_later_changes_to_the_module_and_the_dataset_have_no_effect(sets):
    model = SmallClassifier()
    expected = compute_logits(model, sets["id"])
    results = create_study(**sets, model=model, detectors=["msp"])
    nn.init.zeros_(model.body[0].weight)
    sets["id"].images.reverse()
    np.testing.assert_allclose(get_logits(results), expected, atol=1e-5)


class CallTimer:
    last_call_time = 0

    def record_call(self):
        self.last_call_time = time.perf_counter()


def test_second_call_with_another_detector_runs_no_forward_pass(sets):
    model = SmallClassifier()
    calls = []
    model.body.register_forward_hook(lambda *_: calls.append(1))
    timer = CallTimer()
    model.body.register_forward_hook(lambda *_: timer.record_call())
    create_study(**sets, model=model, detectors=["msp"]).table()
    assert calls
    counts = len(calls), SmallClassifier.forward_count
    shuffled_sets = sets | {"train": DataLoader(sets["train"], 5, shuffle=True)}
    table = create_study(**shuffled_sets, model=model, detectors=["msp", "knn-distance(k=5)"]).table()
    assert set(table["detector"]) == {"msp", "knn-distance(k=5)"}
    assert (len(calls), SmallClassifier.forward_count) == counts


class ScaledClassifier(SmallClassifier):
    def forward(self, images):
        return super().forward(images / TEMPERATURE)


def train_one_step(model, _monkeypatch):
    model(torch.ones(2, 3, 24, 24)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()


@pytest.mark.parametrize(
    "change_model",
    [
        train_one_step,
        lambda model, _: setattr(model.body[0], "stride", (1, 1)),
        lambda model, _: model.body.register_forward_hook(lambda _layer, _inputs, output: output.clamp(max=0.1)),
        lambda _, monkeypatch: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0),
        lambda _, monkeypatch: monkeypatch.setattr(
            ScaledClassifier, "forward", lambda self, images: self.head(self.body(-images))
        ),
    ],
    ids=["weights", "attribute", "hook", "global variable", "code"],
)
def test_changed_module_is_embedded_again(sets, change_model, monkeypatch):
    model = ScaledClassifier().eval()
    original_logits = get_logits(create_study(**sets, model=model, detectors=["msp"]))
    change_model(model, monkeypatch)
    logits = get_logits(create_study(**sets, model=model, detectors=["msp"]))
    np.testing.assert_allclose(logits, compute_logits(model, sets["id"]), atol=1e-5)
    assert not np.allclose(logits, original_logits, atol=1e-4)


def test_global_variable_that_changes_before_embedding_is_an_error(sets, monkeypatch, tmp_path):
    results = create_study(**sets, model=ScaledClassifier(), detectors=["msp"], directory=tmp_path)
    monkeypatch.setitem(globals(), "TEMPERATURE", 3.0)
    with pytest.raises(UserCodeError, match="has changed since create_study"):
        results.table()


def test_module_that_is_random_in_evaluation_mode_is_an_error(sets):
    model = SmallClassifier()
    model.body.register_forward_hook(lambda _layer, _inputs, output: nn.functional.dropout(output))
    torch.manual_seed(0)
    with pytest.raises(UserCodeError, match="random in evaluation mode"):
        create_study(**sets, model=model).table()


def test_module_that_needs_contiguous_activations_gives_its_logits(sets):
    class FlatteningClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(3, 2, 6, 6)
            self.head = nn.Linear(32, 3)

        def forward(self, images):
            return self.head(self.convolution(images).view(len(images), -1)).log_softmax(dim=1)

    torch.manual_seed(0)
    model = FlatteningClassifier()
    logits = torch.tensor(get_logits(create_study(**sets, model=nn.DataParallel(model))))
    np.testing.assert_allclose(logits.log_softmax(dim=1), compute_logits(model, sets["id"]), atol=1e-5)


@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_probe_is_trained_while_the_caller_disables_gradients(sets, disable_gradients, tmp_path):
    model = {"backbone": SmallClassifier().body, "fit": "probe", "max_steps": 3}
    with disable_gradients():
        logits = get_logits(create_study(**sets, model=model, directory=tmp_path / "disabled"))
    np.testing.assert_array_equal(logits, get_logits(create_study(**sets, model=model, directory=tmp_path / "enabled")))


def test_hook_on_the_classifier_is_an_error(sets):
    model = SmallClassifier()
    model.head.register_forward_pre_hook(lambda _layer, inputs: inputs[0].clamp(max=0.01))
    with pytest.raises(UserCodeError, match="last linear layer"):
        create_study(**sets, model=model)


@pytest.mark.parametrize("channel_count", [1, 2, 6])
def test_tensors_of_any_size_and_channel_count_reach_the_module_unchanged(channel_count):
    generator = torch.Generator().manual_seed(0)

    def make_items(count):
        sizes = [(10, 31) if index % 3 else (17, 9) for index in range(count)]
        return [
            (50 * torch.randn(channel_count, *size, generator=generator), index % 3) for index, size in enumerate(sizes)
        ]

    train, id_items, ood_items = make_items(12), make_items(7), make_items(5)
    model = SmallClassifier(channel_count)
    results = create_study(train, id_items, ood_items, model={"backbone": model, "layers": ["body.2"]})
    np.testing.assert_allclose(get_logits(results), compute_logits(model, id_items), atol=1e-5)
    assert [results.sets["id"].load_image(index).size for index in (0, 1)] == [(9, 17), (31, 10)]


@pytest.mark.parametrize("has_transform", [True, False])
def test_thumbnails_of_normalized_tensors_show_the_original_pixels(sets, has_transform):
    original = np.asarray(sets["id"].images[3], float)
    if not has_transform:
        for name in ("train", "id"):
            sets[name] = TensorDataset(*next(iter(DataLoader(sets[name], 100))))
    thumbnail = np.asarray(create_study(**sets, model=SmallClassifier()).sets["id"].load_image(3), float)
    if has_transform:
        np.testing.assert_array_equal(thumbnail, original)
    assert np.corrcoef(thumbnail.ravel(), original.ravel())[0, 1] > 0.95


def test_training_subset_that_lacks_a_class_keeps_the_names_of_the_logits(sets):
    model = SmallClassifier()
    results = create_study(**sets | {"train": Subset(sets["train"], range(16, 48))}, model=model)
    assert results.model_run().classes == sets["train"].classes


def test_files_go_through_the_transform_of_the_dataset(audited_study):
    results, incoming = audited_study
    for name in ("tensors", "files"):
        np.testing.assert_allclose(get_logits(results, name), compute_logits(SmallClassifier(), incoming), atol=1e-5)
    scores = results.audit(detector="fused").sort_values("row").groupby("set")["score"]
    np.testing.assert_allclose(scores.get_group("files"), scores.get_group("tensors"), rtol=1e-4)


def test_image_of_another_size_is_resized_for_a_transform_that_does_not_resize(audited_study):
    results, incoming = audited_study
    large_image = incoming.images[0].resize((96, 72))
    tensor = TRANSFORM(large_image.resize((24, 24), Image.Resampling.BICUBIC))
    assert results.audit(large_image)["score"].item() == pytest.approx(results.audit(tensor)["score"].item(), rel=1e-4)


def test_images_without_a_known_transform_are_an_error(sets):
    class InvertedDataset(ShapeDataset):
        def __getitem__(self, index):
            tensor, label = super().__getitem__(index)
            return -tensor, label

    train, id_set = InvertedDataset((0, 1, 2), 4, 0), InvertedDataset((0, 1, 2), 2, 1)
    with pytest.raises(ConfigError, match=r'Set "audit" holds images.*Pass `transform`'):
        create_study(train, id_set, audit=sets["id"].images, model=SmallClassifier())


def test_explicit_transform_converts_every_set_of_images():
    sets = make_shape_sets(transform=None)
    transform = transforms.Compose([transforms.CenterCrop((12, 20)), transforms.ToTensor()])
    model = SmallClassifier(channel_count=1)
    expected = compute_logits(model, [(transform(image.convert("L")),) for image in sets["id"].images])
    np.testing.assert_allclose(get_logits(create_study(**sets, model=model, transform=transform)), expected, atol=1e-5)


def test_training_image_is_scored_from_its_tensor():
    transform = transforms.Compose([transforms.Pad(3), TRANSFORM])
    sets = make_shape_sets(transform)
    model = SmallClassifier()
    pool = create_study(**sets, model=model).pool()
    subject = analysis.Subject.from_set(pool, "train", 5)
    np.testing.assert_allclose(subject.outputs.logits[0], compute_logits(model, sets["train"])[5], atol=1e-5)


def test_record_identifies_the_module_and_the_sets(audited_study):
    record = json.loads(json.dumps(audited_study[0].record()))
    (run,) = record["runs"]
    assert run["settings"] == {"backbone": "module:SmallClassifier", "fit": "none"}
    assert {"weights", "code"} <= run.keys()
    assert record["study"]["file"] is None
    assert record["sets"]["train"]["path"].startswith("<ShapeDataset ")


def test_operations_that_need_files_name_the_cause(audited_study, tmp_path):
    results, _ = audited_study
    with pytest.raises(InvalidInputError, match="whose code a guard cannot store"):
        results.save_guard(tmp_path / "guard")
    with pytest.raises(InvalidInputError, match="is from create_study"):
        results.run(ray="auto")


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"id": None}, ConfigError, 'needs an "id" set'),
        ({"train": 3}, InvalidInputError, 'Set "train": it is of type int'),
        ({"train": []}, oodscope.DataError, "holds no images"),
        ({"id": [torch.full((3, 9, 9), torch.nan)]}, oodscope.DataError, "image 0 contains NaN"),
        ({"model": print}, InvalidInputError, "Give a torch.nn.Module"),
        ({"model": SmallClassifier(5)}, UserCodeError, r"shape \(2, 3, 24, 24\)"),
        ({"model": {"backbone": SmallClassifier(), "mean": MEAN}}, ConfigError, '"mean" does not apply'),
        ({"detectors": ["mps"]}, ConfigError, 'Did you mean "msp"'),
        ({"id": {"path": "images", "limt": 3}}, ConfigError, 'Did you mean "limit"'),
        ({"transform": transforms.RandomHorizontalFlip()}, UserCodeError, "must return a tensor"),
    ],
)
def test_invalid_arguments_name_the_cause(sets, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        create_study(**sets | {"model": SmallClassifier()} | arguments)
