"""The runnable network of one model and seed: an encoder and an optional trained part."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.data.outputs import PIXELS_LAYER, Outputs
from oodscope.data.scan import compute_pixel_statistics
from oodscope.models.inference import tiles
from oodscope.models.inference.batches import iter_batches, run_inference
from oodscope.models.inference.encoder import Encoder
from oodscope.models.inference.outputs import (
    BatchReader,
    LayerOutputs,
    LinearClassifier,
    PixelSource,
    assemble_outputs,
    run_network_parts,
)
from oodscope.models.spec import LAST_LAYER
from oodscope.models.strategies import TrainingStrategy
from oodscope.models.training.trainable_module import Standardize, TrainableModule
from oodscope.runtime.device import get_device, move_to_device, seed_torch, use_deterministic_algorithms, use_device
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import ProgressCallback, open_progress_bar

_HEAD_DROPOUT = 0.2
_HEAD_BATCH_SIZE = 1024
# A backward pass keeps every layer's activations, about 90 MB per image for a ResNet-50.
_GRADIENT_BATCH_SIZE_DIVISOR = 16
_PROGRESS_LABEL = "Running the model"


def build_trainable_module(
    strategy: TrainingStrategy,
    get_encoder: Callable[[], Encoder],
    feature_dim: int,
    class_count: int,
    projection_dim: int,
) -> TrainableModule:
    """Return the initial trained part for a backbone with `feature_dim` features, on the device.

    A strategy that trains on frozen features never calls `get_encoder`, so it does not load the backbone.
    """
    body: nn.Module | None
    if strategy.trains_on_features:
        body = Standardize(feature_dim) if strategy.changes_features else nn.Identity()
        return move_to_device(TrainableModule(body, feature_dim, class_count, projection_dim, _HEAD_DROPOUT))
    encoder = get_encoder()
    body = copy.deepcopy(encoder.trainable_tail) if strategy.is_pretrained else encoder.build_backbone().network
    assert body is not None
    return move_to_device(TrainableModule(body, feature_dim, class_count, projection_dim), encoder.memory_format)


def load_trainable_module(
    strategy: TrainingStrategy, get_encoder: Callable[[], Encoder], state: Mapping[str, Tensor]
) -> TrainableModule:
    """Return the trained part with the weights in `state`, in evaluation mode. Its dimensions come from `state`."""
    projection_dim = len(state.get("projection.3.bias", ()))
    feature_dim = state["projection.1.weight" if projection_dim else "linear.weight"].shape[1]
    class_count = len(state["linear.bias"])
    if not strategy.trains_on_features:
        # Build the encoder before taking the torch lock, or a thread that is already building it would deadlock.
        get_encoder()
    with use_device(), seed_torch(0):
        module = build_trainable_module(strategy, get_encoder, feature_dim, class_count, projection_dim)
        module.load_state_dict(state)
    return module.eval()


@dataclass(frozen=True)
class Network:
    """A lazily built encoder followed by `trainable_module`, which is None if `strategy` trains nothing."""

    strategy: TrainingStrategy
    get_encoder: Callable[[], Encoder]
    trainable_module: TrainableModule | None
    precision: str

    @use_device()
    def get_classifier(self) -> LinearClassifier | None:
        """Return the weight and bias that map features to logits, or None if there is no linear classifier."""
        if self.trainable_module is not None:
            return self.trainable_module.get_classifier()
        linear = self.get_encoder().backbone.classifier if self.strategy.keeps_classifier else None
        if linear is None:
            return None
        weight = linear.weight.detach().numpy()
        bias = np.zeros(len(weight), np.float32) if linear.bias is None else linear.bias.detach().numpy()
        return weight, bias

    def compute_features(
        self, read: BatchReader, indices: Array, advance: ProgressCallback, as_patches: bool = False
    ) -> LayerOutputs:
        """Return the trained part's layer outputs for the inputs that `read` returns at `indices`."""
        assert self.trainable_module is not None
        if self.strategy.trains_on_features:
            precision = "float32"  # a head is too small to gain from lower precision
            batch_size = _HEAD_BATCH_SIZE
        else:
            precision = self.precision
            batch_size = self.get_encoder().batch_size
        with use_device():
            batches = iter_batches(read, indices, batch_size, advance)
            return run_inference(self.trainable_module, precision, batches, as_patches)

    def _compute_layer_outputs(self, pixels: Array, advance: ProgressCallback, as_patches: bool) -> LayerOutputs:
        """Run both parts on `pixels`, shape (n_images, height, width, 3), without the cache."""
        indices = np.arange(len(pixels))

        def run_frozen_part() -> LayerOutputs:
            return self.get_encoder().embed(self.precision, pixels.__getitem__, indices, advance, as_patches=as_patches)

        def run_trained_part(frozen_layers: LayerOutputs) -> LayerOutputs:
            if as_patches and self.strategy.trains_on_features:  # a head has no spatial layers
                return {}
            inputs = pixels if self.strategy.trains_on_pixels else frozen_layers[LAST_LAYER]
            return self.compute_features(inputs.__getitem__, indices, advance, as_patches=as_patches)

        frozen_layers, trained_layers = run_network_parts(self.strategy, run_frozen_part, run_trained_part)
        return frozen_layers | trained_layers

    def compute_patches(self, pixels: Array) -> list[Array]:
        """Return the patch grids, each of shape (rows, columns, channels), of `pixels` from `resize_for_patches`."""
        tile_pixels = tiles.split_into_tiles(pixels)
        with open_progress_bar(_PROGRESS_LABEL, len(tile_pixels), "tiles") as advance:
            layer_outputs = self._compute_layer_outputs(tile_pixels, advance, as_patches=True)
        return tiles.assemble_patch_grids(layer_outputs)

    def compute_outputs(
        self, pixels: Array, thumbnails: Array, classifier: LinearClassifier | None, patch_pixels: Array | None = None
    ) -> Outputs:
        """Return the outputs of images in memory. Nothing is written to disk.

        Args:
            pixels: The resized images, shape (n_images, height, width, 3).
            thumbnails: The images' thumbnails, from which the pixel statistics are computed.
            classifier: The weight and bias that give the logits, or None for no logits.
            patch_pixels: The images from `resize_for_patches`, or None if no detector needs patches.
        """
        with open_progress_bar(_PROGRESS_LABEL, len(pixels)) as advance:
            layer_outputs = self._compute_layer_outputs(pixels, advance, as_patches=False)
        layer_outputs[PIXELS_LAYER] = compute_pixel_statistics(thumbnails)
        read_for_patches = None if patch_pixels is None else patch_pixels.__getitem__
        pixel_source = PixelSource(pixels.__getitem__, read_for_patches, _PROGRESS_LABEL)
        return assemble_outputs(layer_outputs, classifier, lambda: self, pixel_source)

    def _build_feature_extractor(self) -> nn.Module:
        """Return a module from pixels to features that shares this network's weights."""
        trained_part = self.trainable_module if self.strategy.changes_features else None
        return nn.Sequential(self.get_encoder().frozen_module, nn.Identity() if trained_part is None else trained_part)

    def copy_module(self, classifier: LinearClassifier | None) -> nn.Module:
        """Return a mutable float32 copy with two children: `features`, which takes pixels in [0, 1], and `head`."""
        feature_extractor = self._build_feature_extractor()
        with use_device():
            children = OrderedDict(features=copy.deepcopy(feature_extractor), head=_build_linear_head(classifier))
            return nn.Sequential(children).eval()

    def iter_batches(self, read: BatchReader, image_count: int, label: str) -> Iterator[Tensor]:
        """Yield the `image_count` images that `read` returns, in batches small enough for a backward pass."""
        batch_size = self.get_encoder().batch_size
        if get_device().type != "cpu":
            batch_size = max(1, batch_size // _GRADIENT_BATCH_SIZE_DIVISOR)
        with open_progress_bar(label, image_count) as advance:
            yield from iter_batches(read, np.arange(image_count), batch_size, advance)

    def compute_perturbed_logits(
        self, classifier: LinearClassifier | None, read: BatchReader, image_count: int, step: float, temperature: float
    ) -> Array:
        """Return ODIN's float32 logits, after each pixel moves by `step` towards a higher maximum softmax."""
        feature_extractor = self._build_feature_extractor()
        batch_logits = []
        with use_deterministic_algorithms(), torch.enable_grad():
            model = nn.Sequential(feature_extractor, _build_linear_head(classifier))
            for images in self.iter_batches(read, image_count, "ODIN"):
                scaled_logits = model(images.requires_grad_()) / temperature
                confidence = scaled_logits.log_softmax(dim=1).max(dim=1).values
                (gradient,) = torch.autograd.grad(confidence.sum(), images)
                with torch.no_grad():
                    perturbed_images = images + step * gradient.sign()
                    batch_logits.append(model(perturbed_images).cpu())
        return torch.cat(batch_logits).numpy()


def _build_linear_head(classifier: LinearClassifier | None) -> nn.Module:
    if classifier is None:
        return nn.Identity()
    weight, bias = classifier
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")  # initialization on "meta" draws no random numbers
    linear.weight = nn.Parameter(torch.tensor(weight, device=get_device()))
    linear.bias = nn.Parameter(torch.tensor(bias, device=get_device()))
    return linear
