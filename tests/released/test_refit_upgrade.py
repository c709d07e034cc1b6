"""The verdicts, `added.json` and weights in `refit/`, which commit 5cbd318 wrote with `5cbd318/write_refit.py`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from oodscope import OodscopeError, open_study

FIXTURES = Path(__file__).parent


@pytest.fixture
def study_path(tmp_path):
    shutil.copytree(FIXTURES / "refit", tmp_path, dirs_exist_ok=True)
    for name in ("train.npz", "id.npz", "novel.npz", "tiny_network.py"):
        shutil.copy(FIXTURES / "written" / name, tmp_path)
    (tmp_path / "refit-saved").rename(tmp_path / "refit.saved")
    return tmp_path / "refit.toml"


def test_format_1_refit_reproduces_its_scores_without_training(study_path, operation_counts):
    results = open_study(study_path)
    scores = results.scores()
    expected = pd.read_csv(FIXTURES / "refit/refit-scores.csv")
    assert operation_counts["trained"] == 0
    assert (len(results.sets["train"]), len(results.sets["id"])) == (246, 24)
    for detector in ("msp", "knn-distance"):
        assert scores[detector].tolist() == pytest.approx(expected[detector].tolist(), rel=1e-3, abs=1e-5)
    assert results.what_changed()[0] == '"train" went from 240 images to 246.'


def test_refit_moves_calibration_images_out_of_a_format_1_refit(study_path):
    open_study(study_path).add_to_training()
    sets = open_study(study_path).sets
    assert (sets["train"].labels == "grey").sum() == 4
    assert (sets["id"].labels == "grey").sum() == 2


def test_renamed_study_names_its_released_saved_directory(study_path):
    renamed_path = study_path.rename(study_path.with_name("renamed.toml"))
    with pytest.raises(OodscopeError, match=r"refit\.saved .* 6 verdicts and a refit .* to renamed\.saved"):
        open_study(renamed_path)
    study_path.with_suffix(".saved").rename(renamed_path.with_suffix(".saved"))
    assert len(open_study(renamed_path).sets["train"]) == 246
