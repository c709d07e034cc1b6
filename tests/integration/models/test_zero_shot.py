"""Zero-shot models, compared with direct calls to open_clip on a small CLIP with random weights."""

import json

import numpy as np
import open_clip
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import save_file
from scipy.special import softmax

from oodscope import OodscopeError, analysis, load_guard, open_study
from oodscope.models.backbones.clip import list_imagenet_class_names
from support.factories import append_to_study, replace_in_study, write_shapes, write_study

CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 24, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 20, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}
MODEL_TOML = """
[models.clip]
backbone = "open_clip:tiny-clip"
fit = "zero-shot"
weights = "../clip.safetensors"
image_size = 24
mean = [0.5, 0.5, 0.5]
std = [0.25, 0.25, 0.25]
negatives = "negatives.txt"
"""
# The file has a byte order mark, mixed case, a blank line, padding, an ID class and a duplicate.
NEGATIVES_FILE_CONTENT = "Anvil\r\n\r\n sea_lion \r\ntram\r\nvolcano\r\nBox\r\ntram".encode("utf-8-sig")
NEGATIVE_LABELS = ["anvil", "sea lion", "tram", "volcano"]


@pytest.fixture(scope="module")
def clip_model(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("clip") / "tiny-clip.json"
    config_path.write_text(json.dumps(CLIP_CONFIG))
    open_clip.add_model_config(config_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = open_clip.create_model("tiny-clip").eval()
    save_file(model.state_dict(), tmp_path_factory.getbasetemp() / "clip.safetensors")
    return model


@pytest.fixture
def study_path(tmp_path, clip_model):
    write_shapes(tmp_path / "id", {"red_ball": 0, "box": 1, "rod": 2}, 8, 0)
    write_shapes(tmp_path / "novel", {"": 5}, 6, 0)
    (tmp_path / "negatives.txt").write_bytes(NEGATIVES_FILE_CONTENT)
    return write_study(tmp_path, 'id = "id"\nood.novel = "novel"', MODEL_TOML)


@torch.no_grad()
def compute_similarities(clip_model, pool, labels, prompts=("a photo of a {}.",)):
    """Return the cosine similarity of each image in `pool` to each of `labels`, shape (n_images, n_labels)."""
    directory = pool.run.model.study_directory
    paths = [directory / set_name / image_name for set_name, image_name in pool.images[["set", "image"]].to_numpy()]
    pixels = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
    image_embeddings = clip_model.encode_image((pixels / 255 - 0.5) / 0.25, normalize=True)

    tokenize = open_clip.get_tokenizer("tiny-clip")
    prompt_embeddings = []
    for prompt in prompts:
        tokens = tokenize([prompt.format(label) for label in labels])
        prompt_embeddings.append(clip_model.encode_text(tokens, normalize=True))
    text_embeddings = torch.nn.functional.normalize(sum(prompt_embeddings))
    return (image_embeddings @ text_embeddings.T).double().numpy()


def compute_neglabel_scores(class_similarities, negative_similarities):
    probabilities = softmax(100 * np.c_[class_similarities, negative_similarities], axis=1)
    return probabilities[:, class_similarities.shape[1] :].sum(axis=1)


def test_logits_mcm_and_neglabel_match_formulas(study_path, clip_model):
    pool = open_study(study_path).pool()
    class_similarities = compute_similarities(clip_model, pool, ["box", "red ball", "rod"])
    negative_similarities = compute_similarities(clip_model, pool, NEGATIVE_LABELS)
    assert_allclose(pool.outputs.logits, clip_model.logit_scale.exp().item() * class_similarities, atol=1e-4)
    assert_allclose(pool.scores("mcm"), 1 - softmax(class_similarities, axis=1).max(axis=1), atol=1e-6)
    expected_scores = compute_neglabel_scores(class_similarities, negative_similarities)
    assert_allclose(pool.scores("neglabel"), expected_scores, rtol=1e-2)

    class_weights, _ = pool.reference.head()
    negative_logits = pool.reference.train.hooks.embed_negative_labels() @ class_weights.T
    furthest_index = np.quantile(negative_logits, 0.95, axis=1).argmin()
    expected_scores = compute_neglabel_scores(class_similarities, negative_similarities[:, [furthest_index]])
    assert_allclose(pool.scores("neglabel(words=1)"), expected_scores, rtol=1e-2)


def test_study_without_training_set_uses_only_logit_detectors(study_path):
    results = open_study(study_path)
    assert set(results.table()["detector"]) == {"mcm", "msp", "entropy", "energy", "max-logit", "gen"}
    assert results.model_run().unsupported_detectors["knn-distance"] == "It needs a `train` set."
    assert not [finding for finding in analysis.data_check(results).findings if "Leak" in finding]
    assert list(results.record()["sets"]) == ["id", "novel"]


def test_changing_prompts_updates_logits_and_reuses_image_embeddings(study_path, clip_model, operation_counts):
    open_study(study_path).table()
    operation_counts.clear()
    append_to_study(study_path, 'prompts = ["a {}", "art of the {}"]\nclass_names = { rod = "stick" }')
    pool = open_study(study_path).pool()
    similarities = compute_similarities(clip_model, pool, ["box", "red ball", "stick"], ["a {}", "art of the {}"])
    assert_allclose(pool.outputs.logits, clip_model.logit_scale.exp().item() * similarities, atol=1e-4)
    assert not operation_counts["embedded"]


@pytest.mark.parametrize(("detector", "expected_detector"), [(None, "mcm"), ("neglabel", "neglabel")])
def test_guard_scores_match_study(study_path, tmp_path, detector, expected_detector):
    results = open_study(study_path)
    results.save_guard(tmp_path / "guard", detector=detector)
    actual = load_guard(tmp_path / "guard").check(sorted((tmp_path / "novel").iterdir()))
    pool = results.pool()
    _, expected_scores = pool.split(pool.scores(expected_detector))
    assert_allclose(actual["score"], expected_scores, rtol=1e-2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fit = ", 'prompts = ["a photo"]\nfit = ', "needs {}"),
        ("fit = ", 'classes = ["0", "1"]\nfit = ', '"0" is a number'),
        ("fit = ", 'class_names = { bux = "x" }\nfit = ', 'Did you mean "box"'),
        ("negatives.txt", "missing.txt", "cannot read the `negatives`"),
        ('"negatives.txt"', '["Rod"]', "has no word but"),
        ("tiny-clip", "tiny-clop", 'Did you mean "tiny-clip"'),
        ("open_clip:tiny-clip", "timm:resnet18", "a backbone that reads text"),
        ('"zero-shot"', '"probe"', '"negatives" needs fit'),
        ('id = "id"', 'id = "novel"', "two classes or more"),
    ],
)
def test_open_study_rejects_invalid_zero_shot_settings(study_path, old, new, message):
    replace_in_study(study_path, old, new)
    with pytest.raises(OodscopeError, match=message):
        open_study(study_path)


def test_default_negative_labels_are_imagenet_21k_classes():
    class_names = list_imagenet_class_names()
    assert len(class_names) == 21_843
    assert "goldfish" in class_names
