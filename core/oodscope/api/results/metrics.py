"""The methods of `Results` that return metrics and significance tests."""

from collections.abc import Sequence
from typing import Literal, get_args

import pandas as pd

from oodscope.api.results.base import ResultsBase
from oodscope.api.tables import MetricsTables
from oodscope.api.validation import check_choice, check_name_list, check_ood_name, check_type
from oodscope.detectors import Detector
from oodscope.display.formats import TableFormat
from oodscope.evaluation.metrics_by_column import build_table_by_column
from oodscope.evaluation.reporting.paper_table import PaperTableLayout
from oodscope.evaluation.statistics.paired_tests import compute_gains
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.memoize import locked_cached_property


class MetricsMethods(ResultsBase):
    """Metrics on the OOD sets."""

    @locked_cached_property
    def _tables(self) -> MetricsTables:
        return MetricsTables(self.workspace)

    def table(
        self, model: str | None = None, with_intervals: bool = False, over_seeds: bool = False, by: str | None = None
    ) -> pd.DataFrame:
        """Compute each detector's metrics on each OOD set and group, as means over seeds.

        Args:
            model: The model's name. Default: every model.
            with_intervals: Whether to add 95% confidence intervals, in columns such as `auroc_low` and `auroc_high`.
            over_seeds: Whether the intervals cover the variation between seeds, as well as that between images.
            by: A metadata column, an appearance statistic such as `"brightness"`, or `"label"`. Each of its values
                gets its own rows, and numbers and dates are binned.

        Returns:
            One row per `model`, `detector` and `ood`. Each metric, such as `auroc`, has its standard deviation over
            seeds in `auroc_sd`.

            With `by`, one row per `model`, `detector`, OOD set and value, which is in the column that `by` names. The
            other columns are `id_images`, `ood_images`, `compared_with`, the four metrics, `miss_rate`,
            `false_alarm_rate`, `seeds` and `uses_pool`. `auroc` and the two rates always have intervals.

        Raises:
            InvalidInputError: If the study has no such model or column, if it has no OOD set, or if `by` and
                `over_seeds` are both given.
        """
        if by is not None:
            check_type(by, str, "by", "Pass the name of one column.")
            if over_seeds:
                raise InvalidInputError(f'over_seeds cannot be combined with by="{by}", whose intervals cover images.')
            table = build_table_by_column(self.workspace, by, model, with_intervals)
        elif with_intervals:
            table = self._tables.get_metrics_with_intervals(model, over_seeds)
        else:
            table = self._tables.get_metrics(model)
        self._report_leaks()
        return table

    def formatted_table(
        self,
        kind: TableFormat = "text",
        model: str | None = None,
        with_intervals: bool = False,
        layout: Literal["long", "paper"] = "long",
        metrics: Sequence[str] | None = None,
        sets: Sequence[str] | None = None,
        warning: str = "",
        by: str | None = None,
    ) -> str:
        """Format `table` as `oodscope table` prints it.

        Args:
            kind: `"text"`, `"markdown"`, `"latex"`, `"csv"` or `"json"`.
            model: The model's name. Default: every model.
            with_intervals: Whether to add 95% confidence intervals.
            layout: `"long"` has one row per detector and OOD set. `"paper"` has one row per detector, and columns for
                each OOD set and group.
            metrics: The metrics to show in the paper layout, such as `["auroc", "fpr95"]`.
            sets: The OOD sets and groups to show in the paper layout. Default: all.
            warning: Text to add as a footnote or, in CSV and JSON, as a last column.
            by: A column whose values each get their own rows, as in `table`.

        Returns:
            The formatted table, with its footnotes.

        Raises:
            InvalidInputError: If a name is unknown, if `metrics` or `sets` is given without `layout="paper"`, or if
                `by` is given with it.
        """
        check_choice(kind, get_args(TableFormat), "kind")
        check_choice(layout, ("long", "paper"), "layout")
        check_name_list(metrics, "metrics")
        check_name_list(sets, "sets")
        if layout != "paper" and (metrics or sets):
            raise InvalidInputError(f'metrics and sets require layout="paper" (--layout paper); got layout="{layout}".')
        if layout == "paper" and by is not None:
            raise InvalidInputError('by (--by) requires layout="long"; got layout="paper".')
        paper_layout = PaperTableLayout.from_workspace(self.workspace, metrics, sets)
        table = self.table(model, with_intervals, over_seeds=layout == "paper", by=by)
        footnotes = [text for text in self.list_warnings() if text not in warning]
        if by is not None:
            return self._tables.render_column_layout(table, by, kind, warning, footnotes)
        if layout == "paper":
            return self._tables.render_paper_layout(table, paper_layout, kind, model, warning, footnotes)
        return self._tables.render_long_layout(table, kind, model, warning, footnotes)

    def intervals(
        self, ood: str, model: str | None = None, metric: str = "auroc", over_seeds: bool = False
    ) -> pd.DataFrame:
        """Rank the detectors by their mean over seeds, with 95% confidence intervals.

        Args:
            ood: The name of an OOD set or group.
            model: The model's name. Default: the first model.
            metric: The metric to rank by.
            over_seeds: Whether the intervals cover the variation between seeds, as well as that between images. A
                group's intervals always do.

        Returns:
            One row per detector, best first, with the columns of `oodscope.analysis.intervals`.

        Raises:
            InvalidInputError: If a name is unknown, or if `ood` is an audit set.
        """
        check_ood_name(self.study, ood)
        intervals = self._tables.get_intervals(ood, model, metric, over_seeds)
        self._report_leaks()
        return intervals

    def compute_low_prevalence_metrics(self, ood: str, model: str | None = None) -> pd.DataFrame:
        """Evaluate the transductive detectors on subsamples in which OOD images are rare.

        Args:
            ood: The name of an OOD set.
            model: The model's name. Default: the first model.

        Returns:
            One row per transductive detector, with its metrics at an OOD prevalence of 1%, as means over seeds.

        Raises:
            InvalidInputError: If a name is unknown, or if `ood` is an audit set.
        """
        check_ood_name(self.study, ood, allow_group=False)
        metrics = self._tables.get_low_prevalence_metrics(ood, model)
        self._report_leaks()
        return metrics

    def compare(
        self, first: str | Detector, second: str | Detector, ood: str, model: str | None = None
    ) -> pd.DataFrame:
        """Run a paired test of two detectors' means over seeds.

        Args:
            first: A detector.
            second: The detector whose metrics are subtracted from those of `first`.
            ood: The name of an OOD set or group.
            model: The model's name. Default: the first model.

        Returns:
            One row per metric, with the difference, its 95% confidence interval and `p_value`. `p_corrected` has the
            same Holm correction as the ties in `intervals`.

        Raises:
            InvalidInputError: If a name is unknown, if `ood` is an audit set, or if the model does not support a
                detector.
        """
        check_ood_name(self.study, ood)
        test = self._tables.get_paired_test(first, second, ood, model)
        self._report_leaks()
        return test

    def gains(
        self,
        first: str | Detector,
        second: str | Detector | None = None,
        model: str | None = None,
        metric: str = "auroc",
    ) -> pd.DataFrame:
        """Run paired tests against baselines on every OOD set and group, as `oodscope compare` does.

        The tests cover the variation between images and between seeds.

        Args:
            first: The detector to test.
            second: The baseline detector. Default: each of the study's other detectors.
            model: The model's name. Default: the first model.
            metric: The metric to compare.

        Returns:
            One row per `ood` and baseline (`against`), with the difference, its 95% confidence interval, `p_value`
            and the Holm-corrected `p_corrected`.

        Raises:
            InvalidInputError: If a name is unknown, or if the study has no OOD set or no other detector.
        """
        gains = compute_gains(self.workspace, first, second, model, metric)
        self._report_leaks()
        return gains

    def describe_group_leaders(
        self, model: str | None = None, metric: str = "auroc", name_column: str = "title"
    ) -> list[str]:
        """State for each group of OOD sets whether its best detector is significantly ahead of the runner-up.

        Args:
            model: The model's name. Default: the first model.
            metric: The metric to rank by.
            name_column: `"title"` names the detectors by their display names, and `"detector"` by their labels.

        Returns:
            One sentence per group.

        Raises:
            InvalidInputError: If a name is unknown.
        """
        check_choice(name_column, ("title", "detector"), "name_column")
        sentences = self._tables.describe_group_leaders(model, metric, name_column)
        self._report_leaks()
        return sentences
