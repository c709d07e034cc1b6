"""Outliers, duplicates and label errors in your training images, each scored by a model fitted without that image."""

import math

import pandas as pd
import streamlit as st

from oodscope.api import ImageSet, check_training_set, get_content_id
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.server.image_routes import build_image_url
from oodscope_dashboard.widgets.common import render_image_grid, render_notice, render_result_warning, run_with_progress
from oodscope_dashboard.widgets.tables import render_downloadable_table, render_table_downloads

TITLE = "Training set check"
_ISSUES_PER_PAGE = 24
_TILE_WIDTH_PIXELS = 138
_HEADINGS_BY_PROBLEM = {"stranger": "Outliers", "duplicate": "Duplicates", "label": "Likely label errors"}


def render(context: PageContext) -> None:
    """Check the training set, and display a paginated image grid for each type of issue."""
    report = run_with_progress(lambda: check_training_set(context.results), "Checking the training images")
    render_notice(report.summary, "plain")
    for warning in report.warnings:
        render_result_warning(warning)
    for problem, issues in report.issues.groupby("problem", sort=False):
        _render_issues(report.image_set, problem, issues)
    if len(report.issues):
        render_table_downloads("check", report.table)
    skipped_files = report.image_set.skipped_files
    if skipped_files:
        st.subheader(f"Unreadable files ({len(skipped_files):,})", anchor=False)
        render_downloadable_table(pd.DataFrame(skipped_files, columns=["file", "reason"]), "unreadable")


def _render_issues(image_set: ImageSet, problem: str, issues: pd.DataFrame) -> None:
    st.subheader(f"{_HEADINGS_BY_PROBLEM[problem]} ({len(issues):,})", anchor=False)
    grid_slot = st.container()
    page_count = math.ceil(len(issues) / _ISSUES_PER_PAGE)
    page_number = 1
    if page_count > 1:
        page_number = st.number_input(f"Page, of {page_count:,}", 1, page_count, key=f"{problem}-page", width=140)
    start_index = _ISSUES_PER_PAGE * (page_number - 1)
    page_issues = issues[start_index : start_index + _ISSUES_PER_PAGE]
    items = [_build_grid_item(image_set, issue) for _, issue in page_issues.iterrows()]
    with grid_slot:
        render_image_grid(items, _TILE_WIDTH_PIXELS)


def _build_grid_item(image_set: ImageSet, issue: pd.Series) -> tuple[list[str], str]:
    """Return the image URLs and the caption for `issue`. A duplicate is followed by its original."""
    content_id = get_content_id(image_set)
    url = build_image_url(content_id, issue["position"])
    if issue["problem"] == "duplicate":
        original_url = build_image_url(content_id, issue["twin"])
        return [url, original_url], f"{issue['image']} is a copy of {issue['suggestion']}"
    if issue["problem"] == "label":
        label = image_set.labels[issue["position"]]
        return [url], f'{issue["image"]}: "{label}" → "{issue["suggestion"]}", {issue["score"]:.0%} likely wrong'
    return [url], issue["image"]
