"""Detection of splits, classes and labels in each supported dataset layout."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from oodscope import OodscopeError, open_study
from oodscope.experiment import Workspace
from support.dataset_files import PETS, PIXELS, PNG, encoded, put, put_images, put_shard, sets_of
from support.factories import append_to_study, replace_in_study, write_study


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/0.png", "val/cat/1.png", "test/2.png"], "test, train, val"),
        (["seg_train/cat/0.png", "seg_test/cat/1.png"], "seg_test, seg_train"),
        (["cat/train/0.png", "cat/test/1.png", "dog/train/2.png"], r'cat/test, cat/train.*"/\*/test"'),
        (["train/cat/0.png", "train/dog/1.png"], "one level down"),
    ],
)
def test_split_directories_are_rejected_as_classes(tmp_path, names, message):
    put_images(tmp_path / "set", *names)
    with pytest.raises(OodscopeError, match=message):
        sets_of(tmp_path)


def test_split_like_class_names_are_kept_and_audit_set_may_span_splits(tmp_path):
    put_images(tmp_path, "set/train/0.png", "set/bullet_train/1.png", "set/test_tube/2.png")
    put_images(tmp_path, "incoming/train/0.png", "incoming/test/1.png")
    sets = Workspace(write_study(tmp_path, 'train = "set"\nid = "set"\naudit.incoming = "incoming"')).sets
    assert (sets["train"].summary.classes, len(sets["incoming"])) == (["bullet_train", "test_tube", "train"], 2)


@pytest.mark.parametrize("path", ["set", "set/data", "set/data/*.parquet"])
def test_shards_of_several_splits_are_rejected(tmp_path, path):
    for name in ("train-0-of-2", "train-1-of-2", "test-0-of-1"):
        put_shard(tmp_path / f"set/data/{name}.parquet")
    put_images(tmp_path, "set/preview.png")
    with pytest.raises(OodscopeError, match=r"test\*\.parquet, .*train\*\.parquet"):
        sets_of(tmp_path, f'"{path}"')
    assert len(sets_of(tmp_path, '"set/data/train*.parquet"')["train"]) == 12


def test_directory_with_preview_image_and_shards_is_rejected(tmp_path):
    put_shard(tmp_path / "set/data/train-0.parquet")
    put_images(tmp_path, "set/preview.png")
    with pytest.raises(OodscopeError, match=r"preview\.png.*data/\*\.parquet"):
        sets_of(tmp_path)


def test_list_of_several_splits_is_rejected(tmp_path):
    put_images(tmp_path, "0.png", "1.png")
    put(tmp_path / "l.csv", b"path,label,split\n0.png,a,train\n1.png,b,test\n")
    with pytest.raises(OodscopeError, match="splits: test, train"):
        sets_of(tmp_path, '"l.csv"')


@pytest.mark.parametrize("subdirectory", ["", "images/"])
@pytest.mark.parametrize("metadata_format", ["csv", "jsonl"])
def test_flat_directory_takes_labels_from_metadata(tmp_path, metadata_format, subdirectory):
    rows = [(f"{subdirectory}{index}.png", label) for index, label in enumerate(PETS)][::-1]
    put_images(tmp_path / "set", *(name for name, _ in rows))
    lines = {
        "csv": ["file_name,label", *map(",".join, rows)],
        "jsonl": [json.dumps({"file_name": name, "label": label, "boxes": [1]}) for name, label in rows],
    }
    (tmp_path / f"set/metadata.{metadata_format}").write_text("\n".join(lines[metadata_format]))
    assert sets_of(tmp_path)["train"].labels.tolist() == PETS


@pytest.mark.parametrize("metadata", ["about\nmy pets", "file_name,camera\n{0},x\n{1},y\n{2},x\n{3},y"])
def test_class_directories_are_used_if_metadata_has_no_labels(tmp_path, metadata):
    names = ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]
    put_images(tmp_path / "set", *names)
    (tmp_path / "set/metadata.csv").write_text(metadata.format(*names))
    assert sets_of(tmp_path)["train"].labels.tolist() == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a/0.png", "a/1.png", "b/2.png"], "different classes"), (["0.png", "1.png"], "names none of the images")],
)
def test_mismatched_metadata_is_rejected_unless_labels_is_empty(tmp_path, names, message):
    put_images(tmp_path / "set", *names)
    (tmp_path / "set/metadata.csv").write_text("file_name,label\na/0.png,cat\na/1.png,dog\nb/2.png,dog")
    with pytest.raises(OodscopeError, match=f'{message}.*labels = ""'):
        sets_of(tmp_path)
    assert "cat" not in sets_of(tmp_path, '{ path = "set", labels = "" }')["train"].summary.classes


@pytest.mark.parametrize("column", ["breed", "class_id", "cls", "category"])
def test_label_column_is_detected_under_other_names(tmp_path, column):
    names = [f"{index}.png" for index in range(6)]
    put_images(tmp_path, *names)
    rows = [f"{name},{label},{index}" for index, (name, label) in enumerate(zip(names, PETS, strict=True))]
    (tmp_path / "l.csv").write_text("\n".join([f"path,{column},serial", *rows]))
    put_shard(tmp_path / "l.parquet", **{column: PETS, "filepath": names})
    pq.write_table(pa.table({"features": np.eye(6).tolist(), column: PETS, "filepath": names}), tmp_path / "z.parquet")
    for file_name in ("l.csv", "l.parquet", "z.parquet"):
        images = sets_of(tmp_path, f'"{file_name}"')["train"]
        assert (images.labels.tolist(), images.image_names.tolist()) == (PETS, names)


def test_ambiguous_label_columns_require_labels_key(tmp_path):
    put_shard(tmp_path / "l.parquet", category=PETS, target=list("aaabbb"))
    with pytest.raises(OodscopeError, match=r'category, target.*labels = "category"'):
        len(sets_of(tmp_path, '"l.parquet"')["train"])
    for label_column, expected in (("target", list("aaabbb")), ("", [""] * 6)):
        assert (
            sets_of(tmp_path, f'{{ path = "l.parquet", labels = "{label_column}" }}')["train"].labels.tolist()
            == expected
        )


def test_class_names_differing_in_case_or_whitespace_are_merged_across_sets(tmp_path):
    put_images(tmp_path / "set", "cat/0.png", "cat/1.png", "CAT/2.png", "red fox/3.png", "A/4.png", "a/5.png")
    put_images(tmp_path / "other", "Cat/0.png", "red\u00a0fox/1.png")
    sets = sets_of(tmp_path, other='"other"')
    assert sets["train"].summary.classes == ["A", "a", "cat", "red fox"]
    assert sets["id"].labels.tolist() == ["cat", "red fox"]
    assert len(sets_of(tmp_path, '{ path = "set", keep = ["Cat"] }')["train"]) == 3


def test_broken_class_symlink_is_reported(tmp_path):
    put_images(tmp_path, "set/cat/0.png")
    (tmp_path / "set/dog").symlink_to(tmp_path / "drive/dog")
    with pytest.raises(OodscopeError, match=r"set/dog links to .*drive/dog"):
        sets_of(tmp_path)


def test_unknown_files_are_read_or_reported_and_known_non_images_are_ignored(tmp_path):
    image = Image.fromarray(PIXELS[0])
    files = {"a": encoded(image, "jpeg"), "b.jp2": encoded(image, "jpeg2000"), "c.png": PNG, "d.cr3": b"raw"}
    for name, data in (files | dict.fromkeys(["e.zip", "README", "notes.txt", "Thumbs.db"], b"x")).items():
        put(tmp_path / name, data)
    for _ in range(2):  # on the second iteration, the directory also contains the cache
        images = sets_of(tmp_path, '"."')["train"]
        assert images.image_names.tolist() == ["c.png", "a", "b.jp2"]
        assert [name for name, _ in images.skipped_files] == ["d.cr3", "e.zip"]


def test_pooled_features_are_not_read_as_images(tmp_path):
    np.save(tmp_path / "z.npy", np.random.default_rng(0).random((6, 20, 1, 1)))
    workspace = Workspace(write_study(tmp_path, 'train = "z.npy"\nid = "z.npy"'))
    assert not workspace.sets["train"].has_pixels
    assert workspace.prepare_run().reference.train.feature_dim == 20
    np.savez(tmp_path / "z.npz", X=np.load(tmp_path / "z.npy"))
    assert not sets_of(tmp_path, '"z.npz"')["train"].has_pixels
    np.savez(tmp_path / "z.npz", images=np.load(tmp_path / "z.npy"))
    with pytest.raises(OodscopeError, match='Name that array "features"'):
        len(sets_of(tmp_path, '"z.npz"')["train"])


def write_row_index_study(directory, names, paths=None, **arrays):
    """Write a study whose sets have the same images, and whose first feature is the row's index in the outputs file."""
    put_images(directory / "set", *names)
    count = len(paths or names)
    arrays |= {"paths": paths} if paths else {}
    for name in ("train", "id"):
        np.savez(directory / f"{name}.npz", features=np.c_[np.arange(count), np.ones(count)], **arrays)
    return write_study(directory, 'train = "set"\nid = "set"', '[models.m]\noutputs = "{set}.npz"')


def read_matched_rows(study):
    return open_study(study).model_run().reference.train.features[:, 0].tolist()


def test_outputs_are_matched_by_full_path(tmp_path):
    paths = ["/d/set/b/b/0.png", "/d/other/a/1.png", "/d/set/b/0.png", "/d/set/a/0.png"]
    assert read_matched_rows(write_row_index_study(tmp_path, ["a/0.png", "b/0.png", "b/b/0.png"], paths)) == [3, 2, 0]
    put_images(tmp_path / "incoming", "0.png", "b/0.png")
    np.savez(tmp_path / "incoming.npz", features=[[0, 1], [1, 1]], paths=["incoming/b/0.png", "incoming/0.png"])
    pool = open_study(replace_in_study(tmp_path / "study.toml", "[data]", '[data]\naudit.incoming = "incoming"')).pool()
    assert pool.outputs.features[3:, 0].tolist() == [1, 0]


def test_renamed_image_is_reported_instead_of_matched_by_order(tmp_path):
    study = write_row_index_study(tmp_path, ["a.png", "img1.png", "img2.png"], ["img1.png", "img2.png", "img7.png"])
    with pytest.raises(OodscopeError, match=r'no rows for "a\.png"'):
        read_matched_rows(study)


@pytest.mark.parametrize("export", ["with paths", "in lexical order", "in numeric order"])
def test_numeric_class_directories_require_classes_key(tmp_path, export):
    names = [f"{label}/{index}.png" for label in range(12) for index in range(3)]
    names = sorted(names) if export == "in lexical order" else names
    labels = np.array([int(name.partition("/")[0]) for name in names])
    paths = names if export == "with paths" else None
    study = write_row_index_study(tmp_path, names, paths, labels=labels, logits=np.eye(12)[labels])
    with pytest.raises(OodscopeError, match="`classes`"):
        open_study(study).model_run()
    results = open_study(append_to_study(study, f"classes = {[str(label) for label in range(12)]}"))
    if export == "in numeric order":
        with pytest.raises(OodscopeError, match="another order"):
            results.model_run()
    else:
        assert results.model_run().accuracy == 1
