"""Identification of the logits or the features in a model's output: a tensor, a tuple, a dict or a `ModelOutput`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oodscope.models.backbones.classifier import FinalLinearLayer
from oodscope.models.backbones.layers import PROBE_BATCH_SIZE
from oodscope.runtime.errors import UserCodeError

LOGITS_KEY = "logits"
FEATURE_KEYS = ("features", "image_embeds", "pooler_output")

type _OutputKey = str | int


@dataclass(frozen=True)
class _LinearCall:
    """One call of a linear layer during a forward pass."""

    layer: FinalLinearLayer
    input: Tensor
    output: Tensor


def find_classifier_layer(model: nn.Module, run_model: Callable[[], Any], name: str) -> FinalLinearLayer | None:
    """Return the linear layer that gives the logits of `model`, or None if there is none.

    `run_model` runs `model` on `PROBE_BATCH_SIZE` images. A model that returns several tensors is hooked, so that it
    returns only its logits, or else its features.
    """
    output, calls = _record_linear_calls(model, run_model)
    if not isinstance(output, Tensor):
        return _select_output_item(model, output, calls, name)
    if output.ndim != 2:
        raise UserCodeError(
            f'"{name}" must return one row of logits or features per image, but returns shape {tuple(output.shape)} '
            f"for {PROBE_BATCH_SIZE} images."
        )
    if not calls or calls[-1].output.shape != output.shape:
        return None
    last_call = calls[-1]
    if torch.equal(last_call.output, output):
        return last_call.layer
    log_probabilities = last_call.output.log_softmax(dim=1)
    if torch.allclose(log_probabilities, output) or torch.allclose(log_probabilities.exp(), output):
        return replace(last_call.layer, precedes_softmax=True)
    return None


def _record_linear_calls(model: nn.Module, run_model: Callable[[], Any]) -> tuple[Any, list[_LinearCall]]:
    """Return the result of `run_model`, and the calls of the linear layers of `model` that it made, in order."""
    calls: list[_LinearCall] = []

    def record_call(name: str, layer: nn.Linear, inputs: Any, output: Tensor) -> None:
        layer_input = inputs[0] if inputs else torch.empty(0)  # a hook does not receive keyword arguments
        calls.append(_LinearCall(FinalLinearLayer(name, layer.in_features), layer_input, output))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        return run_model(), calls


def _select_output_item(model: nn.Module, output: Any, calls: list[_LinearCall], name: str) -> FinalLinearLayer | None:
    """Hook `model` to return one item of `output`. Unlike a wrapper, a hook leaves the module names unchanged."""
    matrices = {key: value.flatten(1) for key, value in _get_items(output).items() if _is_matrix(value)}
    calls_by_key = {key: call for key, matrix in matrices.items() for call in calls if torch.equal(call.output, matrix)}
    feature_keys = [key for key in FEATURE_KEYS if key in matrices]
    unnamed_calls = {key: call for key, call in calls_by_key.items() if key not in feature_keys}
    logits_keys = _find_logits_keys(unnamed_calls, matrices)

    candidate_keys: list[_OutputKey]
    if len(logits_keys) == 1:
        candidate_keys = logits_keys
    elif feature_keys:
        candidate_keys = [feature_keys[0]]
    else:
        candidate_keys = [LOGITS_KEY] if LOGITS_KEY in matrices else list(matrices)
    if len(candidate_keys) != 1:
        shapes = ", ".join(f"{key!r} with {matrix.shape[1]} columns" for key, matrix in matrices.items())
        raise UserCodeError(
            f'"{name}" returns a {type(output).__name__} whose logits and features cannot be identified among its '
            f'matrices ({shapes or "none"}). Return one tensor, or a dict with the key "logits" or "features".'
        )
    (selected_key,) = candidate_keys
    # A TorchScript module overrides this method to raise, but it runs the hook.
    nn.Module.register_forward_hook(model, partial(_extract_item, selected_key))
    return calls_by_key[selected_key].layer if selected_key in logits_keys else None


def _find_logits_keys(
    calls_by_key: Mapping[_OutputKey, _LinearCall], matrices: Mapping[_OutputKey, Tensor]
) -> list[_OutputKey]:
    """Return the keys in `calls_by_key` that may hold the logits. A layer whose input is also returned is preferred."""
    if LOGITS_KEY in matrices:
        return [LOGITS_KEY] if LOGITS_KEY in calls_by_key else []
    keys_with_returned_input = [
        key for key, call in calls_by_key.items() if any(torch.equal(call.input, item) for item in matrices.values())
    ]
    return keys_with_returned_input or list(calls_by_key)


def _get_items(output: Any) -> Mapping[_OutputKey, Any]:
    """Return the items of `output` by name if they have names, and otherwise by index."""
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return getattr(output, "__dict__", {})


def _is_matrix(value: Any) -> bool:
    """Return whether `value` has the shape (n_images, width), or (n_images, width, 1, 1) as after pooling."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return value.ndim >= 2 and len(value) == PROBE_BATCH_SIZE and value.shape[2:].numel() == 1


def _extract_item(key: _OutputKey, _module: nn.Module, _inputs: Any, output: Any) -> Tensor:
    return _get_items(output)[key].flatten(1)
