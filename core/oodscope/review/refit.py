"""Addition of reviewed images to a study's training and calibration sets, and a report of the effect."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oodscope.audit.diagnosis import diagnose_audit
from oodscope.audit.flags import AuditResult
from oodscope.cache.files import acquire_file_lock, open_atomic
from oodscope.data.class_names import normalize_class_name
from oodscope.data.source import UNLABELED
from oodscope.display.formats import format_count
from oodscope.experiment import Workspace
from oodscope.experiment.training_additions import AddedImage, AdditionRole, TrainingAdditions
from oodscope.review.sorting import ReviewedImage, iter_reviewed_images
from oodscope.review.summary import get_ranked_identities
from oodscope.review.verdicts import Verdict
from oodscope.runtime.errors import InvalidInputError, StorageError

logger = logging.getLogger(__name__)

CALIBRATION_FRACTION = 1 / 3  # of the added images of a new class


def collect_training_labels(workspace: Workspace, verdicts: Mapping[str, Verdict]) -> dict[str, str]:
    """Return the class label, by identity, of each image that `verdicts` add to the study.

    If `train` is unlabelled, an "id" verdict needs no label. Images of the original `train` and `id` are excluded.
    """
    added_identities = workspace.additions.images.keys()
    is_unlabeled = not workspace.input_sets["train"].summary.classes
    original_identities = set()
    for image_set in workspace.input_sets.values():
        if image_set.role in ("train", "id"):
            original_identities.update(image_set.identities.tolist())
    original_identities -= added_identities

    reviewed_identities = [image.identity for image in iter_reviewed_images(workspace, verdicts)]
    labels = {}
    for identity in [*added_identities, *reviewed_identities]:
        verdict = verdicts.get(identity)
        if verdict is None or identity in original_identities:
            continue
        if verdict.label or (is_unlabeled and verdict.verdict == "id"):
            labels[identity] = verdict.label
    return labels


def assign_roles(workspace: Workspace, labels: Mapping[str, str]) -> dict[str, AdditionRole]:
    """Return the role of each identity in `labels`: "id" for part of each new class, and otherwise "train".

    A conformal p-value is valid only for classes that the calibration set contains. The original classes are already
    there, and their reviewed images are mostly flagged ones, which would bias the threshold upwards.
    """
    roles: dict[str, AdditionRole] = dict.fromkeys(labels, "train")
    if workspace.hold_out:  # The hold-out draws calibration images from every class of `train`.
        return roles
    original_keys = {
        normalize_class_name(name) for name in (UNLABELED, *workspace.input_sets["train"].original_classes)
    }
    identities_by_class = defaultdict(list)
    # Identities are content hashes, so their order is pseudorandom and independent of file names.
    for identity in sorted(labels):
        identities_by_class[normalize_class_name(labels[identity])].append(identity)
    for key, identities in identities_by_class.items():
        if key not in original_keys:
            calibration_count = int(CALIBRATION_FRACTION * len(identities))
            for identity in identities[:calibration_count]:
                roles[identity] = "id"
    return roles


def count_pending_changes(workspace: Workspace, verdicts: Mapping[str, Verdict]) -> dict[str, int]:
    """Return the non-zero counts of images that `add_to_training` would "add", "remove" and "update".

    An update changes an added image's label or role.
    """
    labels = collect_training_labels(workspace, verdicts)
    expected = {identity: (labels[identity], role) for identity, role in assign_roles(workspace, labels).items()}
    stored = {identity: (image.label, image.role) for identity, image in workspace.additions.images.items()}
    counts = {
        "add": len(expected.keys() - stored.keys()),
        "remove": len(stored.keys() - expected.keys()),
        "update": sum(expected[identity] != stored[identity] for identity in expected.keys() & stored.keys()),
    }
    return {change: count for change, count in counts.items() if count}


def add_to_training(workspace: Workspace, verdicts: Mapping[str, Verdict], audit: AuditResult) -> None:
    """Store the labelled images for the next `open_study`, with a summary of `audit` for `what_changed`.

    Repeating the call is not an error, so a `refit` that was interrupted after this step can be run again.
    """
    if not count_pending_changes(workspace, verdicts):
        message = 'No verdict names a class for an audit image that "train" lacks, so there is nothing to add.'
        if not workspace.additions.before:
            raise InvalidInputError(message)
        logger.info(f"{message} The previous refit remains in effect.")
        return
    saved_directory = workspace.study.saved_directory
    labels = collect_training_labels(workspace, verdicts)
    _check_models_can_refit(workspace, set(labels.values()))
    record_path = TrainingAdditions.get_record_path(saved_directory)
    with acquire_file_lock(record_path):
        if TrainingAdditions.read(saved_directory) != workspace.additions:
            raise StorageError("Images have been added since the study was opened. Reload the study, and try again.")
        stored_images = dict(workspace.additions.images)
        for image in iter_reviewed_images(workspace, verdicts):
            if image.identity in labels and image.identity not in stored_images:
                stored_images[image.identity] = _store_copy(image, record_path.parent)
        added_images = {
            identity: stored_images[identity].model_copy(update={"label": labels[identity], "role": role})
            for identity, role in assign_roles(workspace, labels).items()
        }
        previous_state = _summarize_state(workspace, added_images, audit)
        TrainingAdditions(images=added_images, before=previous_state).write(saved_directory)


def describe_refit_changes(workspace: Workspace, audit: AuditResult) -> list[str]:
    """Return sentences that compare the study and its `audit` with their state before the last refit."""
    previous_state = workspace.additions.before
    current_state = _summarize_state(workspace, workspace.additions.images, audit)
    sentences = [f'"train" went from {previous_state["images"]:,} images to {current_state["images"]:,}.']
    new_classes = [f'"{name}"' for name in current_state["classes"] if name not in previous_state["classes"]]
    if new_classes:
        sentences.append(f"New among its classes: {', '.join(new_classes)}.")
    id_set = workspace.input_sets.get("id")
    if id_set is not None and id_set.source.added_count:
        calibration_images = format_count(id_set.source.added_count, "added image")
        sentences.append(f'"id" includes {calibration_images}, to calibrate the new classes.')
    for name, current in current_state["sets"].items():
        previous = previous_state["sets"].get(name)
        if not previous or previous["content"] != current["content"]:
            continue
        sentence = (
            f'Among the {current["others"]:,} images of "{name}" that were not added, the flags went from '
            f"{previous['flagged']:,} to {current['flagged']:,}."
        )
        if previous["finding"] != current["finding"]:
            sentence += f' Its finding went from "{previous["finding"]}" to "{current["finding"]}".'
        sentences.append(sentence)
    return sentences


def _check_models_can_refit(workspace: Workspace, labels: set[str]) -> None:
    """Raise `InvalidInputError` unless every model of the study can be fitted on new images with these `labels`."""
    if not workspace.study.has_train:
        raise InvalidInputError('The study has no "train" to add images to.')
    if workspace.study.memory.modules:
        _check_audit_sets_have_files(workspace)
    train_classes = workspace.input_sets["train"].summary.classes
    new_classes = sorted(labels - {UNLABELED, *train_classes}) if train_classes else []
    for model in workspace.models.values():
        if not model.has_network:
            raise InvalidInputError(f'Model "{model.name}" has only outputs and no network, so it cannot be refitted.')
        spec = model.spec
        if new_classes and (spec.classes or (spec.is_user_trained and spec.strategy.keeps_classifier)):
            raise InvalidInputError(
                f'Model "{model.name}" has a fixed list of classes, which "{new_classes[0]}" is not in.'
            )


def _check_audit_sets_have_files(workspace: Workspace) -> None:
    """Raise `InvalidInputError` for an audit set of tensors, which a stored image file would not reproduce."""
    for name in workspace.list_pool_names("audit"):
        if workspace.sets[name].source.base_source.has_tensors:
            raise InvalidInputError(
                f'Set "{name}" holds tensors, but a refit stores image files. Add the reviewed images to your training '
                "dataset, or give the audit set as a path or as images."
            )


def _store_copy(image: ReviewedImage, directory: Path) -> AddedImage:
    """Write a durable copy of `image` into `directory`, and return its record with an empty label."""
    content, suffix = image.read_content()
    file_name = image.identity + suffix
    with open_atomic(directory / file_name, durable=True) as file:
        file.write(content)
    return AddedImage(file=file_name, name=f"added from {image.image_set.name}/{image.name}", label="")


def _summarize_state(
    workspace: Workspace, added_images: Mapping[str, AddedImage], audit: AuditResult
) -> dict[str, Any]:
    """Return the size and classes of `train`, and each audit set's finding and flag count, as `added.json` stores them.

    The counts exclude `added_images`, because a model does not flag its own training images.
    """
    is_added = get_ranked_identities(audit).isin(added_images.keys())
    other_rows = audit.ranking[~is_added]
    set_summaries = {}
    for diagnosis in diagnose_audit(audit):
        is_flagged = other_rows.loc[other_rows["set"] == diagnosis.set, "flagged"]
        set_summaries[diagnosis.set] = {
            "content": workspace.sets[diagnosis.set].content_hash,
            "finding": diagnosis.finding,
            "flagged": int(is_flagged.sum()),
            "others": len(is_flagged),
        }
    train_set = workspace.input_sets["train"]
    return {"images": len(train_set), "classes": train_set.summary.classes, "sets": set_summaries}
