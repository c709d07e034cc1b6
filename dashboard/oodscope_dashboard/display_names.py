"""The names under which pages and the report display detectors and table columns."""

from collections import Counter

import pandas as pd

from oodscope.api import METRIC_TITLES, Study

_COLUMN_HEADINGS = METRIC_TITLES | {
    "accepted_accuracy": "Accuracy",
    "accuracy": "ID accuracy",
    "aurc": "AURC",
    "aurc_ood": "AURC with OOD",
    "auroc_high": "AUROC, upper",
    "auroc_low": "AUROC, lower",
    "chosen": "Tuned parameters",
    "corruption_auroc": "AUROC on corruptions",
    "high": "95% CI, upper",
    "ID-OOD %": "OOD near ID (%)",
    "id_coverage": "ID accepted",
    "is_group": "Group mean",
    "low": "95% CI, lower",
    "ood": "OOD set",
    "ood_coverage": "OOD accepted",
    "OOD-OOD %": "OOD near OOD (%)",
    "p_corrected": "p-value, corrected",
    "p_value": "p-value",
    "recall_high": "Recall, upper",
    "recall_low": "Recall, lower",
    "skipped": "Skipped files",
    "uses_pool": "Transductive",
}


def build_detector_titles(study: Study) -> dict[str, str]:
    """Return the display name of each detector by label: its title, unless it has none or the title is ambiguous."""
    titles = {detector.label: detector.attachments.title or detector.label for detector in study.detectors}
    name_counts = Counter([*titles.values(), *titles])
    return {label: title if name_counts[title] == 1 else label for label, title in titles.items()}


def add_detector_titles(frame: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return `frame` with a `title` column, which has the display name for each label in its `detector` column."""
    titles = build_detector_titles(study)
    return frame.assign(title=[titles.get(label, label) for label in frame["detector"]])


def format_column_heading(column: str) -> str:
    """Return the heading of the table column `column`, such as "AUROC, SD" for "auroc_sd"."""
    if column in _COLUMN_HEADINGS:
        return _COLUMN_HEADINGS[column]
    if column.startswith("fs_"):
        return f"Full-spectrum {format_column_heading(column.removeprefix('fs_'))}"
    if column.endswith("_star"):
        return f"{format_column_heading(column.removesuffix('_star'))}, best by Wilcoxon test"
    if column.endswith("_sd"):
        return f"{format_column_heading(column.removesuffix('_sd'))}, SD"
    return column[:1].upper() + column[1:].replace("_", " ")
