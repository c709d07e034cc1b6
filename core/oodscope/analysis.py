"""The analyses behind the dashboard's pages, as functions of a `Results` or a `Pool` that return DataFrames."""

from collections.abc import Sequence

import pandas as pd

from oodscope.api.results import Results
from oodscope.api.validation import check_name_list, check_ood_name, check_type
from oodscope.detectors import Detector
from oodscope.evaluation import metrics_table
from oodscope.evaluation.binning import BinnedColumn, bin_column
from oodscope.evaluation.disagreement import disagreement, find_exclusive_detections, rank_correlations
from oodscope.evaluation.image_analysis import Subject, deviations
from oodscope.evaluation.image_columns import bin_pool_column, get_pool_metadata, list_slice_columns
from oodscope.evaluation.per_class import class_metrics, mistaken_for
from oodscope.evaluation.prevalence import compute_low_prevalence_metrics, purity_by_share, rarity
from oodscope.evaluation.purity import compute_purity_by_set, purity_by_image
from oodscope.evaluation.risk_coverage import AccuracyThreshold, compute_risk_coverage, find_accuracy_threshold
from oodscope.evaluation.slices import find_worst_slices
from oodscope.evaluation.statistics.intervals import intervals, paired_test
from oodscope.evaluation.thresholds import at_threshold, compute_true_negative_rate, curves, histogram
from oodscope.experiment import Workspace
from oodscope.quality.data_check import DataCheck
from oodscope.quality.data_check import data_check as run_data_check

__all__ = [
    "AccuracyThreshold",
    "BinnedColumn",
    "Subject",
    "at_threshold",
    "bin_column",
    "bin_pool_column",
    "class_metrics",
    "compute_low_prevalence_metrics",
    "compute_risk_coverage",
    "compute_true_negative_rate",
    "curves",
    "data_check",
    "deviations",
    "disagreement",
    "find_accuracy_threshold",
    "find_exclusive_detections",
    "find_worst_slices",
    "get_pool_metadata",
    "histogram",
    "intervals",
    "k_sensitivity",
    "list_slice_columns",
    "metrics_by_seed",
    "mistaken_for",
    "paired_test",
    "purity",
    "purity_by_image",
    "purity_by_share",
    "rank_correlations",
    "rarity",
    "training_curves",
]


def data_check(results: Results) -> DataCheck:
    """Check the datasets for leakage, skipped files, and differences that a detector could use as a shortcut.

    Args:
        results: The result of `open_study`.

    Returns:
        The tables `sets`, `duplicates` and `skipped`, and one sentence per problem in `findings`.

    Raises:
        InvalidInputError: If `results` is not a `Results`.
    """
    return run_data_check(_get_workspace(results))


def k_sensitivity(
    results: Results, ood: str, model: str | None = None, detectors: Sequence[str | Detector] | None = None
) -> pd.DataFrame:
    """Evaluate the nearest-neighbour detectors at every number of neighbours K.

    Args:
        results: The result of `open_study`.
        ood: The name of an OOD set.
        model: The model's name. Default: the first model.
        detectors: Detectors or their labels. Those without a parameter `k` are skipped. Default: the study's.

    Returns:
        One row per `detector` and `k`. Each metric, such as `auroc`, is a mean over seeds, and has its standard
        deviation in `auroc_sd`. `uses_pool` marks the transductive detectors.

    Raises:
        InvalidInputError: If a name is unknown, or if `ood` is an audit set.
    """
    workspace = _get_workspace(results)
    check_ood_name(results.study, ood, allow_group=False)
    check_name_list(detectors, "detectors")
    return metrics_table.k_sensitivity(workspace, ood, model, detectors)


def metrics_by_seed(results: Results, model: str | None = None) -> pd.DataFrame:
    """Compute the metrics of each seed, which `Results.table` averages.

    Args:
        results: The result of `open_study`.
        model: The model's name. Default: every model.

    Returns:
        One row per `model`, `seed`, `detector`, and OOD set or group (`ood`). Precomputed scores that belong to no
        model appear once, with their file's name as the `model`.

    Raises:
        InvalidInputError: If the study has no such model, or no OOD set.
    """
    return metrics_table.metrics_by_seed(_get_workspace(results), model)


def purity(results: Results, model: str | None = None, seed: int | None = None) -> pd.DataFrame:
    """Compute the neighbour purity of each OOD set's pool at every number of neighbours K.

    Args:
        results: The result of `open_study`.
        model: The model's name. Default: the first model.
        seed: One of the model's seeds. Default: the first.

    Returns:
        One row per `ood` and `k`, with the mean percentage of OOD images among the K nearest pool neighbours of ID
        images (`id_ood`) and of OOD images (`ood_ood`).

    Raises:
        InvalidInputError: If the study has no such model or seed, or no OOD set.
    """
    return compute_purity_by_set(_get_workspace(results), model, seed)


def training_curves(results: Results) -> pd.DataFrame:
    """Read the training history so far, without training anything.

    Args:
        results: The result of `open_study`.

    Returns:
        One row per `model`, `seed` and finished `epoch`, with its `loss`, `accuracy` and `seconds`.

    Raises:
        InvalidInputError: If `results` is not a `Results`.
    """
    return metrics_table.training_curves(_get_workspace(results))


def _get_workspace(results: Results) -> Workspace:
    check_type(results, Results, "results", "Pass the result of open_study().")
    return results.workspace
