"""Abbreviated labels, and the display names of detectors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodscope import open_study
from oodscope_dashboard.display_names import build_detector_titles
from oodscope_dashboard.figures.style import abbreviate_labels, build_category_axis
from support.factories import write_outputs_study

PREFIX = "Goods photographed at the "
SUFFIX = " during the winter of 2024"


def test_axis_keeps_the_part_in_which_long_labels_differ():
    sites = ["northern", "southern", "northwest"]
    tick_texts = build_category_axis([f"{PREFIX}{site} warehouse{SUFFIX}" for site in sites])["ticktext"]
    for site, tick_text in zip(sites, tick_texts, strict=True):
        assert site in tick_text
        assert len(tick_text) < 40


@pytest.mark.parametrize("max_length", [18, 32])
@given(middles=st.lists(st.text("ab", max_size=30), min_size=2, max_size=8, unique=True))
def test_distinct_labels_have_distinct_abbreviations(max_length, middles):
    abbreviations = abbreviate_labels([PREFIX + middle + SUFFIX for middle in middles], max_length)
    assert len(set(abbreviations.values())) == len(middles)


def test_detectors_that_share_a_title_are_displayed_by_label(tmp_path):
    entries = '{ name = "msp", title = "Ours" }, { name = "energy", title = "Ours" }, { name = "rmd", title = "RMD" }'
    study = open_study(write_outputs_study(tmp_path, f"[detectors]\nuse = [{entries}]")).study
    assert build_detector_titles(study) == {"msp": "msp", "energy": "energy", "rmd": "RMD"}
