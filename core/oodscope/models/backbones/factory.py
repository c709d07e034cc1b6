"""Assembly of a `Backbone`: a model with its weights loaded, its classifier separated and its layers hooked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from oodscope.data.decoding.resize import ImageSize, Resize
from oodscope.data.text import resolve_user_path
from oodscope.models.backbones import inception
from oodscope.models.backbones.architectures import check_not_unprefixed_directory, create_model
from oodscope.models.backbones.checkpoint_files import CheckpointFiles, locate_checkpoint
from oodscope.models.backbones.classifier import FinalLinearLayer, is_softmax_output, separate_classifier
from oodscope.models.backbones.clip import ImageTower, load_clip
from oodscope.models.backbones.hub import configure_hub_client
from oodscope.models.backbones.image_processor import resolve_checkpoint_preprocessing
from oodscope.models.backbones.layers import find_blocks, make_probe_images, register_layer_hooks
from oodscope.models.backbones.model_output import find_classifier_layer
from oodscope.models.backbones.onnx_models import OnnxModel
from oodscope.models.backbones.preprocessing import Normalize, to_tensor
from oodscope.models.backbones.transformers_models import create_transformers_model
from oodscope.models.backbones.weights import load_weights, read_weights
from oodscope.models.spec import ModelSpec
from oodscope.runtime import plugins
from oodscope.runtime.device import get_memory_format
from oodscope.runtime.errors import ConfigError


@dataclass(frozen=True)
class Backbone:
    """A feature extractor and its preprocessing.

    Attributes:
        resize: Maps an image to input pixels.
        network: Maps pixels in [0, 1] to features: a `Normalize`, then the model without its classifier.
        classifier: The model's original linear classifier, if it has one.
        feature_dim: The number of features per image.
        detected_settings: Detected properties that affect the features. They are hashed, keys and values, into
            cache keys and the names of weights files.
        block_names: The module names of the model's repeated blocks, in order. It may be empty.
        checkpoint: The files of an `hf:` or `onnx:` backbone.
    """

    resize: Resize
    network: nn.Sequential
    classifier: nn.Linear | None
    feature_dim: int
    detected_settings: dict[str, Any]
    block_names: list[str]
    checkpoint: CheckpointFiles | None = None


def select_memory_format(spec: ModelSpec) -> torch.memory_format:
    """Return the memory format for `spec`. An external network may call `view`, which needs contiguous data."""
    return torch.contiguous_format if spec.has_external_backbone else get_memory_format()


def build_backbone(
    spec: ModelSpec,
    study_directory: Path | None,
    backbone_factory: Any = None,
    load_sample_images: Callable[[], list[Image.Image]] = list,
) -> Backbone:
    """Build the backbone that `spec` describes.

    Args:
        spec: The model's settings.
        study_directory: The base of relative paths. If None, no weights are loaded, except those of an ONNX file.
        backbone_factory: The user's function that `spec.backbone` names, if any.
        load_sample_images: Returns a sample of training images, which is needed to detect `transform_input`.
    """
    configure_hub_client()
    weights_path = resolve_user_path(spec.weights, study_directory) if spec.weights and study_directory else None
    pretrained = bool(study_directory and spec.strategy.is_pretrained and not weights_path)
    if study_directory:
        check_not_unprefixed_directory(spec.backbone, study_directory)
    with plugins.activate_plugin(backbone_factory):
        if spec.backbone.startswith("open_clip:"):
            backbone = _build_clip_backbone(spec, weights_path, pretrained)
        elif spec.has_checkpoint_backbone:
            files = locate_checkpoint(spec.backbone, study_directory or Path(), needs_weights=pretrained)
            build = _build_onnx_backbone if spec.has_onnx_backbone else _build_transformers_backbone
            backbone = build(spec, files)
        else:
            backbone = _build_classifier_backbone(spec, weights_path, pretrained, backbone_factory, load_sample_images)
    register_layer_hooks(backbone.network[1], backbone.resize.shape, spec.layers, backbone.block_names)
    return backbone


def _build_clip_backbone(spec: ModelSpec, weights_path: Path | None, pretrained: bool) -> Backbone:
    clip, config = load_clip(spec, weights_path, pretrained)
    model = ImageTower(clip)
    image_size = spec.image_size or int(np.max(config["size"]))
    default_crop = 1 if config["resize_mode"] == "shortest" else None
    resize = Resize(image_size, spec.crop or default_crop, spec.interpolation)
    normalize = Normalize(spec.mean or config["mean"], spec.std or config["std"], select_memory_format(spec))
    network = nn.Sequential(normalize, model).eval()
    run_probe = partial(_run_on_probe_images, network, image_size, spec.backbone)
    feature_dim = run_probe().shape[1]
    return Backbone(resize, network, None, feature_dim, {}, find_blocks(model, run_probe))


def _build_transformers_backbone(spec: ModelSpec, files: CheckpointFiles) -> Backbone:
    model = create_transformers_model(spec, files)
    preprocessing = resolve_checkpoint_preprocessing(spec, files)
    resize = preprocessing.resize
    network = nn.Sequential(Normalize(preprocessing.mean, preprocessing.std, select_memory_format(spec)), model).eval()
    run_model = partial(_run_on_probe_images, network, resize.size, spec.backbone)
    final_layer = find_classifier_layer(model, run_model, spec.backbone)
    separated = separate_classifier(model, final_layer, run_model, spec.backbone)
    block_names = find_blocks(model, run_model)
    return Backbone(resize, network, separated.classifier, separated.feature_dim, {}, block_names, files)


def _build_onnx_backbone(spec: ModelSpec, files: CheckpointFiles) -> Backbone:
    model = OnnxModel(spec.backbone, files)
    preprocessing = resolve_checkpoint_preprocessing(spec, files, model.fixed_size)
    normalize = Normalize(preprocessing.mean, preprocessing.std, select_memory_format(spec))
    images = normalize(make_probe_images(preprocessing.resize.size))
    classifier = model.inspect_outputs(images)
    features = model(images)
    if classifier is None and is_softmax_output(features):
        raise ConfigError(f'"{spec.backbone}" returns probabilities, but not from a linear layer. Export its features.')
    network = nn.Sequential(normalize, model).eval()
    return Backbone(preprocessing.resize, network, classifier, features.shape[1], {}, model.block_names, files)


def _build_classifier_backbone(
    spec: ModelSpec,
    weights_path: Path | None,
    pretrained: bool,
    backbone_factory: Any,
    load_sample_images: Callable[[], list[Image.Image]],
) -> Backbone:
    """Build a backbone from a model that may end in a classifier, which is then separated from it."""
    state = read_weights(weights_path) if weights_path else {}
    if spec.is_inception_checkpoint:
        state = inception.remove_auxiliary_classifiers(state)
    model, defaults = create_model(spec, backbone_factory, state, pretrained)
    resize = Resize(spec.image_size or defaults.image_size, spec.crop, spec.interpolation)
    normalize = Normalize(spec.mean or defaults.mean, spec.std or defaults.std, select_memory_format(spec))
    network = nn.Sequential(normalize, model).eval()
    run_model = partial(_run_on_probe_images, network, resize.size, spec.backbone)

    final_layer = find_classifier_layer(model, run_model, spec.backbone)
    if weights_path:
        if final_layer and not spec.has_custom_backbone:
            _resize_classifier(model, final_layer, state)
        load_weights(model, state, weights_path)

    detected_settings: dict[str, Any] = {}
    if weights_path and spec.is_inception_checkpoint:
        model.transform_input = spec.transform_input
        if spec.transform_input is None:
            pixels = np.stack([resize(image) for image in load_sample_images()])
            images = normalize(to_tensor(pixels).cpu())
            model.transform_input = inception.detect_transform_input(model, images)
        if model.transform_input:
            detected_settings["transform_input"] = True

    separated = separate_classifier(model, final_layer, run_model, spec.backbone)
    detected_settings |= separated.detected_settings
    block_names = find_blocks(model, run_model)
    return Backbone(resize, network, separated.classifier, separated.feature_dim, detected_settings, block_names)


def _run_on_probe_images(network: nn.Module, image_size: ImageSize, name: str) -> Any:
    try:
        with torch.no_grad():
            return network(make_probe_images(image_size))
    except Exception as error:
        raise ConfigError(f'"{name}" cannot take RGB images of {image_size} px: {error}. Check image_size.') from error


def _resize_classifier(model: nn.Module, layer: FinalLinearLayer, state: dict[str, Tensor]) -> None:
    """Give `layer` as many classes as it has in `state`, or remove it if `state` has no classifier."""
    weight = state.get(f"{layer.name}.weight")
    if weight is None:
        model.set_submodule(layer.name, nn.Identity())
    else:
        has_bias = f"{layer.name}.bias" in state
        model.set_submodule(layer.name, nn.Linear(layer.in_features, len(weight), bias=has_bias))
