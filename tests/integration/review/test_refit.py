"""Calibration images for the classes that `refit` adds, and the resumption of an interrupted `refit`."""

import numpy as np
import pytest

from oodscope import open_study
from support.factories import (
    SMALL_MODEL_TOML,
    SPECIAL_CHARACTER_NAMES,
    replace_in_study,
    write_head_model,
    write_image_study,
    write_shapes,
)


@pytest.fixture
def study_path(tmp_path):
    return write_image_study(tmp_path, f"{SMALL_MODEL_TOML}max_steps = 2\n", count=12)


def label_images(study_path, name_prefix, verdict, label):
    results = open_study(study_path)
    images = results.sets["incoming"]
    is_selected = np.char.startswith(images.image_names, name_prefix)
    results.verdicts.record(images.identities[is_selected], verdict, label=label)


def test_refit_holds_out_a_third_of_a_new_class_for_calibration(study_path):
    write_shapes(study_path.with_name("incoming"), {"": 4}, 30, 3)
    label_images(study_path, "4-", "ood", "crosses")
    open_study(study_path).add_to_training()
    results = open_study(study_path)
    train, calibration = results.sets["train"], results.sets["id"]
    assert (calibration.labels == "crosses").sum() == 10
    assert (train.labels == "crosses").sum() == 20
    assert set(calibration.identities).isdisjoint(train.identities)
    assert '"id" includes 10 added images, to calibrate the new classes.' in results.what_changed()

    without_id_set = open_study(replace_in_study(study_path, 'id = "id"\n', ""))
    assert (without_id_set.workspace.input_sets["train"].labels == "crosses").sum() == 30


def test_refit_adds_images_of_an_original_class_only_to_train(study_path):
    label_images(study_path, "0-", "id", SPECIAL_CHARACTER_NAMES[0].upper())
    open_study(study_path).add_to_training()
    sets = open_study(study_path).sets
    assert len(sets["train"]) == 48 + 6
    assert len(sets["id"]) == 36


def test_refit_resumes_after_an_interruption_before_training(cli, study_path, operation_counts):
    label_images(study_path, "4-000", "ood", "crosses")
    open_study(study_path).add_to_training()  # the state that a `refit` killed during training leaves
    completed = cli("refit", study_path)
    assert completed.returncode == 0
    assert '"train" went from 48 images to 49.' in completed.stdout
    assert operation_counts["trained"] == 2  # before and after the addition


@pytest.mark.slow
def test_audit_set_of_an_added_class_is_flagged_at_about_the_stated_rate(tmp_path):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path), count=60)
    write_shapes(tmp_path / "incoming", {"": 4}, 39, 3)
    write_shapes(tmp_path / "crosses", {"": 4}, 100, 4)
    label_images(study_path, "4-", "ood", "crosses")
    open_study(study_path).add_to_training()
    results = open_study(study_path)
    assert results.audit(tmp_path / "crosses")["flagged"].mean() <= 0.15
    assert results.audit(tmp_path / "novel/noise")["flagged"].mean() >= 0.95
