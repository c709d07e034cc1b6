"""Compare the recall that an audit expects, from the training set alone, with its recall on truly unseen classes.

Each dataset has one subdirectory per class. A trial removes a third of the classes from the study, and mixes all their
photos into audit sets of ID photos, a few at a time. All sampling is seeded.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.support.command_line import create_parser
from benchmarks.support.photo_splits import FALSE_POSITIVE_RATE, PhotoSplit, compute_outlier_count, create_split
from oodscope import Outputs, p_values
from oodscope.detectors import scoring
from oodscope.runtime.lazy_array import Array

PREVALENCE = 0.1
# The default detector reads the frozen backbone, so the head is not trained.
MODEL_TABLES = '[models.default]\nfit = "probe"\nmax_steps = 1'


def flag_unseen_photos(split: PhotoSplit) -> Array:
    """Return whether the default audit flags each photo of the unseen classes."""
    run = split.results.model_run()
    id_outputs, inlier_outputs, outlier_outputs = (
        run.get_outputs(run.sets[name]) for name in ("id", "inliers", "held-out")
    )
    outlier_count = compute_outlier_count(PREVALENCE, len(inlier_outputs))
    flags = []
    for start in range(0, len(outlier_outputs), outlier_count):
        rows = np.arange(len(outlier_outputs))[start : start + outlier_count]
        pool = Outputs.join((id_outputs, slice(None)), (inlier_outputs, slice(None)), (outlier_outputs, rows))
        scores = scoring.compute_scores(run.default_audit_detector, run.reference, pool)
        flags.append(p_values(scores[-len(rows) :], scores[: len(id_outputs)]) <= FALSE_POSITIVE_RATE)
    return np.concatenate(flags)


def run_trial(split: PhotoSplit) -> dict[str, Any]:
    """Return the expectation of `split`, its actual recall, and how well the interval covers that recall."""
    audit = split.results.flag(sets=["inliers"])
    start_seconds = time.process_time()
    expectation = split.results.estimate_recall(audit)
    cpu_seconds = time.process_time() - start_seconds
    is_flagged = pd.Series(flag_unseen_photos(split))
    class_recalls = is_flagged.groupby(split.results.sets["held-out"].labels).mean()
    low, high = expectation.recall_low, expectation.recall_high
    if low is None or high is None:
        raise SystemExit(expectation.sentence)
    return {
        "estimate": expectation.recall,
        "low": low,
        "high": high,
        "recall": is_flagged.mean(),
        "covered": low <= is_flagged.mean() <= high,
        "classes covered": class_recalls.between(low, high).mean(),
        "CPU seconds": cpu_seconds,
    }


def print_report(trials: pd.DataFrame) -> None:
    """Print the means by dataset, and the rank correlations of the estimates with the actual recalls."""
    by_dataset = trials.drop(columns="seed").groupby("dataset", sort=False).mean()
    with_means = pd.concat([by_dataset, by_dataset.mean().to_frame("mean").T])
    print(with_means.round(2).to_markdown())
    for unit, table in {"datasets": by_dataset, "trials": trials}.items():
        correlation = table["estimate"].corr(table["recall"], method="spearman")
        print(f"Spearman's correlation over {len(table)} {unit}: {correlation:.2f}")


def main() -> None:
    """Run the trials of each dataset, and print the report."""
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, help="keep the studies, their cache and the raw metrics in this directory")
    parser.add_argument("--choices", type=int, default=8, help="the number of random choices of unseen classes")
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory: Path = options.work or Path(temporary_directory)
        for dataset in options.datasets:
            for seed in range(options.choices):
                split = create_split(dataset, [], seed, work_directory, MODEL_TABLES)
                rows.append({"dataset": dataset.name, "seed": seed, **run_trial(split)})
                pd.DataFrame(rows).to_csv(work_directory / "expected_recall.csv", index=False)
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
