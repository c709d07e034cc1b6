"""Detection metrics for each class, and the ID classes that OOD classes are confused with."""

import numpy as np
import pandas as pd

from oodscope.data.outputs import Outputs
from oodscope.detectors import Detector
from oodscope.experiment import Pool
from oodscope.numerics.gaussian import group_indices_by_class
from oodscope.numerics.metrics import METRIC_NAMES, DetectionCurve
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array


def class_metrics(pool: Pool, detector: str | Detector) -> pd.DataFrame:
    """Evaluate each OOD class against all ID images, and each ID class against all OOD images.

    Args:
        pool: The pool of an OOD set.
        detector: A detector or its label.

    Returns:
        One row per class, by increasing AUROC, with the columns `side` ("id" or "ood"), `label`, `images` (the number
        of images), `auroc`, `aupr`, `fpr95` and `fpr95_id_positive`.

    Raises:
        InvalidInputError: If `pool` holds an audit set,
            or if `detector` is unknown or not supported by the model.
    """
    pool.check_ood_labels()
    scores_key = pool.cache.get_scores_key(pool.run.get_detector(detector))
    records = pool.cache.get_or_compute_array("classes", lambda: _compute_class_records(pool, detector), scores_key)
    return pd.DataFrame(records).sort_values("auroc", kind="stable", ignore_index=True)


def _compute_class_records(pool: Pool, detector: str | Detector) -> Array:
    """Return the rows of `class_metrics` as a structured array, which the cache can store."""
    id_scores, ood_scores = pool.split(pool.scores(detector))
    id_labels = pool.id_set.labels
    ood_labels = pool.target_set.labels
    rows = []
    for label, indices in zip(*group_indices_by_class(ood_labels, len(ood_scores)), strict=True):
        curve = DetectionCurve.from_scores(id_scores, ood_scores[indices])
        rows.append(("ood", str(label), len(indices), *curve.compute_metrics()))
    for label, indices in zip(*group_indices_by_class(id_labels, len(id_scores)), strict=True):
        curve = DetectionCurve.from_scores(id_scores[indices], ood_scores)
        rows.append(("id", str(label), len(indices), *curve.compute_metrics()))
    label_dtype = np.result_type(id_labels, ood_labels)
    metric_fields = [(name, float) for name in METRIC_NAMES]
    return np.array(rows, [("side", "U3"), ("label", label_dtype), ("images", int), *metric_fields])


def mistaken_for(pool: Pool, detector: str | Detector, label: str) -> pd.DataFrame:
    """Count the ID classes that the model predicts for the images of one OOD class.

    If the model has no classifier, an image's class is that of its nearest training image.

    Args:
        pool: The pool of an OOD set or an audit set.
        detector: The detector, or its label, whose scores order the images.
        label: The name of a class in that set.

    Returns:
        One row per `id_class`, most frequent first, with the number of `images`, their fraction of the OOD class
        (`share`), and their pool indices by increasing score (`positions`).

    Raises:
        InvalidInputError: If the set has no class `label`,
            or if `detector` is unknown or not supported by the model.
    """
    label = str(label)
    pool_indices = len(pool.id_set) + np.flatnonzero(pool.target_set.labels == label)
    image_count = len(pool_indices)
    if not image_count:
        class_names = np.unique(pool.target_set.labels).tolist()
        raise InvalidInputError(f'Set "{pool.name}" has no class "{label}". {format_suggestion(label, class_names)}')
    scores = pool.scores(detector)[pool_indices]
    pool_indices = pool_indices[np.argsort(scores, kind="stable")]
    id_classes, indices_by_class = group_indices_by_class(_predict_id_classes(pool, pool_indices), image_count)
    rows = [
        (str(id_class), len(indices), len(indices) / image_count, pool_indices[indices])
        for id_class, indices in zip(id_classes, indices_by_class, strict=False)
    ]
    frame = pd.DataFrame(rows, columns=["id_class", "images", "share", "positions"])
    return frame.sort_values("images", ascending=False, kind="stable", ignore_index=True)


def _predict_id_classes(pool: Pool, pool_indices: Array) -> Array:
    """Return the classifier's predictions at `pool_indices`, or without one, the nearest training images' labels."""
    predictions = pool.images["prediction"].iloc[pool_indices].to_numpy(str)
    if (predictions != "").all():
        return predictions
    outputs = Outputs.join((pool.outputs, pool_indices))
    nearest_indices = pool.reference.neighbors(outputs).indices[:, 0]
    return pool.train_set.labels[nearest_indices]
