"""Serialization of an entire network to one safetensors file, from which it is rebuilt without a download."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load, save
from torch import Tensor

from oodscope.data.scan import THUMBNAIL_SIDE_PIXELS
from oodscope.models.backbone_names import HF_PREFIX, ONNX_PREFIX
from oodscope.models.backbones.checkpoint_files import read_onnx_model
from oodscope.models.backbones.factory import Backbone, build_backbone
from oodscope.models.inference.encoder import Encoder
from oodscope.models.inference.network import Network, load_trainable_module
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import StorageError
from oodscope.runtime.lazy_array import Array

# Prefixes of the tensor names in the file.
_FROZEN_PREFIX = "frozen/"
_TRAINED_PREFIX = "trained/"
# The files of `serialize_checkpoint`, which are stored beside the safetensors file.
_CHECKPOINT_DIRECTORY_NAME = "backbone"
_ONNX_FILE_NAME = "model.onnx"
# The maximum relative error of the probe features after loading.
_FLOAT32_TOLERANCE = 0.01
_LOW_PRECISION_TOLERANCE = 0.1


def serialize_network(network: Network) -> bytes:
    """Return the weights of the frozen and trained parts of `network` in safetensors format."""
    state = network.get_encoder().frozen_module.state_dict(prefix=_FROZEN_PREFIX)
    if network.trainable_module is not None:
        state |= network.trainable_module.state_dict(prefix=_TRAINED_PREFIX)
    return save({name: tensor.cpu().contiguous().clone() for name, tensor in state.items()})


def serialize_checkpoint(network: Network) -> dict[str, bytes]:
    """Return the files that define an `hf:` or `onnx:` backbone, by relative path. Other backbones have none."""
    encoder = network.get_encoder()
    files = encoder.backbone.checkpoint
    if files is None:
        return {}
    contents = {path.name: path.read_bytes() for path in files.settings}
    if encoder.spec.has_onnx_backbone:
        model = read_onnx_model(files.weights[0], encoder.spec.backbone, with_external_data=True)
        contents[_ONNX_FILE_NAME] = model.SerializeToString()
    return {f"{_CHECKPOINT_DIRECTORY_NAME}/{name}": content for name, content in contents.items()}


def compute_probe_features(network: Network) -> Array:
    """Return the features of a fixed color gradient, shape (1, feature_dim), as a fingerprint of `network`."""
    height, width = network.get_encoder().resize.shape
    rows, columns, channels = np.indices((height, width, 3))
    pixels = (255 * (rows + (1 + channels) * columns) // (height + 3 * width)).astype(np.uint8)
    thumbnails = np.zeros((1, THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS, 3), np.uint8)
    return network.compute_outputs(pixels[None], thumbnails, None).features


def load_network(
    spec: ModelSpec, backbone_factory: Any, path: Path, precision: str, transform_input: bool | None, expected: Array
) -> Network:
    """Rebuild the network stored at `path`, and verify that its probe features match `expected`."""
    if spec.has_checkpoint_backbone:
        directory = path.with_name(_CHECKPOINT_DIRECTORY_NAME)
        stored_name = (
            f"{ONNX_PREFIX}{directory / _ONNX_FILE_NAME}" if spec.has_onnx_backbone else f"{HF_PREFIX}{directory}"
        )
        spec = spec.model_copy(update={"backbone": stored_name})
    tensors = load(path.read_bytes())
    frozen_state = _select_state(tensors, _FROZEN_PREFIX)
    trained_state = _select_state(tensors, _TRAINED_PREFIX)

    def build_uninitialized_backbone() -> Backbone:
        backbone = build_backbone(spec, None, backbone_factory)
        if transform_input is not None:
            model: Any = backbone.network[1]
            model.transform_input = transform_input
        return backbone

    mismatch_error = StorageError(
        f'"{spec.backbone}" is not built as it was when its weights were saved, perhaps by another version of its '
        "library. Install the version that saved the guard, or save it again."
    )
    encoder = Encoder(spec, build_uninitialized_backbone)
    strategy = spec.strategy if trained_state else spec.strategy.get_unlabeled_fallback()
    assert strategy
    try:
        # Not strict, because the auxiliary classifiers of a pretrained GoogLeNet are absent from the file. The probe
        # detects any missing weight that affects the features.
        encoder.frozen_module.load_state_dict(frozen_state, strict=False)
        module = load_trainable_module(strategy, lambda: encoder, trained_state) if strategy.is_trainable else None
    except RuntimeError as error:
        raise mismatch_error from error
    network = Network(strategy, lambda: encoder, module, precision)
    actual = compute_probe_features(network)
    tolerance = _FLOAT32_TOLERANCE if precision == "float32" else _LOW_PRECISION_TOLERANCE
    if actual.shape != expected.shape or not np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected):
        raise mismatch_error
    return network


def _select_state(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
