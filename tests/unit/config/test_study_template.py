"""Creation of new study files, and discovery of existing ones."""

import errno
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest

from oodscope import OodscopeError, open_study
from oodscope.config.template import find_data_only_studies, find_unused_study_name, write_study
from support.factories import write_shapes


@pytest.fixture
def study_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "images", {"round": 0, "square": 1}, 10, 0)
    return tmp_path / "study.toml"


def test_new_in_missing_directory_splits_relative_mvtec_path(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "tile/train", {"good": 0}, 6, 0)
    write_shapes(tmp_path / "tile/test", {"good": 0, "crack": 4}, 3, 1)

    process = cli("new", "newdir/study.toml", "--train", "tile")

    assert process.returncode == 0, process.stderr
    study_path = tmp_path / "newdir/study.toml"
    data = tomllib.loads(study_path.read_text())["data"]
    assert data["train"] == "../tile/train"
    assert data["id"] == {"path": "../tile/test", "keep": ["good"]}
    assert data["ood"] == {"tile": {"path": "../tile/test", "drop": ["good"]}}
    labels_by_set = {name: images.labels.tolist() for name, images in open_study(study_path).sets.items()}
    assert labels_by_set == {"train": ["good"] * 6, "id": ["good"] * 3, "tile": ["crack"] * 3}


def test_find_data_only_studies_skips_invalid_files_and_studies_that_name_code(study_path):
    write_study(study_path, "images")
    study_path.with_name("code.toml").write_text('[data]\ntrain = "images"\n[detectors]\nuse = ["mine:Own"]')
    study_path.with_name("invalid.toml").write_text("[")
    assert find_data_only_studies(study_path.parent) == [study_path]
    assert find_unused_study_name(study_path.parent) == "study-2"


def test_write_study_can_be_retried_after_failed_write(study_path, monkeypatch):
    with monkeypatch.context() as failing_disk:
        failing_disk.setattr(Path, "replace", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        with pytest.raises(OodscopeError, match="No space left"):
            write_study(study_path, "images")
    write_study(study_path, "images")
    assert tomllib.loads(study_path.read_text())["data"]["train"] == "images"
