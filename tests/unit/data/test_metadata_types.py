"""The types of metadata columns, and their bins."""

import datetime

import numpy as np
import pandas as pd
import pytest

from oodscope.analysis import bin_column
from oodscope.data.metadata import build_metadata_frame, concatenate_metadata
from oodscope.data.text import UntypedCells


def convert_column(values):
    return build_metadata_frame({"column": values}, len(values))["column"]


def to_list(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize(
    ("cells", "expected_dtype", "expected_values"),
    [
        (["3", "", "-1", "NA"], "Int64", [3, None, -1, None]),
        (["0.5", "2", "n/a", "1e-3"], "float64", [0.5, 2, None, 0.001]),
        (["0,5", "1,250"], "float64", [0.5, 1.25]),
        (["TRUE", "false", ""], "boolean", [True, False, None]),
        (["2024-03-01", ""], "datetime64[us]", [datetime.datetime(2024, 3, 1), None]),
        (["2024-03-01T01:00:00+02:00"], "datetime64[us]", [datetime.datetime(2024, 2, 29, 23)]),
        (["2024:03:01 10:20:30"], "datetime64[us]", [datetime.datetime(2024, 3, 1, 10, 20, 30)]),
        (["1.2.2024", "13.2.2024"], "datetime64[us]", [datetime.datetime(2024, 2, 1), datetime.datetime(2024, 2, 13)]),
        (["1/2/2024", "1/13/2024"], "datetime64[us]", [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 13)]),
        (
            ["14 Mar 2024", "May 2, 2024"],
            "datetime64[us]",
            [datetime.datetime(2024, 3, 14), datetime.datetime(2024, 5, 2)],
        ),
        (["1.200", "3.000", "#DIV/0!"], "float64", [1.2, 3, None]),
        (["DE", "NA", ""], "str", ["DE", "NA", None]),
    ],
)
def test_csv_cells_are_parsed(cells, expected_dtype, expected_values):
    column = convert_column(UntypedCells(cells))
    assert column.dtype == expected_dtype
    assert to_list(column) == expected_values


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "7"],
        ["1.1", "1.10"],
        ["1,234", "12"],
        ["1.200", "12"],
        ["01/02/2024", "03/04/2024"],
        ["2024-02-30"],
        ["12345678901234567890", "1"],
        ["1e5", "2e3"],
        ["+4912345"],
    ],
)
def test_identifiers_and_ambiguous_cells_stay_text(cells):
    assert convert_column(UntypedCells(cells)).tolist() == cells


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        (["12", "13"], ["12", "13"]),
        ([2**60 + 1, None], [2**60 + 1, None]),
        ([2**70, 1], [str(2**70), "1"]),
        ([1, "a", None], ["1", "a", None]),
        ([1.5, "n/a"], [1.5, None]),
        (np.array([0.1, np.nan], np.float32), [0.1, None]),
        ([True, None], [True, None]),
        ([1, 2.5, None], [1, 2.5, None]),
        ([datetime.date(2024, 3, 1), None], [datetime.datetime(2024, 3, 1), None]),
        (pd.Series(["b", None, "a"], index=[7, 3, 5], dtype="category"), ["b", None, "a"]),
        (pd.Series([1.5, None], dtype="Float32"), [1.5, None]),
        (np.array([200, 3], np.uint8), [200, 3]),
    ],
)
def test_typed_values_are_kept(values, expected_values):
    assert to_list(convert_column(values)) == expected_values


def test_unnamed_empty_and_nested_columns_are_omitted():
    columns = {"": [1], "Unnamed: 0": [1], "empty": [None], "tags": [["a"]], "blob": [b"a"], "matrix": np.ones((1, 2))}
    assert build_metadata_frame(columns | {"site": ["a"]}, 1).columns.tolist() == ["site"]


def test_concatenation_unifies_types_and_fills_absent_columns():
    first = build_metadata_frame({"camera": UntypedCells(["12", ""]), "gain": [1, 2], "count": [5, 6]}, 2)
    second = build_metadata_frame({"camera": UntypedCells(["007"]), "gain": [0.5]}, 1)
    frame = concatenate_metadata([first, second])
    assert to_list(frame["camera"]) == ["12", None, "007"]
    assert to_list(frame["gain"]) == [1, 2, 0.5]
    assert frame["count"].dtype == "Int64"
    assert to_list(frame["count"]) == [5, 6, None]


def get_row_labels(values):
    bins = bin_column(pd.Series(values))
    assert np.bincount(bins.codes, minlength=len(bins.labels)).all()
    return [bins.labels[code] for code in bins.codes]


def test_categories_are_in_natural_order_with_missing_values_last():
    values = ["cam10", "", "cam2", None, "(missing)"]
    assert bin_column(pd.Series(values)).labels == ["cam2", "cam10", "(missing)"]
    assert get_row_labels(values) == ["cam10", "(missing)", "cam2", "(missing)", "(missing)"]


@pytest.mark.parametrize("dtype", ["str", "float64", "datetime64[us]"])
def test_column_without_values_has_one_bin(dtype):
    assert get_row_labels(pd.Series([None, None], dtype=dtype)) == ["(missing)"] * 2


def test_repeated_integers_are_categories():
    cameras = np.arange(800) % 40
    assert get_row_labels(cameras.astype(float)) == [str(camera) for camera in cameras]


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(size=500),
        1e9 + np.random.default_rng(0).random(500),
        np.r_[np.zeros(450), np.arange(1, 51) / 7],
        np.r_[np.arange(50) / 7, np.full(450, 255)],
        np.r_[-np.inf, np.arange(100.0), np.inf],
    ],
)
def test_each_number_lies_in_the_range_that_its_label_states(values):
    labels = get_row_labels(values)
    assert 2 <= len(set(labels)) <= 5
    for value, label in zip(values, labels, strict=True):
        low_text, _, high_text = label.removeprefix("≥").partition("<")
        assert not low_text or value >= float(low_text.removesuffix(" to "))
        assert not high_text or value < float(high_text)


@pytest.mark.parametrize(("day_count", "label_format"), [(10, "%Y-%m-%d"), (300, "%Y-%m"), (3000, "%Y")])
def test_dates_are_binned_by_calendar_period(day_count, label_format):
    dates = pd.date_range("2020-01-01", periods=day_count)[::-1]
    assert get_row_labels(dates) == dates.strftime(label_format).tolist()
