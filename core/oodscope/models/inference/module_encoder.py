"""The encoder of a user's `nn.Module`, which takes the user's tensors without resizing or normalising them."""

from contextlib import suppress
from functools import partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.data import ImageSet
from oodscope.data.decoding.resize import Resize
from oodscope.data.memory.scale import select_display_channels
from oodscope.models.backbones.classifier import separate_classifier
from oodscope.models.backbones.factory import Backbone
from oodscope.models.backbones.layers import PROBE_BATCH_SIZE, find_blocks, register_layer_hooks, run_with_layer_outputs
from oodscope.models.backbones.model_output import find_classifier_layer
from oodscope.models.inference.encoder import Encoder
from oodscope.models.inference.outputs import BatchReader
from oodscope.models.module_snapshot import ModuleSnapshot
from oodscope.models.spec import ModelSpec
from oodscope.runtime.device import get_device, move_to_device, use_device
from oodscope.runtime.errors import DataError, UserCodeError
from oodscope.runtime.lazy_array import Array

_TOLERANCE = 1e-4


class ModuleEncoder(Encoder):
    """The encoder of `snapshot`, whose structure is inspected with the input `example_tensor`."""

    def __init__(self, spec: ModelSpec, snapshot: ModuleSnapshot, example_tensor: Array) -> None:
        example = torch.tensor(example_tensor)
        # The rows differ, so that outputs which happen to be equal for one input are told apart.
        self._probe_batch = torch.stack([example.roll(row, dims=-1) / (1 + row) for row in range(PROBE_BATCH_SIZE)])
        super().__init__(spec, partial(_build_backbone, spec, snapshot, self._probe_batch))
        if get_device().type == "cpu":
            self._try_channels_last()

    @torch.no_grad()
    def _try_channels_last(self) -> None:
        """Use the channels-last format, in which convolutions are faster, unless it changes the module's behaviour."""
        expected = self.frozen_module(self.make_probe_batch())
        with suppress(RuntimeError):  # `Tensor.view` may need the contiguous format.
            move_to_device(self.frozen_module, torch.channels_last)
            error = (self.frozen_module(self.make_probe_batch()) - expected).norm()
            if error <= _TOLERANCE * expected.norm():
                return
        move_to_device(self.frozen_module, torch.contiguous_format)

    @override
    def make_probe_batch(self) -> Tensor:
        return self._probe_batch.clone()

    def compute_probe_features(self) -> Array:
        """Return the float32 features of `make_probe_batch`."""
        with self._lock, use_device(), torch.no_grad():
            return self.frozen_module(self.make_probe_batch().to(get_device())).cpu().numpy()

    @override
    def build_pixel_reader(self, images: ImageSet) -> BatchReader:
        def read_batch(indices: Array) -> Array:
            tensors = [images.source.read_tensor(row) for row in images.source_rows[indices].tolist()]
            if len({tensor.shape for tensor in tensors}) > 1:
                raise DataError(f'Set "{images.name}" has tensors of several shapes, but this detector needs one.')
            return np.stack(tensors)

        return read_batch


def _build_backbone(spec: ModelSpec, snapshot: ModuleSnapshot, probe_batch: Tensor) -> Backbone:
    model = snapshot.copy_module()
    name = snapshot.class_name

    @torch.no_grad()
    def run_model() -> Any:
        try:
            return model(probe_batch.clone())
        except Exception as error:
            raise UserCodeError(
                f'The {name} fails on a float32 batch of shape {tuple(probe_batch.shape)} from "train": '
                f"{type(error).__name__}: {error}"
            ) from error

    final_layer = find_classifier_layer(model, run_model, name)
    separated = separate_classifier(model, final_layer, run_model, name)
    if separated.classifier is not None:
        _check_is_affine(separated.classifier, run_model(), name)
    block_names = find_blocks(model, run_model)
    _, height, width = select_display_channels(probe_batch[0].numpy()).shape
    register_layer_hooks(model, (height, width), spec.layers, block_names)
    resize = Resize((height, width), None, spec.interpolation)
    network = nn.Sequential(nn.Identity(), model).eval()
    with torch.no_grad():  # The hooks detect each layer's channel axis in their first pass.
        run_with_layer_outputs(network, probe_batch.clone())
    return Backbone(resize, network, separated.classifier, separated.feature_dim, {}, block_names)


@torch.no_grad()
def _check_is_affine(classifier: nn.Linear, features: Tensor, name: str) -> None:
    """Raise `UserCodeError` if a hook or a subclass changes the logits, which are computed from the weight and bias."""
    logits = classifier(features.clone())
    expected = nn.functional.linear(features, classifier.weight, classifier.bias)
    if not torch.allclose(logits, expected, _TOLERANCE, _TOLERANCE, equal_nan=True):
        raise UserCodeError(
            f"The last linear layer of the {name} has a hook or a `forward` that changes its result. Apply that change "
            "in the layer before it, or pass the model's features and logits as `Outputs`."
        )
