"""Does rejecting the highest-scoring images protect the classifier? An accepted OOD image counts as an error."""

from dataclasses import asdict

import pandas as pd
import streamlit as st

from oodscope import analysis
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import create_control_row, render_notice
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE, select_detectors
from oodscope_dashboard.widgets.tables import render_downloadable_table
from oodscope_dashboard.widgets.url_state import render_number_input

TITLE = "Risk–coverage"


def render(context: PageContext) -> None:
    """Display the selected detectors' risk–coverage curves, and the thresholds that reach a target accuracy."""
    pool = context.require_ood_pool()
    answer_slot = st.container()
    chart_column, control_column = st.columns(2)
    with control_column:
        detectors = select_detectors(context, "curves")
        with create_control_row():
            target_percent = render_number_input("Target accuracy (%)", "accuracy", 1.0, 100.0, 95.0, step=1.0)
            pool_percent = round(100 * len(pool.target_set) / len(pool), 2)
            ood_percent = render_number_input(
                "OOD rate in your data (%)", "deployed-ood-rate", 0.0, 99.99, min(pool_percent, 99.99), step=1.0
            )
    curves = [analysis.compute_risk_coverage(pool, detector, ood_percent / 100) for detector in detectors]
    thresholds = _build_threshold_table(curves, target_percent / 100)

    with answer_slot:
        render_notice(_describe_best_threshold(context, thresholds, target_percent))
    with chart_column:
        all_curves = context.add_detector_titles(pd.concat(curves))
        render_chart(figures.plot_risk_coverage(all_curves, target_percent / 100), "risk-coverage")
    with control_column:
        render_downloadable_table(
            thresholds,
            "accuracy-thresholds",
            target_accuracy=target_percent / 100,
            ood_rate=ood_percent / 100,
            ood=pool.name,
            model=context.model_name,
            seed=context.run.seed,
        )
        footnote = TRANSDUCTIVE_FOOTNOTE if all_curves["uses_pool"].any() else ""
        st.caption(f"Each threshold is selected on these images, so its accuracy on new ones may be lower. {footnote}")


def _build_threshold_table(curves: list[pd.DataFrame], target_accuracy: float) -> pd.DataFrame:
    """Return a row for each of `curves`, by decreasing coverage. It is NaN if no threshold reaches the target."""
    value_columns = ["threshold", "coverage", "id_coverage", "ood_coverage", "accuracy"]
    rows = []
    for curve in curves:
        point = analysis.find_accuracy_threshold(curve, target_accuracy)
        values = asdict(point) if point else {}
        rows.append({"detector": curve["detector"].iloc[0], **values})
    table = pd.DataFrame(rows, columns=["detector", *value_columns]).astype(dict.fromkeys(value_columns, float))
    table = table.rename(columns={"accuracy": "accepted_accuracy"})
    return table.sort_values("coverage", ascending=False, kind="stable")


def _describe_best_threshold(context: PageContext, thresholds: pd.DataFrame, target_percent: float) -> str:
    best = thresholds.iloc[0]
    if pd.isna(best["threshold"]):
        return f"No threshold of these detectors makes the classifier {target_percent:g}% accurate."
    return (
        f"With {context.format_detector(best['detector'])} at the threshold {best['threshold']:.4g}, the classifier is "
        f"{best['accepted_accuracy']:.1%} accurate on the {best['coverage']:.0%} of images that it accepts: "
        f"{best['id_coverage']:.0%} of ID images and {best['ood_coverage']:.0%} of OOD images."
    )
