"""Optional protocols through which a fitted detector explains one image's score."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Detector
from oodscope.detectors.reference import Reference
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

# An audit replaces this generic cause with a specific one from the image's appearance statistics.
UNUSUAL_APPEARANCE_CAUSE = "its colours or textures are unlike those of the training images"


@dataclass(frozen=True)
class TypicalityTerms:
    """The per-axis deviations from the closest class that make up one image's typicality score."""

    closest_class: str
    member_indices: Array  # the pool indices of the image's group, starting with the image itself
    group_deviations: Array  # shape (n_members, n_axes)
    train_deviations: Array  # shape (n_class_training_images, n_axes)


@runtime_checkable
class SupportsScoreCauses(Protocol):
    """A detector that can say in words what raised a score."""

    def list_score_causes(self, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
        """Return clauses that explain the score of row `index` of `pool`, whose first `id_count` rows are ID."""


@runtime_checkable
class SupportsTypicalityTerms(Protocol):
    """A detector whose score decomposes into `TypicalityTerms`."""

    def compute_typicality_terms(self, reference: Reference, pool: Outputs, index: int) -> TypicalityTerms:
        """Return the terms of the score of row `index` of `pool`."""


def explain_score(detector: Detector, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
    """Return the fitted detector's causes for row `index` of `pool`, or an empty list if it provides none."""
    if not isinstance(detector, SupportsScoreCauses):
        return []
    return detector.list_score_causes(reference, pool, index, id_count)


def has_typicality_terms(detector: Detector) -> bool:
    """Return whether `compute_typicality_terms` accepts `detector`."""
    return isinstance(detector, SupportsTypicalityTerms)


def compute_typicality_terms(detector: Detector, reference: Reference, pool: Outputs, index: int) -> TypicalityTerms:
    """Return the terms of the fitted detector's score for row `index` of `pool`."""
    if not isinstance(detector, SupportsTypicalityTerms):
        raise InvalidInputError(f'Only typicality and typicality-mean have deviations, not "{detector.label}".')
    return detector.compute_typicality_terms(reference, pool, index)
