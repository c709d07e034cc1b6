"""The methods of `Results` that estimate detection quality from the training set, without an OOD set."""

import logging

import pandas as pd

from oodscope.api.results.base import ResultsBase
from oodscope.audit.flags import DEFAULT_FALSE_ALARM_RATE, FlagRule
from oodscope.evaluation.selection.ranking import DetectorSelection, build_selection
from oodscope.runtime.memoize import memoize

logger = logging.getLogger(__name__)


class SelectionMethods(ResultsBase):
    """The choice of a model and a detector for a study that has no OOD set."""

    def select(self, model: str | None = None, false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE) -> pd.DataFrame:
        """Rank models and detectors on held-out training classes, as `oodscope select` does, and log the summary.

        If no class can be held out, they are ranked on ID images with pasted marks.

        Args:
            model: The name of the only model to rank. Default: every model, each with its first seed.
            false_alarm_rate: The rate at which `recall` is estimated.

        Returns:
            One row per model and detector, by decreasing AUROC: `model`, `detector`, `auroc`, `recall`, `recall_low`,
            `recall_high`, `recommended`, `auroc_low`, `auroc_high`, `corruption_auroc` and `uses_pool`.

        Raises:
            InvalidInputError: If `model` is unknown, if the rate is not between 0 and 1, or if the study allows
                neither benchmark.
        """
        selection = self.build_selection(model, false_alarm_rate)
        for sentence in (*selection.notes, selection.summary):
            logger.info(sentence)
        return selection.table.copy()

    def build_selection(
        self, model: str | None = None, false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    ) -> DetectorSelection:
        """Compute the table of `select`, with its summary and notes.

        Args:
            model: The name of the only model to rank. Default: every model, each with its first seed.
            false_alarm_rate: The rate at which `recall` is estimated.

        Returns:
            The table, the recommendation in words, and the reason for each model or detector that is left out.

        Raises:
            InvalidInputError: In the same cases as `select`.
        """
        rate = FlagRule(false_alarm_rate).rate

        def compute_selection() -> DetectorSelection:
            runs = [self.model_run(name) for name in ([model] if model else self.models)]
            self._report_leaks()
            return build_selection(self.workspace, runs, rate)

        return memoize(self._memo, ("selection", model, rate), compute_selection)
