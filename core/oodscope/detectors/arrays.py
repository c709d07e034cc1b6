"""Scoring arrays directly, without a study."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors import Detector, build_detector, scoring
from oodscope.detectors.labels import parse_label_parameters
from oodscope.detectors.reference import Reference
from oodscope.detectors.requirements import (
    compute_satisfied_needs,
    get_capabilities,
    get_unsupported_reason,
    validate_detector,
)
from oodscope.runtime.errors import InvalidInputError


def score(
    detector: str | Detector,
    train: Reference | Outputs | ArrayLike,
    images: Outputs | ArrayLike,
    **parameters: Any,
) -> Scores:
    """Fit a detector on training features and score images.

    Calls that receive the same `Reference` and `Outputs` objects share their neighbour searches and fitted statistics.

    Args:
        detector: A detector, its name, or a label such as `"knn-distance(k=5)"`.
        train: The training set's outputs, or its features, shape (n_train, n_features).
        images: The outputs to score, or their features, shape (n_images, n_features). A transductive detector treats
            them as the pool.
        **parameters: Values that override the detector's parameters.

    Returns:
        Scores, shape (n_images,). Higher means more likely OOD.

    Raises:
        ConfigError: If the detector is unknown, or a parameter is invalid or too large for the data.
        DataError: If an array is invalid, or `train` and `images` differ in dimension.
        InvalidInputError: If the outputs lack something that the detector needs, such as logits.
        UserCodeError: If the detector raises an exception or returns invalid scores.
    """
    detector = resolve_detector(detector, **parameters)
    reference = train if isinstance(train, Reference) else Reference(_to_outputs(train, "train"))
    outputs = _to_outputs(images, "images")
    satisfied_needs = compute_satisfied_needs(get_capabilities(reference.train), get_capabilities(outputs))
    if reason := get_unsupported_reason(detector, satisfied_needs):
        raise InvalidInputError(f'Detector "{detector.label}" cannot run on these outputs. {reason}')
    validate_detector(detector, len(reference.train), len(outputs))
    return scoring.compute_scores(detector, reference, outputs).copy()


def resolve_detector(detector: str | Detector, /, **parameters: Any) -> Detector:
    """Return the detector for a label such as `knn-distance(k=5)`, or an object. `parameters` override its own."""
    if not isinstance(detector, str):
        return replace(detector, **parameters) if parameters else detector
    name, _, parameter_text = detector.strip().removesuffix(")").partition("(")
    name = name.strip()
    label_parameters = parse_label_parameters(build_detector(name), parameter_text) if parameter_text else {}
    return build_detector({"name": name, **label_parameters, **parameters})


def _to_outputs(values: Outputs | ArrayLike, name: str) -> Outputs:
    return values if isinstance(values, Outputs) else Outputs(np.asarray(values), name=name)
