"""The methods of `Results` that use the reviewers' verdicts."""

from pathlib import Path

import pandas as pd

from oodscope.api.results.audits import AuditMethods
from oodscope.audit.flags import FlagRule
from oodscope.data.memory.capture import SetInput
from oodscope.detectors import Detector
from oodscope.review import refit
from oodscope.review.queue import build_review_queue
from oodscope.review.sorting import sort_reviewed_images


class ReviewMethods(AuditMethods):
    """The review queue, sorting and refitting."""

    def queue(
        self,
        *paths: SetInput,
        model: str | None = None,
        seed: int | None = None,
        detector: str | Detector | None = None,
        false_alarm_rate: float | None = None,
        false_discovery_rate: float | None = None,
    ) -> pd.DataFrame:
        """Order the images that have no verdict for review, with relevance feedback from the stored verdicts.

        Args:
            *paths: Images, or sets of any kind that `create_study` takes. Default: the study's audit sets.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            detector: The detector to score with. Default: `fused-pool`.
            false_alarm_rate: The fraction of ID images that may be flagged. Default: 0.05.
            false_discovery_rate: The expected fraction of flags that may be ID images, in place of `false_alarm_rate`.

        Returns:
            The unreviewed rows of `audit`, flagged or not, in review order and with the same index. For an unflagged
            image that has moved up among the flags, `like` names the confirmed outlier that it resembles.

        Raises:
            InvalidInputError: If a name is unknown, if both rates are given, if a rate is not between 0 and 1, or if
                there are no images to audit.
            DataError: If a path has no readable images.
        """
        rule = FlagRule.from_rates(false_alarm_rate, false_discovery_rate)
        audit = self.flag(*paths, model=model, seed=seed, detector=detector, rule=rule)
        return build_review_queue(audit, self.verdicts.read_latest()).get_unreviewed_images()

    def sort(self, folder: str | Path) -> pd.DataFrame:
        """Copy the reviewed audit images into subdirectories by verdict and class, as `oodscope sort` does.

        Args:
            folder: The output directory, which must be new.

        Returns:
            One row per reviewed image, with the path of its `copy`.

        Raises:
            InvalidInputError: If no image has a verdict, or if `folder` is not a new directory.
            StorageError: If `folder` cannot be written.
        """
        return sort_reviewed_images(self.workspace, self.verdicts.read_latest(), Path(folder))

    def add_to_training(self) -> None:
        """Add the images whose verdicts name a class to `train`. This takes effect when the study is next opened.

        Raises:
            InvalidInputError: If no verdict names a class, and no images were added before.
            StorageError: If the copies of the images cannot be written.
        """
        refit.add_to_training(self.workspace, self.verdicts.read_latest(), self.flag())

    def what_changed(self) -> list[str]:
        """Compare the study with its state before the last `add_to_training`.

        Returns:
            The sentences that `oodscope refit` prints, or an empty list if no images have been added.
        """
        if not self.workspace.additions.before:
            return []
        return refit.describe_refit_changes(self.workspace, self.flag())
