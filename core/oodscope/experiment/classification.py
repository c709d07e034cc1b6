"""The class names of a model's logits, and its classification errors."""

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.logit.predictions import predict_class_indices, predict_class_names
from oodscope.experiment.providers.base import Model
from oodscope.numerics.gaussian import group_indices_by_class
from oodscope.runtime.errors import ConfigError, DataError
from oodscope.runtime.lazy_array import Array

# Each class is matched to the logit that its training images predict most often. The logits are reported as permuted
# only if the matched logits cover this fraction of all logits, and the matching corrects this many predictions.
MIN_MATCHED_CLASS_FRACTION = 0.9
MIN_CORRECTED_PREDICTION_COUNT = 10


def get_logit_class_names(model: Model, train_outputs: Outputs) -> list[str]:
    """Return the class name of each logit column: the model's classes if they match in number, else "0", "1", ..."""
    if train_outputs.logits is None:
        return []
    logit_count = train_outputs.logits.shape[1]
    if len(model.classes) == logit_count:
        return model.classes
    if model.spec.classes:
        raise ConfigError(f'Model "{model.name}" has {logit_count} logits, but `classes` lists {len(model.classes)}.')
    return [str(column) for column in range(logit_count)]


def check_logit_order(model: Model, train_outputs: Outputs, class_names: list[str]) -> None:
    """Raise DataError if a user's classifier orders its logits differently from `class_names`.

    The classifier was trained on `train`, so a class's logit is the one that its training images predict most often.
    """
    strategy = model.spec.strategy
    is_order_known = model.spec.classes or (model.has_network and (strategy.is_trainable or strategy.is_zero_shot))
    labels = train_outputs.labels
    if is_order_known or labels is None or set(class_names) != set(labels.tolist()):
        return

    predicted_columns = predict_class_indices(train_outputs)
    label_names, indices_by_class = group_indices_by_class(labels, len(train_outputs))
    class_by_column = {}
    best_correct_count = 0
    for label_name, indices in zip(label_names.tolist(), indices_by_class, strict=True):
        prediction_counts = np.bincount(predicted_columns[indices], minlength=len(class_names))
        class_by_column[int(prediction_counts.argmax())] = label_name
        best_correct_count += int(prediction_counts.max())
    correct_count = (np.array(class_names)[predicted_columns] == labels).sum()
    mismatched_columns = [column for column, name in sorted(class_by_column.items()) if class_names[column] != name]

    is_permuted = (
        len(class_by_column) >= MIN_MATCHED_CLASS_FRACTION * len(class_names)
        and len(mismatched_columns) > 1
        and best_correct_count >= correct_count + MIN_CORRECTED_PREDICTION_COUNT
        and best_correct_count > len(train_outputs) / 2
    )
    if not is_permuted:
        return
    remedy = "List the model's `classes` in the order of its logits"
    if not model.list_input_files() and not model.has_network:
        remedy = "Save each label as the number of its logit, or sort the logits by class name"
    column = mismatched_columns[0]
    raise DataError(
        f'Model "{model.name}": its logits are not in the order of the sorted classes. In "train", logit '
        f'{column} corresponds to "{class_by_column[column]}", and not to "{class_names[column]}". {remedy}.'
    )


def compute_classification_errors(outputs: Outputs, class_names: list[str]) -> Array:
    """Return 1 for each misclassified image, 0 for each correct one, and NaN without a label or a classifier."""
    if outputs.logits is None or outputs.labels is None or not np.isin(outputs.labels, class_names).any():
        return np.full(len(outputs), np.nan, np.float32)
    is_misclassified = predict_class_names(outputs, class_names) != outputs.labels
    return np.where(outputs.labels == "", np.nan, is_misclassified).astype(np.float32)


def compute_accuracy(classification_errors: Array) -> float | None:
    """Return the fraction of zeros among the `classification_errors` that are not NaN, or None if all are NaN."""
    labeled_errors = classification_errors[~np.isnan(classification_errors)]
    return float(np.mean(labeled_errors == 0)) if len(labeled_errors) else None
