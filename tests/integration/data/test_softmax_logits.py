"""Outputs whose `logits` are softmax or log-softmax values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from oodscope import OodscopeError, Outputs, open_study, score
from support.factories import write_outputs_study

PROBABILITY_DETECTORS = ["msp", "entropy", "gen", "kl-matching", "knn-distpred", "knn-prediction"]
LOGIT_DETECTORS = ["energy", "max-logit", "nnguide", "vim"]
DETECTORS_TOML = f"[detectors]\nuse = {PROBABILITY_DETECTORS + LOGIT_DETECTORS}"


@pytest.mark.parametrize("transform", [softmax, log_softmax])
@pytest.mark.parametrize("set_names", [("train", "id", "far", "incoming"), ("far",)])
def test_study_keeps_only_probability_based_detectors(tmp_path, transform, set_names):
    study_path = write_outputs_study(tmp_path, DETECTORS_TOML)
    raw_pool = open_study(study_path).pool("far")
    expected = {name: raw_pool.scores(name) for name in PROBABILITY_DETECTORS}
    for name in set_names:
        arrays = dict(np.load(tmp_path / f"{name}.npz"))
        np.savez(tmp_path / f"{name}.npz", **arrays | {"logits": transform(arrays["logits"], axis=1)})

    pool = open_study(study_path).pool("far")
    assert list(pool.run.unsupported_detectors) == LOGIT_DETECTORS
    assert all("raw logits" in reason and "softmax" in reason for reason in pool.run.unsupported_detectors.values())
    for name in PROBABILITY_DETECTORS:
        assert_allclose(pool.scores(name), expected[name], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("row_count", [1, 50])
def test_score_reads_rounded_probabilities_with_exact_zeros(dtype, row_count):
    rng = np.random.default_rng(0)
    probabilities = softmax(rng.normal(0, 3, (row_count, 10)) - 1000 * np.eye(10)[0], axis=1)
    outputs = Outputs(rng.normal(size=(row_count, 4)), probabilities.astype(dtype))
    assert_allclose(score("msp", outputs, outputs), 1 - probabilities.max(axis=1), atol=1e-3)
    with pytest.raises(OodscopeError, match="raw logits"):
        score("energy", outputs, outputs)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-5, 0)])
def test_raw_logits_in_the_range_of_probabilities_are_unchanged(low, high):
    logits = np.random.default_rng(0).uniform(low, high, (50, 2))
    outputs = Outputs(np.ones((50, 4)), logits)
    assert_allclose(score("max-logit", outputs, outputs), -logits.max(axis=1))
