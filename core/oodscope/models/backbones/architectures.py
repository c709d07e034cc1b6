"""Construction of a raw torch model from timm, torchvision, a user's factory function or the built-in small CNN."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oodscope.data.decoding.resize import ImageSize
from oodscope.models.backbones.checkpoint_files import CONFIG_FILE_NAME
from oodscope.models.backbones.hub import build_corrupt_download_error, build_download_error, find_cached_file
from oodscope.models.spec import SMALL_CNN, ModelSpec
from oodscope.runtime.errors import ConfigError, UserCodeError, format_suggestion

_IMAGENET_IMAGE_SIZE = 224
_SMALL_CNN_IMAGE_SIZE = 32
# A model whose native size is at least this, such as DINOv2 at 518 px, is too slow on a CPU. It defaults to 224 px.
_OVERSIZED_NATIVE_IMAGE_SIZE = 500
_DOWNLOAD_REMEDY = "Connect and run again, or give a `weights` file."


@dataclass(frozen=True)
class PreprocessingDefaults:
    """The input size and channel statistics that a model expects. The defaults are ImageNet's."""

    image_size: ImageSize = _IMAGENET_IMAGE_SIZE
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)


def create_model(
    spec: ModelSpec, backbone_factory: Any, state: dict[str, Tensor], pretrained: bool
) -> tuple[Any, PreprocessingDefaults]:
    """Return the model that `spec.backbone` names, and its preprocessing defaults.

    `state` is the user's checkpoint, or empty. It sets the number of classes, but is not loaded.
    """
    library, _, name = spec.backbone.partition(":")
    if spec.backbone == SMALL_CNN:
        model = _create_small_cnn()
        defaults = PreprocessingDefaults(_SMALL_CNN_IMAGE_SIZE)
    elif spec.has_custom_backbone:
        model = _create_custom_model(spec.backbone, backbone_factory)
        defaults = PreprocessingDefaults()
    elif library == "timm":
        model, defaults = _create_timm_model(name, spec, state, pretrained)
    else:
        model, defaults = _create_torchvision_model(name, spec, state, pretrained)
    if spec.small_stem:
        _shrink_stem(model, spec.backbone)
    return model, defaults


def check_not_unprefixed_directory(backbone: str, study_directory: Path) -> None:
    """Raise `ConfigError` if `backbone` was taken for a timm model, but is the name of a transformers directory."""
    library, _, name = backbone.partition(":")
    if library != "timm" or not (study_directory / name / CONFIG_FILE_NAME).is_file():
        return
    import timm

    if not timm.is_model(name):
        raise ConfigError(f'"{name}" is a transformers directory, not a timm model. Write backbone = "hf:./{name}".')


def _create_timm_model(
    name: str, spec: ModelSpec, state: dict[str, Tensor], pretrained: bool
) -> tuple[nn.Module, PreprocessingDefaults]:
    import timm

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise ConfigError(f'timm has no model "{architecture}". {format_suggestion(architecture, timm.list_models())}')
    if "." in name:
        pretrained_names = timm.list_pretrained(f"{architecture}.*")
        if name not in pretrained_names:
            raise ConfigError(f'timm has no weights "{name}". {format_suggestion(name, pretrained_names)}')
    options: dict[str, Any] = {}
    if pretrained:
        config = timm.get_pretrained_cfg(name)
        if not config or not config.has_weights:
            raise ConfigError(f'timm has no pretrained weights for "{name}". Use fit = "scratch", or another backbone.')
        if cached_path := find_cached_file(config.hf_hub_id, "model.safetensors"):
            options["pretrained_cfg_overlay"] = {"file": cached_path, "custom_load": False}
    with torch.device("meta"):
        meta_model: Any = timm.create_model(name)
    native_size = timm.data.resolve_model_data_config(meta_model)["input_size"][-1]
    default_size = native_size if native_size < _OVERSIZED_NATIVE_IMAGE_SIZE else _IMAGENET_IMAGE_SIZE
    image_size = spec.image_size or default_size
    if "img_size" in inspect.signature(type(meta_model).__init__).parameters:
        options["img_size"] = image_size
    classifier_names = meta_model.pretrained_cfg.get("classifier") if state else None
    if classifier_names:
        classifier_name = classifier_names if isinstance(classifier_names, str) else classifier_names[0]
        weight_key = f"{classifier_name}.weight"
        if weight_key in meta_model.state_dict():
            options["num_classes"] = len(state.get(weight_key, ()))
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f'timm cannot build "{name}" at {image_size} px: {error}') from error
    except Exception as error:  # the Hub client raises the exception types of its HTTP library
        raise build_download_error(name, error, _DOWNLOAD_REMEDY) from error
    data_config = timm.data.resolve_model_data_config(model)
    return model, PreprocessingDefaults(image_size, data_config["mean"], data_config["std"])


def _create_torchvision_model(
    name: str, spec: ModelSpec, state: dict[str, Tensor], pretrained: bool
) -> tuple[nn.Module, PreprocessingDefaults]:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    architectures = models.list_models(models)
    if architecture not in architectures:
        suggestion = format_suggestion(architecture, architectures)
        raise ConfigError(f'torchvision has no model "{architecture}". {suggestion}')
    weights_by_tag = models.get_model_weights(architecture).__members__
    weights = weights_by_tag.get((tag or "DEFAULT").upper())
    if weights is None:
        raise ConfigError(f'torchvision has no weights "{name}". {format_suggestion(tag, weights_by_tag)}')
    options: dict[str, Any] = {"weights": weights if pretrained else None}
    if spec.is_inception_checkpoint:
        options |= {"aux_logits": False, "init_weights": False}
    if architecture.startswith("squeezenet") and "classifier.1.weight" in state:
        options["num_classes"] = len(state["classifier.1.weight"])
    try:
        with redirect_stdout(sys.stderr):
            model = models.get_model(architecture, **options)
    except Exception as error:  # torch raises many exception types on a corrupt file
        cached_path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if pretrained and cached_path.is_file():
            raise build_corrupt_download_error(cached_path) from error
        raise build_download_error(name, error, _DOWNLOAD_REMEDY) from error
    # Auxiliary classifiers would make the model return a tuple in training mode.
    if getattr(model, "aux_logits", False):
        model.aux_logits = False
    transforms = weights.transforms()
    return model, PreprocessingDefaults(transforms.crop_size[0], transforms.mean, transforms.std)


def _create_custom_model(reference: str, backbone_factory: Callable[[], Any]) -> nn.Module:
    try:
        model = backbone_factory()
    except Exception as error:
        raise UserCodeError(f'"{reference}" failed: {type(error).__name__}: {error}') from error
    if not isinstance(model, nn.Module):
        raise UserCodeError(f'"{reference}" returned {type(model).__name__}, not a torch.nn.Module.')
    return model.cpu().float()


def _create_small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 2)]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _shrink_stem(model: Any, name: str) -> None:
    """Give a ResNet the standard stem for 32 px images: a 3 × 3 convolution and no pooling."""
    if not isinstance(getattr(model, "conv1", None), nn.Conv2d) or not hasattr(model, "maxpool"):
        raise ConfigError(f'small_stem needs a ResNet, which "{name}" is not.')
    model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
