"""A renamed study file must not silently lose its `.saved` directory."""

import shutil

import pytest

from oodscope import OodscopeError, open_study
from support.factories import SMALL_MODEL_TOML, replace_in_study, write_defect_study, write_image_study


def record_verdicts(study_path, verdict="ood"):
    results = open_study(study_path)
    results.verdicts.record(results.sets["incoming"].identities[:2], verdict)


def rename_study(study_path):
    return study_path.rename(study_path.with_name("renamed.toml"))


def test_renamed_study_with_verdicts_exits_with_an_error(cli, outputs_study):
    record_verdicts(outputs_study)
    renamed_path = rename_study(outputs_study)
    completed = cli("audit", renamed_path)
    assert completed.returncode == 2
    assert "study.saved has no study file, but holds 2 verdicts" in completed.stderr
    assert not renamed_path.with_suffix(".saved").exists()


def test_renamed_study_with_only_weights_raises(tmp_path):
    study_path = write_image_study(tmp_path, f"{SMALL_MODEL_TOML}max_steps = 2\n", count=4)
    open_study(study_path).model_run()
    with pytest.raises(OodscopeError, match=r"study\.saved .* the training state"):
        open_study(rename_study(study_path))


def test_renamed_study_with_a_refit_raises_after_its_audit_set_is_removed(tmp_path):
    study_path = write_defect_study(tmp_path)
    record_verdicts(study_path, "id")
    open_study(study_path).add_to_training()
    replace_in_study(study_path, 'audit.incoming = "incoming"', "")
    with pytest.raises(OodscopeError, match=r"study\.saved .* holds a refit"):
        open_study(rename_study(study_path))


def test_copied_study_opens_without_the_verdicts_of_the_original(outputs_study):
    record_verdicts(outputs_study)
    copy_path = shutil.copy(outputs_study, outputs_study.with_name("copy.toml"))
    assert open_study(copy_path).verdicts.read_latest() == {}


def test_unrelated_and_corrupt_orphaned_directories_are_ignored(outputs_study):
    open_study(outputs_study).verdicts.record(["0" * 32], "ood")
    corrupt_directory = outputs_study.with_name("corrupt.saved")
    corrupt_directory.mkdir()
    (corrupt_directory / "verdicts.sqlite").write_text("not a database")
    assert open_study(rename_study(outputs_study)).verdicts.read_latest() == {}
