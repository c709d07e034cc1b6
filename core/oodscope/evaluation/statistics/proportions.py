"""95% score intervals, which stay valid for few images and at values of 0 and 1."""

import numpy as np

from oodscope.evaluation.statistics.intervals import Z_CRITICAL_95
from oodscope.runtime.lazy_array import Array

_BISECTION_STEP_COUNT = 40


def compute_wilson_interval(rates: Array, counts: Array) -> Array:
    """Return the Wilson bounds of `rates` among `counts` trials, shape (2, n_rates). A NaN rate has NaN bounds."""
    prior_fraction = Z_CRITICAL_95**2 / np.maximum(counts, 1)
    centers = rates + prior_fraction / 2
    margins = np.sqrt(prior_fraction * rates * (1 - rates) + prior_fraction**2 / 4)
    bounds = np.array([centers - margins, centers + margins]) / (1 + prior_fraction)
    return bounds.clip(0, 1)


def compute_newcombe_interval(aurocs: Array, id_counts: Array, ood_counts: Array) -> Array:
    """Return the bounds of `aurocs`, shape (2, n_aurocs), by method 5 of Newcombe (2006).

    Each bound is the true AUROC at which the observed one is 1.96 standard errors away, under the symmetric form of
    Hanley and McNeil's variance.
    """
    mean_counts = (id_counts + ood_counts) / 2
    inner_bounds = np.array([aurocs, aurocs])
    outer_bounds = np.array([np.zeros_like(aurocs), np.ones_like(aurocs)])
    for _ in range(_BISECTION_STEP_COUNT):
        candidates = (inner_bounds + outer_bounds) / 2
        correlations = (1 - candidates) / (2 - candidates) + candidates / (1 + candidates)
        variances = candidates * (1 - candidates) * (1 + (mean_counts - 1) * correlations) / id_counts / ood_counts
        is_inside = (candidates - aurocs) ** 2 <= Z_CRITICAL_95**2 * variances
        inner_bounds = np.where(is_inside, candidates, inner_bounds)
        outer_bounds = np.where(is_inside, outer_bounds, candidates)
    return inner_bounds
