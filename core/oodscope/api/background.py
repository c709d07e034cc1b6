"""Work that a server does in the background, so that users get results sooner."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from oodscope.api.results import Results
from oodscope.evaluation.image_analysis import Subject
from oodscope.experiment import Workspace
from oodscope.experiment.partial_ranking import iter_partial_studies
from oodscope.experiment.plan import Plan
from oodscope.quality.issues import find_issues
from oodscope.runtime.errors import OodscopeError

MAX_PRECHECKED_IMAGES = 10_000


@dataclass(frozen=True)
class PartialResults:
    """The results on a subsample of a study.

    Attributes:
        results: The subsample's results, which share the full study's verdicts.
        warning: A sentence that gives the size of the subsample.
    """

    results: Results
    warning: str


def iter_partial_results(results: Results) -> Iterator[PartialResults]:
    """Rank growing subsamples of the audit sets, so that a review can start before every image is embedded.

    Args:
        results: The full study.

    Yields:
        Each subsample's results, with its flags computed. There are none if the full study needs little work.
    """
    # An error here, such as too few images to hold any out, either does not affect the full study or recurs there.
    with suppress(OodscopeError):
        for study in iter_partial_studies(results.workspace):
            workspace = Workspace(study, results.cache_directory)
            partial_results = Results(workspace, verdicts=results.verdicts, print_leaks=False)
            ranked_count = len(partial_results.flag().ranking)
            audit_count = sum(len(results.sets[name]) for name in results.list_pool_names("audit"))
            train_count = len(workspace.input_sets["train"])
            full_train_count = len(results.workspace.input_sets["train"])
            warning = (
                f"A partial ranking: {ranked_count:,} of {audit_count:,} images, against {train_count:,} of "
                f"{full_train_count:,} training images. Flags will change, and verdicts are kept."
            )
            yield PartialResults(partial_results, warning)


def warm_up(results: Results) -> None:
    """Load the first model's network, and precompute `check_training_set` if that is quick.

    Errors are ignored, since they recur when the results are requested.

    Args:
        results: A study whose scores have been computed.
    """
    if results.list_pool_names():
        pool = results.pool()
        if pool.run.has_network:
            with suppress(OodscopeError):
                Subject.of_picture(pool, pool.id_set.load_image(0)).percentiles()
    if _is_quality_check_quick(results.workspace):
        with suppress(OodscopeError):
            find_issues(results.workspace)


def _is_quality_check_quick(workspace: Workspace) -> bool:
    """Return whether `train` is small, and needs no further embedding for the quality check."""
    train_set = workspace.input_sets["train"]
    if len(train_set) > MAX_PRECHECKED_IMAGES:
        return False
    frozen_model = workspace.build_frozen_model()
    return frozen_model is None or not Plan(frozen_model.build_embedding_jobs(train_set)).jobs
