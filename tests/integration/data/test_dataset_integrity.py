"""OOD sets that contain ID classes, names that are not UTF-8, incomplete datasets and symlink cycles."""

import sys
import tomllib

import numpy as np
import pytest

from oodscope import OodscopeError, open_study
from oodscope.config.template import write_study as write_new_study
from support.dataset_files import PIXELS, PNG, pack, put_images, read
from support.factories import append_to_study, write_head_model, write_study


def open_with_small_model(study_path):
    return open_study(append_to_study(study_path, write_head_model(study_path.parent)))


def write_mvtec(directory, id_class="good", ood_class="crack"):
    names = [f"train/{id_class}/0.png", f"test/{id_class}/0.png", f"test/{ood_class}/0.png", f"test/{ood_class}/1.png"]
    put_images(directory / "tile", *names)


@pytest.mark.parametrize("train", ["tile/train", "tile/train/{}"])
@pytest.mark.parametrize("classes", [("good", "crack"), ("0", "1")])
def test_ood_set_with_a_training_class_raises(tmp_path, train, classes):
    write_mvtec(tmp_path, *classes)
    id_class = classes[0]
    data = f'train = "{train.format(id_class)}"\nid = {{ path = "tile/test", keep = ["{id_class}"] }}\nood.defects = '
    with pytest.raises(OodscopeError, match=rf'"defects".*drop = \["{id_class}"\].*allow_shared_classes = true'):
        open_with_small_model(write_study(tmp_path, data + '"tile/test"'))
    for option, expected_count in ((f'drop = ["{id_class}"]', 2), ("allow_shared_classes = true", 3)):
        results = open_with_small_model(write_study(tmp_path, f'{data}{{ path = "tile/test", {option} }}'))
        assert len(results.sets["defects"]) == expected_count


def test_held_out_class_that_train_does_not_drop_raises(tmp_path):
    np.savez(tmp_path / "digits.npz", images=PIXELS, labels=[0, 1, 2] * 2)
    study_path = write_study(
        tmp_path, 'train = "digits.npz"\nid = "digits.npz"\nood.twos = { path = "digits.npz", keep = [2] }'
    )
    with pytest.raises(OodscopeError, match=r'shares the classes \["2"\]'):
        open_with_small_model(study_path)


@pytest.mark.parametrize(
    ("train_classes", "ood_classes"),
    [(["0", "1"], ["0", "1", "2"]), (["class_0"], ["class_0", "class_1"]), (["cat", "dog"], ["cat", "dog"])],
    ids=["indices", "prefixed indices", "domain shift"],
)
def test_unrelated_dataset_may_reuse_class_names(tmp_path, train_classes, ood_classes):
    put_images(tmp_path / "photos/train", *(f"{name}/0.png" for name in train_classes))
    put_images(tmp_path / "sketches/test", *(f"{name}/0.png" for name in ood_classes))
    study_path = write_study(tmp_path, 'train = "photos/train"\nid = "photos/train"\nood.other = "sketches/test"')
    assert open_with_small_model(study_path).sets["other"].summary.classes == ood_classes


def test_feature_files_may_reuse_integer_labels(tmp_path):
    np.savez(tmp_path / "train.npz", features=np.eye(30), labels=np.arange(30) % 2)
    np.savez(tmp_path / "test.npz", features=np.eye(30), labels=np.arange(30) % 3)
    study_path = write_study(tmp_path, 'train = "train.npz"\nid = "train.npz"\nood.other = "test.npz"')
    assert len(open_study(study_path).sets["other"]) == 30


@pytest.mark.parametrize(
    ("train", "ood"), [("tile", []), ("tile/train", ["tile/test"]), ("tile/train/good/", ["tile/test/"])]
)
def test_new_splits_the_mvtec_test_directory(tmp_path, monkeypatch, train, ood):
    write_mvtec(tmp_path)
    monkeypatch.chdir(tmp_path)
    study_path = tmp_path / "study.toml"
    write_new_study(study_path, train, ood=ood)
    data = tomllib.loads(study_path.read_text())["data"]
    assert data["id"] == {"path": "tile/test", "keep": ["good"]}
    assert data["ood"] == {"tile": {"path": "tile/test", "drop": ["good"]}}
    assert len(open_with_small_model(study_path).sets["train"]) == 1


def test_new_splits_the_mvtec_test_directory_for_a_study_in_a_missing_directory(tmp_path, monkeypatch):
    write_mvtec(tmp_path)
    monkeypatch.chdir(tmp_path)
    study_path = tmp_path / "missing/study.toml"
    write_new_study(study_path, "tile")
    data = tomllib.loads(study_path.read_text())["data"]
    assert data["id"]["keep"] == ["good"]
    assert data["ood"]["tile"]["drop"] == ["good"]


@pytest.mark.parametrize(
    "path",
    ["set.tar", pytest.param("set", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs byte names"))],
)
@pytest.mark.parametrize(
    ("encoding", "classes", "expected"),
    [
        ("latin-1", ["Bär", "Bör", "Hund"], [r"B\xe4r", r"B\xf6r", "Hund"]),
        ("gbk", ["猫", "狗", "鸟"], [r"\xb9\xb7", r"\xc4\xf1", "è"]),  # the GBK bytes of 猫 are also valid UTF-8
    ],
)
def test_names_that_are_not_utf8_stay_distinct(tmp_path, path, encoding, classes, expected):
    names = [f"{name}/0.png".encode(encoding).decode(errors="surrogateescape") for name in classes]
    if path == "set":
        put_images(tmp_path / path, *names)
    else:
        pack(tmp_path / path, dict.fromkeys(names, PNG))
    image_set = read(tmp_path, path)
    assert len(image_set) == 3
    assert set(image_set.summary.classes) == set(expected)
    assert [image_set.source.read_original_bytes(row) for row in image_set.source_rows] == [PNG] * 3


@pytest.mark.parametrize(
    ("dataset", "image", "message"),
    [
        ("torchvision:Caltech256/train", "caltech256/256_ObjectCategories/001.ak47/001_0001.jpg", "1 of 30,607"),
        ("tiny-imagenet:train", "tiny-imagenet-200/train/n01/images/n01_0.JPEG", "1 of 100,000"),
    ],
)
def test_incomplete_named_dataset_raises(tmp_path, dataset, image, message):
    put_images(tmp_path / "datasets", image)
    with pytest.raises(OodscopeError, match=f"incomplete: it has {message} images"):
        read(tmp_path, dataset)


@pytest.mark.parametrize(("path", "expected"), [("set", ["a/0.png", "b/1.png"]), ("set/a", ["0.png", "x/1.png"])])
def test_symlink_cycle_visits_each_directory_once(tmp_path, path, expected):
    put_images(tmp_path / "set", "a/0.png", "b/1.png")
    (tmp_path / "set/a/x").symlink_to("../b")
    (tmp_path / "set/b/x").symlink_to("../a")
    assert read(tmp_path, path).image_names.tolist() == expected
