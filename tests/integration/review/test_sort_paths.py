"""The directories and file names that `sort` writes, and the verdicts that it cannot match."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from oodscope import OodscopeError, open_study
from support.factories import SMALL_MODEL_TOML, write_image_study


@pytest.fixture
def study_path(tmp_path):
    return write_image_study(tmp_path / "study", f"{SMALL_MODEL_TOML}max_steps = 2\n", count=16)


def record_verdict(study_path, image_name, verdict, label=""):
    results = open_study(study_path)
    images = results.sets["incoming"]
    (identity,) = images.identities[images.image_names == image_name]
    results.verdicts.record([identity], verdict, label=label)


def sort_images(study_path):
    """Sort, and return the relative directory of each copy by the image's file name."""
    output_directory = study_path.with_name("sorted").resolve()
    copy_paths = map(Path, open_study(study_path).sort(output_directory)["copy"])
    return {path.name: path.parent.relative_to(output_directory).as_posix() for path in copy_paths}


def test_sort_gives_each_class_its_own_portable_directory(study_path):
    labels = ["<5mm", ">5mm", "_5mm", "A", "a", "CON", "x" * 200 + "1", "x" * 200 + "2"]
    for index, label in enumerate(labels):
        record_verdict(study_path, f"0-00{index}.png", "ood", label)
    expected = ["_5mm-2", "_5mm-3", "_5mm", "A", "a-2", "_CON", "x" * 200, "x" * 200 + "-2"]
    assert list(sort_images(study_path).values()) == [f"ood/{name}" for name in expected]


def test_sort_merges_spellings_of_one_class(study_path):
    for index, label in enumerate(["Scrap metal", "scrap  metal", "Scrap metal"]):
        record_verdict(study_path, f"4-00{index}.png", "ood", label)
    assert set(sort_images(study_path).values()) == {"ood/Scrap metal"}


def test_sort_keeps_a_class_in_one_directory_after_refit(study_path):
    record_verdict(study_path, "4-000.png", "ood", "Metal")
    open_study(study_path).add_to_training()
    record_verdict(study_path, "4-001.png", "id", "Metal")
    assert sort_images(study_path) == {"4-000.png": "id/Metal", "4-001.png": "id/Metal"}


def test_sort_uses_the_stored_copy_of_a_deleted_added_image(study_path):
    record_verdict(study_path, "4-000.png", "ood", "Metal")
    open_study(study_path).add_to_training()
    original_path = study_path.parent / "incoming/4-000.png"
    expected = original_path.read_bytes()
    original_path.unlink()
    sort_images(study_path)
    assert (study_path.parent / "sorted/id/Metal/4-000.png").read_bytes() == expected


def test_sort_reports_verdicts_whose_files_have_moved(cli, study_path, tmp_path):
    record_verdict(study_path, "4-000.png", "ood", "Metal")
    shutil.move(study_path.parent / "incoming/4-000.png", tmp_path)
    with pytest.raises(OodscopeError, match="No audit image matches 1 verdict"):
        sort_images(study_path)

    record_verdict(study_path, "4-001.png", "unsure")
    completed = cli("sort", study_path, tmp_path / "sorted")
    assert completed.returncode == 0
    assert "No audit image matches 1 verdict" in completed.stderr
    unmatched = pd.read_csv(tmp_path / "sorted/unmatched.csv")
    assert unmatched[["verdict", "class"]].to_numpy().tolist() == [["ood", "Metal"]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject file names that are not UTF-8")
def test_sort_copies_a_file_whose_name_is_not_utf8(cli, study_path, tmp_path):
    record_verdict(study_path, "4-000.png", "ood")
    audit_directory = study_path.with_name("incoming")
    source_path = (audit_directory / "4-000.png").rename(audit_directory / os.fsdecode(b"caf\xe9.png"))
    output_directory = tmp_path / os.fsdecode(b"tri\xe9")
    assert cli("sort", study_path, output_directory).returncode == 0
    (copy_path,) = (output_directory / "ood").iterdir()
    assert copy_path.read_bytes() == source_path.read_bytes()
    assert r"incoming/caf\xe9.png" in (output_directory / "sorted.csv").read_text("utf-8")
