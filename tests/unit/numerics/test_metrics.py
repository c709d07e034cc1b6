"""Detection metrics and conformal p-values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from oodscope import evaluate, p_values
from oodscope.numerics.metrics import DetectionCurve

tied_scores = st.lists(st.integers(0, 30), min_size=1, max_size=80)


def compute_fpr95(is_positive, scores):
    fpr, tpr, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    return fpr[np.argmax(tpr >= 0.95)]


@given(tied_scores, tied_scores)
def test_metrics_match_scikit_learn(id_scores, ood_scores):
    is_positive = np.r_[np.zeros(len(id_scores)), np.ones(len(ood_scores))]
    scores = np.r_[id_scores, ood_scores]
    expected = (
        roc_auc_score(is_positive, scores),
        average_precision_score(is_positive, scores),
        compute_fpr95(is_positive, scores),
        compute_fpr95(1 - is_positive, -scores),
    )
    assert_allclose(list(evaluate(id_scores, ood_scores).values()), expected, atol=1e-12)


def test_fpr95_depends_on_positive_class():
    metrics = evaluate(range(1, 21), [0, 0, *range(21, 39)])
    assert (metrics["auroc"], metrics["fpr95"], metrics["fpr95_id_positive"]) == pytest.approx((0.9, 1, 0.1))


def test_constant_scores_give_chance_level_metrics():
    metrics = evaluate([3] * 90, [3] * 10)
    assert (metrics["auroc"], metrics["aupr"], metrics["fpr95"]) == pytest.approx((0.5, 0.1, 1))


def test_auroc_below_chance_is_not_inverted():
    assert evaluate([2, 3], [0, 1])["auroc"] == 0


def test_sample_weights_equal_repeated_samples():
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 20, 90)
    weights = rng.integers(0, 4, (5, 90))
    expected = []
    for counts in weights:
        metrics = evaluate(scores[:50].repeat(counts[:50]), scores[50:].repeat(counts[50:]))
        expected.append(list(metrics.values()))
    assert_allclose(DetectionCurve.from_scores(scores[:50], scores[50:], weights).compute_metrics(), expected)


def test_p_values_count_id_scores_at_least_as_high():
    assert_allclose(p_values([0, 2, 2.5, 9], [1, 2, 2, 3]), [5 / 5, 4 / 5, 2 / 5, 1 / 5])
