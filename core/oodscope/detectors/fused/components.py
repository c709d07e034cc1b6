"""The score components of `fused`: distances in whitened spaces of several layers from one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import FROZEN_LAYER, PIXELS_LAYER, Outputs, normalize_rows
from oodscope.detectors.base import DetectorState
from oodscope.detectors.outputs_cache import memoize_array
from oodscope.numerics.neighbors import NeighborGraph
from oodscope.numerics.whitening import MAX_COVARIANCE_SAMPLES, ClassDistances, WhitenedSpace
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array, RowSelection, build_lazy_array

# The columns of the component matrix.
NEIGHBOR_COMPONENT = 0  # distance to the nearest training images, in the whitened last layer
LAYER_COMPONENT = 1  # Mahalanobis distance to the nearest class, in all layers
CLASS_COMPONENT = 2  # that distance within the subspace of the class means
BETWEEN_CLASS_COMPONENT = 3  # nearest-class distance / overall-mean distance, in the last layer
APPEARANCE_COMPONENTS = slice(4, 6)  # Mahalanobis distances in the early layer and in the pixel statistics
HEAD_COMPONENT = 6  # distance to the nearest training images, in the features of a trained head

NEIGHBOR_COUNT = 5
# Weights relative to the last layer. Earlier layers encode more of an image's appearance and less of its content.
INNER_LAYER_WEIGHTS = {"late": 1.0, "middle": 0.7, "early": 0.5}
# The standard deviation's floor for pixel statistics that are constant in `train`, such as colour in greyscale images.
MIN_PIXEL_STATISTIC_STD = 0.02
# The name that stands for `Outputs.features` in a list of layers.
_FEATURES_LAYER = ""
# Above `_MAX_RIDGE_TRAIN_SIZE` images, the ridge decreases as 1 / n_images, because the covariance is better estimated.
_MAX_RIDGE = 1.5
_MAX_RIDGE_TRAIN_SIZE = 400
_APPEARANCE_RIDGE = 0.05
# Added to a cosine distance before the logarithm, so that a duplicate of a training image is not an extreme value.
_DISTANCE_OFFSET = 0.01


@dataclass(frozen=True)
class FeatureSpaces:
    """The whitened spaces in which the components are measured."""

    # The layers that are used, starting with the last layer.
    layer_names: list[str]
    # The space of the last layer.
    last_layer: WhitenedSpace
    # The space of all layers concatenated. Without inner layers, it is the last layer's.
    all_layers: WhitenedSpace
    # The appearance spaces exist only if oodscope runs the network, because otherwise some sets may have no pixels.
    early_layer: WhitenedSpace | None = None
    pixel_statistics: WhitenedSpace | None = None

    @classmethod
    def fit(cls, train: Outputs, rows: Array) -> FeatureSpaces:
        """Fit the spaces on the row indices `rows` of `train`."""
        # A trained head discards whatever does not separate the training classes, so frozen features are preferred.
        last_name = FROZEN_LAYER if FROZEN_LAYER in train.layers else _FEATURES_LAYER
        inner_names = [name for name in INNER_LAYER_WEIGHTS if name in train.layers]
        layer_names = [last_name, *inner_names]
        effective_size = np.clip(len(train), _MAX_RIDGE_TRAIN_SIZE, MAX_COVARIANCE_SAMPLES).item()
        ridge = _MAX_RIDGE * _MAX_RIDGE_TRAIN_SIZE / effective_size
        last_space = _fit_layer_space(train, rows, [last_name], train.labels, ridge)
        combined_space = _fit_layer_space(train, rows, layer_names, train.labels, ridge) if inner_names else last_space
        if "early" not in inner_names or PIXELS_LAYER not in train.layers:
            return cls(layer_names, last_space, combined_space)

        early_space = _fit_layer_space(train, rows, ["early"], None, _APPEARANCE_RIDGE)
        statistics = train.layers[PIXELS_LAYER]
        # Each statistic is scaled on its own, as a layer of width 1 and weight 1.
        widths_and_weights = [(1, 1)] * statistics.shape[1]
        pixel_space = WhitenedSpace.fit(
            statistics, None, widths_and_weights, _APPEARANCE_RIDGE, rows, MIN_PIXEL_STATISTIC_STD
        )
        return cls(layer_names, last_space, combined_space, early_space, pixel_space)

    def to_state(self) -> DetectorState:
        """Return the fitted arrays by key. Saved guards store these keys, so they must not change."""
        spaces_by_prefix = {
            "last.": self.last_layer,
            "every.": None if self.all_layers is self.last_layer else self.all_layers,
            "early.": self.early_layer,
            "pixels.": self.pixel_statistics,
        }
        state: dict[str, Array] = {}
        for prefix, space in spaces_by_prefix.items():
            if space is not None:
                state |= {prefix + key: values for key, values in space.to_state().items()}
        return state | {"layers": np.array(self.layer_names)}

    @classmethod
    def from_state(cls, state: DetectorState) -> FeatureSpaces:
        """Rebuild the spaces from a `state` that contains the result of `to_state`."""

        def read_space(prefix: str) -> WhitenedSpace | None:
            arrays = {key.removeprefix(prefix): values for key, values in state.items() if key.startswith(prefix)}
            return WhitenedSpace.from_state(arrays) if arrays else None

        last_space = read_space("last.")
        assert last_space is not None
        combined_space = read_space("every.") or last_space
        return cls(state["layers"].tolist(), last_space, combined_space, read_space("early."), read_space("pixels."))

    def compute_search_vectors(self, outputs: Outputs, rows: Array | None = None) -> Array:
        """Return the whitened, L2-normalized last layer of `rows` (default: all) of `outputs`, for neighbour search."""
        activations = _get_layer(outputs, self.layer_names[0])
        row_indices = np.arange(len(outputs)) if rows is None else rows

        def compute_rows(selection: RowSelection) -> Array:
            unit_activations = normalize_rows(activations[row_indices[selection]])
            return normalize_rows(self.last_layer.whiten(unit_activations))

        return build_lazy_array(len(row_indices), compute_rows)

    def compute_class_components(self, outputs: Outputs) -> Array:
        """Return the five components that need no neighbour search, shape (n_images, 5). Unavailable ones are 1."""
        combined_distances = self.compute_class_distances(outputs)
        last_distances = combined_distances
        if len(self.layer_names) > 1:
            last_distances = self.last_layer.compute_distances(
                concatenate_normalized_layers(outputs, self.layer_names[:1])
            )
        early_distances = pixel_distances = np.ones(len(outputs))
        if self.early_layer and self.pixel_statistics:
            early_activations = concatenate_normalized_layers(outputs, ["early"])
            early_distances = self.early_layer.compute_distances(early_activations).full_distance
            pixel_distances = self.pixel_statistics.compute_distances(_get_layer(outputs, PIXELS_LAYER)).full_distance
        return np.column_stack(
            [
                combined_distances.full_distance,
                combined_distances.class_distance,
                last_distances.class_distance / last_distances.center_distance,
                early_distances,
                pixel_distances,
            ]
        )

    def compute_class_distances(self, outputs: Outputs) -> ClassDistances:
        """Return each image's distances to its nearest class, in the space of all layers."""
        return self.all_layers.compute_distances(concatenate_normalized_layers(outputs, self.layer_names))


def compute_log_components(
    train_graph: NeighborGraph, class_components: Array, head_graph: NeighborGraph | None
) -> Array:
    """Return the logarithm of every component, shape (n_images, 7).

    `train_graph` has the training neighbours by search vectors, and `head_graph` those by a trained head's features.
    """
    head_distances = np.ones(len(class_components)) if head_graph is None else _compute_mean_distances(head_graph)
    return np.log(np.column_stack([_compute_mean_distances(train_graph), class_components, head_distances]))


def concatenate_normalized_layers(outputs: Outputs, layer_names: Sequence[str]) -> Array:
    """Return the layers `layer_names` of `outputs`, each L2-normalized, concatenated along the feature axis."""
    layers = [_get_layer(outputs, name) for name in layer_names]
    return build_lazy_array(len(outputs), lambda rows: np.hstack([normalize_rows(layer[rows]) for layer in layers]))


def _fit_layer_space(
    train: Outputs, rows: Array, layer_names: list[str], labels: Array | None, ridge: float
) -> WhitenedSpace:
    widths_and_weights = [(_get_layer(train, name).shape[1], INNER_LAYER_WEIGHTS.get(name, 1)) for name in layer_names]
    activations = memoize_array(
        train, f"concatenated {layer_names}", lambda outputs: concatenate_normalized_layers(outputs, layer_names)
    )
    return WhitenedSpace.fit(activations, labels, widths_and_weights, ridge, rows)


def _compute_mean_distances(graph: NeighborGraph) -> Array:
    return graph.distances[:, :NEIGHBOR_COUNT].mean(axis=1, dtype=float) + _DISTANCE_OFFSET


def _get_layer(outputs: Outputs, name: str) -> Array:
    if name == _FEATURES_LAYER:
        return outputs.features
    if name not in outputs.layers:
        raise DataError(f'Set "{outputs.name}" has no layer "{name}", but "train" has. Give it to both or neither.')
    return outputs.layers[name]
