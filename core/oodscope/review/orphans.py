"""Detection of the `.saved` directory that a study file leaves behind when it is renamed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from oodscope.data.class_names import normalize_class_name
from oodscope.display.formats import format_count
from oodscope.experiment import Workspace
from oodscope.experiment.plan import Plan
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.training_additions import TrainingAdditions
from oodscope.review.verdicts import VerdictStore
from oodscope.runtime.errors import OodscopeError, StorageError


def check_no_orphaned_directory(workspace: Workspace) -> None:
    """Raise `StorageError` if the study has no saved state and an orphaned directory holds state that matches it."""
    study = workspace.study
    if study.path is None or any(path.is_file() for path in study.saved_directory.rglob("*")):
        return
    for directory in _find_orphaned_directories(study.path):
        if contents := _describe_matching_contents(workspace, directory):
            raise StorageError(
                f"{directory} has no study file, but holds {' and '.join(contents)} of {study.path.name}. "
                f"If the study file was renamed, rename the directory to {study.saved_directory.name}. "
                "To start without it, move it to another directory."
            )


def _find_orphaned_directories(study_path: Path) -> Iterator[Path]:
    for directory in sorted(study_path.parent.glob("*.saved/")):
        if not any(directory.with_suffix(suffix).is_file() for suffix in (".toml", study_path.suffix)):
            yield directory


def _describe_matching_contents(workspace: Workspace, directory: Path) -> list[str]:
    """Return a noun phrase for each kind of state in `directory` that matches the study. Corrupt files match none."""
    contents = []
    with suppress(OodscopeError):
        if verdict_count := _count_matching_verdicts(workspace, directory):
            contents.append(format_count(verdict_count, "verdict"))
    with suppress(OodscopeError):
        if _has_matching_refit(workspace, directory):
            contents.append("a refit")
    with suppress(OodscopeError):
        if _has_matching_training_state(workspace, directory):
            contents.append("the training state")
    return contents


def _count_matching_verdicts(workspace: Workspace, directory: Path) -> int:
    verdicts = VerdictStore(directory / "verdicts.sqlite").read_latest()
    if not verdicts:
        return 0
    identities = {identity for images in workspace.input_sets.values() for identity in images.identities.tolist()}
    return len(identities & verdicts.keys())


def _has_matching_refit(workspace: Workspace, directory: Path) -> bool:
    """Return whether `train` matches the size and classes that `added.json` recorded before its last refit."""
    additions = TrainingAdditions.read(directory)
    if not additions.images or not additions.before:
        return False
    train = workspace.input_sets["train"]
    # The recorded values include the images and classes of any earlier refit.
    earlier_image_count = additions.before["images"] - len(train)
    added_keys = {normalize_class_name(image.label) for image in additions.images.values()}
    recorded_keys = set(map(normalize_class_name, additions.before["classes"]))
    train_keys = set(map(normalize_class_name, train.summary.classes))
    return 0 <= earlier_image_count <= len(additions.images) and train_keys <= recorded_keys <= train_keys | added_keys


def _has_matching_training_state(workspace: Workspace, directory: Path) -> bool:
    """Return whether `directory` has the study's hold-out record or weights, which are named by hashes of `train`."""

    def has_counterpart(saved_path: Path) -> bool:
        return (directory / saved_path.relative_to(workspace.study.saved_directory)).exists()

    if workspace.hold_out and has_counterpart(workspace.hold_out.record_path):
        return True
    if not any(directory.glob("weights/*.safetensors")):
        return False
    Plan(workspace.build_set_jobs()).run()
    return any(
        has_counterpart(run.model.get_weights_path(run.seed))
        for run in workspace.list_runs()
        if isinstance(run.model, NetworkModel) and run.model.strategy.is_trainable
    )
