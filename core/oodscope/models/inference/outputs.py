"""The steps from layer outputs to `Outputs`, shared by a study's cached sets and by images in memory.

This module does not import torch, so a study whose results are cached opens without it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from oodscope.data.outputs import FROZEN_LAYER, InferenceHooks, Outputs, has_patches
from oodscope.models.spec import LAST_LAYER
from oodscope.models.strategies import TrainingStrategy
from oodscope.runtime.lazy_array import Array

# Maps image indices to those images' pixels, activations or features.
BatchReader = Callable[[Array], Array]
# Layer name -> array with one row per image. `LAST_LAYER` holds the network's return value.
LayerOutputs = dict[str, Array]
# The weight, shape (n_classes, feature_dim), and bias, shape (n_classes,), such that logits = weight @ features + bias.
LinearClassifier = tuple[Array, Array]


class OnDemandNetwork(Protocol):
    """The methods of `Network` that run only when a detector asks for more than features and logits."""

    def compute_patches(self, pixels: Array) -> list[Array]:
        """Return the patch grids of one image."""

    def compute_perturbed_logits(
        self, classifier: LinearClassifier | None, read: BatchReader, image_count: int, step: float, temperature: float
    ) -> Array:
        """Return the logits after ODIN's input perturbation."""

    def copy_module(self, classifier: LinearClassifier | None) -> Any:
        """Return a copy of the torch module from pixels to logits."""

    def iter_batches(self, read: BatchReader, image_count: int, label: str) -> Iterator[Any]:
        """Yield the images as input tensors."""


@dataclass(frozen=True)
class PixelSource:
    """Access to the pixels of a sequence of images.

    Attributes:
        read_batch: Maps image indices to resized pixels, shape (n_images, height, width, 3).
        read_for_patches: Maps an image index to pixels from `Resize.resize_for_patches`. None disables patches.
        progress_label: The label of the progress bar while a detector iterates over the images.
    """

    read_batch: BatchReader
    read_for_patches: Callable[[int], Array] | None
    progress_label: str


def run_network_parts(
    strategy: TrainingStrategy,
    run_frozen_part: Callable[[], LayerOutputs],
    run_trained_part: Callable[[LayerOutputs], LayerOutputs],
) -> tuple[LayerOutputs, LayerOutputs]:
    """Return the layer outputs of the frozen part and of the trained part; a part that `strategy` lacks has none.

    `run_trained_part` receives the frozen part's layer outputs.
    """
    frozen_layers = {} if strategy.trains_on_pixels else run_frozen_part()
    if strategy.keeps_frozen_features:
        frozen_layers[FROZEN_LAYER] = frozen_layers[LAST_LAYER]
    trained_layers = run_trained_part(frozen_layers) if strategy.changes_features else {}
    return frozen_layers, trained_layers


def assemble_outputs(
    layer_outputs: LayerOutputs,
    classifier: LinearClassifier | None,
    get_network: Callable[[], OnDemandNetwork],
    pixel_source: PixelSource,
    embed_negative_labels: Callable[[], Array] | None = None,
    is_differentiable: bool = True,
    **output_fields: Any,
) -> Outputs:
    """Return `Outputs` with the features and layers in `layer_outputs`, and the logits that `classifier` gives.

    `get_network` and `pixel_source` are used only when a detector asks for patches, gradients or the torch module.
    Only a zero-shot model has `embed_negative_labels`. Unless `is_differentiable`, there are no perturbed logits.
    """
    layers = dict(layer_outputs)
    features = layers.pop(LAST_LAYER)
    image_count = len(features)

    def compute_perturbed_logits(step: float, temperature: float) -> Array:
        network = get_network()
        return network.compute_perturbed_logits(classifier, pixel_source.read_batch, image_count, step, temperature)

    def compute_patches(index: int) -> list[Array]:
        assert pixel_source.read_for_patches is not None
        return get_network().compute_patches(pixel_source.read_for_patches(index))

    def copy_module() -> Any:
        return get_network().copy_module(classifier)

    def iter_batches() -> Iterator[Any]:
        return get_network().iter_batches(pixel_source.read_batch, image_count, pixel_source.progress_label)

    supports_patches = pixel_source.read_for_patches is not None and has_patches(layers)
    hooks = InferenceHooks(
        compute_perturbed_logits=compute_perturbed_logits if classifier is not None and is_differentiable else None,
        compute_patches=compute_patches if supports_patches else None,
        copy_network=copy_module,
        iter_batches=iter_batches,
        embed_negative_labels=embed_negative_labels,
    )
    return Outputs.from_classifier(features, classifier, layers=layers, hooks=hooks, **output_fields)
