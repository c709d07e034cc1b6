"""The splits of a YOLO dataset, read through its data.yaml."""

import pytest

from oodscope import OodscopeError
from oodscope.cache.store import CacheStore
from oodscope.data.readers.locate import open_source
from oodscope.data.set_spec import SetSpec
from support.dataset_files import PNG, pack, put

ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: ['car']\n"
SPLIT_IMAGES = ["train/images/a.png", "train/images/night/b.png", "valid/images/c.png", "test/images/d.png"]


def write_dataset(directory, yaml_text):
    put(directory / "cars/data.yaml", yaml_text.encode())
    put(directory / "cars/train/labels/a.txt", b"0 0.5 0.5 0.2 0.2\n")
    for name in SPLIT_IMAGES:
        put(directory / "cars" / name, PNG)


def open_dataset(directory, role="train", path="cars/data.yaml", **options):
    return open_source(SetSpec(path=path, **options), directory, CacheStore(directory / "cache"), role)


@pytest.mark.parametrize(
    ("role", "indices"), [("train", slice(2)), ("id", slice(2, 3)), ("ood", slice(3, 4)), ("audit", slice(4))]
)
def test_role_selects_split(tmp_path, role, indices):
    write_dataset(tmp_path, ROBOFLOW_YAML)
    put(tmp_path / "train/images/other-dataset.png", PNG)
    source = open_dataset(tmp_path, role)
    contents = source.read_contents()
    assert contents.image_names == SPLIT_IMAGES[indices]
    assert not contents.classes
    assert "bounding boxes in labels/ are not used" in source.notes[0]


@pytest.mark.parametrize(
    "yaml_text",
    [
        "path: /another/machine\ntrain: train/images  # 2 images\ntest:\ndownload: |\n  raise SystemExit",
        "path: train\ntrain: [images/night, images]",
        "train: train\\images",
        "train: train.txt",
        "train: {directory}/cars/train/images",
    ],
)
def test_forms_of_split_give_same_images(tmp_path, yaml_text):
    write_dataset(tmp_path, yaml_text.format(directory=tmp_path))
    put(tmp_path / "cars/train.txt", b"./train/images/a.png\r\n\r\ntrain/images/night/b.png\r\n")
    assert sorted(open_dataset(tmp_path).files) == [tmp_path / "cars" / name for name in SPLIT_IMAGES[:2]]


def test_dataset_in_archive_is_read_with_exclusions(tmp_path):
    pack(tmp_path / "cars.zip", {"data.yaml": ROBOFLOW_YAML.encode()} | dict.fromkeys(SPLIT_IMAGES, PNG))
    source = open_dataset(tmp_path, path="cars.zip/data.yaml", exclude=["b.png"])
    assert source.read_contents().image_names == SPLIT_IMAGES[:1]


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        ("train: missing", 'names "missing", which is not in'),
        ("val: valid/images", 'has no "train" split'),
        ("epochs: 3", "does not describe a YOLO dataset"),
        ("train: [", "not the valid YAML.*line 1"),
        ("train: !!python/name:os.getcwd", "not the valid YAML"),
        ("train: train/labels/a.txt", "line 1: no image"),
    ],
)
def test_invalid_file_is_rejected_with_cause(tmp_path, yaml_text, message):
    write_dataset(tmp_path, yaml_text)
    with pytest.raises(OodscopeError, match=message):
        open_dataset(tmp_path)
