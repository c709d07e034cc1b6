"""Measure the quality of the default audit on real photos, against other libraries' detectors.

Each dataset has one subdirectory per class. Photos of held-out classes are the outliers, and are mixed with ID photos
into audit sets. All sampling is seeded.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.quality.baseline_detectors import compute_baseline_scores
from benchmarks.support.command_line import create_parser
from benchmarks.support.photo_splits import (
    FALSE_POSITIVE_RATE,
    PhotoSplit,
    compute_outlier_count,
    create_split,
    shuffle_paths,
    write_near_duplicates,
)
from oodscope import Outputs, p_values
from oodscope.detectors import scoring
from oodscope.experiment import Run
from oodscope.review.queue import build_review_queue
from oodscope.review.summary import get_ranked_identities
from oodscope.review.verdicts import Verdict
from oodscope.runtime.lazy_array import Array

PREVALENCES = (0.002, 0.01, 0.04, 0.08, 0.15, 0.2)
# The prevalences at which the libraries are compared.
COMPARISON_PREVALENCES = (0.04, 0.15)
OODSCOPE_DETECTORS = ("fused-pool", "fused", "knn-combined")
DRAW_COUNT = 10
REVIEW_PREVALENCE = 0.08
REVIEW_DRAW_COUNT = 5

Row = dict[str, Any]


def compute_audit_metrics(scores: Array, id_count: int, inlier_count: int) -> Row:
    """Return the metrics of one audit. `scores` has the `id` set first, then the inliers, then the outliers."""
    id_scores, audit_scores = np.split(scores, [id_count])
    is_outlier = np.arange(len(audit_scores)) >= inlier_count
    is_flagged = p_values(audit_scores, id_scores) <= FALSE_POSITIVE_RATE
    return {
        "AUROC": roc_auc_score(is_outlier, audit_scores),
        "AP": average_precision_score(is_outlier, audit_scores),
        "recall": is_flagged[is_outlier].mean(),
        "false positive rate": is_flagged[~is_outlier].mean(),
    }


def join_set_outputs(run: Run, set_names: tuple[str, ...]) -> Outputs:
    """Concatenate the outputs of `run` on the sets in `set_names`."""
    parts = [(run.get_outputs(run.sets[set_name]), slice(None)) for set_name in set_names]
    return Outputs.join(*parts)


def measure_detection(split: PhotoSplit) -> Iterator[Row]:
    """Yield the metrics for each outlier source, prevalence, draw and detector."""
    rng = np.random.default_rng(0)
    run = split.results.model_run("default")
    frozen_run = split.results.model_run("frozen")
    # The first OOD set holds the inliers.
    inlier_set_name, *outlier_set_names = split.results.list_pool_names("ood")
    for outlier_set_name in outlier_set_names:
        set_names = ("id", inlier_set_name, outlier_set_name)
        id_count, inlier_count, candidate_count = (len(run.sets[set_name]) for set_name in set_names)
        first_outlier_row = id_count + inlier_count
        outputs = join_set_outputs(run, set_names)
        baseline_scores = compute_baseline_scores(frozen_run.reference.train, join_set_outputs(frozen_run, set_names))
        for prevalence in PREVALENCES * DRAW_COUNT:
            outlier_indices = rng.permutation(candidate_count)[: compute_outlier_count(prevalence, inlier_count)]
            rows = np.r_[:first_outlier_row, first_outlier_row + outlier_indices]
            pool = Outputs.join((outputs, rows))
            scores_by_detector = {
                name: scoring.compute_scores(run.get_detector(name), run.reference, pool) for name in OODSCOPE_DETECTORS
            }
            scores_by_detector |= {name: scores[rows] for name, scores in baseline_scores.items()}
            for name, scores in scores_by_detector.items():
                metrics = compute_audit_metrics(scores, id_count, inlier_count)
                yield {"source": outlier_set_name, "prevalence": prevalence, "detector": name, **metrics}


def measure_false_positives(split: PhotoSplit) -> Iterator[Row]:
    """Yield the flagged fraction of audit sets without outliers, for each detector."""
    audit_sets = {
        "distinct inliers": split.write_audit_set("distinct-inliers", split.inlier_paths),
        "six near duplicates per inlier": write_near_duplicates(split),
    }
    for title, path in audit_sets.items():
        for name in OODSCOPE_DETECTORS:
            ranking = split.results.flag(path, detector=name).ranking
            yield {"audit set": title, "detector": name, "flagged": ranking["flagged"].mean()}


def measure_review_recall(split: PhotoSplit) -> Iterator[Row]:
    """Yield the recall of an error-free reviewer who inspects twice as many images as there are outliers."""
    rng = np.random.default_rng(0)
    inlier_count = len(split.inlier_paths)
    outlier_count = compute_outlier_count(REVIEW_PREVALENCE, inlier_count)
    inspection_count = 2 * outlier_count
    for draw_index in range(REVIEW_DRAW_COUNT):
        outlier_paths = shuffle_paths(split.held_out_paths, rng)[:outlier_count]
        path = split.write_audit_set(f"review-{draw_index}", [*split.inlier_paths, *outlier_paths])
        audit = split.results.flag(path)
        is_outlier = audit.ranking["row"].to_numpy() >= inlier_count

        verdicts: dict[str, Verdict] = {}
        reviewed_ranks: list[int] = []
        for _ in range(inspection_count):
            queue = build_review_queue(audit, verdicts)
            next_rank = next(rank for rank in queue.ordered_ranks if rank not in reviewed_ranks)
            reviewed_ranks.append(next_rank)
            image_id = get_ranked_identities(audit)[next_rank]
            verdicts[image_id] = Verdict("ood" if is_outlier[next_rank] else "id", "")

        knn_ranking = split.results.flag(path, detector="knn-combined").ranking
        is_outlier_by_order = {
            "review queue": is_outlier[reviewed_ranks],
            "fused-pool": is_outlier,
            "knn-combined": knn_ranking["row"].to_numpy() >= inlier_count,
        }
        for order, is_outlier_in_order in is_outlier_by_order.items():
            yield {"order": order, "recall": is_outlier_in_order[:inspection_count].sum() / outlier_count}


def select_best_detectors(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of each library's best detector per dataset. Selecting on the test data favours the baselines."""
    table = table.assign(library=table["detector"].str.partition(":")[0])
    key_columns = ["dataset", "library", "detector"]
    quality = table.groupby(key_columns)[["AUROC", "AP"]].mean().sum(axis=1)
    best_keys = quality.groupby(["dataset", "library"]).idxmax().tolist()
    return table[pd.MultiIndex.from_frame(table[key_columns]).isin(best_keys)]


def print_pivot_table(title: str, table: pd.DataFrame, values: str, index: str, columns: str) -> None:
    """Print `title`, and a pivot table of `table` with a last row of column means."""
    pivoted = table.pivot_table(values, index, columns, sort=False)
    with_means = pd.concat([pivoted, pivoted.mean().to_frame("mean").T])
    print(f"\n{title}\n\n{with_means.round(3).to_markdown()}")


def print_report(detection: pd.DataFrame, false_positives: pd.DataFrame, review: pd.DataFrame) -> None:
    """Print the summary tables of the three experiments."""
    for source, table in detection.groupby("source", sort=False):
        best = select_best_detectors(table[table["prevalence"].isin(COMPARISON_PREVALENCES)])
        for metric in ("AUROC", "AP", "recall", "false positive rate"):
            print_pivot_table(f"{source} outliers at 4% and 15%: {metric}", best, metric, "dataset", "library")
        best_baselines = best[~best["detector"].isin(OODSCOPE_DETECTORS)]
        baseline_names = best_baselines.groupby("dataset")["detector"].unique().map(", ".join)
        print(f"\n{baseline_names.to_markdown()}")
        oodscope_rows = table[table["detector"].isin(OODSCOPE_DETECTORS)]
        for metric in ("AUROC", "AP"):
            title = f"{source} outliers by prevalence: {metric}"
            print_pivot_table(title, oodscope_rows, metric, "prevalence", "detector")
    for audit_set, table in false_positives.groupby("audit set"):
        title = f"Flagged at {FALSE_POSITIVE_RATE:.0%}: {audit_set}"
        print_pivot_table(title, table, "flagged", "dataset", "detector")
    print_pivot_table("Recall of a reviewer", review, "recall", "dataset", "order")


def main() -> None:
    """Run the three experiments on each split of each dataset, and print the report."""
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, help="keep the studies, their cache and the raw metrics in this directory")
    parser.add_argument("--choices", type=int, default=5, help="the number of random choices of held-out classes")
    options = parser.parse_args()
    datasets: list[Path] = options.datasets

    experiments = {
        "detection": measure_detection,
        "false_positives": measure_false_positives,
        "review": measure_review_recall,
    }
    rows: dict[str, list[Row]] = {name: [] for name in experiments}
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory: Path = options.work or Path(temporary_directory)
        for dataset in datasets:
            other_datasets = [other for other in datasets if other != dataset]
            for seed in range(options.choices):
                split = create_split(dataset, other_datasets, seed, work_directory)
                for name, run_experiment in experiments.items():
                    rows[name] += [{"dataset": dataset.name, "seed": seed, **row} for row in run_experiment(split)]
        tables = {name: pd.DataFrame(rows[name]) for name in experiments}
        for name, table in tables.items():
            table.to_csv(work_directory / f"{name}.csv", index=False)
    print_report(tables["detection"], tables["false_positives"], tables["review"])


if __name__ == "__main__":
    main()
