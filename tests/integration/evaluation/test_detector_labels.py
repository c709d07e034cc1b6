"""A detector's label parses back to the detector, and figures distinguish each detector from the others."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodscope import Detector, OodscopeError, analysis, built_in, open_study
from oodscope.config.schema import read_study
from oodscope.detectors.grid import list_candidates
from oodscope.detectors.parameters import copy_with_parameters, list_parameters
from oodscope.display.formats import format_distance, format_p_value, render_table
from oodscope_dashboard import figures
from oodscope_dashboard.figures.style import assign_detector_line_styles
from support.factories import write_study


@dataclass(frozen=True)
class ListParameterDetector(Detector):
    name = "Custom (a, b)"
    layers: tuple[str, ...] = ("early",)
    weights: list[float] | None = None
    note: str = ""

    def score(self, reference, outputs):
        return outputs.features[:, 0]


def test_label_with_parentheses_or_list_round_trips(tmp_path):
    use = 'use = [{ name = "Ours", scores = "a.csv" }, { name = "Ours (v2)", scores = "b.csv" }]'
    study_path = write_study(tmp_path, 'train = "train"', f"[detectors]\n{use}")
    study = read_study(study_path).copy_with_detectors([ListParameterDetector()])
    detectors = [copy_with_parameters(detector, {"group": 5}) for detector in study.detectors]
    detectors.append(ListParameterDetector(("a", "b"), [0.5, 2.0], "[x, y]", group=3))
    assert [study.parse_detector_label(detector.label) for detector in detectors] == detectors
    with pytest.raises(OodscopeError, match='no parameter "layer"'):
        study.parse_detector_label("Custom (a, b)(group=2, layer=3)")


def test_grid_accepts_list_values_and_drops_duplicates():
    detector = ListParameterDetector().with_grid({"weights": [[1, 2], [3], [1, 2]]})
    assert [candidate.weights for candidate in list_candidates(detector)] == [[1, 2], [3]]


@pytest.mark.parametrize("detector_class", built_in().values())
def test_parameter_bounds_are_inclusive(detector_class):
    for parameter in list_parameters(detector_class()):
        for bound in {parameter.minimum, parameter.maximum} - {None}:
            detector = copy_with_parameters(detector_class(), {parameter.name: bound})
            assert getattr(detector, parameter.name) == bound


@given(st.lists(st.text(min_size=1), max_size=60))
def test_line_styles_are_unique_and_color_depends_only_on_label(custom_labels):
    styles = assign_detector_line_styles([*built_in(), *custom_labels])
    assert len({(style["color"], style["dash"]) for style in styles.values()}) == len(styles)
    for label, style in styles.items():
        assert assign_detector_line_styles([label])[label]["color"] == style["color"]


@pytest.mark.parametrize(("class_count", "first_entry"), [(10, "000"), (100, "000"), (300, "000 and 2 more")])
def test_image_map_legend_has_unique_color_per_entry(class_count, first_entry):
    labels = [f"{index:03}" for index in range(class_count)]
    images = pd.DataFrame({"set": "id", "row": range(class_count), "label": labels})
    figure = figures.image_map(images, np.zeros((class_count, 2)), "class")
    assert figure.layout.showlegend is True
    assert figure.data[0].name == first_entry
    assert len(figure.data) == min(class_count, 120)
    assert len({trace.marker.color for trace in figure.data}) == len(figure.data)
    assert sum(len(trace.x) for trace in figure.data) == class_count


def test_legends_mark_transductive_detectors(outputs_study):
    results = open_study(outputs_study)
    pool = results.pool("far")
    detectors = ["knn-distance", "typicality"]
    curves = analysis.curves(pool, detectors)
    for figure in (
        figures.roc(curves),
        figures.precision_recall(curves),
        figures.rarity(analysis.rarity(pool, detectors, [0.5])),
        figures.k_sensitivity(analysis.k_sensitivity(results, "far", detectors=detectors)),
    ):
        legend_entries = [trace.name for trace in figure.data if trace.name]
        assert legend_entries[:2] == ["knn-distance", "typicality †"]


def test_format_distance_rounds_without_scientific_notation():
    distances = [1.67e-14, -2e-8, 0.0000412, np.float32(0.12345), 1.0]
    assert [format_distance(distance) for distance in distances] == ["0", "0", "0.000041", "0.123", "1"]


def test_format_p_value_gives_upper_bound_for_small_values():
    assert [format_p_value(p_value) for p_value in (0, 0.0004, 0.0312)] == ["< 0.001", "< 0.001", "0.031"]


def test_render_table_leaves_missing_values_blank():
    table = pd.DataFrame({"model": ["m"], "accuracy": [None], "seed": pd.array([None], "Int64")})
    assert render_table(table, "text").splitlines()[-1].strip() == "m"
