"""Construction of a transformers image model, named as `hf:NAME`. No code in a checkpoint is run."""

import inspect
from typing import Any

import torch
from torch import nn

from oodscope.models.backbones.checkpoint_files import CheckpointFiles, import_extra, summarize_error
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import ConfigError, DataError

_PREFIX_TOKEN_PARAMETERS = ("cls_token", "distillation_token", "register_tokens")
_MAX_LISTED_WEIGHTS = 3


def create_transformers_model(spec: ModelSpec, files: CheckpointFiles) -> nn.Module:
    """Return the float32 model that `files` describe. Its weights are random if `files.weights` is empty."""
    transformers = import_extra("transformers", "hf", spec.backbone)
    config = _load_config(transformers, files, spec.backbone)
    model_class = _select_model_class(transformers, config, spec.backbone)
    # A configuration may name an attention kernel, whose code would be downloaded from the Hub.
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": False}
    try:
        if files.weights:
            model, report = model_class.from_pretrained(
                files.directory, config=config, weights_only=True, output_loading_info=True, **options
            )
        else:
            model, report = model_class.from_config(config, **options), {}
    except Exception as error:  # transformers, safetensors and torch each raise their own exception types
        raise DataError(f'"{spec.backbone}" cannot be loaded ({summarize_error(error)}).') from error
    if missing_names := sorted(report.get("missing_keys", ())):
        raise DataError(
            f'"{spec.backbone}" lacks {len(missing_names)} of the weights of a {type(model).__name__}, such as '
            f"{', '.join(missing_names[:_MAX_LISTED_WEIGHTS])}. Save the whole model with save_pretrained."
        )
    if model.main_input_name != "pixel_values" or hasattr(model, "get_text_features"):
        raise ConfigError(
            f'"{spec.backbone}" is a {type(model).__name__}, which does not take images alone. '
            'Name a CLIP model as "open_clip:ARCHITECTURE/WEIGHTS".'
        )

    parameters = {name.rpartition(".")[2]: parameter for name, parameter in model.named_parameters()}
    model.num_prefix_tokens = sum(parameters[name].shape[1] for name in _PREFIX_TOKEN_PARAMETERS if name in parameters)
    if spec.image_size and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_enable_position_interpolation, with_kwargs=True)
    return model


def _load_config(transformers: Any, files: CheckpointFiles, backbone: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(files.directory, trust_remote_code=False)
    except Exception as error:  # transformers raises many exception types on an invalid configuration
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f'"{backbone}" needs code of its own, which is never run. If you trust that code, load the model in '
                'a function, and set backbone = "module:function".'
            ) from error
        raise DataError(f'The configuration of "{backbone}" cannot be read ({summarize_error(error)}).') from error
    if getattr(config, "quantization_config", None):
        raise ConfigError(f'"{backbone}" is quantised, so its classifier cannot be read. Use the original checkpoint.')
    config.return_dict = True
    return config


def _select_model_class(transformers: Any, config: Any, backbone: str) -> Any:
    architecture = (config.architectures or ["Model"])[0]
    if architecture.endswith("ForImageClassification"):
        return transformers.AutoModelForImageClassification
    if architecture.endswith("Model"):
        return transformers.AutoModel
    raise ConfigError(
        f'"{backbone}" is a {architecture}, but only image classifiers with one head and base models are supported. '
        'Return its features from a function, and set backbone = "module:function".'
    )


def _enable_position_interpolation(_model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {"interpolate_pos_encoding": True}
