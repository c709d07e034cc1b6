"""Which detector best separates out-of-distribution (OOD) images from in-distribution (ID) images?"""

from functools import partial

import pandas as pd
import streamlit as st

from oodscope import analysis
from oodscope.api import METRIC_TITLES, get_wilcoxon_skip_reason, render_ranking, summarize_metrics_table
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice, render_result_warning
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE, select_metric
from oodscope_dashboard.widgets.metric_table import rank_by_mean, render_metric_table
from oodscope_dashboard.widgets.tables import render_downloadable_table, render_table_downloads
from oodscope_dashboard.widgets.url_state import render_toggle

TITLE = "Overview"
_TOP_INDUCTIVE_COUNT = 5
_TOP_TRANSDUCTIVE_COUNT = 1
# Up to this many OOD sets, the table is narrow enough to be displayed beside the confidence intervals.
_MAX_SETS_IN_NARROW_TABLE = 4
_METRIC_MEANINGS = {
    "auroc": "the probability that an OOD image scores higher than an ID image. 1 is perfect, and 0.5 is chance",
    "aupr": "the average fraction of flagged images that are OOD. 1 is perfect",
    "fpr95": "the fraction of ID images that are flagged when 95% of OOD images are. 0 is perfect",
    "fpr95_id_positive": "the fraction of OOD images that pass when 95% of ID images do. 0 is perfect",
}


def render(context: PageContext) -> None:
    """Name the best detector, and display the metrics and confidence intervals of the best few, or of all."""
    results = context.results
    metrics = context.add_detector_titles(results.table(context.model_name))
    is_narrow = metrics["ood"].nunique() <= _MAX_SETS_IN_NARROW_TABLE
    answer_slot = st.container()
    table_slot, interval_slot = st.columns(2, gap="medium") if is_narrow else (st.container(), st.container())
    with context.header_controls:
        metric = select_metric()
    ranking = rank_by_mean(metrics, metric)
    with answer_slot:
        render_notice(summarize_metrics_table(metrics.assign(detector=metrics["title"]), metric), "answer")
    with table_slot:
        top_detectors = _select_top_rows(ranking)
        with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
            with st.container(width="content"):
                render_notice(f"{METRIC_TITLES[metric]} on each OOD set", "heading")
            has_more = len(top_detectors) < len(ranking)
            shows_all = has_more and render_toggle(f"Show all {len(ranking)} detectors", "all", False)
        _render_table(context, metrics, metric, ranking if shows_all else top_detectors)
        render_table_downloads("metrics", partial(render_ranking, results, context.model_name, metric))
    with interval_slot, st.spinner("Resampling", show_time=True):
        _render_intervals(context, metric, shows_all)
    if interval_slot.button("See where the best detector fails", type="tertiary", icon=":material/arrow_forward:"):
        estimate_parameters = {"estimate": "true"} if context.snapshot.estimate_warning else {}
        context.switch_page("explorer", detector=ranking["detector"].iloc[0], **estimate_parameters)
    with st.spinner("Resampling", show_time=True):
        for sentence in results.describe_group_leaders(context.model_name, metric):
            render_notice(sentence, "plain")
    _render_details(context, metrics)
    for finding in analysis.data_check(results).findings:
        render_result_warning(finding)


def _select_top_rows(ranking: pd.DataFrame) -> pd.DataFrame:
    """Return the first inductive and the first transductive detectors of `ranking`."""
    inductive_rows = ranking[~ranking["uses_pool"]].head(_TOP_INDUCTIVE_COUNT)
    transductive_count = _TOP_INDUCTIVE_COUNT + _TOP_TRANSDUCTIVE_COUNT - len(inductive_rows)
    transductive_rows = ranking[ranking["uses_pool"]].head(transductive_count)
    return pd.concat([inductive_rows, transductive_rows])


def _render_table(context: PageContext, metrics: pd.DataFrame, metric: str, detectors: pd.DataFrame) -> None:
    render_metric_table(metrics, metric, detectors)
    notes = [f"{METRIC_TITLES[metric]} is {_METRIC_MEANINGS[metric]}."]
    if detectors["uses_pool"].any():
        notes.append(TRANSDUCTIVE_FOOTNOTE)
    if context.seed_count > 1:
        notes.append("Values are means over seeds.")
        notes.append(get_wilcoxon_skip_reason(context.run.model) or r"\* beats every other by a Wilcoxon test.")
    st.caption(" ".join(notes))


def _render_intervals(context: PageContext, metric: str, shows_all: bool) -> None:
    results = context.results
    ood_name = context.pool.name if context.pool.has_ood_labels else results.list_pool_names("ood")[0]
    ranking = context.add_detector_titles(results.intervals(ood_name, context.model_name, metric))
    low_prevalence_metrics = results.compute_low_prevalence_metrics(ood_name, context.model_name)
    displayed_rows = ranking if shows_all else _select_top_rows(ranking)
    render_notice(f"95% confidence intervals on {ood_name}", "heading")
    render_chart(figures.intervals(displayed_rows, metric, low_prevalence_metrics), "intervals")
    has_transductive = displayed_rows["uses_pool"].any()
    prevalence_note = (
        " In parentheses is the value when only that fraction of the pool is OOD." if has_transductive else ""
    )
    st.caption(
        f"◆ marks the best detector and those that are statistically tied with it: {ranking['tied_with_best'].sum()} "
        f"of {len(ranking)}, by paired tests with Holm's correction.{prevalence_note}"
    )


def _render_details(context: PageContext, metrics: pd.DataFrame) -> None:
    """Display expanders with the tuned parameters, the full metrics table and the unsupported detectors."""
    tuned_rows = metrics[metrics["chosen"] != ""].drop_duplicates("detector")
    if len(tuned_rows):
        with st.expander("Parameters chosen on the tuning sets, seed by seed"):
            render_downloadable_table(tuned_rows[["detector", "chosen"]], "chosen", model=context.model_name)
    with st.expander("All metrics, with standard deviations over seeds"):
        render_downloadable_table(metrics.dropna(axis=1, how="all"), "all-metrics")
    unsupported_detectors = context.run.unsupported_detectors
    if unsupported_detectors:
        with st.expander(f"Unsupported detectors ({len(unsupported_detectors)})"):
            for label, reason in unsupported_detectors.items():
                render_notice(f"{context.format_detector(label)}: {reason}", "plain")
