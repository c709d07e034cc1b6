"""ViM on training features whose rank is below the feature dimension."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from oodscope import OodscopeError, Outputs, score

FEATURE_DIMENSION = 64
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(4, FEATURE_DIMENSION)) / 8
BIAS = RNG.normal(size=4)
TRAIN_FEATURES, QUERY_FEATURES = RNG.normal(size=(2, 30, FEATURE_DIMENSION))


def make_outputs(features):
    return Outputs(features, features @ WEIGHT.T + BIAS, head_weight=WEIGHT, head_bias=BIAS)


def compute_reference_scores(principal_dimension):
    origin = -np.linalg.pinv(WEIGHT) @ BIAS
    basis = np.linalg.svd(TRAIN_FEATURES - origin)[2][:principal_dimension]
    projection = np.eye(FEATURE_DIMENSION) - basis.T @ basis
    train_residuals = np.linalg.norm((TRAIN_FEATURES - origin) @ projection, axis=1)
    query_residuals = np.linalg.norm((QUERY_FEATURES - origin) @ projection, axis=1)
    alpha = (TRAIN_FEATURES @ WEIGHT.T + BIAS).max(axis=1).mean() / train_residuals.mean()
    return alpha * query_residuals - logsumexp(QUERY_FEATURES @ WEIGHT.T + BIAS, axis=1)


@pytest.mark.parametrize("detector", ["vim", "pytorch-ood:ViM"])
@pytest.mark.parametrize("copy_count", [1, 3])
def test_default_dimension_is_half_the_rank_of_few_training_images(detector, copy_count):
    train = make_outputs(np.tile(TRAIN_FEATURES, (copy_count, 1)).astype(np.float32))
    actual = score(detector, train, make_outputs(QUERY_FEATURES))
    assert_allclose(actual, compute_reference_scores(15), atol=1e-3)


def test_explicit_dimension_must_be_below_rank():
    train, queries = make_outputs(TRAIN_FEATURES), make_outputs(QUERY_FEATURES)
    assert_allclose(score("vim", train, queries, dim=29), compute_reference_scores(29), rtol=1e-6)
    with pytest.raises(OodscopeError, match=r"dim is 30.*rank 30"):
        score("vim", train, queries, dim=30)
