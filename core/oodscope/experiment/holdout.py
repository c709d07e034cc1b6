"""The split of `train` into training and calibration (`id`) images, for a study that names no `id` set."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oodscope.cache.files import acquire_file_lock, open_atomic
from oodscope.cache.keys import METADATA, CacheKey, hash_bytes, hash_json
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet, Role
from oodscope.data.image_set import ImageSubset
from oodscope.data.outputs import normalize_rows
from oodscope.data.scan import compute_appearance_vectors
from oodscope.experiment.plan import Job
from oodscope.experiment.providers.network import NetworkModel
from oodscope.models.spec import LAST_LAYER
from oodscope.numerics.neighbors.near_duplicates import (
    MIN_NEAR_DUPLICATE_FRACTION,
    find_near_duplicate_groups,
    ungroup_single_group_classes,
)
from oodscope.runtime.errors import DataError, NotReadyError, StorageError
from oodscope.runtime.lazy_array import Array

FORMAT_VERSION = 1
# The fewest independent calibration images that allow a conformal p-value of 0.05.
MIN_CALIBRATION_IMAGE_COUNT = 19
# One image in this many is held out.
HOLD_OUT_DIVISOR = 10
TRAIN_SPLIT, ID_SPLIT, UNUSED_SPLIT = range(3)


@dataclass(eq=False)
class HoldOut:
    """A deterministic split of `full_set` that limits the leakage of near duplicates between `train` and `id`.

    Attributes:
        full_set: The study's `train` set before the split.
        frozen_model: A pretrained model whose features help to find near duplicates, if the study has one.
        saved_directory: The study's `.saved` directory.
    """

    full_set: ImageSet
    frozen_model: NetworkModel | None
    saved_directory: Path
    _assignments: Array | None = None

    def build_subsets(self) -> dict[str, ImageSet]:
        """Return the `train` and `id` subsets. They can be read only after the job from `build_job` has run."""
        return {"train": self._build_subset("train", TRAIN_SPLIT), "id": self._build_subset("id", ID_SPLIT)}

    def _build_subset(self, role: Role, split: int) -> ImageSet:
        def get_indices() -> Array:
            return np.flatnonzero(self.get_split_assignments() == split)

        full_set = self.full_set
        return ImageSubset(role, role, full_set.source, full_set.spec, train_set=full_set, get_indices=get_indices)

    def build_job(self) -> Job:
        """Return the job that computes the split."""
        embedding_jobs = self.frozen_model.build_embedding_jobs(self.full_set) if self.frozen_model else []
        return Job(
            "Holding out a part of train",
            run=self._compute_and_save_split,
            is_done=lambda: len(self.get_split_assignments()),
            dependencies=embedding_jobs,
        )

    @property
    def _cache_key(self) -> CacheKey:
        model_keys = self.frozen_model.list_frozen_keys() if self.frozen_model else []
        return CacheKey(METADATA, "hold-out split", self.full_set.key, *model_keys)

    @property
    def record_path(self) -> Path:
        """The file that stores the split. It is written only if near-duplicate groups affected the split.

        Another model or machine could find different groups, which would change `train` and so retrain every model.
        """
        file_stem = hash_json(self.full_set.content_hash, self.full_set.spec.seed)
        return self.saved_directory / "held-out" / f"{file_stem}.json"

    def get_split_assignments(self) -> Array:
        """Return TRAIN_SPLIT, ID_SPLIT or UNUSED_SPLIT for each image, or raise NotReadyError before the job."""
        if self._assignments is None and self.record_path.exists():
            self._assignments = self._read_record()
        if self._assignments is None:
            split = self.full_set.store.find(self._cache_key)
            # A split by groups is valid only once it has been saved to `record_path`.
            if split is None or split["uses_groups"]:
                raise NotReadyError('"id" is not held out of "train" yet. `results.run()` does that.')
            self._assignments = split["assignments"]
        return self._assignments

    def _compute_and_save_split(self) -> None:
        split = self.full_set.store.get_or_compute(self._cache_key, self._compute_split)
        if split["uses_groups"]:
            self._write_record(split["assignments"])
        self._assignments = split["assignments"]

    def _write_record(self, assignments: Array) -> None:
        """Save indices in content order, which does not change when files are renamed."""
        ordered_assignments = assignments[self.full_set.content_order]
        record = {
            "format": FORMAT_VERSION,
            "id": np.flatnonzero(ordered_assignments == ID_SPLIT).tolist(),
            "unused": np.flatnonzero(ordered_assignments == UNUSED_SPLIT).tolist(),
        }
        with acquire_file_lock(self.record_path), open_atomic(self.record_path, durable=True) as file:
            file.write(json.dumps(record).encode())

    def _read_record(self) -> Array:
        assignments = np.full(len(self.full_set), TRAIN_SPLIT)
        content_order = self.full_set.content_order
        try:
            record = json.loads(self.record_path.read_bytes())
            if record["format"] > FORMAT_VERSION:
                raise StorageError(f"{self.record_path} was written by a newer oodscope. Upgrade to open it.")
            assignments[content_order[record["id"]]] = ID_SPLIT
            assignments[content_order[record["unused"]]] = UNUSED_SPLIT
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StorageError(f"{self.record_path} is corrupt ({error}). Restore it, or delete it.") from error
        return assignments

    def _compute_split(self) -> CacheEntry:
        full_set = self.full_set
        content_order = full_set.content_order
        appearance_vectors = normalize_rows(compute_appearance_vectors(full_set.scan)[content_order])
        features = None
        if self.frozen_model is not None:
            features = normalize_rows(self.frozen_model.get_embeddings(full_set).read(LAST_LAYER, content_order))
        group_ids = find_near_duplicate_groups(appearance_vectors, features)

        # Sort keys are hashes of content, so exact copies stay together and adding an image reassigns few others.
        identities = full_set.identities[content_order]
        hashes = (hash_bytes(f"{full_set.spec.seed}{identity}".encode()) for identity in identities)
        sort_keys = np.array([int(hex_digest[:15], 16) for hex_digest in hashes])

        ordered_assignments, uses_groups = assign_splits(sort_keys, full_set.labels[content_order], group_ids)
        if not (ordered_assignments == ID_SPLIT).any():
            raise DataError(f'Set "train": {_explain_empty_hold_out(full_set.labels)}, or add an "id" set.')
        assignments = np.empty(len(full_set), np.int8)
        assignments[content_order] = ordered_assignments
        return {"assignments": assignments, "uses_groups": uses_groups}


def _explain_empty_hold_out(labels: Array) -> str:
    image_count = len(labels)
    class_count = len(np.unique(labels))
    if class_count == image_count > 1:
        return (
            f"each of its {image_count} classes has one image, which is needed for training, so none can be held out. "
            "If the subdirectories are not classes, put the images in one directory. Otherwise add images"
        )
    if image_count < HOLD_OUT_DIVISOR:
        return f"it has only {image_count} of the {HOLD_OUT_DIVISOR} images needed to hold out a tenth. Add images"
    return (
        f"its {image_count} images form too few near-duplicate groups in each class to hold out one group and train "
        "on another. Add images"
    )


def assign_splits(sort_keys: Array, labels: Array, group_ids: Array) -> tuple[Array, bool]:
    """Assign each image to a split, holding out those with the lowest `sort_keys`.

    By default, a tenth of the images are held out individually. Whole near-duplicate groups are held out instead in
    two cases: more than `MIN_NEAR_DUPLICATE_FRACTION` of that tenth have a near duplicate among the remaining images,
    or the tenth is smaller than `MIN_CALIBRATION_IMAGE_COUNT` and half of the images would reach that count.

    Args:
        sort_keys: Pseudo-random integers, shape (n_images,).
        labels: Class labels, shape (n_images,).
        group_ids: The near-duplicate group of each image, shape (n_images,).

    Returns:
        The split of each image, and whether near-duplicate groups affected the assignment.
    """
    image_count = len(sort_keys)
    class_indices = np.unique(labels, return_inverse=True)[1]
    group_ids = ungroup_single_group_classes(group_ids, labels)

    key_threshold = np.sort(sort_keys)[image_count // HOLD_OUT_DIVISOR]
    is_held_out = (sort_keys < key_threshold) & _compute_eligibility(sort_keys, class_indices)
    held_out_count = is_held_out.sum()
    leaked_count = np.isin(group_ids[is_held_out], group_ids[~is_held_out]).sum()
    has_leak = leaked_count > MIN_NEAR_DUPLICATE_FRACTION * held_out_count
    needs_more_images = held_out_count < MIN_CALIBRATION_IMAGE_COUNT <= image_count / 2
    if not has_leak and not needs_more_images:
        return np.where(is_held_out, ID_SPLIT, TRAIN_SPLIT), False
    return _assign_splits_by_group(sort_keys, class_indices, group_ids)


def _assign_splits_by_group(sort_keys: Array, class_indices: Array, group_ids: Array) -> tuple[Array, bool]:
    """Hold out the near-duplicate groups whose first images have the lowest `sort_keys`."""
    image_count = len(sort_keys)
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_count = len(first_indices)
    group_keys = sort_keys[first_indices][group_indices]

    reserved_keys = group_keys[~_compute_eligibility(group_keys, class_indices)]
    candidate_keys, group_sizes = np.unique(group_keys[~np.isin(group_keys, reserved_keys)], return_counts=True)
    # A larger group is probably several groups that were merged.
    max_group_size = max(image_count / HOLD_OUT_DIVISOR, 3 * np.median(np.bincount(group_indices)))
    candidate_keys = candidate_keys[group_sizes <= max_group_size]
    group_sizes = group_sizes[group_sizes <= max_group_size]

    groups_in_tenth = np.searchsorted(group_sizes.cumsum(), image_count // HOLD_OUT_DIVISOR) + 1
    target_group_count = max(MIN_CALIBRATION_IMAGE_COUNT, groups_in_tenth)
    held_out_keys = candidate_keys[: min(target_group_count, group_count // 2)]
    assignments = np.where(np.isin(group_keys, held_out_keys), ID_SPLIT, TRAIN_SPLIT)
    if len(held_out_keys) < MIN_CALIBRATION_IMAGE_COUNT:
        # Keep one image per group: near duplicates would count as independent calibration images.
        assignments[(assignments == ID_SPLIT) & (sort_keys != group_keys)] = UNUSED_SPLIT
    return assignments, group_count < image_count


def _compute_eligibility(sort_keys: Array, class_indices: Array) -> Array:
    """Return a mask of the images that may be held out. Each class keeps its image with the highest sort key."""
    highest_keys = np.zeros(class_indices.max() + 1, np.int64)
    np.maximum.at(highest_keys, class_indices, sort_keys)
    return sort_keys < highest_keys[class_indices]
