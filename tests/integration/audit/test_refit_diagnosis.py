"""Diagnoses after `refit` adds a small class that is more varied than the original classes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from oodscope import open_study
from support.factories import write_head_model, write_image_study

ADDED_IMAGE_COUNT = 40


def write_polylines(directory, count, seed):
    """Write images of random bright polylines, on the dark noise that the original classes have."""
    rng = np.random.default_rng(seed)
    directory.mkdir(exist_ok=True)
    for index in range(count):
        image = Image.fromarray(rng.integers(0, 50, (24, 24, 3), np.uint8))
        color = tuple(rng.integers(150, 256, 3).tolist())
        ImageDraw.Draw(image).line(rng.integers(2, 22, 8).tolist(), color, 2)
        image.save(directory / f"polyline-{index:03}.png")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("refit")
    study_path = write_image_study(directory, write_head_model(directory), count=60)
    original_results = open_study(study_path)
    (audit_set,) = (images for images in original_results.sets.values() if images.role == "audit")
    write_polylines(directory / audit_set.name, ADDED_IMAGE_COUNT, seed=0)

    original_results = open_study(study_path)
    audit_set = original_results.sets[audit_set.name]
    is_polyline = np.char.startswith(audit_set.image_names, "polyline")
    original_results.verdicts.record(audit_set.identities[is_polyline], "ood", label="polylines")
    original_results.add_to_training()
    return open_study(study_path)


def diagnose_directory(results, directory):
    (diagnosis,) = results.diagnose(results.flag(directory))
    return diagnosis


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.slow
def test_new_images_of_the_added_class_are_normal(results, tmp_path, seed):
    write_polylines(tmp_path, 50, seed)
    assert diagnose_directory(results, tmp_path).finding == "normal"


def test_unseen_class_is_a_novel_class(results, tmp_path):
    rng = np.random.default_rng(1)
    for index in range(20):
        image = Image.fromarray(rng.integers(0, 50, (24, 24, 3), np.uint8))
        left, top = rng.integers(1, 5, 2).tolist()
        color = tuple(rng.integers(150, 256, 3).tolist())
        ImageDraw.Draw(image).rectangle((left, top, left + 18, top + 18), outline=color, width=2)
        image.save(tmp_path / f"frame-{index}.png")
    assert diagnose_directory(results, tmp_path).finding == "new kind"


def test_outliers_among_the_added_class_are_flagged(results, tmp_path):
    write_polylines(tmp_path, 50, seed=5)
    for color in ("white", "red", "blue"):
        Image.new("RGB", (24, 24), color).save(tmp_path / f"outlier-{color}.png")
    ranking = results.flag(tmp_path).ranking
    assert ranking.loc[ranking["image"].str.startswith("outlier"), "flagged"].tolist() == [True] * 3
    assert diagnose_directory(results, tmp_path).finding == "strangers"


def test_darkened_images_of_the_added_class_are_described_as_darker(results, tmp_path):
    write_polylines(tmp_path, 50, seed=6)
    for path in tmp_path.glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)) // 2).save(path)
    diagnosis = diagnose_directory(results, tmp_path)
    assert "darker" in diagnosis.sentence
