"""Masks, bounding boxes, label lists and one-hot tables give each image one row and at most one label."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from oodscope import OodscopeError
from support.dataset_files import (
    PETS,
    PIXELS,
    PNG,
    encoded,
    load_pixel_arrays,
    pack,
    put,
    put_images,
    put_shard,
    read,
    sets_of,
)

MASK = encoded(Image.fromarray(np.tri(32, dtype=np.uint8) * 255))
NAMES = [f"{index}.png" for index in range(6)]


def write_masks(directory, *names):
    for name in names:
        put(directory / name, MASK)


def write_json_lines(path, **columns):
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join(map(json.dumps, records)))


@pytest.mark.parametrize("path", ["set", "set.zip"])
@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("{label}/{index}.png", "{label}/{index}_mask.png"),
        ("{label}/{index}.png", "{label}/mask_{index}.png"),
        ("{label}/{index}.png", "{label}/masks/{index}.png"),
        ("{label}/{index}.png", "ground_truth/{label}/{index}_mask.png"),
        ("images/{label}/{index}.png", "masks/{label}/{index}.png"),
        ("{label}/images/{index}.png", "{label}/masks/instance-{index}.png"),
    ],
)
def test_masks_are_excluded_and_counted(tmp_path, image_template, mask_template, path):
    for index, label in enumerate(PETS):
        put_images(tmp_path / "set", image_template.format(label=label, index=index))
        write_masks(tmp_path / "set", mask_template.format(label=label, index=index))
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    images = read(tmp_path, path)
    assert (images.labels.tolist(), images.skipped_files) == (sorted(PETS), [])
    assert "masks are left out: 6" in images.notes[0]
    assert len(read(tmp_path, path, keep_masks=True)) == 12


def test_photos_and_drawings_with_mask_names_are_kept(tmp_path):
    put_images(tmp_path / "faces", "mask/0.png", "no_mask/0.png", "other/0.png", "other/0_mask.png")
    write_masks(tmp_path / "drawings", "mask/0.png", "hat/0.png", "hat/ski_mask.png")
    assert (len(read(tmp_path, "faces")), len(read(tmp_path, "drawings"))) == (4, 3)


@pytest.mark.parametrize("path", ["set", "set/*/*.png", "list.csv"])
@pytest.mark.parametrize("pattern", ["*[d].png", "dog", "dog/", "dog/*", r"dog\**"])
def test_exclude_removes_matching_files_and_directories(tmp_path, path, pattern):
    names = ["cat/0.png", "dog/1[d].png", "hotdog/2.png"]
    put_images(tmp_path / "set", *names)
    (tmp_path / "list.csv").write_text("path,label\n" + "\n".join(f"set/{name},{name[:-4]}" for name in names))
    images = read(tmp_path, path, exclude=[pattern])
    assert [name.removeprefix("set/") for name in images.image_names] == ["cat/0.png", "hotdog/2.png"]
    assert images.notes == ['Set "x": Files that match `exclude` are left out: 1.']
    assert len(read(tmp_path, path)) == 3


@pytest.mark.parametrize("path", ["set", "set/metadata.jsonl", "set/list.parquet", "shard.parquet"])
@pytest.mark.parametrize(("last_labels", "expected"), [(["dog"], PETS), (["cat", "dog"], [""] * 6), ([], [""] * 6)])
def test_label_lists_are_read_if_every_image_has_one_label(tmp_path, path, last_labels, expected):
    labels = [*([label] for label in PETS[:-1]), last_labels]
    put_images(tmp_path / "set", *NAMES)
    write_json_lines(tmp_path / "set/metadata.jsonl", file_name=NAMES, labels=labels)
    pq.write_table(pa.table({"file_name": NAMES, "labels": labels}), tmp_path / "set/list.parquet")
    put_shard(tmp_path / "shard.parquet", labels=labels)
    images = sets_of(tmp_path, f'"{path}"')["train"]
    assert images.labels.tolist() == expected
    assert any("1 of 6 images several labels or none" in note for note in images.notes) == (expected != PETS)


def test_label_lists_in_shards_use_the_declared_class_names(tmp_path):
    features = {"labels": {"feature": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "_type": "Sequence"}}
    table = pa.table({"image": [encoded(Image.fromarray(pixels)) for pixels in PIXELS], "labels": [[0], [1]] * 3})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "shard.parquet")
    assert read(tmp_path, "shard.parquet").labels.tolist() == PETS


@pytest.mark.parametrize("path", ["set", "set/_classes.csv"])
@pytest.mark.parametrize(("last_row", "expected"), [("0, 1.0, 0", PETS), ("1, 1, 0", [""] * 6)])
def test_one_hot_columns_are_read_if_every_image_has_one_label(tmp_path, path, last_row, expected):
    put_images(tmp_path / "set", *NAMES)
    indicators = [*(["1, 0, 0", "0, 1, 0"] * 3)[:-1], last_row]
    rows = [f"{name}, {cells}, photo {name}" for name, cells in zip(NAMES, indicators, strict=True)]
    (tmp_path / "set/_classes.csv").write_text("\n".join(["filename, cat, dog, Unlabeled, title", *rows]))
    images = sets_of(tmp_path, f'"{path}"')["train"]
    assert images.labels.tolist() == expected
    assert any("none are checked" in note for note in images.notes) == (expected != PETS)


@pytest.mark.parametrize(("second_labels", "expected"), [(PETS, PETS), (["bird", *PETS[1:]], [""] * 6)])
@pytest.mark.parametrize("label_heading", ["class", "species"])
def test_bounding_box_rows_are_merged_by_image(tmp_path, label_heading, second_labels, expected):
    put_images(tmp_path, *NAMES)
    rows = [f"{name},{index},{label},0,0,5,5" for index, (name, label) in enumerate(zip(NAMES, PETS, strict=True))]
    rows += [f"./{NAMES[index]},{index},{label},4,4,9,9" for index, label in enumerate(second_labels)]
    (tmp_path / "boxes.csv").write_text("\n".join([f"filename,serial,{label_heading},xmin,ymin,xmax,ymax", *rows]))
    images = sets_of(tmp_path, '"boxes.csv"')["train"]
    assert (images.image_names.tolist(), images.labels.tolist()) == (NAMES, expected)
    assert "bounding boxes in boxes.csv are not used" in images.notes[0]
    assert "6 images in 12 rows" in images.notes[1]


def test_conflicting_labels_in_a_single_label_list_raise(tmp_path):
    names = [f"{index}.png" for index in range(20)]
    put_images(tmp_path, *names)
    (tmp_path / "list.txt").write_text("\n".join([*(f"{name} cat" for name in names), "3.png dog"]))
    with pytest.raises(OodscopeError, match=r'3\.png" both "cat" and "dog"'):
        sets_of(tmp_path, '"list.txt"')


@pytest.mark.parametrize("path", ["yolo", "coco", "coco/_annotations.coco.json"])
def test_detection_datasets_are_read_with_a_note_on_boxes(tmp_path, path):
    put_images(tmp_path, "yolo/images/0.png", "coco/0.png")
    put(tmp_path / "yolo/labels/0.txt", b"0 0.5 0.5 0.1 0.1")
    coco = {"images": [{"id": 1, "file_name": "0.png"}], "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}
    (tmp_path / "coco/_annotations.coco.json").write_text(json.dumps(coco))
    images = read(tmp_path, path)
    assert len(images) == 1
    assert "bounding boxes" in images.notes[0]


@pytest.mark.parametrize(
    ("path", "message"),
    [("videos", "ffmpeg"), ("videos/a.mp4", "ffmpeg"), ("videos/*", "ffmpeg"), ("data.yaml", "YOLO")],
)
def test_unsupported_formats_name_the_remedy(tmp_path, path, message):
    for name in ("videos/a.mp4", "videos/b.MOV", "data.yaml"):
        put(tmp_path / name, b"\0\0\0\x18ftypmp42" + PNG[8:])
    with pytest.raises(OodscopeError, match=message):
        sets_of(tmp_path, f'"{path}"')


@pytest.mark.parametrize(("path", "image_count"), [("train-*.tar", 6), ("train-0.tar", 3)])
def test_webdataset_shards_are_read_with_their_labels(tmp_path, path, image_count):
    for shard_index, shard_name in enumerate(["train-0.tar", "train-1.tar", "val-0.tar"]):
        members = {}
        for key in range(3):
            index = (3 * shard_index + key) % 6
            members[f"{key}.input.png"] = encoded(Image.fromarray(PIXELS[index]))
            members[f"{key}.cls"] = b"%d\n" % (index + 8)
        pack(tmp_path / shard_name, members)
    images = read(tmp_path, path)
    assert (images.labels.tolist(), images.skipped_files) == (["8", "9", "10", "11", "12", "13"][:image_count], [])
    assert np.array_equal(load_pixel_arrays(images), PIXELS[:image_count])
    with pytest.raises(OodscopeError, match=r"splits: train\*\.tar, val\*\.tar"):
        read(tmp_path, "*.tar")
