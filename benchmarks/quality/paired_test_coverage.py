"""Estimate the coverage of the confidence interval for a difference in mean AUROC, on simulated scores.

Two detectors are evaluated on one ID set and a group of two OOD sets. A score is the sum of three normal terms: one
per image, one per image and detector, and one per image, detector and seed. Each seed also shifts each detector's
OOD scores by a random amount.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.support.command_line import create_parser
from oodscope.evaluation.statistics.intervals import (
    T_CRITICAL_95,
    compute_jackknife_metrics,
    compute_jackknife_standard_error,
)
from oodscope.evaluation.statistics.paired_tests import SeedEstimate
from oodscope.numerics.metrics import compute_metrics
from oodscope.runtime.lazy_array import Array

# The mean score of each OOD set, in standard deviations of the scores.
OOD_MEANS = np.array([1.0, 1.8])
SET_COUNT = 1 + len(OOD_MEANS)
DETECTOR_COUNT = 2


@dataclass(frozen=True)
class Scenario:
    """The parameters of one simulation."""

    # The standard deviation of a seed's shift of the OOD scores.
    seed_std: float
    # The amount by which the first detector's mean OOD score exceeds the second's.
    score_advantage: float = 0.1
    seed_count: int = 3
    # The number of images in each set.
    images: int = 300

    def compute_true_difference(self) -> float:
        """Return the first detector's expected mean AUROC minus the second's."""
        scale = np.sqrt(2 + self.seed_std**2)
        first_aurocs = stats.norm.cdf((OOD_MEANS + self.score_advantage) / scale)
        second_aurocs = stats.norm.cdf(OOD_MEANS / scale)
        return float(np.mean(first_aurocs - second_aurocs))

    def sample_difference(self, rng: np.random.Generator) -> SeedEstimate:
        """Simulate one trial, and return the first detector's metrics minus the second's."""
        # The shape over (detectors, seeds) and the variance of each term.
        terms = [((1, 1), 0.6), ((DETECTOR_COUNT, 1), 0.25), ((DETECTOR_COUNT, self.seed_count), 0.15)]
        scores: Array = np.zeros((DETECTOR_COUNT, self.seed_count, SET_COUNT, self.images))
        for shape, variance in terms:
            scores += rng.normal(0, np.sqrt(variance), (*shape, SET_COUNT, self.images))
        mean_shifts = np.array([[self.score_advantage], [0]])
        seed_shifts = rng.normal(mean_shifts, self.seed_std, (DETECTOR_COUNT, self.seed_count))
        scores[:, :, 1:] += seed_shifts[:, :, None, None] + OOD_MEANS[:, None]
        return self._estimate_metrics(scores[0]) - self._estimate_metrics(scores[1])

    def _estimate_metrics(self, scores: Array) -> SeedEstimate:
        """Average the metrics over the OOD sets. `scores` has shape (n_seeds, n_sets, n_images), ID set first."""
        is_ood = np.arange(2 * self.images) >= self.images
        metrics = []
        replicates = []
        for id_scores, *ood_sets in scores:
            pools = [np.r_[id_scores, ood_scores] for ood_scores in ood_sets]
            metrics.append([compute_metrics(pool, is_ood) for pool in pools])
            replicates.append([compute_jackknife_metrics(is_ood, pool.__getitem__) for pool in pools])
        return SeedEstimate(np.mean(metrics, axis=1), np.mean(replicates, axis=1))


def estimate_coverage(scenario: Scenario, trial_count: int) -> dict[str, float]:
    """Return the coverage of three kinds of 95% interval, and the paired test's rejection rate, in `scenario`."""
    rng = np.random.default_rng(0)
    seed_critical_value = stats.t.ppf(0.975, scenario.seed_count - 1)
    rows = []
    for _ in range(trial_count):
        difference = scenario.sample_difference(rng)
        image_standard_error = compute_jackknife_standard_error(difference.jackknife_replicates.mean(axis=0))[0]
        seed_std = difference.by_seed[:, 0].std(ddof=1)
        margins = {
            "images and seeds": difference.compute_margin()[0],
            "images alone": T_CRITICAL_95 * image_standard_error,
            "seeds alone": seed_critical_value * seed_std / np.sqrt(scenario.seed_count),
        }
        error = abs(difference.value[0] - scenario.compute_true_difference())
        row = {name: error <= margin for name, margin in margins.items()}
        row["p < 0.05"] = difference.compute_p_value()[0] < 0.05
        rows.append(row)
    return pd.DataFrame(rows).mean().to_dict()


def main() -> None:
    """Print the coverage in five scenarios."""
    parser = create_parser(__doc__)
    parser.add_argument("trial_count", type=int, nargs="?", default=1000)
    trial_count: int = parser.parse_args().trial_count
    scenarios = [
        Scenario(seed_std=0, score_advantage=0),
        Scenario(seed_std=0.05, score_advantage=0),
        Scenario(seed_std=0.3, score_advantage=0),
        Scenario(seed_std=0.05, score_advantage=0.4),
        Scenario(seed_std=0.05, score_advantage=0, seed_count=5),
    ]
    rows = []
    for scenario in scenarios:
        parameters = {
            "seed effect": scenario.seed_std,
            "seeds": scenario.seed_count,
            "images": scenario.images,
            "true difference": scenario.compute_true_difference(),
        }
        rows.append(parameters | estimate_coverage(scenario, trial_count))
    print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3f"))


if __name__ == "__main__":
    main()
