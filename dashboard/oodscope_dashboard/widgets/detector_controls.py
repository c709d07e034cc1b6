"""Controls that select a metric, detectors and their parameters. Each is bound to a URL query parameter."""

from typing import Any

import streamlit as st

from oodscope import Detector, InvalidInputError, NeighborDetector
from oodscope.api import (
    METRIC_TITLES,
    DetectorParameter,
    Pool,
    Run,
    compute_max_neighbor_count,
    copy_with_parameters,
    get_description,
    get_selectable_detectors,
    list_parameters,
    needs_ood_neighbors,
    rank_detectors,
)
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import get_detector_title, render_notice
from oodscope_dashboard.widgets.url_state import render_number_input, render_text_input, select_option, select_options

TRANSDUCTIVE_WARNING = (
    "Transductive: an image's score depends on the other images being scored, and degrades when OOD images are rare."
)
TRANSDUCTIVE_FOOTNOTE = (
    "†&nbsp;Transductive: uses the other images being scored, and may do much worse when OOD images are rare."
)
_NEIGHBOR_COUNT_PARAMETERS = ("k", "group")


def select_metric() -> str:
    """Display the metric selector, and return the selected metric's column name."""
    metrics_by_title = {title: metric for metric, title in METRIC_TITLES.items()}
    title = select_option("Metric", "metric", list(metrics_by_title), width=176)
    return metrics_by_title[title]


def select_detectors(
    context: PageContext, key: str, default_count: int = 4, only_with_k: bool = False
) -> list[Detector]:
    """Display a multiselect that defaults to the best `default_count` detectors, and return the supported selection.

    A detector that the model does not support stays selected, with a warning that gives the reason.
    """
    detector_type = NeighborDetector if only_with_k else Detector
    supported_detectors = {
        detector.label: detector for detector in rank_detectors(context.pool) if isinstance(detector, detector_type)
    }
    if not supported_detectors:
        requirement = "has a K" if only_with_k else "runs on this model"
        raise InvalidInputError(f"None of the study's detectors {requirement}.")
    study_labels = [detector.label for detector in context.study.detectors if isinstance(detector, detector_type)]
    options = _sort_by_title({*supported_detectors, *study_labels})
    default_labels = list(supported_detectors)[:default_count]
    selected_detectors = []
    with st.container():
        for label in select_options("Detectors", key, options, default_labels, get_detector_title):
            if label in supported_detectors:
                selected_detectors.append(supported_detectors[label])
            else:
                render_notice(_describe_unsupported_detector(context.run, label), "warning")
        if not selected_detectors:
            render_notice("Choose at least one detector that this model supports.")
            st.stop()
    return selected_detectors


def select_detector_label(pool: Pool, title: str, key: str, default: Detector | None = None) -> str:
    """Display a detector selector. It includes unsupported detectors, so that changing the model keeps the value."""
    labels = _sort_by_title({*get_selectable_detectors(pool.run), *pool.run.unsupported_detectors})
    default_detector = default or pool.run.default_detector
    return select_option(title, key, labels, default_detector.label, get_detector_title, width=200)


def get_supported_detector(pool: Pool, label: str) -> Detector:
    """Return the detector for a `label` from `select_detector_label`, or raise if the model does not support it.

    Render the page's other selectors first: after an error, Streamlit discards the values of unrendered widgets.
    """
    detectors = get_selectable_detectors(pool.run)
    if label not in detectors:
        reason = _describe_unsupported_detector(pool.run, label)
        raise InvalidInputError(f"{reason} Choose another detector or model.")
    return detectors[label]


def select_detector(pool: Pool, key: str = "detector", default: Detector | None = None) -> Detector:
    """Display a detector selector, and return the selected detector."""
    label = select_detector_label(pool, "Detector", key, default)
    return get_supported_detector(pool, label)


def select_detector_with_details(pool: Pool) -> Detector:
    """Display a detector selector and its "Details" popover, and return the detector with the entered parameters."""
    return render_detector_popover(pool, select_detector(pool), "detector")


def render_detector_popover(pool: Pool, detector: Detector, key: str) -> Detector:
    """Display `render_detector_settings` in a popover, and beside it the new label if a parameter was changed."""
    with st.popover("Details", key=f"{key}-details"):
        configured_detector = render_detector_settings(pool, detector, key)
    if configured_detector.label != detector.label:
        with st.container(width="content"):
            render_notice(configured_detector.label, "info")
    return configured_detector


def render_detector_settings(pool: Pool, detector: Detector, key: str) -> Detector:
    """Display the description, formula, paper and parameters of `detector`, and return it with the entered values."""
    render_notice(get_description(detector), "plain")
    if detector.formula:
        st.latex(detector.formula)
    if detector.paper:
        render_notice(f"From {detector.paper}.", "plain")
    parameters = list_parameters(detector)
    values = {}
    with st.container(horizontal=True):
        for parameter in parameters:
            parameter_key = f"{key}.{detector.label}.{parameter.name}"
            values[parameter.name] = _render_parameter_input(pool.run, detector, parameter, parameter_key)
    # An unchanged detector is not copied, so that a tuned one keeps the parameters selected for each seed.
    if any(values[parameter.name] != parameter.value for parameter in parameters):
        detector = copy_with_parameters(detector, values)
    if needs_ood_neighbors(detector):
        render_notice(TRANSDUCTIVE_WARNING, "warning")
    return detector


def _render_parameter_input(run: Run, detector: Detector, parameter: DetectorParameter, key: str) -> Any:
    """Display an input for `parameter` if it is a number or a list, and return its current value."""
    default = parameter.value
    if isinstance(default, list | tuple):
        text = render_text_input(parameter.name, key, str(default), width=200)
        return parameter.parse_value(text)
    value_type = type(default)
    if value_type not in (int, float):
        return default
    minimum = parameter.minimum
    maximum = parameter.maximum
    if parameter.name in _NEIGHBOR_COUNT_PARAMETERS:
        maximum = compute_max_neighbor_count(run, detector, parameter.name)
    return render_number_input(
        parameter.name,
        key,
        minimum=None if minimum is None else value_type(min(minimum, default)),
        maximum=None if maximum is None else value_type(max(maximum, default)),
        default=default,
        format="%g" if value_type is float else None,
        width=140,
        help="Averages the score over this many pool images." if parameter.name == "group" else None,
    )


def _sort_by_title(labels: set[str]) -> list[str]:
    return sorted(labels, key=lambda label: (get_detector_title(label).casefold(), label))


def _describe_unsupported_detector(run: Run, label: str) -> str:
    title = get_detector_title(label)
    return f'Detector "{title}" cannot run on model "{run.name}". {run.unsupported_detectors[label]}'
