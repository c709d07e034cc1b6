"""Estimate the power and the false positive rate of the slice search, on simulated scores.

Four independent columns of ten values each give 40 slices. ID scores are standard normal, and the threshold flags 5% of
them. OOD scores are normal with a mean that gives a miss rate of 22%, except in one planted slice. Misses and false
alarms are both searched, so 80 tests are corrected for.
"""

import time

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks.support.command_line import create_parser
from oodscope.evaluation.statistics.slice_search import ErrorSample, SignificantSlice, search_slices

COLUMNS = ("camera", "site", "month", "operator")
VALUE_COUNT = 10
FALSE_ALARM_RATE = 0.05
BASE_MISS_RATE = 0.22
SLICE_MISS_RATES = (0.71, 0.6, 0.5, 0.45, 0.4, 0.35, 0.3)
IMAGE_COUNTS = (300, 1000, 3000)


def simulate_search(
    rng: np.random.Generator, image_count: int, slice_miss_rate: float
) -> tuple[list[SignificantSlice], tuple[int, str, int]]:
    """Search `image_count` OOD and as many ID images. Return the results, and the planted (sample, column, code)."""
    ood_codes = {column: rng.integers(VALUE_COUNT, size=image_count) for column in COLUMNS}
    id_codes = {column: rng.integers(VALUE_COUNT, size=image_count) for column in COLUMNS}
    planted_column = str(rng.choice(COLUMNS))
    planted_code = int(rng.integers(VALUE_COUNT))
    miss_rates = np.where(ood_codes[planted_column] == planted_code, slice_miss_rate, BASE_MISS_RATE)
    ood_scores = rng.normal(norm.isf(FALSE_ALARM_RATE) - norm.ppf(miss_rates))
    id_scores = rng.normal(size=image_count)
    threshold = np.quantile(id_scores, 1 - FALSE_ALARM_RATE, method="inverted_cdf")
    samples = [ErrorSample(ood_scores <= threshold, ood_codes), ErrorSample(id_scores > threshold, id_codes)]
    return search_slices(samples), (0, planted_column, planted_code)


def estimate_rates(image_count: int, slice_miss_rate: float, trial_count: int) -> tuple[float, float]:
    """Return the fractions of trials in which the planted slice is named first, and in which any slice is named."""
    rng = np.random.default_rng(0)
    first_count = 0
    any_count = 0
    for _ in range(trial_count):
        slices, planted_slice = simulate_search(rng, image_count, slice_miss_rate)
        if slices:
            any_count += 1
            first_count += (slices[0].sample_index, slices[0].column, slices[0].code) == planted_slice
    return first_count / trial_count, any_count / trial_count


def main() -> None:
    """Print the power at each effect size and sample size, the false positive rate, and the time for a large sample."""
    parser = create_parser(__doc__)
    parser.add_argument("trial_count", type=int, nargs="?", default=1000)
    trial_count: int = parser.parse_args().trial_count
    rows = []
    for image_count in IMAGE_COUNTS:
        _, false_positive_rate = estimate_rates(image_count, BASE_MISS_RATE, trial_count)
        row = {"OOD images": image_count, "no slice: any named": false_positive_rate}
        for miss_rate in SLICE_MISS_RATES:
            row[f"{miss_rate:.0%}: named first"], _ = estimate_rates(image_count, miss_rate, trial_count)
        rows.append(row)
    print(pd.DataFrame(rows).to_markdown(index=False))
    start_seconds = time.process_time()
    simulate_search(np.random.default_rng(0), 500_000, SLICE_MISS_RATES[0])
    print(f"\nSimulating and searching a million images took {time.process_time() - start_seconds:.2f} CPU seconds.")


if __name__ == "__main__":
    main()
