"""Measure the flags' false positive rate and the confidence intervals' coverage. All sampling is seeded."""

import numpy as np
import pandas as pd

from benchmarks.support import coverage_simulation
from oodscope import Outputs, Results, p_values
from oodscope.audit.flags import FlagRule
from oodscope.detectors import scoring
from oodscope.experiment import Run
from oodscope.numerics.metrics import METRIC_NAMES

DRAW_COUNT = 200
FLAG_RULE = FlagRule(0.05)
# The size of CIFAR-100's and of CIFAR-10's test set, and of the sample that a trial draws from each.
TEST_SET_SIZE = 10_000
SAMPLE_SIZE = 500


def measure_false_positive_rates(run: Run) -> pd.Series:
    """Return each detector's mean flagged fraction when half of the `id` set calibrates an audit of the other half."""
    rng = np.random.default_rng(0)
    id_outputs = run.get_outputs(run.sets["id"])
    splits = [np.array_split(rng.permutation(len(id_outputs)), 2) for _ in range(DRAW_COUNT)]
    mean_rates = {}
    for label, detector in run.detectors.items():
        scores = scoring.compute_scores(detector, run.reference, id_outputs)
        rates = []
        for audit_indices, calibration_indices in splits:
            audit_p_values = p_values(scores[audit_indices], scores[calibration_indices])
            rates.append(FLAG_RULE.compute_flags(audit_p_values).mean())
        mean_rates[label] = np.mean(rates)
    return pd.Series(mean_rates)


def measure_interval_coverage(results: Results, model: str) -> pd.DataFrame:
    """Return the coverage of the 95% intervals on simulated data, and on `model` of the CIFAR-100 study `results`."""
    rows = {}
    for auroc, sizes in ((0.75, (300, 300)), (0.95, (500, 100))):
        title = f"Normal scores, AUROC {auroc}, {sizes[0]} + {sizes[1]} images, 1,000 trials"
        rows[title] = [*coverage_simulation.estimate_independent_coverage(auroc, sizes, trial_count=1000), np.nan]

    for name in ("typicality", "typicality-mean"):
        jackknife_coverage, delong_coverage = coverage_simulation.estimate_transductive_coverage(
            name, (200, 200), trial_count=300
        )
        rows[f"`{name}`, simulated features, 200 + 200 images, 300 trials"] = [*jackknife_coverage, delong_coverage]

    rng = np.random.default_rng(0)
    pool = results.pool("cifar10", model)

    def sample_pool() -> Outputs:
        id_indices = rng.choice(TEST_SET_SIZE, SAMPLE_SIZE, replace=False)
        ood_indices = TEST_SET_SIZE + rng.choice(TEST_SET_SIZE, SAMPLE_SIZE, replace=False)
        return Outputs.join((pool.outputs, np.r_[id_indices, ood_indices]))

    for label in ("typicality", "knn-distance(group=10)"):
        sampled_pools = (sample_pool() for _ in range(DRAW_COUNT))
        jackknife_coverage, delong_coverage = coverage_simulation.estimate_coverage_over_pools(
            sampled_pools, SAMPLE_SIZE, pool.run.get_detector(label), pool.run.reference
        )
        title = f"`{label}`, CIFAR-100 → CIFAR-10, {SAMPLE_SIZE} + {SAMPLE_SIZE} images, {DRAW_COUNT} trials"
        rows[title] = [*jackknife_coverage, delong_coverage]
    return pd.DataFrame(rows, index=[*METRIC_NAMES, "DeLong's auroc"]).T
