"""Splits of `train` that hold out some of its classes, which then stand for classes that the study has never seen."""

from dataclasses import dataclass

import numpy as np

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import FROZEN_LAYER, Outputs
from oodscope.detectors.fused.components import concatenate_normalized_layers
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.run import Run
from oodscope.numerics.neighbors.near_duplicates import find_near_duplicate_groups, ungroup_single_group_classes
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import memoize

MAX_FOLD_COUNT = 4
MIN_TRAIN_IMAGE_COUNT = 60
# A smaller class is too small to be split, and its recall would be mostly noise.
MIN_CLASS_IMAGE_COUNT = 5
# A larger training set is subsampled, which bounds the cost of the folds' fits.
MAX_IMAGE_COUNT = 4000
MAX_CLASS_COUNT = 200
# A fold's ID images are one in `_MAX_ID_DIVISOR` of its known classes' images, or more to reach `_MIN_ID_IMAGE_COUNT`.
_MAX_ID_DIVISOR = 4
_MIN_ID_IMAGE_COUNT = 20
# A fold is dropped if it has fewer images to fit on, or fewer ID images, as when it holds out a dominant class.
_MIN_SIDE_IMAGE_COUNT = 10


@dataclass(frozen=True, eq=False)
class ClassFold:
    """Disjoint indices into `train`, each in a random order that does not depend on file names.

    Attributes:
        fit_indices: The images that detectors are fitted on.
        id_indices: Other images of the same classes, which share no near-duplicate group with `fit_indices`.
        ood_indices: The images of the held-out classes.
    """

    fit_indices: Array
    id_indices: Array
    ood_indices: Array


def get_no_folds_reason(run: Run) -> str | None:
    """Return a sentence on why classes cannot be held out under `run`, or None if they can."""
    return memoize(run.memo, "no folds reason", lambda: _find_no_folds_reason(run))


def _find_no_folds_reason(run: Run) -> str | None:
    train_set = run.sets["train"]
    if run.spec.strategy.is_zero_shot:
        return f'Model "{run.name}" is zero-shot, and its prompts name every class.'
    class_sizes = np.unique(train_set.labels, return_counts=True)[1]
    class_sizes = class_sizes[class_sizes >= MIN_CLASS_IMAGE_COUNT]
    if len(class_sizes) < 2:
        return f'"train" has fewer than two classes of at least {MIN_CLASS_IMAGE_COUNT} images.'
    if class_sizes.sum() < MIN_TRAIN_IMAGE_COUNT:
        return f'"train" has fewer than {MIN_TRAIN_IMAGE_COUNT} images in classes that are large enough to hold out.'
    if _has_trained_features(run):
        return f'The features of model "{run.name}" were trained on every class, so no class is unseen to them.'
    return None


def has_unknown_training_data(run: Run) -> bool:
    """Return whether the user supplied the network or features of `run`, so that they may have seen the classes."""
    return run.spec.is_user_trained or not run.has_network


def _has_trained_features(run: Run) -> bool:
    """Return whether the backbone of `run` is known, or strongly suggested by its classifier, to have seen `train`."""
    if run.has_network and not run.spec.is_frozen:
        return True
    if not has_unknown_training_data(run):
        return False
    train_classes = run.sets["train"].summary.classes
    if isinstance(run.model, NetworkModel) and run.model.strategy.is_trainable:
        return _get_original_class_count(run.model) == len(train_classes)
    return len(run.classes) == len(train_classes) or set(train_classes) <= set(run.classes)


def _get_original_class_count(model: NetworkModel) -> int:
    """Return the number of outputs of the classifier that the backbone came with, or 0 if it had none."""

    def count_outputs() -> CacheEntry:
        classifier = model.encoder.backbone.classifier
        return {"count": 0 if classifier is None else classifier.out_features}

    key = CacheKey(METADATA, "original class count", model.embeddings_key)
    return model.store.get_or_compute(key, count_outputs)["count"]


def get_class_folds(run: Run) -> list[ClassFold]:
    """Return folds that hold out each class at most once. `get_no_folds_reason(run)` must be None."""
    return memoize(run.memo, "class folds", lambda: _build_class_folds(run))


def _build_class_folds(run: Run) -> list[ClassFold]:
    train_set = run.sets["train"]
    shuffled_indices = train_set.sample_indices(len(train_set))
    class_names, class_sizes = np.unique(train_set.labels, return_counts=True)
    class_names = np.random.default_rng(0).permutation(class_names[class_sizes >= MIN_CLASS_IMAGE_COUNT])
    class_names = class_names[:MAX_CLASS_COUNT]
    indices = _subsample_classes(shuffled_indices, train_set.labels, class_names)
    labels = train_set.labels[indices]
    group_ranks = _rank_groups(select_frozen_outputs(run.reference.train, indices), labels)

    fold_count = min(MAX_FOLD_COUNT, len(class_names))
    folds = []
    for fold_index in range(fold_count):
        is_ood = np.isin(labels, class_names[fold_index::fold_count])
        id_divisor = np.clip((~is_ood).sum() // _MIN_ID_IMAGE_COUNT, 2, _MAX_ID_DIVISOR)
        is_id = ~is_ood & (group_ranks % id_divisor == fold_index % id_divisor)
        is_fit = ~is_ood & ~is_id
        # A class that lies entirely on the ID side would be unseen too.
        is_id &= np.isin(labels, labels[is_fit])
        if min(is_fit.sum(), is_id.sum()) >= _MIN_SIDE_IMAGE_COUNT:
            folds.append(ClassFold(indices[is_fit], indices[is_id], indices[is_ood]))
    if not folds:
        raise DataError('Set "train" has too few images that are not near duplicates to hold out a class.')
    return folds


def _subsample_classes(shuffled_indices: Array, labels: Array, class_names: Array) -> Array:
    """Return about `MAX_IMAGE_COUNT` of the `shuffled_indices` in `class_names`, in proportion to the class sizes."""
    indices = shuffled_indices[np.isin(labels[shuffled_indices], class_names)]
    is_selected = np.arange(len(indices)) < MAX_IMAGE_COUNT
    selected_labels = labels[indices]
    for class_name in class_names:
        is_selected[np.flatnonzero(selected_labels == class_name)[:MIN_CLASS_IMAGE_COUNT]] = True
    return indices[is_selected]


def _rank_groups(outputs: Outputs, labels: Array) -> Array:
    """Number the near-duplicate groups of `outputs` class by class, so that every n-th group is a stratified sample."""
    appearance = concatenate_normalized_layers(outputs, ["early"])[:] if "early" in outputs.layers else outputs.unit[:]
    group_ids = ungroup_single_group_classes(find_near_duplicate_groups(appearance, outputs.unit[:]), labels)
    _, first_rows, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_order = np.lexsort((first_rows, labels[first_rows]))
    return np.argsort(group_order)[group_indices]


def select_frozen_outputs(train: Outputs, indices: Array) -> Outputs:
    """Return the rows `indices` of `train` without the trained head's features, the logits and the network's hooks."""
    return Outputs(
        train.backbone_features[indices],
        labels=None if train.labels is None else train.labels[indices],
        layers={name: values[indices] for name, values in train.layers.items() if name != FROZEN_LAYER},
        name=train.name,
    )
