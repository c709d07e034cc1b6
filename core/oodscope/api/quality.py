"""Checks of one dataset for outliers, duplicates, label errors and unreadable files."""

import logging
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from oodscope.api.results import Results
from oodscope.data import ImageSet
from oodscope.data.memory.capture import SetInput
from oodscope.experiment import Workspace
from oodscope.quality.data_check import describe_read_issues
from oodscope.quality.issues import (
    ISSUE_COLUMNS,
    find_issues,
    list_check_warnings,
    open_check_workspace,
    summarize_issues,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class QualityReport:
    """The outliers, duplicates and label errors in one dataset.

    Attributes:
        image_set: The dataset, including any part that is held out as `id`.
        issues: The columns of `table`, the image's index in `image_set` (`position`) and, for a duplicate, the index of
            the image that it copies (`twin`).
        summary: A sentence with the count of each type of issue.
        warnings: The limitations of the check on this dataset.
    """

    image_set: ImageSet
    issues: pd.DataFrame
    summary: str
    warnings: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """The table that `check` returns."""
        return self.issues[ISSUE_COLUMNS]


def check(target: SetInput, cache: str | Path | None = None) -> pd.DataFrame:
    """Find the outliers, duplicates and label errors within one dataset, as `oodscope check` does.

    Args:
        target: A set of any kind that `create_study` takes, or a study file whose `train` set is checked.
        cache: The cache directory. Default: the environment variable `OODSCOPE_CACHE`, or else `cache/` beside the
            study file, or in the working directory for a path, or in a temporary directory for a set in memory.

    Returns:
        One row per issue, the worst of each type first: `image`, `problem` (`"stranger"` for an outlier, `"duplicate"`
        or `"label"`), `score` and `suggestion`.

    Raises:
        ConfigError: If the study file is invalid.
        DataError: If the dataset is missing or unreadable.
    """
    report = _build_quality_report(open_check_workspace(target, cache))
    for warning in (*describe_read_issues(report.image_set), *report.warnings):
        logger.warning(warning)
    logger.info(report.summary)
    return report.table


def check_training_set(results: Results) -> QualityReport:
    """Run `check` on the `train` set of an open study, without logging.

    Args:
        results: The study.

    Returns:
        The issues, with a summary and warnings.
    """
    return _build_quality_report(results.workspace)


def _build_quality_report(workspace: Workspace) -> QualityReport:
    image_set = workspace.input_sets["train"]
    issues = find_issues(workspace)
    return QualityReport(image_set, issues, summarize_issues(issues, image_set), list_check_warnings(workspace))


def list_read_issues(results: Results) -> list[str]:
    """Describe where the datasets as read differ from the files on disk, such as skipped files and merged classes.

    Args:
        results: The study.

    Returns:
        One sentence per issue.
    """
    issues = []
    for image_set in results.workspace.input_sets.values():
        issues += describe_read_issues(image_set)
    return issues
