"""Results on a stand-in OOD set, for the pages of a study that has no real one."""

from dataclasses import dataclass

from oodscope.api.results import Results
from oodscope.evaluation.selection.benchmark import select_typical_fold
from oodscope.evaluation.selection.ranking import build_no_benchmark_error
from oodscope.experiment.class_folds import get_no_folds_reason
from oodscope.experiment.derived import (
    HELD_OUT_SET_NAME,
    build_fold_workspace,
    build_marks_workspace,
    can_alter_images,
)

_MAX_NAMED_CLASS_COUNT = 4


@dataclass(frozen=True)
class EstimatedResults:
    """The results of one model on an OOD set that is derived from the study's own images.

    Attributes:
        results: A study with that OOD set. Its scores are computed on demand.
        warning: A sentence that says what stands for the OOD images.
    """

    results: Results
    warning: str


def can_estimate_results(results: Results) -> bool:
    """Check whether `open_estimated_results` works for the first model.

    Args:
        results: The study.

    Returns:
        Whether classes can be held out, or marks be pasted.
    """
    run = results.model_run()
    return not get_no_folds_reason(run) or can_alter_images(run)


def open_estimated_results(results: Results, model: str | None = None) -> EstimatedResults:
    """Derive a study whose OOD set is some of the training classes or, failing that, ID images with pasted marks.

    Args:
        results: The study.
        model: The model's name. Default: the first model.

    Returns:
        The derived study. With held-out classes, it is the fold of `Results.select` that is of most typical difficulty.

    Raises:
        InvalidInputError: If `model` is unknown, or allows neither kind of OOD set.
    """
    run = results.model_run(model)
    no_folds_reason = get_no_folds_reason(run)
    if not no_folds_reason:
        workspace = build_fold_workspace(results.workspace, run, select_typical_fold(results.workspace, run))
        class_names = workspace.sets[HELD_OUT_SET_NAME].summary.classes
        listed_names = ", ".join(f'"{name}"' for name in class_names[:_MAX_NAMED_CLASS_COUNT])
        if len(class_names) > _MAX_NAMED_CLASS_COUNT:
            listed_names += f" and {len(class_names) - _MAX_NAMED_CLASS_COUNT} more classes"
        description = f"the training images of {listed_names} are held out, and count as OOD"
    elif can_alter_images(run):
        workspace = build_marks_workspace(results.workspace, run)
        description = "copies of the ID images with pasted marks count as OOD"
    else:
        raise build_no_benchmark_error(no_folds_reason)
    derived_results = Results(workspace, verdicts=results.verdicts, print_leaks=False)
    return EstimatedResults(derived_results, f"These are estimates without an OOD set: {description}.")
