"""Compare `OODDetector("knn-distance")` with the same detector written on scikit-learn's `NearestNeighbors`.

Both fit on the same rows, calibrate on the same held-out rows, and compute p-values for the same queries. They
alternate, and each time is a median.
"""

import time
from collections.abc import Callable

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from benchmarks.support.command_line import create_parser
from oodscope import OODDetector
from oodscope.runtime.lazy_array import Array

NEIGHBOR_COUNT = 10
CLASS_COUNT = 10
FALSE_ALARM_RATE = 0.05


def run_oodscope(train: Array, calibration: Array, queries: Array) -> Array:
    """Return the p-values of `queries` from `OODDetector`."""
    estimator = OODDetector(f"knn-distance(k={NEIGHBOR_COUNT})").fit(train, X_calibration=calibration)
    return estimator.predict_p_value(queries)


def run_scikit_learn(train: Array, calibration: Array, queries: Array) -> Array:
    """Return the p-values of `queries` from a Euclidean search of unit vectors, scikit-learn's fastest route."""
    neighbors = NearestNeighbors(n_neighbors=NEIGHBOR_COUNT, algorithm="brute").fit(normalize(train))

    def compute_scores(features: Array) -> Array:
        distances, _ = neighbors.kneighbors(normalize(features))
        return np.mean(distances**2 / 2, axis=1)

    calibration_scores = np.sort(compute_scores(calibration))
    lower_counts = np.searchsorted(calibration_scores, compute_scores(queries))
    return (1 + len(calibration) - lower_counts) / (1 + len(calibration))


def main() -> None:
    """Print each implementation's time and false-alarm rate, and the largest difference between their p-values."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=40_000, help="training rows; a quarter as many are queries")
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    class_means = rng.normal(size=(CLASS_COUNT, arguments.features))

    def sample_features(row_count: int) -> Array:
        means = class_means[rng.integers(CLASS_COUNT, size=row_count)]
        return (means + rng.normal(size=means.shape)).astype(np.float32)

    sets = [sample_features(row_count) for row_count in (arguments.rows, arguments.rows // 4, arguments.rows // 4)]
    implementations: dict[str, Callable[..., Array]] = {"oodscope": run_oodscope, "scikit-learn": run_scikit_learn}
    seconds: dict[str, list[float]] = {name: [] for name in implementations}
    p_values = {}
    for _ in range(arguments.rounds):
        for name, run in implementations.items():
            start_time = time.perf_counter()
            p_values[name] = run(*sets)
            seconds[name].append(time.perf_counter() - start_time)
    for name in implementations:
        flagged_fraction = np.mean(p_values[name] <= FALSE_ALARM_RATE)
        print(f"{name}: {np.median(seconds[name]):.2f} s, flags {flagged_fraction:.2%} of ID rows")
    print(f"Largest difference in p-value: {np.abs(p_values['oodscope'] - p_values['scikit-learn']).max():.2g}")


if __name__ == "__main__":
    main()
