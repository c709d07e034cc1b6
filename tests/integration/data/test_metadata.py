"""Metadata stays with its image from every reader to every output, and editing it recomputes nothing."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from oodscope import InvalidInputError, analysis, open_study
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source
from oodscope.data.readers.joined import ConcatenatedSource
from oodscope.data.source import FileSource, SourceContents
from support.factories import make_photo_crops, replace_in_study, write_shapes, write_study

IMAGE_COUNT = 8


def open_set(directory, path, role="audit", **options):
    spec = SetSpec(path=path, **options)
    return ImageSet("set", role, open_source(spec, directory, CacheStore(directory / "cache"), role), spec)


@pytest.fixture
def table(tmp_path):
    """Write images whose gray level is their number, and return their rows in reverse order. Image 2 is corrupt."""
    (tmp_path / "images").mkdir()
    numbers = np.arange(IMAGE_COUNT)[::-1]
    for number in numbers:
        Image.new("L", (8, 8), int(number)).save(tmp_path / "images" / f"{number}.png")
    (tmp_path / "images" / "2.png").write_bytes(b"corrupt")
    return pd.DataFrame(
        {
            "file_name": [f"{number}.png" for number in numbers],
            "label": np.where(numbers == 5, "dog", "cat"),
            "serial": [f"{number:03}" for number in numbers],
            "offset": numbers - 1,
        }
    )


def write_dataset(directory, table, layout):
    images = directory / "images"
    match layout:
        case "images/list.csv" | "images/metadata.csv":
            table.to_csv(directory / layout, index=False)
        case "images/list.jsonl" | "images/metadata.jsonl":
            table.to_json(directory / layout, orient="records", lines=True)
        case "images/list.parquet":
            table.to_parquet(directory / layout)
        case "images.zip":
            table.to_csv(images / "metadata.csv", index=False)
            shutil.make_archive(directory / "images", "zip", images)
        case "shard-*.parquet":
            rows = table.assign(image=[(images / name).read_bytes() for name in table["file_name"]])
            rows[:3].to_parquet(directory / "shard-0.parquet", index=False)
            rows[3:].to_parquet(directory / "shard-1.parquet", index=False)
        case "images.npz":
            pixels = np.ones((IMAGE_COUNT, 8, 8), np.uint8) * (table["offset"].to_numpy() + 1)[:, None, None]
            texts = {name: table[column].to_numpy(str) for name, column in (("labels", "label"), ("serial", "serial"))}
            np.savez(directory / layout, images=pixels.astype(np.uint8), offset=table["offset"], **texts)
    return "images" if "metadata" in layout else layout


@pytest.mark.parametrize(
    "layout",
    [
        "images/list.csv",
        "images/list.jsonl",
        "images/list.parquet",
        "images/metadata.csv",
        "images/metadata.jsonl",
        "images.zip",
        "shard-*.parquet",
        "images.npz",
    ],
)
def test_metadata_follows_images_through_selection_and_unreadable_files(tmp_path, table, layout):
    image_set = open_set(tmp_path, write_dataset(tmp_path, table, layout), drop=["dog"], limit=6, seed=1)
    numbers = [image_set.load_image(index).getpixel((0, 0))[0] for index in range(len(image_set))]
    assert len(numbers) + len(image_set.summary.unreadable_images) == 6
    assert image_set.metadata.to_dict("list") == {
        "serial": [f"{number:03}" for number in numbers],
        "offset": [number - 1 for number in numbers],
    }


def test_image_with_no_row_or_conflicting_rows_has_missing_values(tmp_path, table):
    text = "file_name,site,object\n0.png,a,car\n0.png,a,bus\n./1.png,,car\n1.png,b,car\nabsent.png,c,car\n"
    (tmp_path / "images" / "metadata.csv").write_text(text)
    metadata = open_set(tmp_path, "images", labels="").metadata.fillna("?")
    assert metadata[:3].to_numpy().tolist() == [["a", "?"], ["b", "car"], ["?", "?"]]


def test_repeated_heading_keeps_both_columns(tmp_path, table):
    (tmp_path / "images" / "list.csv").write_text("path,site,site\n0.png,a,b\n")
    assert open_set(tmp_path, "images/list.csv").metadata.to_dict("list") == {"site (1)": ["a"], "site": ["b"]}


@pytest.mark.parametrize("text", ["file_name,site\nother/0.png,a\n", "picture,site\n0.png,a\n"])
def test_unusable_metadata_file_is_reported(tmp_path, table, text):
    (tmp_path / "images" / "metadata.csv").write_text(text)
    (note,) = open_set(tmp_path, "images").notes
    assert "metadata.csv" in note


def test_adding_a_camera_column_keeps_the_inferred_labels(tmp_path, table):
    rows = table.rename(columns={"label": "species"}).assign(camera=np.arange(IMAGE_COUNT) % 2)
    rows.to_csv(tmp_path / "images" / "list.csv", index=False)
    assert open_set(tmp_path, "images/list.csv", "train").summary.classes == ["cat", "dog"]


def test_camera_column_that_becomes_the_label_is_reported(tmp_path, table):
    rows = table[["file_name"]].assign(camera=np.arange(IMAGE_COUNT) % 2)
    rows.to_csv(tmp_path / "images" / "metadata.csv", index=False)
    (note,) = open_set(tmp_path, "images", "train").notes
    assert 'The classes are the values of "camera"' in note
    unlabeled_set = open_set(tmp_path, "images", "train", labels="")
    assert (unlabeled_set.notes, unlabeled_set.summary.classes, list(unlabeled_set.metadata)) == ([], [], ["camera"])


@pytest.mark.parametrize("layout", ["images/list.csv", "images.zip", "shard-*.parquet", "images.npz"])
def test_editing_metadata_keeps_the_keys_of_embeddings_weights_and_verdicts(tmp_path, table, layout):
    keys = []
    for serial in ("old", "new"):
        image_set = open_set(tmp_path, write_dataset(tmp_path, table.assign(serial=serial), layout), "train")
        assert set(image_set.metadata["serial"]) == {serial}
        keys.append((image_set.digests.tolist(), image_set.content_hash, image_set.identities.tolist()))
    assert keys[0] == keys[1]


def test_added_images_have_missing_metadata(tmp_path, table):
    base_set = open_set(tmp_path, write_dataset(tmp_path, table, "images/list.csv"))
    contents = SourceContents(["added.png"], ["cat"], ["cat"])
    added_source = FileSource([tmp_path / "images" / "0.png"], contents, base_set.store)
    image_set = replace(base_set, source=ConcatenatedSource(base_set.source, added_source))
    assert image_set.metadata["serial"].fillna("?").tolist() == ["007", "006", "005", "004", "003", "001", "000", "?"]


def write_metadata(directory, **columns):
    """Write `metadata.csv` in reverse order. Each of `columns` is a function of the image's name, or a constant."""
    names = sorted((path.relative_to(directory).as_posix() for path in directory.rglob("*.png")), reverse=True)
    values = {name: list(map(value, names)) if callable(value) else value for name, value in columns.items()}
    pd.DataFrame({"file_name": names, **values}).to_csv(directory / "metadata.csv", index=False)


def test_editing_metadata_updates_outputs_and_recomputes_nothing(image_study, operation_counts):
    original = open_study(image_study)
    original.verdicts.record([original.sets["incoming"].identities[0]], "ood", "", {}, "")
    original_audit = original.audit()
    operation_counts.clear()
    results = original
    for prefix in ("old ", "new "):
        for name in ("train", "id", "novel", "incoming"):
            write_metadata(image_study.parent / name, tag=prefix.__add__)
        assert len(results.changes()) == 4
        results = open_study(image_study)
        assert results.changes() == []
        audit = results.audit()
        pd.testing.assert_frame_equal(audit.drop(columns="tag"), original_audit)
        for frame in (audit, results.queue(), results.scores()):
            assert frame["tag"].tolist() == (prefix + frame["image"]).tolist()
    assert (audit["verdict"] == "ood").sum() == 1
    assert not any(operation_counts.values())


def test_metadata_follows_images_into_the_hold_out(tmp_path):
    write_shapes(tmp_path / "train", {"round": 0, "square": 1}, 30, 0)
    write_metadata(tmp_path / "train", tag=str)
    study = write_study(tmp_path, 'train = "train"', '[models.small]\nbackbone = "oodscope:small-cnn"')
    results = open_study(study)
    results.list_warnings()  # holds out `id`
    for name in ("train", "id"):
        assert results.sets[name].metadata["tag"].tolist() == results.sets[name].image_names.tolist()


def test_colliding_partial_and_formula_columns_are_exported(cli, image_study, tmp_path):
    directory = image_study.parent
    write_metadata(directory / "id", serial="12", model="EOS", msp=1, metadata_msp=2, size="XL")
    write_metadata(directory / "novel", serial="007", score=0.5, **{"=cmd": "@SUM(A1)"})
    write_metadata(directory / "incoming", score=0.25, taken="2024-03-01")
    assert cli("export", image_study, tmp_path / "scores.csv").returncode == 0
    scores = pd.read_csv(tmp_path / "scores.csv", dtype=str, keep_default_na=False)
    columns = ["model", "serial", "metadata_model", "metadata_metadata_msp", "metadata_msp", "metadata_score", "'=cmd"]
    assert scores[["set", *columns]].drop_duplicates().to_numpy().tolist() == [
        ["id", "small", "12", "EOS", "1", "2", "", ""],
        ["novel", "small", "007", "", "", "", "0.5", "'@SUM(A1)"],
        ["incoming", "small", "", "", "", "", "0.25", ""],
    ]
    audit = json.load(io.StringIO(cli("audit", image_study, "--format", "json").stdout))
    assert {(row["metadata_score"], row["taken"][:10]) for row in audit} == {(0.25, "2024-03-01")}

    results = open_study(image_study)
    metadata = analysis.get_pool_metadata(results.pool("novel"))
    assert metadata.loc[0, ["size", "image_size"]].tolist() == ["XL", 24]
    with pytest.raises(InvalidInputError, match='Did you mean "metadata_model"'):
        results.table(by="model")
    with pytest.raises(InvalidInputError, match="one of the study's inputs"):
        results.export(directory / "incoming" / "metadata.csv")


def test_audit_of_several_sets_keeps_each_sets_metadata(image_study):
    directories = [image_study.parent / name for name in ("incoming", "novel")]
    for directory in directories:
        write_metadata(directory, tag=f"{directory.as_posix()}/".__add__)
    audit = open_study(image_study).audit(*directories)
    assert audit["tag"].tolist() == (audit["set"] + "/" + audit["image"]).tolist()


def test_appearance_columns_measure_brightness_sharpness_and_size(image_study):
    (photo,) = make_photo_crops(1, 0)
    variants = [photo, photo.point(lambda value: value // 2), photo.filter(ImageFilter.GaussianBlur(5))]
    (image_study.parent / "photos").mkdir()
    for index, image in enumerate([*variants, photo.resize((90, 200))]):
        image.save(image_study.parent / "photos" / f"{index}.png")
    pool = open_study(replace_in_study(image_study, '= "incoming"', '= "photos"')).pool("incoming")
    _, metadata = pool.split(analysis.get_pool_metadata(pool))
    expected_brightness = [np.mean(image.convert("L")) / 255 for image in variants]
    assert metadata["brightness"].tolist()[:3] == pytest.approx(expected_brightness, abs=0.005)
    original_sharpness, dark_sharpness, blurred_sharpness, _ = metadata["sharpness"]
    assert blurred_sharpness < 0.8 * min(original_sharpness, dark_sharpness)
    assert metadata["size"].tolist() == [160, 160, 160, 200]
