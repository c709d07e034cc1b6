"""A model's features, logits and layer activations for one set of images."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from oodscope.cache.keys import OUTPUTS, CacheKey
from oodscope.cache.store import CacheStore
from oodscope.data.logits import to_log_probabilities
from oodscope.data.source import list_classes
from oodscope.runtime.errors import DataError, InvalidInputError
from oodscope.runtime.lazy_array import Array, LazyArray, build_lazy_array, concatenate_lazily, materialize_if_small
from oodscope.runtime.memoize import Memo, locked_cached_property
from oodscope.runtime.shared_arrays import make_read_only

Scores = NDArray[np.float64]
# Some rows of an `Outputs`, selected by indices or by a slice.
type OutputsPart = tuple[Outputs, Array | slice]

MAX_FEATURE_DIM = 16_384  # A float64 covariance matrix of this dimension takes 2 GiB.
# Two entries of `Outputs.layers` are not modules of the network.
FROZEN_LAYER = "frozen"  # the backbone's features, before a trained head
PIXELS_LAYER = "pixels"  # statistics of the pixels
# The inner layers that every network of repeated blocks provides, and their depth as a fraction of the network's.
INNER_LAYER_DEPTHS = {"early": 1 / 4, "middle": 1 / 2, "late": 3 / 4}
_MAX_REPORTED_ROW_COUNT = 5


@dataclass(frozen=True)
class InferenceHooks:
    """Functions through which a detector runs the model. The model's provider sets those that it supports."""

    # Takes ODIN's step size and temperature, and returns the logits of the perturbed images.
    compute_perturbed_logits: Callable[[float, float], Array] | None = None
    # These implement `Outputs.patches`, `Outputs.network` and `Outputs.batches`.
    compute_patches: Callable[[int], list[Array]] | None = None
    copy_network: Callable[[], Any] | None = None
    iter_batches: Callable[[], Iterator[Any]] | None = None
    # Returns a zero-shot model's unit text embeddings of labels that are not among its classes.
    embed_negative_labels: Callable[[], Array] | None = None


@dataclass(eq=False)
class OutputsCache:
    """Where the results derived from an `Outputs` are cached. The defaults are private and in memory."""

    store: CacheStore = field(default_factory=CacheStore)
    key: CacheKey = field(default_factory=lambda: CacheKey(OUTPUTS, uuid.uuid4().hex))
    # The keys of layers that are shared with other outputs, as the frozen layer is between seeds.
    layer_keys: Mapping[str, CacheKey] = field(default_factory=dict)
    # True for distinct rows of one pool, whose neighbours can be read from that pool's neighbour graph.
    is_subsample: bool = False
    memo: Memo = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Outputs:
    """A model's outputs for one set of images.

    Detectors share the arrays, so they are read-only. A large derived array, such as `unit`, is computed as its rows
    are read, so index it with blocks of rows.

    Args:
        features: Features, shape (n_images, n_features).
        logits: Logits, shape (n_images, n_classes). Softmax and log-softmax values are also accepted.
        labels: Class labels, shape (n_images,).
        has_raw_logits: Whether `logits` precede the softmax. The default, None, detects this, and converts softmax
            values to log-probabilities.
        head_weight: The linear classifier's weight, shape (n_classes, n_features).
        head_bias: The linear classifier's bias, shape (n_classes,). Defaults to zeros if `head_weight` is given.
        layers: Activations by layer name, each of shape (n_images, layer_width).
        name: The set's name in error messages. Defaults to "images".
        source_rows: Each image's row in the set's source, shape (n_images,).
        image_names: Each image's name in the set's source, shape (n_images,).
        classes: The training classes, in the order of the logits. Defaults to the sorted labels.
        hooks: Functions that run the model. A study sets them.
        parts: The outputs that `join` concatenated, whose cached per-image results are reused.

    Raises:
        DataError: If an array is empty, is not numeric, contains NaN or infinity, or has an inconsistent shape.
    """

    features: Array
    logits: Array | None = None
    labels: Array | None = None
    _: KW_ONLY
    has_raw_logits: bool | None = None
    head_weight: Array | None = None
    head_bias: Array | None = None
    layers: Mapping[str, Array] = field(default_factory=dict)
    name: str = "images"
    source_rows: Array | None = None
    image_names: Array | None = None
    classes: Sequence[str] = ()
    hooks: InferenceHooks = field(default=InferenceHooks(), repr=False)
    parts: tuple[OutputsPart, ...] = field(default=(), repr=False)
    # Not an argument, so that `dataclasses.replace` never carries cached results over to different arrays.
    cache: OutputsCache = field(default_factory=OutputsCache, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.parts:  # Each part has been validated.
            return
        for name in ("features", "logits", "head_weight"):
            if getattr(self, name) is not None:
                self._set_field(name, self._validate_matrix(name, getattr(self, name)))
        layers = {name: make_read_only(self._validate_matrix(name, values)) for name, values in self.layers.items()}
        self._set_field("layers", layers)
        if self.labels is not None:
            self._set_field("labels", np.asarray(self.labels))
        self._validate_shapes()
        if self.head_weight is not None:
            self._set_field("head_bias", self._validate_head(self.head_weight))
        if self.logits is not None and self.has_raw_logits is None:
            self._detect_logit_format(self.logits)
        for name in ("features", "logits", "labels", "head_weight", "head_bias", "source_rows", "image_names"):
            self._set_field(name, make_read_only(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.features)

    @property
    def feature_dim(self) -> int:
        """The number of features per image."""
        return int(self.features.shape[1])

    @property
    def backbone_features(self) -> Array:
        """The frozen backbone's features if the model has a trained head, and otherwise `features`."""
        return self.layers.get(FROZEN_LAYER, self.features)

    @locked_cached_property
    def unit(self) -> Array:
        """The L2-normalized features in float32, shape (n_images, n_features)."""
        if self.parts:
            return _concatenate_rows([part.unit for part, _ in self.parts], self.parts)
        features = self.features
        norms = _compute_row_norms(features)
        return build_lazy_array(len(self), lambda rows: (features[rows] / norms[rows]).astype(np.float32, copy=False))

    @locked_cached_property
    def codes(self) -> Array:
        """Each label's column in the logits, shape (n_images,). An unknown or missing label has the code -1."""
        if self.labels is None:
            return make_read_only(np.full(len(self), -1))
        if self.labels.dtype.kind in "iu" and not self.classes:
            return make_read_only(self.labels.astype(np.int64))
        unique_labels, label_indices = np.unique(self.labels.astype(str), return_inverse=True)
        classes = self.classes or list_classes(unique_labels.tolist())
        if self.logits is not None and len(classes) != self.logits.shape[1] and all(map(str.isdecimal, classes)):
            classes = [str(column) for column in range(self.logits.shape[1])]
        columns_by_class = {class_name: column for column, class_name in enumerate(classes)}
        unique_codes = np.array([columns_by_class.get(label, -1) for label in unique_labels.tolist()])
        return make_read_only(unique_codes[label_indices])

    @locked_cached_property
    def logits_float64(self) -> Array:
        """The logits in float64. Raises `DataError` if there are no logits."""
        logits = self.logits
        if logits is None:
            raise self._build_error("it has no logits. Export them with the features.")
        return build_lazy_array(len(self), lambda rows: logits[rows].astype(np.float64))

    @locked_cached_property
    def probabilities(self) -> Array:
        """The softmax of the logits in float64, shape (n_images, n_classes). Raises `DataError` without logits."""
        logits = self.logits_float64
        return build_lazy_array(len(self), lambda rows: compute_softmax(logits[rows]))

    def network(self) -> Any:
        """Copy the model, for a detector that declares `Need.LIVE`.

        Returns:
            A new float32 `torch.nn.Module` in eval mode, from pixels in [0, 1] to logits. Its two submodules are
            `features` and `head`.

        Raises:
            InvalidInputError: If these outputs are precomputed, or are a pool.
        """
        return self._require_hook(self.hooks.copy_network, "network()", "Need.LIVE")()

    def batches(self) -> Iterator[Any]:
        """Iterate over the images in order, for a detector that declares `Need.LIVE`.

        Returns:
            An iterator of input tensors for `network()`, in batches that are small enough for backpropagation.

        Raises:
            InvalidInputError: If these outputs are precomputed, or are a pool.
        """
        return self._require_hook(self.hooks.iter_batches, "batches()", "Need.LIVE")()

    def patches(self, position: int) -> list[Array]:
        """Compute one image's patch features, for a detector that declares `Need.PATCHES`.

        Args:
            position: The image's row index.

        Returns:
            Patch grids, each of shape (rows, columns, n_channels) and each covering the whole image.

        Raises:
            InvalidInputError: If the model provides no patch features.
        """
        return self._require_hook(self.hooks.compute_patches, "patches()", "Need.PATCHES")(position)

    @staticmethod
    def from_classifier(features: Array, head: tuple[Array, Array] | None, **fields: Any) -> Outputs:
        """Build outputs whose logits come from a linear classifier.

        Args:
            features: Features, shape (n_images, n_features).
            head: The classifier's weight and bias, or None for outputs without logits.
            **fields: Other arguments of `Outputs`.

        Returns:
            The outputs.
        """
        if head is None:
            return Outputs(features, **fields)
        weight, bias = head
        logits = build_lazy_array(len(features), lambda rows: features[rows] @ weight.T + bias)
        return Outputs(features, logits, has_raw_logits=True, head_weight=weight, head_bias=bias, **fields)

    @staticmethod
    def join(*parts: OutputsPart, name: str = "pool") -> Outputs:
        """Concatenate rows of several outputs.

        Args:
            *parts: Pairs of outputs and the indices or slice of their rows to include.
            name: The result's name in error messages. Defaults to "pool".

        Returns:
            Outputs with the per-image arrays that every part has. They reuse each part's cached per-image results.
        """
        sources = [outputs for outputs, _ in parts]
        arrays: dict[str, Any] = {}
        for field_name in ("features", "logits", "labels"):
            part_arrays = [getattr(outputs, field_name) for outputs in sources]
            if all(values is not None for values in part_arrays):
                arrays[field_name] = _concatenate_rows(part_arrays, parts)
        layers = {
            layer_name: _concatenate_rows([outputs.layers[layer_name] for outputs in sources], parts)
            for layer_name in _list_common_layers(sources)
        }
        return Outputs(
            **arrays,
            has_raw_logits=all(outputs.has_raw_logits for outputs in sources),
            layers=layers,
            classes=sources[0].classes,
            hooks=_join_hooks(parts),
            name=name,
            parts=parts,
        )

    def select_rows(self, indices: Array) -> Outputs:
        """Select rows as independent outputs. Unlike with `join`, scoring them does not score the other rows.

        Args:
            indices: Row indices, shape (n_selected,).

        Returns:
            The per-image arrays of those rows, with an empty cache.
        """
        return replace(Outputs.join((self, indices)), parts=())

    def attach_cache(self, store: CacheStore, key: CacheKey, layer_keys: Mapping[str, CacheKey] | None = None) -> Self:
        """Cache derived results in `store` under `key`, and return these outputs. A study calls this."""
        self._set_field("cache", replace(self.cache, store=store, key=key, layer_keys=layer_keys or {}))
        return self

    def _set_field(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _require_hook[Hook](self, hook: Hook | None, method_name: str, need_name: str) -> Hook:
        if hook is None:
            raise InvalidInputError(
                f'Set "{self.name}": {method_name} is unavailable. It requires {need_name} in the detector\'s `needs`, '
                "and a model that oodscope runs on this set's images."
            )
        return hook

    def _validate_matrix(self, name: str, array_like: Any) -> Array:
        """Return `array_like` as a finite, non-empty float32 or float64 matrix."""
        if isinstance(array_like, LazyArray):  # It is derived from an array that has been validated.
            return cast(Array, array_like)
        matrix = np.asarray(array_like)
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "fiub":
            raise self._build_error(
                f"{name} must be a numeric 2-D array with at least one row and column, "
                f"but has shape {matrix.shape} and type {matrix.dtype}."
            )
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float32)
        is_finite = build_lazy_array(len(matrix), lambda rows: np.isfinite(matrix[rows]).all(axis=1))
        invalid_rows = np.flatnonzero(~is_finite)
        if len(invalid_rows):
            reported_rows = invalid_rows[:_MAX_REPORTED_ROW_COUNT]
            if self.source_rows is not None and name != "head_weight":
                reported_rows = self.source_rows[reported_rows]
            raise self._build_error(
                f"NaN or infinity in {len(invalid_rows)} rows of {name}, first in rows "
                f"{', '.join(map(str, reported_rows))}. Export those rows again or remove them."
            )
        return matrix

    def _validate_shapes(self) -> None:
        for name, values in {"logits": self.logits, "labels": self.labels, **self.layers}.items():
            if values is not None and len(values) != len(self):
                raise self._build_error(f"{len(self)} rows of features, but {len(values)} of {name}.")
        if self.feature_dim > MAX_FEATURE_DIM:
            raise self._build_error(
                f"{self.feature_dim} features per image, above the limit of {MAX_FEATURE_DIM}. Pool them first."
            )

    def _validate_head(self, weight: Array) -> Array:
        """Check the shapes of `weight` and `head_bias`, and return the bias."""
        class_count = len(weight) if self.logits is None else self.logits.shape[1]
        bias = np.zeros(class_count) if self.head_bias is None else np.asarray(self.head_bias)
        expected_shape = class_count, self.feature_dim
        if weight.shape != expected_shape or bias.shape != (class_count,):
            raise self._build_error(
                f"head_weight has shape {weight.shape} and head_bias {bias.shape}, but {class_count} "
                f"classes and {self.feature_dim} features need {expected_shape} and {(class_count,)}."
            )
        if bias.dtype.kind not in "fiu" or not np.isfinite(bias).all():
            raise self._build_error("head_bias must hold finite numbers.")
        return bias

    def _detect_logit_format(self, logits: Array) -> None:
        log_probabilities = to_log_probabilities(logits)
        self._set_field("has_raw_logits", log_probabilities is None)
        if log_probabilities is not None:
            self._set_field("logits", log_probabilities)

    def _build_error(self, cause: str) -> DataError:
        return DataError(f'Set "{self.name}": {cause}')


def has_patches(layers: Mapping[str, Array]) -> bool:
    """Return whether `layers` come from a network of repeated blocks, which also provides patch features."""
    return INNER_LAYER_DEPTHS.keys() <= layers.keys()


def normalize_rows(features: Array) -> Array:
    """Return the L2-normalized rows of `features` in float32. A row of zeros stays zero."""
    return (features / _compute_row_norms(features)).astype(np.float32, copy=False)


def compute_softmax(logits: Array) -> Array:
    """Return the softmax of `logits`, shape (n_images, n_classes), in float64."""
    shifted_logits = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    probabilities = np.exp(shifted_logits, out=shifted_logits)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def _compute_row_norms(features: Array) -> Array:
    """Return the L2 norm of each row, shape (n_images, 1), with 1 substituted for 0."""
    norms = np.sqrt(np.einsum("nd,nd->n", features, features, dtype=np.float64))
    dtype = np.result_type(features.dtype, np.float32)
    return np.where(norms > 0, norms, 1).astype(dtype)[:, None]


def _concatenate_rows(arrays: Sequence[Array], parts: Sequence[OutputsPart]) -> Array:
    """Concatenate the rows that each of `parts` selects from the corresponding array of `arrays`."""
    selections = [(values, rows) for values, (_, rows) in zip(arrays, parts, strict=True)]
    return materialize_if_small(concatenate_lazily(selections))


def _list_common_layers(sources: Sequence[Outputs]) -> list[str]:
    """Return the names of the layers that have the same width in all of `sources`."""
    # Arrays in users' files may share a name but not a width, as each set's own pairwise distance matrix does.
    signatures = [{(name, values.shape[1]) for name, values in outputs.layers.items()} for outputs in sources]
    return sorted(name for name, _ in set.intersection(*signatures))


def _join_hooks(parts: Sequence[OutputsPart]) -> InferenceHooks:
    """Return the hooks of the concatenated `parts`. Only patches, which are computed per image, carry over."""

    def compute_patches(index: int) -> list[Array]:
        for outputs, rows in parts:
            row_indices = range(len(outputs))[rows] if isinstance(rows, slice) else rows
            if index < len(row_indices):
                return outputs.patches(int(row_indices[index]))
            index -= len(row_indices)
        raise IndexError(index)

    if all(outputs.hooks.compute_patches for outputs, _ in parts):
        return InferenceHooks(compute_patches=compute_patches)
    return InferenceHooks()
