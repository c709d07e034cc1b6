"""The recall that an audit can be expected to have on an unseen class, with advice if it is poor."""

from dataclasses import dataclass

import numpy as np

from oodscope.detectors import Detector
from oodscope.evaluation.selection.benchmark import get_class_trials, get_half_size_trials, has_class_trials
from oodscope.evaluation.selection.recall import RecallEstimate, count_flagged_ranks, estimate_recall
from oodscope.evaluation.selection.trials import Trials
from oodscope.experiment import Run, Workspace
from oodscope.experiment.class_folds import get_no_folds_reason, has_unknown_training_data
from oodscope.experiment.derived import get_exclusion_reason, reads_trained_head
from oodscope.runtime.errors import OodscopeError

POOR_RECALL = 0.5
# More training images are advised if halving them lowers the AUROC by at least this much.
_MIN_AUROC_LOSS = 0.015
_PERCENT_STEP = 5
UNKNOWN_TRAINING_DATA_NOTE = "The estimate assumes that the network was not trained on your classes."


@dataclass(frozen=True)
class RecallExpectation:
    """The fraction of an unseen class that an audit is expected to flag, estimated on held-out training classes.

    Attributes:
        false_alarm_rate: The rate that the estimate is for.
        sentence: The estimate in words, or the reason why there is none.
        recall: The expected fraction, or None if it cannot be estimated. So are the two bounds.
        recall_low: The lower bound of a prediction interval for one unseen class.
        recall_high: The upper bound of that interval.
        advice: What would help, if `recall` is below 0.5. Otherwise it is empty.
    """

    false_alarm_rate: float
    sentence: str
    recall: float | None = None
    recall_low: float | None = None
    recall_high: float | None = None
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.sentence} {self.advice}".strip()


def build_expectation(workspace: Workspace, run: Run, detector: Detector, false_alarm_rate: float) -> RecallExpectation:
    """Return the expectation for `detector` under `run`. It embeds no image and trains no head."""
    if reason := _get_no_estimate_reason(run, detector, false_alarm_rate):
        return RecallExpectation(false_alarm_rate, f"The recall on unseen classes is not estimated. {reason}")
    try:
        trials = get_class_trials(workspace, run, detector)
    except OodscopeError as error:  # A detector that fails on a fold's fewer images must not stop the audit.
        return RecallExpectation(false_alarm_rate, f"The recall on unseen classes is not estimated. In a fold: {error}")
    estimate = estimate_recall(trials, false_alarm_rate, len(run.sets["id"]))
    sentence = describe_recall(estimate, false_alarm_rate, "images from an unseen class like yours")
    if has_unknown_training_data(run):
        sentence += f" {UNKNOWN_TRAINING_DATA_NOTE}"
    advice = ""
    if estimate.recall < POOR_RECALL:
        selection_hint = "`oodscope select` measures whether another detector, or a larger backbone, does better."
        advice = f"{describe_training_size_effect(run, detector, trials)} {selection_hint}".strip()
    return RecallExpectation(false_alarm_rate, sentence, estimate.recall, estimate.low, estimate.high, advice)


def _get_no_estimate_reason(run: Run, detector: Detector, false_alarm_rate: float) -> str | None:
    if reason := get_no_folds_reason(run):
        return reason
    if reason := get_exclusion_reason(run, detector, holds_out_classes=True):
        return f"{detector.label}: {reason}"
    if reads_trained_head(run, detector) and not has_class_trials(run, detector):
        return f"{detector.label} needs the head to be refitted without each class, which `oodscope select` does."
    if not count_flagged_ranks(false_alarm_rate, len(run.sets["id"])):
        return '"id" has too few images to flag any at this rate.'
    return None


def describe_recall(estimate: RecallEstimate, false_alarm_rate: float, target_description: str) -> str:
    """Return a sentence with `estimate` in steps of `_PERCENT_STEP`, since it is no more precise than that."""
    percent, low_percent, high_percent = (
        _PERCENT_STEP * round(100 * value / _PERCENT_STEP) for value in (estimate.recall, estimate.low, estimate.high)
    )
    return (
        f"At a false-alarm rate of {100 * false_alarm_rate:.3g}%, expect to catch about {percent}% "
        f"({low_percent}–{high_percent}%) of {target_description}."
    )


def describe_training_size_effect(run: Run, detector: Detector, trials: Trials) -> str:
    """Return a sentence on how the AUROC in `trials` changes with half of the training images, or "" if unknown."""
    if reads_trained_head(run, detector):
        return ""
    try:
        half_size_trials = get_half_size_trials(run, detector)
    except OodscopeError:  # The detector needs more images.
        return ""
    full_size_aurocs = trials.compute_aurocs()[np.isin(trials.class_names, half_size_trials.class_names)]
    auroc_loss = full_size_aurocs.mean() - half_size_trials.compute_aurocs().mean()
    if auroc_loss >= _MIN_AUROC_LOSS:
        return f"More training images should help: with half of them, the AUROC is {auroc_loss:.2f} lower."
    return f"More training images may help little: with half of them, the AUROC changes by {-auroc_loss:+.2f}."
