"""The base classes of detectors: parameters, `fit` and `score`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Interval

from oodscope.cache.keys import CacheKey
from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.grid import ParameterGrid, build_grid, get_tuned_values
from oodscope.detectors.parameters import NOT_A_PARAMETER, list_parameters, validate_parameters
from oodscope.detectors.reference import Reference
from oodscope.runtime.errors import ConfigError
from oodscope.runtime.lazy_array import Array

DEFAULT_K = 10
MAX_K = 10_000
Count = Annotated[int, Interval(ge=1, le=MAX_K)]
Fraction = Annotated[float, Interval(gt=0, lt=1)]
# The set that `fit` receives: the training set, or the ID set under [data.tune].
FitOn = Literal["train", "tune"]
# The result of `fit`: numeric or string arrays by name. Saved guards store these names, so they must not change.
DetectorState = Mapping[str, Any]


class Need(Enum):
    """A requirement that a detector lists in `needs`. A study skips the detector for models that do not meet it.

    Each value completes the sentence "It needs ...".
    """

    LOGITS = "a classifier's logits"
    PROBABILITIES = "a classifier's logits or probabilities"
    CLASSES = "training labels of two classes or more"
    HEAD = "the classifier's weights (head_weight)"
    NONNEGATIVE = "features that are never negative"
    LIVE = "the model itself, not only its outputs"
    PIXELS = "the images, not only their outputs"
    PATCHES = "patches, which only a network of repeated blocks gives when it runs on the images"
    LAYERS = "inner layers"
    WORDS = "a zero-shot model"
    POOL = "the pool"


@dataclass(frozen=True)
class Paper:
    """The citation of a detector's paper, which the dashboard and the BibTeX export show.

    Args:
        title: The paper's title.
        authors: The authors as they are cited, such as "Sun et al.".
        year: The year of publication.
        venue: The conference or journal. Defaults to none.
        url: A link to the paper. Defaults to none.
    """

    title: str
    authors: str
    year: int
    venue: str = ""
    url: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.authors, self.title, str(self.year)]))


@dataclass(frozen=True)
class Traits:
    """What a built-in detector class depends on. Cache keys are built from this; a user's detector leaves it unset."""

    # Parameters that `fit` does not read. Detectors that differ only in these share one fit.
    score_only_parameters: tuple[str, ...] = ("k", "group")
    # Whether `score` calls `get_or_compute_measurement`.
    uses_measurements: bool = False
    # Whether `score` searches the training set although the class is not a `NeighborDetector`.
    searches_train: bool = False
    # Whether a score depends on every image of the pool, rather than only on the image's pool neighbours.
    uses_entire_pool: bool = False
    # Whether the class wraps another library's code, which is treated like a user's code.
    wraps_library: bool = False


@dataclass(frozen=True)
class Attachments:
    """A detector's fitted state, tuning grid and title. `dataclasses.replace` on the detector resets all of them."""

    state: DetectorState = field(default_factory=dict)
    # The cache key of `state`, or None if the detector is not fitted.
    state_key: CacheKey | None = None
    grid: ParameterGrid | None = None
    title: str = ""


@dataclass(frozen=True)
class Detector(ABC):
    """Base class of OOD detectors, which compute one score per image. A higher score means more likely OOD.

    Subclass it as a frozen dataclass whose fields are the detector's parameters, each with a default. Set `name`, and
    implement `score` and optionally `fit`. The dashboard shows the subclass's docstring.

    Args:
        group: If above 1, an image's score is the mean over this many images: itself and its nearest pool neighbours.

    Attributes:
        name: The name in tables and labels.
        formula: The score's formula in LaTeX, without delimiters.
        paper: The paper that defines the detector.
        needs: What the detector requires of the model.
        reads_train: Set this to False to run in a zero-shot study without a training set. `reference.head()` is
            still available there.
        version: Increment this to invalidate cached scores.

    Raises:
        ConfigError: If a parameter's value does not match its type annotation.
    """

    name: ClassVar[str]
    formula: ClassVar[str] = ""
    paper: ClassVar[Paper | None] = None
    needs: ClassVar[tuple[Need, ...]] = ()
    reads_train: ClassVar[bool] = True
    version: ClassVar[int] = 1
    traits: ClassVar[Traits] = Traits()

    group: Count = field(default=1, kw_only=True)
    attachments: Attachments = field(
        default=Attachments(), init=False, repr=False, compare=False, metadata=NOT_A_PARAMETER
    )

    def __post_init__(self) -> None:
        for name, value in validate_parameters(self).items():
            object.__setattr__(self, name, value)

    def fit(self, reference: Reference) -> DetectorState:
        """Learn from the training set. This runs once for each model, seed and set of parameters.

        Args:
            reference: The training outputs, in `reference.train`, and their neighbour search.

        Returns:
            Numeric or string arrays by name, which `score` reads from `self.state`.
        """
        return {}

    @abstractmethod
    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Score images.

        Args:
            reference: The training outputs, in `reference.train`, and their neighbour search.
            outputs: The images to score: a whole pool if `needs` contains `Need.POOL`, and otherwise any images.

        Returns:
            Finite scores, shape (n_images,). Higher means more likely OOD.
        """

    @property
    def state(self) -> DetectorState:
        """The read-only arrays that `fit` returned. Empty before fitting."""
        return MappingProxyType(self.attachments.state)

    @property
    def label(self) -> str:
        """The name and the non-default parameters, such as `knn-distance(k=5)`.

        Tuned parameters differ between seeds, so the single word `tuned` replaces them.
        """
        tuned_values = get_tuned_values(self)
        arguments = [
            f"{parameter.name}={parameter.value}"
            for parameter in list_parameters(self)
            if parameter.name not in tuned_values and parameter.value != parameter.default
        ]
        if self.attachments.grid:
            arguments.append("tuned")
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name

    def with_title(self, title: str) -> Self:
        """Set the name that tables in the paper layout show.

        Args:
            title: The display name.

        Returns:
            A copy of this detector with that title.

        Raises:
            ConfigError: If `title` is blank or is not a string.
        """
        if not isinstance(title, str) or not title.strip():
            raise ConfigError(f'Detector "{self.name}": its title must be text, as in title = "Ours".')
        return copy_with_attachments(self, title=title)

    def with_grid(self, values: Mapping[str, Sequence[Any]]) -> Self:
        """Set a grid search, which a study runs for each seed on the sets under [data.tune].

        Args:
            values: The candidate values of each parameter to tune.

        Returns:
            A copy of this detector with that grid.

        Raises:
            ConfigError: If a parameter is unknown, a value is invalid, or the grid exceeds 1,000 combinations.
        """
        return copy_with_attachments(self, grid=build_grid(self, values))


@dataclass(frozen=True)
class NeighborDetector(Detector):
    """Base class of detectors that can score at many values of K from one neighbour search.

    Implement `sweep` instead of `score`. The detector then appears in the K sensitivity analysis.

    Args:
        k: The number of neighbours. Defaults to 10, or to the largest possible K if that is smaller.
    """

    k: Count = DEFAULT_K

    @abstractmethod
    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Score images at several values of K.

        Args:
            reference: The training outputs, in `reference.train`, and their neighbour search.
            outputs: The images to score.
            ks: The values of K in increasing order, shape (n_ks,).

        Returns:
            Scores, shape (n_images, n_ks). Higher means more likely OOD.
        """

    def get_max_k(self, train_size: int, pool_size: int) -> int:
        """Return the largest valid K for a training set of `train_size` images and a pool of `pool_size` images."""
        return pool_size if Need.POOL in self.needs else train_size

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the result of `sweep` at `k`, shape (n_images,)."""
        k = min(self.k, self.get_max_k(len(reference.train), len(outputs)))
        return self.sweep(reference, outputs, np.array([k]))[:, 0]


def copy_with_attachments[DetectorT: Detector](detector: DetectorT, **changes: Any) -> DetectorT:
    """Return a copy of `detector` with `changes` applied to the fields of its `Attachments`."""
    detector_copy = copy.copy(detector)
    object.__setattr__(detector_copy, "attachments", replace(detector.attachments, **changes))
    return detector_copy


def copy_with_label_of[DetectorT: Detector](detector: DetectorT, original: Detector) -> DetectorT:
    """Return a copy of `detector` with the grid and title of `original`, so that tables list both under one name."""
    return copy_with_attachments(detector, grid=original.attachments.grid, title=original.attachments.title)
