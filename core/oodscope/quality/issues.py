"""The issues that `oodscope check` lists for one set: outliers, duplicates and label errors."""

from pathlib import Path

import numpy as np
import pandas as pd

from oodscope.cache.files import get_process_directory
from oodscope.cache.keys import METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.config.arguments import StudyArguments, build_python_study
from oodscope.data import ImageSet
from oodscope.data.duplicate_finder import FINDER_VERSION
from oodscope.data.memory.capture import SetInput, is_path
from oodscope.data.outputs import Outputs
from oodscope.detectors.fused.fused import MAX_NEAR_DUPLICATE_SEARCH_IMAGES
from oodscope.display.formats import format_count
from oodscope.experiment import Workspace, resolve_cache_directory
from oodscope.models.spec import LAST_LAYER
from oodscope.numerics.neighbors.near_duplicates import find_near_duplicate_groups, ungroup_single_group_classes
from oodscope.quality.data_check import compute_signatures
from oodscope.quality.duplicates import group_duplicates, resolve_label_conflicts
from oodscope.quality.label_errors import (
    MIN_DISTINCT_IMAGE_COUNT,
    MIN_LABEL_ERROR_PROBABILITY,
    OUTLIER_Z_THRESHOLD,
    compute_quality_scores,
)
from oodscope.runtime.lazy_array import Array

ISSUE_COLUMNS = ["image", "problem", "score", "suggestion"]
# The display name of each value of the `problem` column.
ISSUE_NOUNS = {"stranger": "outlier", "duplicate": "duplicate", "label": "likely label error"}


def open_check_workspace(target: SetInput, cache: str | Path | None) -> Workspace:
    """Open the study file `target`, or a study without saved state whose `train` is the set `target`."""
    if is_path(target) and Path(target).suffix.lower() == ".toml":
        return Workspace(target, cache)
    # Naming an `id` set allows `target` to be precomputed outputs.
    arguments = StudyArguments(train=target, id=target)
    study = build_python_study(arguments, "check", lambda _: Path.cwd() / ".oodscope-check.saved")
    cache_parent = Path.cwd() if is_path(target) else get_process_directory()
    return Workspace(study, resolve_cache_directory(cache, cache_parent))


def get_outputs_to_check(workspace: Workspace) -> Outputs:
    """Return the outputs of `train` under the first pretrained backbone, frozen, or else under the first model."""
    images = workspace.input_sets["train"]
    frozen_model = workspace.build_frozen_model()
    if frozen_model is None:
        return workspace.prepare_run(extra_sets=[images]).get_outputs(images)
    embeddings = frozen_model.get_embeddings(images)
    layers = {name: embeddings.read(name) for name in embeddings.list_fields()}
    features = layers.pop(LAST_LAYER)
    labels = images.labels if images.summary.classes else None
    return Outputs(features, labels=labels, layers=layers, name=images.name, image_names=images.image_names)


def list_check_warnings(workspace: Workspace) -> list[str]:
    """Return a message for each limitation of `find_issues` on `workspace`."""
    images = workspace.input_sets["train"]
    frozen_model = workspace.build_frozen_model()
    model = frozen_model or workspace.get_model()
    warnings = []
    if len(images) < MIN_DISTINCT_IMAGE_COUNT:
        warnings.append(f"Among fewer than {MIN_DISTINCT_IMAGE_COUNT} images, only duplicates can be found.")
    if not _has_labels_to_check(images):
        warnings.append("The set has fewer than two classes, so no labels were checked.")
    if frozen_model is None or model.spec.is_user_trained:
        warnings.append(
            f'The features are those of model "{model.name}". If it was trained on these images, '
            "it hides some problems."
        )
    return warnings


def find_issues(workspace: Workspace) -> pd.DataFrame:
    """Return one row for each issue in `train`, grouped by type and in order of decreasing score.

    Besides the `ISSUE_COLUMNS`, `position` is the image's index in `train` before any hold-out, and `twin` is the
    index of the image to keep from its duplicate group.
    """
    images = workspace.input_sets["train"]
    if frozen_model := workspace.build_frozen_model():
        outputs_key = frozen_model.embeddings_key
    else:
        outputs_key = workspace.prepare_run(extra_sets=[images]).get_outputs_key(images)
    key = CacheKey(METRICS, ("issues", FINDER_VERSION), outputs_key, images.key)
    entry = workspace.store.get_or_compute(key, lambda: _score_images(images, get_outputs_to_check(workspace)))
    keep_indices = entry["keep_indices"]

    def tabulate_issues(issue_type: str, is_issue: Array, scores: Array, suggestions: Array) -> pd.DataFrame:
        indices = np.flatnonzero(is_issue)
        indices = indices[np.argsort(-scores[indices], stable=True)]
        columns = {
            "image": images.image_names[indices],
            "problem": issue_type,
            "score": scores[indices],
            "suggestion": suggestions[indices],
            "position": indices,
            "twin": keep_indices[indices],
        }
        return pd.DataFrame(columns)

    is_outlier = entry["outlier_scores"] > OUTLIER_Z_THRESHOLD
    is_duplicate = keep_indices != np.arange(len(images))
    is_label_error = entry["label_error_probabilities"] > MIN_LABEL_ERROR_PROBABILITY
    frames = [
        tabulate_issues("stranger", is_outlier, entry["outlier_scores"], np.full(len(images), "")),
        tabulate_issues("duplicate", is_duplicate, entry["similarities"], images.image_names[keep_indices]),
        tabulate_issues("label", is_label_error, entry["label_error_probabilities"], entry["suggested_labels"]),
    ]
    return pd.concat(frames, ignore_index=True)


def summarize_issues(issues: pd.DataFrame, images: ImageSet) -> str:
    """Return a sentence that counts the `issues` of each type that was checked for in `images`."""
    nouns = dict(ISSUE_NOUNS)
    if not _has_labels_to_check(images):
        del nouns["label"]
    if issues.empty:
        *first_nouns, last_noun = nouns.values()
        return f"No {', '.join(first_nouns)} or {last_noun} was found among {len(images):,} images."
    counts = issues["problem"].value_counts()
    *first_phrases, last_phrase = (format_count(int(counts.get(value, 0)), noun) for value, noun in nouns.items())
    return f"Among {len(images):,} images: {', '.join(first_phrases)} and {last_phrase}."


def _score_images(images: ImageSet, outputs: Outputs) -> CacheEntry:
    """Return the fields of `DuplicateGroups` and `QualityScores` for `images`, each of shape (n_images,)."""
    duplicates = group_duplicates(images, outputs.unit)
    # Processing in content order makes the results independent of file names.
    order = images.content_order
    fold_groups = duplicates.keep_indices
    if images.has_pixels and len(images) <= MAX_NEAR_DUPLICATE_SEARCH_IMAGES:
        ordered_groups = find_near_duplicate_groups(compute_signatures(images)[order], outputs.unit[order])
        near_duplicate_groups = np.empty_like(fold_groups)
        near_duplicate_groups[order] = ungroup_single_group_classes(ordered_groups, images.labels[order])
        fold_groups = near_duplicate_groups[fold_groups]
    scores = compute_quality_scores(Outputs.join((outputs, order)), _number_by_first_index(fold_groups[order]))
    inverse_order = np.argsort(order)
    label_error_probabilities = scores.label_error_probabilities[inverse_order]
    duplicates = resolve_label_conflicts(duplicates, images, outputs.unit, label_error_probabilities)
    return {
        "keep_indices": duplicates.keep_indices,
        "similarities": duplicates.similarities,
        "outlier_scores": scores.outlier_scores[inverse_order],
        "label_error_probabilities": label_error_probabilities,
        "suggested_labels": scores.suggested_labels[inverse_order],
    }


def _number_by_first_index(groups: Array) -> Array:
    """Replace each group number with the index of the group's first member."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return first_indices[group_indices]


def _has_labels_to_check(images: ImageSet) -> bool:
    return len(images.summary.classes) > 1
