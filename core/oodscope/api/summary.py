"""A study's summary as text and as HTML. Neither trains, embeds or scores, since notebooks display them unasked."""

from dataclasses import dataclass

import pandas as pd
from jinja2 import Environment, PackageLoader

from oodscope.display.formats import format_count
from oodscope.experiment import Workspace
from oodscope.experiment.plan import Plan
from oodscope.runtime.logs import replace_control_characters

MAX_LISTED_NAME_COUNT = 8
MAX_TABLE_DETECTOR_COUNT = 10


@dataclass(frozen=True)
class AurocTable:
    """One model's AUROCs, with one row per detector and one column per OOD set, best first."""

    model_name: str
    aurocs: pd.DataFrame
    omitted_count: int


def has_cached_metrics(workspace: Workspace) -> bool:
    """Return whether `workspace` has OOD sets, and every run's scores on them are cached."""
    jobs = []
    for run in workspace.list_runs():
        jobs += [*run.jobs, *workspace.build_scoring_jobs(run, "ood")]
    return bool(workspace.list_pool_names("ood")) and not Plan(jobs).jobs


def render_text_summary(workspace: Workspace) -> str:
    """Return the study's name, and one line each for its sets, models and detectors."""
    set_descriptions = [
        f"{name} ({format_count(len(image_set), 'image')})" for name, image_set in workspace.input_sets.items()
    ]
    lines = [
        f'<oodscope.Results "{workspace.study.name}"',
        f"  sets: {_join_names(set_descriptions)}",
        f"  models: {_join_names(list(workspace.models))}",
        f"  detectors: {_join_names(_list_detector_labels(workspace))}>",
    ]
    return replace_control_characters("\n".join(lines))


def render_html_summary(workspace: Workspace, metrics: pd.DataFrame | None, warnings: list[str]) -> str:
    """Return an HTML fragment with the study's sets, models and detectors, `warnings`, and the AUROCs in `metrics`."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    return environment.get_template("summary.html").render(
        name=workspace.study.name,
        sets=workspace.input_sets,
        models=_join_names(list(workspace.models)),
        detectors=_join_names(_list_detector_labels(workspace)),
        has_ood_sets=bool(workspace.list_pool_names("ood")),
        has_audit_sets=bool(workspace.list_pool_names("audit")),
        tables=[] if metrics is None else _build_auroc_tables(metrics),
        has_transductive_detectors=metrics is not None and metrics["uses_pool"].any(),
        warnings=warnings,
    )


def _list_detector_labels(workspace: Workspace) -> list[str]:
    return [detector.label for detector in workspace.study.detectors]


def _join_names(names: list[str]) -> str:
    text = ", ".join(names[:MAX_LISTED_NAME_COUNT])
    omitted_count = len(names) - MAX_LISTED_NAME_COUNT
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _build_auroc_tables(metrics: pd.DataFrame) -> list[AurocTable]:
    set_rows = metrics[~metrics["is_group"]]
    labels = set_rows["detector"].mask(set_rows["uses_pool"], set_rows["detector"] + " †")
    tables = []
    for model_name, rows in set_rows.assign(detector=labels).groupby("model", sort=False):
        aurocs = rows.pivot_table("auroc", index="detector", columns="ood", sort=False)
        ranked_labels = aurocs.mean(axis=1).sort_values(ascending=False, kind="stable").index
        best_aurocs = aurocs.loc[ranked_labels[:MAX_TABLE_DETECTOR_COUNT]]
        tables.append(AurocTable(str(model_name), best_aurocs, len(aurocs) - len(best_aurocs)))
    return tables
