"""The ranking of a study's models and detectors on a benchmark that needs no OOD set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.data.synthetic import CORRUPTIONS, MARKS
from oodscope.detectors import Detector, Need
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.requirements import UnsuitableParameterError
from oodscope.evaluation.selection.benchmark import get_altered_image_trials, get_class_trials
from oodscope.evaluation.selection.expectation import (
    POOR_RECALL,
    UNKNOWN_TRAINING_DATA_NOTE,
    describe_recall,
    describe_training_size_effect,
)
from oodscope.evaluation.selection.recall import RecallEstimate, count_flagged_ranks, estimate_recall
from oodscope.evaluation.selection.trials import Trials
from oodscope.evaluation.statistics.proportions import compute_newcombe_interval
from oodscope.experiment import Run, Workspace
from oodscope.experiment.class_folds import get_no_folds_reason, has_unknown_training_data
from oodscope.experiment.derived import MARKED_SET_NAME, can_alter_images, get_exclusion_reason
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.progress import track_progress

_CORRUPTED_SET_NAME = "corruptions"


@dataclass(frozen=True, eq=False)
class DetectorSelection:
    """A study's models and detectors, ranked on held-out training classes or on pasted marks.

    Attributes:
        table: The table that `Results.select` returns.
        summary: The recommendation, the recall to expect from it and, if that is poor, what would help.
        notes: What the benchmark is, and why any model or detector is left out.
    """

    table: pd.DataFrame
    summary: str
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _Candidate:
    run: Run
    detector: Detector
    trials: Trials
    estimate: RecallEstimate
    corruption_auroc: float

    @property
    def auroc(self) -> float:
        return float(self.trials.compute_aurocs().mean())


def build_selection(workspace: Workspace, runs: Sequence[Run], false_alarm_rate: float) -> DetectorSelection:
    """Rank the detectors of `runs`, on held-out classes if any run allows that and otherwise on pasted marks."""
    no_folds_reasons = {run: get_no_folds_reason(run) for run in runs}
    holds_out_classes = not all(no_folds_reasons.values())
    if holds_out_classes:
        ranked_runs = [run for run in runs if not no_folds_reasons[run]]
        notes = ["These are estimates: each training class was held out in turn, and counted as OOD."]
    else:
        ranked_runs = [run for run in runs if can_alter_images(run)]
        notes = ["These are estimates on ID images with pasted marks, because no class can be held out."]
    notes += dict.fromkeys(filter(None, no_folds_reasons.values()))
    if not ranked_runs:
        raise build_no_benchmark_error(" ".join(notes[1:]))
    notes += [f'Model "{run.name}" is left out.' for run in runs if run not in ranked_runs]
    if holds_out_classes and any(map(has_unknown_training_data, ranked_runs)):
        notes.append(UNKNOWN_TRAINING_DATA_NOTE)

    candidates = []
    for run in ranked_runs:
        run_candidates, exclusion_notes = _evaluate_run(workspace, run, false_alarm_rate, holds_out_classes)
        candidates += run_candidates
        notes += exclusion_notes
    if not candidates:
        raise InvalidInputError(f"No detector of the study can be ranked. {' '.join(notes[1:])}")
    default = next((item for item in candidates if item.detector == item.run.default_audit_detector), None)
    candidates.sort(key=lambda candidate: -candidate.auroc)
    recommended = default if default and not _is_clearly_better(candidates[0], default) else candidates[0]
    table = pd.DataFrame([_build_row(candidate, candidate is recommended) for candidate in candidates])
    sentences = [
        _describe_recommendation(recommended, candidates[0], default),
        *_describe_recall(recommended, false_alarm_rate, holds_out_classes),
    ]
    return DetectorSelection(table, " ".join(filter(None, sentences)), notes)


def build_no_benchmark_error(no_folds_reason: str) -> InvalidInputError:
    """Return the error for a study in which neither classes can be held out nor marks be pasted."""
    return InvalidInputError(
        f"Detection cannot be estimated without an OOD set. {no_folds_reason} Pasted marks need images and a network, "
        "and not tensors or precomputed outputs. Add a set under [data.ood]."
    )


def _evaluate_run(
    workspace: Workspace, run: Run, false_alarm_rate: float, holds_out_classes: bool
) -> tuple[list[_Candidate], list[str]]:
    """Return a candidate for each of the study's detectors that `run` can rank, and notes on the others."""
    candidates = []
    labels_by_reason: dict[str, list[str]] = {}
    for detector in track_progress(workspace.study.detectors, f"Ranking the detectors of {run.name}", "detectors"):
        reason = get_exclusion_reason(run, detector, holds_out_classes=holds_out_classes)
        if not reason:
            try:
                candidates.append(_evaluate_detector(workspace, run, detector, false_alarm_rate, holds_out_classes))
            except UnsuitableParameterError as error:
                reason = f"In a fold: {error}"
        if reason:
            labels_by_reason.setdefault(reason, []).append(detector.label)
    notes = [
        f'Left out for model "{run.name}": {", ".join(labels)}. {reason}' for reason, labels in labels_by_reason.items()
    ]
    return candidates, notes


def _evaluate_detector(
    workspace: Workspace, run: Run, detector: Detector, false_alarm_rate: float, holds_out_classes: bool
) -> _Candidate:
    if holds_out_classes:
        trials = get_class_trials(workspace, run, detector)
    else:
        trials = get_altered_image_trials(run, detector, MARKED_SET_NAME, MARKS)
    estimate = estimate_recall(trials, false_alarm_rate, len(run.sets["id"]))
    corruption_auroc = math.nan
    if can_alter_images(run):
        corruption_trials = get_altered_image_trials(run, detector, _CORRUPTED_SET_NAME, CORRUPTIONS)
        corruption_auroc = corruption_trials.compute_aurocs().mean()
    return _Candidate(run, detector, trials, estimate, corruption_auroc)


def _is_clearly_better(candidate: _Candidate, baseline: _Candidate) -> bool:
    """Return whether the AUROC gain over `baseline`, paired by class, exceeds its standard error."""
    _, candidate_indices, baseline_indices = np.intersect1d(
        candidate.trials.class_names, baseline.trials.class_names, return_indices=True
    )
    gains = candidate.trials.compute_aurocs()[candidate_indices] - baseline.trials.compute_aurocs()[baseline_indices]
    return len(gains) > 1 and gains.mean() > gains.std(ddof=1) / math.sqrt(len(gains))


def _compute_auroc_interval(trials: Trials) -> tuple[float, float]:
    """Return 95% bounds of the mean AUROC: the wider of those over classes (Student's t) and over images."""
    from scipy.special import stdtrit

    aurocs = trials.compute_aurocs()
    class_count = len(aurocs)
    margin = stdtrit(class_count - 1, 0.975) * aurocs.std(ddof=1) / math.sqrt(class_count) if class_count > 1 else 0
    id_count = max(len(trial.id_scores) for trial in trials.trials)
    image_low, image_high = compute_newcombe_interval(
        np.array(aurocs.mean()), np.array(id_count), trials.class_sizes.sum()
    )
    return max(0, min(aurocs.mean() - margin, image_low)), min(1, max(aurocs.mean() + margin, image_high))


def _build_row(candidate: _Candidate, is_recommended: bool) -> dict[str, object]:
    auroc_low, auroc_high = _compute_auroc_interval(candidate.trials)
    return {
        "model": candidate.run.name,
        "detector": candidate.detector.label,
        "auroc": candidate.auroc,
        "recall": candidate.estimate.recall,
        "recall_low": candidate.estimate.low,
        "recall_high": candidate.estimate.high,
        "recommended": is_recommended,
        "auroc_low": float(auroc_low),
        "auroc_high": float(auroc_high),
        "corruption_auroc": candidate.corruption_auroc,
        "uses_pool": is_transductive(candidate.detector),
    }


def _describe_recommendation(recommended: _Candidate, best: _Candidate, default: _Candidate | None) -> str:
    sentence = f'Use {recommended.detector.label} with model "{recommended.run.name}"'
    if recommended is not best:
        return f"{sentence}: it is the default, and the top row's lead is within one standard error."
    if default and recommended is not default:
        return f"{sentence}: its AUROC is {recommended.auroc - default.auroc:.3f} above the default's."
    return f"{sentence}: it has the highest AUROC."


def _describe_recall(candidate: _Candidate, false_alarm_rate: float, holds_out_classes: bool) -> list[str]:
    """Return a sentence with the recall of `candidate`, followed by advice if it is poor."""
    run = candidate.run
    if not count_flagged_ranks(false_alarm_rate, len(run.sets["id"])):
        return [f'"id" has too few images to flag any at a false-alarm rate of {100 * false_alarm_rate:g}%.']
    target = "images from an unseen class like yours" if holds_out_classes else "images with such marks"
    sentences = [describe_recall(candidate.estimate, false_alarm_rate, target)]
    if candidate.estimate.recall >= POOR_RECALL:
        return sentences
    if holds_out_classes:
        sentences.append(describe_training_size_effect(run, candidate.detector, candidate.trials))
        sentences.append("To measure a larger backbone, add it under [models].")
    elif Need.PATCHES in run.satisfied_needs and "patch-knn" not in run.detectors:
        sentences.append("To measure patch-knn, which is made for small defects, list it under [detectors].")
    return sentences
