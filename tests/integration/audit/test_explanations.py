"""An explanation names the causes of an image's score, and the direction of each difference in appearance."""

import re

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from oodscope import Outputs, Reference, open_study
from oodscope.audit.appearance import compute_appearance_statistics, describe_appearance_differences
from oodscope.audit.explanations import explain_flag
from oodscope.detectors.explanations import explain_score
from oodscope.detectors.fused.fused import Fused
from oodscope.detectors.scoring import fit_detector
from support.factories import make_photo_crops, write_head_model, write_study

CLASS_NAMES = np.array(list("abcde"))
TRANSFORMS_BY_DESCRIPTION = {
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.3),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.9),
    "more blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "greyer": lambda image: image.convert("L").convert("RGB"),
    "bluer": lambda image: Image.fromarray((np.asarray(image) * [0.6, 0.9, 1]).astype(np.uint8)),
}


def explain_audit_images(results, **flag_options):
    """Return each audit image's explanation, by image name."""
    audit = results.flag(**flag_options)
    return {image_name: explain_flag(audit, rank) for rank, image_name in enumerate(audit.ranking["image"])}


@pytest.fixture(scope="module")
def train_statistics():
    return np.array([compute_appearance_statistics(image) for image in make_photo_crops(60, 0)])


@pytest.mark.parametrize("description", TRANSFORMS_BY_DESCRIPTION)
def test_appearance_differences_name_applied_transform(train_statistics, description):
    transform = TRANSFORMS_BY_DESCRIPTION[description]
    for image in make_photo_crops(5, 1):
        statistics = compute_appearance_statistics(transform(image))
        assert description in describe_appearance_differences(statistics, train_statistics)[:2]


def test_appearance_differences_are_rare_for_unchanged_images(train_statistics):
    has_differences = []
    for image in make_photo_crops(40, 2):
        descriptions = describe_appearance_differences(compute_appearance_statistics(image), train_statistics)
        has_differences.append(bool(descriptions))
    assert np.mean(has_differences) <= 0.15


def test_explanation_says_darker_only_for_darkened_image(tmp_path):
    for seed, (set_name, count) in enumerate({"train": 60, "id": 30, "incoming": 6}.items()):
        (tmp_path / set_name).mkdir()
        for index, image in enumerate(make_photo_crops(count, seed)):
            image.save(tmp_path / set_name / f"{index}.png")
    (image,) = make_photo_crops(1, 9)
    TRANSFORMS_BY_DESCRIPTION["darker"](image).save(tmp_path / "incoming/dark.png")
    sets = 'train = "train"\nid = "id"\naudit.incoming = "incoming"'
    results = open_study(write_study(tmp_path, sets, write_head_model(tmp_path)))
    for detector in (None, "knn-combined"):
        explanations = explain_audit_images(results, detector=detector)
        assert "it is darker" in explanations.pop("dark.png")
        assert not any("darker" in explanation for explanation in explanations.values())


def test_explanations_distinguish_novel_class_isolated_outlier_and_inliers(tmp_path):
    rng = np.random.default_rng(0)
    class_means = rng.normal(0, 1, (8, 64)) + 1

    def sample_features(class_indices):
        return class_means[class_indices] + rng.normal(0, 1, (len(class_indices), 64))

    class_indices = np.arange(400) % 5
    np.savez(tmp_path / "train", features=sample_features(class_indices), labels=CLASS_NAMES[class_indices])
    np.savez(tmp_path / "id", features=sample_features(class_indices[:100]))
    # Rows 0 to 13 are a novel class, row 14 is an isolated outlier, and rows 15 to 19 are the ID class means.
    audit_parts = sample_features([5] * 14), sample_features([6]), class_means[:5], sample_features(class_indices[:80])
    np.savez(tmp_path / "incoming", features=np.vstack(audit_parts))
    results = open_study(write_study(tmp_path, 'train = "train.npz"\nid = "id.npz"\naudit.incoming = "incoming.npz"'))

    explanations_by_name = explain_audit_images(results)
    explanations = [explanations_by_name[f"incoming.npz#{row}"] for row in range(20)]
    for explanation in explanations[:14]:
        cluster_size = int(re.search(r"one of about (\d+) unusual images", explanation)[1])
        assert cluster_size == pytest.approx(14, abs=4)
    assert not any("one of" in explanation for explanation in explanations[14:])
    assert "unlike any class" in explanations[14]
    assert "no training image is much like it" in explanations[14]
    assert all(explanation.endswith("nothing about it stands out.") for explanation in explanations[15:])

    knn_explanations = explain_audit_images(results, detector="knn-distance")
    assert "times as far from the training images" in knn_explanations["incoming.npz#14"]
    assert knn_explanations["incoming.npz#15"].endswith('than a typical ID image, and the closest is labelled "a".')


def test_explanation_locates_mean_of_all_classes_between_them():
    rng = np.random.default_rng(0)
    class_means = rng.normal(0, 0.22, (5, 128)) + 1
    class_indices = np.arange(1500) % 5
    features = class_means[class_indices] + rng.normal(0, 1, (1500, 128))
    reference = Reference(Outputs(features[:1000], labels=CLASS_NAMES[class_indices[:1000]]))
    pool = Outputs(np.vstack([features[1000:], class_means.mean(axis=0), class_means[0]]))
    detector = fit_detector(Fused(), reference)

    mixture_causes = explain_score(detector, reference, pool, index=500, id_count=500)
    assert mixture_causes[0] in [f'it lies between the classes, the nearest being "{name}"' for name in CLASS_NAMES]
    assert explain_score(detector, reference, pool, index=501, id_count=500) == ["nothing about it stands out"]
