"""The finding and the sentence of an audit set's diagnosis."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter
from sklearn.datasets import load_sample_image

from oodscope import open_study
from oodscope.audit.appearance import sample_appearance
from oodscope.experiment import Workspace
from support.factories import FULL_PHOTO_BOUNDS, make_photo_crops, write_shapes, write_study

FEATURE_DIM = 48
CLASS_MEANS = np.random.default_rng(0).normal(0, 1, (4, FEATURE_DIM))
ID_CLASSES = (0, 1, 2)
NOVEL_CLASS = 3
BLUE_TINT_MATRIX = (0.85, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1.15, 0)


def sample_labelled_features(rng, count, classes=ID_CLASSES):
    labels = rng.choice(classes, count)
    return CLASS_MEANS[labels] + rng.normal(0, 0.6, (count, FEATURE_DIM)), labels


def sample_features(rng, count, classes=ID_CLASSES):
    features, _ = sample_labelled_features(rng, count, classes)
    return features


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("diagnosis")
    rng = np.random.default_rng(1)
    for set_name, count in (("train", 450), ("id", 150)):
        features, labels = sample_labelled_features(rng, count)
        np.savez(directory / set_name, features=features, labels=labels)
    return open_study(write_study(directory, 'train = "train.npz"\nid = "id.npz"'))


def diagnose_features(results, *feature_arrays):
    path = results.study.directory / "audit.npz"
    np.savez(path, features=np.concatenate(feature_arrays))
    (diagnosis,) = results.diagnose(results.flag(path))
    return diagnosis


def test_id_sets_of_any_size_and_class_frequencies_are_normal(results):
    rng = np.random.default_rng(2)
    audit_sets = [sample_features(rng, count) for count in (1, 4, 12, 40, *[120] * 14, 3000)]
    audit_sets.append(sample_features(rng, 120, classes=[1]))
    findings = [diagnose_features(results, features).finding for features in audit_sets]
    assert findings.count("normal") >= len(findings) - 1


def test_near_duplicates_of_id_images_are_not_a_novel_class(results):
    rng = np.random.default_rng(3)
    features = np.repeat(sample_features(rng, 10), 12, axis=0) + rng.normal(0, 0.05, (120, FEATURE_DIM))
    assert diagnose_features(results, features).finding != "new kind"


@pytest.mark.parametrize(("id_count", "novel_count"), [(100, 25), (0, 60), (9000, 2500)])
def test_novel_class_is_detected_and_counted(results, id_count, novel_count):
    rng = np.random.default_rng(4)
    id_features = sample_features(rng, id_count)
    novel_features = sample_features(rng, novel_count, classes=[NOVEL_CLASS])
    diagnosis = diagnose_features(results, id_features, novel_features)
    assert diagnosis.finding == "new kind"
    count_text = re.match(r"([\d,]+) similar images form a novel class\.", diagnosis.sentence)[1]
    assert int(count_text.replace(",", "")) == pytest.approx(novel_count, rel=0.15)
    assert (diagnosis.examples >= id_count).all()


@pytest.mark.parametrize("outlier_count", [4, 15])
def test_unrelated_images_are_outliers(results, outlier_count):
    rng = np.random.default_rng(5)
    id_features = sample_features(rng, 120)
    outlier_features = rng.normal(0, 1.2, (outlier_count, FEATURE_DIM))
    diagnosis = diagnose_features(results, id_features, outlier_features)
    assert diagnosis.finding == "strangers"
    assert (diagnosis.examples[:4] >= 120).all()


@pytest.mark.parametrize(("are_similar", "expected_finding"), [(True, "new kind"), (False, "strangers")])
def test_small_groups_of_duplicate_outliers_are_a_novel_class_only_if_similar(results, are_similar, expected_finding):
    rng = np.random.default_rng(6)
    id_features = sample_features(rng, 24)
    outlier_features = rng.normal(0, 1.2, (3, FEATURE_DIM))
    if are_similar:
        outlier_features = 2 * CLASS_MEANS[NOVEL_CLASS] + outlier_features
    duplicate_features = np.repeat(outlier_features, 3, axis=0) + rng.normal(0, 0.02, (9, FEATURE_DIM))
    diagnosis = diagnose_features(results, id_features, duplicate_features)
    assert diagnosis.finding == expected_finding
    assert sorted(diagnosis.examples[:9]) == list(range(24, 33))


def write_photo_set(directory, photos, transform=lambda photo: photo, quality=90):
    """Write the transformed `photos` as JPEG files, and features that are independent of `transform`."""
    directory.mkdir()
    for index, photo in enumerate(photos):
        transform(photo).save(directory / f"{index:03}.jpg", quality=quality)
    features = [np.asarray(photo.resize((2, 2)), float).ravel() - 100 for photo in photos]
    np.savez(directory.with_suffix(".npz"), features=features)


@pytest.fixture(scope="module")
def photo_diagnoses(tmp_path_factory):
    """Return the diagnoses, by set name, of audit sets that are variants of the same 40 photos."""
    directory = tmp_path_factory.mktemp("photos")
    photos = make_photo_crops(200, 0, FULL_PHOTO_BOUNDS)
    write_photo_set(directory / "train", photos[:120])
    write_photo_set(directory / "id", photos[120:160])

    audit_photos = photos[160:]
    transforms = {
        "unchanged": lambda photo: photo,
        "darkened": lambda photo: ImageEnhance.Brightness(photo).enhance(0.75),
        "tinted": lambda photo: photo.convert("RGB", BLUE_TINT_MATRIX),
        "blurred": lambda photo: photo.filter(ImageFilter.GaussianBlur(2)),
        "enlarged": lambda photo: photo.resize((2 * photo.width, 2 * photo.height)),
    }
    for set_name, transform in transforms.items():
        write_photo_set(directory / set_name, audit_photos, transform)
    write_photo_set(directory / "compressed", audit_photos, quality=50)
    write_photo_set(directory / "brightest", sorted(audit_photos, key=np.mean)[-20:])

    audit_sets = "".join(f'audit.{name} = "{name}"\n' for name in (*transforms, "compressed", "brightest"))
    sets = f'train = "train"\nid = "id"\n{audit_sets}'
    study_path = write_study(directory, sets, '[models.m]\noutputs = "{set}.npz"')
    return {diagnosis.set: diagnosis for diagnosis in open_study(study_path).diagnose()}


@pytest.mark.parametrize(
    ("set_name", "expected_pattern"),
    [
        ("darkened", r"2[3-7]% darker"),
        ("tinted", "bluer"),
        ("blurred", "more blurred"),
        ("enlarged", "100% larger on each side"),
        ("compressed", "more compressed"),
    ],
)
def test_covariate_shift_is_detected_and_described(photo_diagnoses, set_name, expected_pattern):
    assert photo_diagnoses[set_name].finding == "shift"
    assert re.match(f"The images are {expected_pattern}", photo_diagnoses[set_name].sentence)


@pytest.mark.parametrize("set_name", ["unchanged", "brightest"])
def test_appearance_that_features_explain_is_not_covariate_shift(photo_diagnoses, set_name):
    assert photo_diagnoses[set_name].finding == "normal"


@pytest.mark.parametrize("quality", [20, 50, 75, 95])
def test_jpeg_quality_is_estimated_from_quantization_table(tmp_path, quality):
    for set_name in ("train", "id"):
        (tmp_path / set_name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / set_name / "a.jpg", quality=quality)
    images = Workspace(write_study(tmp_path, 'train = "train"\nid = "id"')).sets["train"]
    assert sample_appearance(images).jpeg_quality[0] == pytest.approx(quality, abs=1)


def test_audit_summary_and_exit_status_reflect_flagged_and_unreadable_files(cli, image_study, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    summary_path = image_study.with_name("summary.json")
    inlier_directory = shutil.copytree("id", image_study.with_name("inliers"))
    passed = cli("audit", image_study, "inliers", "--summary", summary_path, "--fail-above", 0.2)
    assert passed.returncode == 0
    assert "inliers: normal." in passed.stderr

    for index in range(121):
        (inlier_directory / f"{index}.png").touch()
    failed = cli("audit", image_study, "inliers", "novel/noise", "--summary", summary_path, "--fail-above", 0.4)
    assert failed.returncode == 1
    assert len(failed.stdout.splitlines()) == 2 + 160
    assert 'of "inliers" is flagged or unreadable' in failed.stderr

    inliers, noise = json.loads(summary_path.read_text())
    assert list(inliers) == ["set", "images", "unreadable", "flagged", "finding", "sentence"]
    assert (inliers["images"], inliers["unreadable"], inliers["finding"]) == (120, 121, "shift")
    assert inliers["sentence"].startswith("121 of its 241 files cannot be read.")
    assert (noise["flagged"], noise["finding"]) == (40, "new kind")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--fail-above", 20, "must be at least 0 and below 1"), ("--summary", "study.toml", "end in .json")],
)
def test_audit_rejects_invalid_summary_option(cli, outputs_study, monkeypatch, option, value, message):
    monkeypatch.chdir(outputs_study.parent)
    completed = cli("audit", outputs_study, option, value)
    assert completed.returncode == 2
    assert message in completed.stderr


@pytest.mark.slow
def test_diagnosis_suggests_class_name_for_flowers_but_not_for_lines(tmp_path):
    write_shapes(tmp_path / "train", {"round": 0, "square": 1}, 20, 0)
    write_shapes(tmp_path / "lines", {"": 2}, 8, 1)
    (tmp_path / "flowers").mkdir()
    flower = Image.fromarray(load_sample_image("flower.jpg")).crop((150, 60, 480, 390))
    for index in range(8):
        flower.rotate(45 * index).save(tmp_path / "flowers" / f"{index}.jpg")
    sets = 'train = "train"\naudit.flowers = "flowers"\naudit.lines = "lines"'
    flowers, lines = open_study(write_study(tmp_path, sets, '[models.m]\nfit = "probe"')).diagnose()
    assert "(perhaps: dahlia" in flowers.sentence
    assert lines.sentence == "8 similar images form a novel class."
