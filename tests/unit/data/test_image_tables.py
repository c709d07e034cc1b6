"""Tables that refer to image files by path or ID."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from oodscope import OodscopeError
from support.dataset_files import PETS, PIXELS, PNG, encoded, load_pixel_arrays, put, put_images, read

FILES = [encoded(Image.fromarray(pixels)) for pixels in PIXELS]
IDS = ["007", "1e5", "a.b", "c", "d", "e"]
IMAGE_RECORD_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def write_image_files(directory):
    for name, data in zip(IDS, FILES, strict=True):
        put(directory / f"{name}.png", data)


@pytest.mark.parametrize("subdirectory", ["", "train_images/"])
@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize("header", ["id,breed", "image_id,label", "img_path,class_id", "ImageId,diagnosis"])
def test_kaggle_list_resolves_ids_without_suffix_or_directory(tmp_path, header, suffix, subdirectory):
    write_image_files(tmp_path / subdirectory)
    put_images(tmp_path, "test_images/z.png")
    put(tmp_path / subdirectory / "c.xml", b"boxes")
    rows = [f"{name}{suffix},{label}" for name, label in zip(IDS, PETS, strict=True)]
    (tmp_path / "train.csv").write_text("\n".join([header, *rows]))
    images = read(tmp_path, "train.csv")
    assert (images.image_names.tolist(), images.labels.tolist()) == (
        [f"{subdirectory}{name}.png" for name in IDS],
        PETS,
    )
    assert np.array_equal(load_pixel_arrays(images), PIXELS)


def test_ambiguous_or_missing_image_id_is_rejected(tmp_path):
    put_images(tmp_path, "train/1.png", "test/1.png", "test/2.png")
    put(tmp_path / "l.csv", b"id,label\n1,cat\n2,dog")
    with pytest.raises(OodscopeError, match=r'line 2: "1" could be test/1\.png or train/1\.png\. Set `root`'):
        read(tmp_path, "l.csv")
    with pytest.raises(OodscopeError, match=r'line 3: no image "2" in .*train \(1 of 2'):
        read(tmp_path, "l.csv", root="train")
    assert read(tmp_path, "l.csv", root="test").image_names.tolist() == ["1.png", "2.png"]


def test_path_column_precedes_id_column_and_missing_column_is_reported(tmp_path):
    put_images(tmp_path, "a.png", "1.png")
    put(tmp_path / "l.csv", b"id,file,label\n1,a.png,cat")
    assert read(tmp_path, "l.csv").image_names.tolist() == ["a.png"]
    put(tmp_path / "l.csv", b"photo,breed\na.png,cat")
    with pytest.raises(OodscopeError, match=r'no column named "path"\. Its first line is "photo,breed"'):
        read(tmp_path, "l.csv")


def test_json_lines_and_parquet_are_read_as_path_lists(tmp_path):
    write_image_files(tmp_path / "set")
    records = [{"file_name": f"{name}.png", "label": label} for name, label in zip(IDS, PETS, strict=True)]
    (tmp_path / "set/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "set/l.parquet")
    for name in ("metadata.jsonl", "l.parquet"):
        images = read(tmp_path, f"set/{name}")
        assert images.labels.tolist() == PETS
        assert np.array_equal(load_pixel_arrays(images), PIXELS)


@pytest.mark.parametrize("write_statistics", [True, False])
@pytest.mark.parametrize(
    ("record", "record_type"),
    [({"bytes": None}, IMAGE_RECORD_TYPE), ({"bytes": None}, None), ({"bytes": b""}, IMAGE_RECORD_TYPE), ({}, None)],
    ids=["null", "untyped null", "empty", "absent"],
)
def test_parquet_records_without_bytes_are_read_from_paths(tmp_path, record, record_type, write_statistics):
    write_image_files(tmp_path / "set/im")
    (tmp_path / "set/data").mkdir()
    for shard_index, rows in enumerate((slice(4), slice(4, 6))):
        cells = pa.array([record | {"path": f"im/{name}.png"} for name in IDS[rows]], record_type)
        table = pa.table({"image": cells, "label": PETS[rows]})
        pq.write_table(
            table, tmp_path / f"set/data/{shard_index}.parquet", row_group_size=3, write_statistics=write_statistics
        )
    for path in ("set", "set/data/*.parquet"):
        images = read(tmp_path, path)
        assert images.labels.tolist() == PETS
        assert np.array_equal(load_pixel_arrays(images), PIXELS)
    assert images.identities.tolist() == read(tmp_path, "set/im").identities.tolist()


def test_parquet_mixes_bytes_and_paths_and_detects_modified_file(tmp_path):
    write_image_files(tmp_path / "im")
    cells = [{"bytes": FILES[0], "path": "x.png"}, {"path": "c.png"}, {"path": "missing.png"}]
    pq.write_table(pa.table({"image": pa.array(cells, IMAGE_RECORD_TYPE)}), tmp_path / "l.parquet")
    images = read(tmp_path, "l.parquet", root="im")
    assert [images.source.read_original_bytes(row) for row in images.source_rows] == [FILES[0], FILES[3]]
    assert "no file there: set `root`" in dict(images.skipped_files)["missing.png"]
    put(tmp_path / "im/c.png", FILES[1])
    with pytest.raises(OodscopeError, match=r"c\.png was changed"):
        images.source.read_original_bytes(1)
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "l.parquet", root="im")), PIXELS[:2])


def test_read_original_bytes_returns_unmodified_file_or_none(tmp_path):
    put_images(tmp_path, "set/a.png")
    np.save(tmp_path / "x.npy", PIXELS)
    np.savez(tmp_path / "z.npz", features=np.eye(2), paths=["set/a.png", "missing.png"])
    assert read(tmp_path, "x.npy").source.read_original_bytes(0) is None
    assert [read(tmp_path, "z.npz").source.read_original_bytes(row) for row in range(2)] == [PNG, None]
    source = read(tmp_path, "set").source
    assert source.read_original_bytes(0) == PNG
    put(tmp_path / "set/a.png", FILES[1])
    with pytest.raises(OodscopeError, match="was changed"):
        source.read_original_bytes(0)
