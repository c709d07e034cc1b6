"""Blockwise evaluation of functions of the logits, and the classifier's predictions."""

from collections.abc import Callable

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks


def apply_to_logits(function: Callable[[Array], Array], outputs: Outputs) -> Array:
    """Apply `function` to blocks of rows of the float64 logits of `outputs`, and concatenate the results."""
    logits = outputs.logits_float64
    return map_blocks(lambda block: function(logits[block]), len(outputs))


def predict_class_indices(outputs: Outputs) -> Array:
    """Return the column of each image's largest logit, shape (n_images,)."""
    return apply_to_logits(lambda logits: logits.argmax(axis=1), outputs)


def predict_class_names(outputs: Outputs, classes: list[str]) -> Array:
    """Return each image's predicted entry of `classes`, or empty strings if there is no classifier."""
    if outputs.logits is None or not classes:
        return np.full(len(outputs), "")
    return np.array(classes)[predict_class_indices(outputs)]
