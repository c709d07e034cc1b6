"""The methods of `Results` that show where a detector fails, and whether rejecting images protects the classifier."""

from collections.abc import Sequence

import pandas as pd

from oodscope.api.results.base import ResultsBase
from oodscope.api.validation import check_ood_name
from oodscope.detectors import Detector
from oodscope.evaluation.risk_coverage import AccuracyThreshold, compute_risk_coverage, find_accuracy_threshold
from oodscope.evaluation.slices import DEFAULT_FALSE_ALARM_RATE, find_worst_slices
from oodscope.runtime.errors import InvalidInputError


class SliceMethods(ResultsBase):
    """Error analysis on the OOD sets."""

    def _list_ood_names(self, ood: str | None, *, allow_group: bool) -> Sequence[str]:
        """Return the OOD sets that `ood` names, or all of them if it is None."""
        if ood is not None:
            check_ood_name(self.study, ood, allow_group=allow_group)
            return self.study.groups.get(ood, [ood])
        if names := self.list_pool_names("ood"):
            return names
        raise InvalidInputError("This analysis needs a set that is known to be OOD. Add one under [data.ood].")

    def find_worst_slices(
        self,
        detector: str | Detector | None = None,
        ood: str | None = None,
        model: str | None = None,
        seed: int | None = None,
        false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
        columns: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Find the classes, metadata values and appearance ranges on which a detector makes the most errors.

        The tests are corrected for the number of slices: if none differs, one is returned with a probability of at
        most 5%.

        Args:
            detector: The detector to test. Default: `fused`.
            ood: The name of an OOD set or group. Default: every OOD set.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            false_alarm_rate: The fraction of ID images that the threshold flags. Default: 0.05.
            columns: The columns to search. Default: `label`, the metadata and the appearance statistics.

        Returns:
            One row per significant slice, most significant first, with the columns of
            `oodscope.analysis.find_worst_slices`. `sentence` states each result.

        Raises:
            InvalidInputError: If a name is unknown, if the study has no OOD set, or if the rate is out of range.
        """
        pools = [self.pool(name, model, seed) for name in self._list_ood_names(ood, allow_group=True)]
        return find_worst_slices(pools, detector, false_alarm_rate, columns)

    def compute_risk_coverage(
        self,
        detector: str | Detector | None = None,
        ood: str | None = None,
        model: str | None = None,
        seed: int | None = None,
        ood_rate: float | None = None,
    ) -> pd.DataFrame:
        """Compute the classifier's error rate on the images that a detector accepts, with OOD images as errors.

        Args:
            detector: The detector that rejects images. Default: `fused`.
            ood: The name of an OOD set. Default: the first.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            ood_rate: The fraction of images that are OOD in deployment. Default: that of the pool.

        Returns:
            One row per `threshold`, with its `coverage`, `risk` and `accuracy`, and the other columns of
            `oodscope.analysis.compute_risk_coverage`.

        Raises:
            InvalidInputError: If a name is unknown, if the study has no OOD set, if the model has no classifier, if
                `id` has no labels, or if `ood_rate` is out of range.
        """
        pool = self.pool(self._list_ood_names(ood, allow_group=False)[0], model, seed)
        return compute_risk_coverage(pool, detector, ood_rate)

    def find_accuracy_threshold(
        self,
        detector: str | Detector | None = None,
        target_accuracy: float = 0.95,
        ood: str | None = None,
        model: str | None = None,
        seed: int | None = None,
        ood_rate: float | None = None,
    ) -> AccuracyThreshold | None:
        """Find the threshold that accepts the most images while the classifier's accuracy on them reaches a target.

        Args:
            detector: The detector that rejects images. Default: `fused`.
            target_accuracy: The required accuracy, with accepted OOD images counted as errors. Default: 0.95.
            ood: The name of an OOD set. Default: the first.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            ood_rate: The fraction of images that are OOD in deployment. Default: that of the pool.

        Returns:
            The `threshold` with its `accuracy` and `coverage`, or None if no threshold reaches `target_accuracy`.

        Raises:
            InvalidInputError: If `target_accuracy` is not between 0 and 1, or for a cause that
                `compute_risk_coverage` lists.
        """
        curve = self.compute_risk_coverage(detector, ood, model, seed, ood_rate)
        return find_accuracy_threshold(curve, target_accuracy)
