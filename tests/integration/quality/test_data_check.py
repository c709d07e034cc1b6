"""`check`: outliers, duplicates and label errors in one dataset."""

import io
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from oodscope import check
from oodscope.numerics.alignment import compute_duplicate_similarity
from support.factories import (
    FULL_PHOTO_BOUNDS,
    make_photo_crops,
    write_head_model,
    write_shapes,
    write_study,
)

OUTLIER_ROWS = range(6)
MISLABELLED_ROWS = range(6, 14)
ORIGINAL_ROWS = range(20, 24)
DUPLICATE_ROWS = range(396, 400)  # near duplicates of ORIGINAL_ROWS


def make_dataset_with_issues(seed=0, class_count=4):
    """Return the features, observed labels and true labels of 400 images, with issues in the rows listed above."""
    rng = np.random.default_rng(seed)
    true_labels = np.arange(400) % class_count
    class_means = rng.normal(0, 1, (class_count, 32))
    features = class_means[true_labels] + rng.normal(0, 0.6, (400, 32))
    features[OUTLIER_ROWS] = rng.normal(0, 1.2, (len(OUTLIER_ROWS), 32))
    features[DUPLICATE_ROWS] = features[ORIGINAL_ROWS] + rng.normal(0, 0.02, (len(DUPLICATE_ROWS), 32))
    labels = true_labels.copy()
    labels[MISLABELLED_ROWS] = (true_labels[MISLABELLED_ROWS] + 1) % class_count
    labels[DUPLICATE_ROWS] = labels[ORIGINAL_ROWS]
    return features, labels, true_labels


def check_arrays(directory, **arrays):
    np.savez(directory / "set.npz", **arrays)
    return check(directory / "set.npz", directory / "cache")


def get_issue_rows(issues, problem):
    image_names = issues["image"][issues["problem"] == problem]
    return sorted(int(image_name.rpartition("#")[2]) for image_name in image_names)


@pytest.mark.parametrize("seed", range(3))
def test_check_finds_injected_issues_with_few_false_positives(tmp_path, seed):
    features, labels, true_labels = make_dataset_with_issues(seed)
    issues = check_arrays(tmp_path, features=features, labels=labels)
    assert set(get_issue_rows(issues, "stranger")) >= set(OUTLIER_ROWS)
    assert get_issue_rows(issues, "duplicate") == list(DUPLICATE_ROWS)
    suggested_labels = issues.query("problem == 'label'").set_index("image")["suggestion"]
    for row in MISLABELLED_ROWS:
        assert suggested_labels[f"set.npz#{row}"] == str(true_labels[row])
    injected_count = len(OUTLIER_ROWS) + len(MISLABELLED_ROWS) + len(DUPLICATE_ROWS)
    assert len(issues) <= injected_count + 6


def test_check_finds_label_error_that_has_duplicates(tmp_path):
    features, labels, _ = make_dataset_with_issues()
    original_row = MISLABELLED_ROWS[0]
    copy_rows = range(100, 106)
    features[copy_rows] = features[original_row]
    labels[copy_rows] = labels[original_row]
    issues = check_arrays(tmp_path, features=features, labels=labels)
    assert set(get_issue_rows(issues, "label")) >= {original_row, *copy_rows}


def test_check_without_labels_finds_only_outliers_and_duplicates(tmp_path, capsys):
    features, _, _ = make_dataset_with_issues(class_count=2)
    issues = check_arrays(tmp_path, features=features)
    assert set(get_issue_rows(issues, "stranger")) >= set(OUTLIER_ROWS)
    assert len(get_issue_rows(issues, "duplicate")) == len(DUPLICATE_ROWS)
    assert get_issue_rows(issues, "label") == []
    stderr = capsys.readouterr().err
    assert "no labels were checked" in stderr
    assert "label error" not in stderr


@pytest.mark.parametrize("image_count", [1, 2, 5, 21])
def test_check_finds_no_label_errors_in_single_image_classes(tmp_path, image_count):
    features, _, _ = make_dataset_with_issues()
    issues = check_arrays(tmp_path, features=features[30 : 30 + image_count], labels=np.arange(image_count))
    assert get_issue_rows(issues, "label") == []


def test_check_keeps_largest_and_oldest_of_duplicates(cli, tmp_path):
    train_directory = tmp_path / "train"
    train_directory.mkdir()
    for index, photo in enumerate(make_photo_crops(40, 0, FULL_PHOTO_BOUNDS)):
        photo.save(train_directory / f"{index}.png")
    copy_names = [f"0-copy-{index}.png" for index in range(12)]
    for copy_name in copy_names:
        shutil.copy(train_directory / "1.png", train_directory / copy_name)
    os.utime(train_directory / "1.png", (0, 0))
    resized_photo = ImageOps.scale(Image.open(train_directory / "2.png"), 0.7)
    resized_photo.save(train_directory / "0-small.jpg", quality=85)
    study_path = write_study(tmp_path, 'train = "train"\nid = "train"', write_head_model(tmp_path))

    completed = cli("check", study_path, "--format", "csv")
    issues = pd.read_csv(io.StringIO(completed.stdout))
    assert list(issues.columns) == ["image", "problem", "score", "suggestion"]
    duplicates = issues.query("problem == 'duplicate' and image.str.startswith('0-')")
    expected = dict.fromkeys(copy_names, "1.png") | {"0-small.jpg": "2.png"}
    assert duplicates.set_index("image")["suggestion"].to_dict() == expected
    assert "If it was trained on these images" in completed.stderr
    assert not study_path.with_suffix(".saved").exists()


def test_check_names_missing_directory(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    completed = cli("check", "photos")
    assert completed.returncode == 2
    assert completed.stderr.strip().endswith("photos does not exist.")


@pytest.mark.slow
def test_check_accepts_directory_and_does_not_modify_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "dataset"
    write_shapes(directory, {"round": 0, "cross": 4}, 25, 0)
    (directory / "round/0-003.png").rename(directory / "cross/mislabelled.png")
    make_photo_crops(1, 0)[0].save(directory / "round/photo.png")
    (directory / "round/empty.png").touch()
    original_paths = sorted(directory.rglob("*"))

    completed = cli("check", "dataset", "--format", "json")
    issues = {(row["image"], row["problem"], row["suggestion"]) for row in json.loads(completed.stdout)}
    assert {("round/photo.png", "stranger", ""), ("cross/mislabelled.png", "label", "round")} <= issues
    assert "Skipped 1 unreadable" in completed.stderr
    assert sorted(directory.rglob("*")) == original_paths
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "dataset"]


def test_duplicate_similarity_is_high_for_edited_photo():
    photo, _ = make_photo_crops(2, 0, FULL_PHOTO_BOUNDS)
    resized = ImageOps.scale(photo, 0.6)
    cropped = photo.crop((12, 3, 157, 148))
    grayscale = ImageOps.grayscale(photo).convert("RGB")
    for edited_photo in (resized, cropped, grayscale):
        assert compute_duplicate_similarity(photo, edited_photo) > 0.95


def test_duplicate_similarity_is_zero_for_distinct_photos_with_same_illumination():
    photos = make_photo_crops(2, 0, FULL_PHOTO_BOUNDS)
    gradient = Image.linear_gradient("L").resize(photos[0].size).convert("RGB")
    first, second = (Image.blend(photo, gradient, 0.9) for photo in photos)
    assert compute_duplicate_similarity(first, second) == 0
