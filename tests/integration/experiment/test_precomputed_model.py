"""When the outputs files under [data] form the implicit model "given"."""

import shutil

import pytest

from oodscope import open_study
from support.factories import replace_in_study, write_seeds_study


@pytest.mark.parametrize("seeds", ["[0, 1, 2]", "[1, 2]"])
def test_one_seed_of_a_declared_model_forms_no_extra_model(tmp_path, seeds):
    results = open_study(replace_in_study(write_seeds_study(tmp_path), "[0, 1, 2]", seeds))
    assert list(results.models) == ["m"]
    assert set(results.table()["model"]) == {"m"}


def test_copies_of_a_declared_models_files_form_no_extra_model(tmp_path):
    study_path = write_seeds_study(tmp_path)
    shutil.copy(tmp_path / "train0.npz", tmp_path / "copy.npz")
    assert list(open_study(replace_in_study(study_path, "train0.npz", "copy.npz")).models) == ["m"]


def test_files_of_no_declared_model_form_the_given_model(tmp_path):
    study_path = replace_in_study(write_seeds_study(tmp_path), '{seed}.npz"\nseeds = [0, 1, 2]', '1.npz"')
    assert list(open_study(study_path).models) == ["given", "m"]
