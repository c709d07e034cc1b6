"""Choosing detectors and their parameters, and comparing their metrics."""

from oodscope.api.results import Results
from oodscope.api.validation import check_ood_name
from oodscope.detectors import Detector, NeighborDetector
from oodscope.display.formats import TableFormat
from oodscope.evaluation.metrics_table import get_wilcoxon_skip_reason
from oodscope.evaluation.reporting.long_table import render_metrics_table, sort_by_metric
from oodscope.evaluation.statistics.intervals import DetectorComparison
from oodscope.experiment import Run
from oodscope.numerics.metrics import METRIC_NAMES


def get_selectable_detectors(run: Run) -> dict[str, Detector]:
    """Collect the default detectors, and those of the study's detectors that a run supports.

    Args:
        run: The result of `Results.model_run`.

    Returns:
        The detectors by label.
    """
    defaults = (run.default_detector, run.default_audit_detector)
    return {detector.label: detector for detector in defaults} | run.detectors


def compute_max_neighbor_count(run: Run, detector: Detector, parameter_name: str) -> int:
    """Compute the largest neighbour count that every pool allows, and that needs no new neighbour search.

    Args:
        run: The result of `Results.model_run`.
        detector: The detector whose parameter is being set.
        parameter_name: `"k"` or `"group"`.

    Returns:
        The parameter's upper bound.
    """
    min_pool_size = len(run.sets["id"]) + min(len(run.sets[name]) for name in run.pool_names)
    if parameter_name == "k" and isinstance(detector, NeighborDetector):
        return min(run.max_k, detector.get_max_k(len(run.sets["train"]), min_pool_size))
    return min(run.max_k, min_pool_size)


def compute_mean_metrics(results: Results, detector: Detector, ood: str, model: str | None = None) -> dict[str, float]:
    """Evaluate one detector, which need not be in the study, as means over seeds.

    Args:
        results: The study.
        detector: The detector.
        ood: The name of an OOD set.
        model: The model's name. Default: the first model.

    Returns:
        Each metric's value by its name, such as `"auroc"`.

    Raises:
        InvalidInputError: If a name is unknown, or if `ood` is an audit set.
    """
    check_ood_name(results.study, ood, allow_group=False)
    seed_pools = results.workspace.prepare_seed_pools(ood, model)
    (values,) = DetectorComparison(seed_pools, [detector]).metric_values
    return dict(zip(METRIC_NAMES, values, strict=True))


def render_ranking(results: Results, model: str, metric: str, table_format: TableFormat, warning: str = "") -> str:
    """Format one model's table: sorted by `metric` or, if the study has groups, as the paper layout of `metric`.

    Args:
        results: The study.
        model: The model's name.
        metric: The metric's name.
        table_format: The output format. CSV always has the long layout.
        warning: Text to add as a footnote or, in CSV, as a last column.

    Returns:
        The formatted table.

    Raises:
        InvalidInputError: If the study has no such model, or no OOD set.
    """
    if results.study.groups and table_format != "csv":
        return results.formatted_table(table_format, model, layout="paper", metrics=[metric], warning=warning)
    table = sort_by_metric(results.table(model), metric)
    footnotes = []
    if len(results.list_seeds(model)) > 1:
        footnotes.append(get_wilcoxon_skip_reason(results.models[model]) or "")
    return render_metrics_table(table, table_format, warning, footnotes)
