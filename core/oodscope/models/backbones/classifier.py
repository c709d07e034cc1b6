"""Removal of a network's classifier, so that the network returns features."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oodscope.runtime.errors import UserCodeError

_MAX_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class FinalLinearLayer:
    """The module name and input dimension of the linear layer that produces a model's output."""

    name: str
    in_features: int
    precedes_softmax: bool = False  # the model returns the softmax or log-softmax of the layer's output


@dataclass(frozen=True)
class SeparatedClassifier:
    """A model's linear classifier if it has one, its number of features, and `Backbone.detected_settings`."""

    classifier: nn.Linear | None
    feature_dim: int
    detected_settings: dict[str, Any]


# A context variable, so that concurrent forward passes of one model do not share their features.
_recorded_features: ContextVar[Tensor | None] = ContextVar("recorded_features", default=None)


def separate_classifier(
    model: nn.Module, final_layer: FinalLinearLayer | None, run_model: Callable[[], Tensor], name: str
) -> SeparatedClassifier:
    """Modify `model` so that it returns features. `final_layer` comes from `find_classifier_layer`."""
    classifier: nn.Module | None = None
    detected_settings = {}
    if final_layer:
        classifier = model.get_submodule(final_layer.name)
        feature_dim = final_layer.in_features
        model.set_submodule(final_layer.name, nn.Identity())
        if final_layer.precedes_softmax:
            model.get_submodule(final_layer.name).register_forward_hook(_record_features)
            model.register_forward_hook(_pop_recorded_features)
    else:
        output = run_model()
        feature_dim = output.shape[1]
        if classifier_layers := remove_custom_classifier(model, output.shape[1]):
            features = run_model()
            classifier = to_linear_layer(classifier_layers, features, output)
            feature_dim = features.shape[1]
            detected_settings["features"] = "before the classifier"
        elif is_softmax_output(output):
            raise UserCodeError(f'"{name}" ends in a softmax. Remove it, so that the model returns logits.')
    if not isinstance(classifier, nn.Linear) or is_projection(model, classifier.out_features):
        classifier = None
    return SeparatedClassifier(classifier, feature_dim, detected_settings)


def _record_features(_module: nn.Module, _inputs: Any, features: Tensor) -> None:
    _recorded_features.set(features)


def _pop_recorded_features(_module: nn.Module, _inputs: Any, _output: Any) -> Tensor | None:
    features = _recorded_features.get()
    _recorded_features.set(None)
    return features


def is_softmax_output(rows: Tensor) -> bool:
    """Return whether `rows` are probabilities or log-probabilities."""
    return any(torch.allclose(values.sum(dim=1), values.new_ones(len(rows))) for values in (rows, rows.exp()))


def remove_custom_classifier(model: nn.Module, class_count: int) -> list[nn.Module]:
    """Remove and return the classifier layers of a `model` that does not end in one linear layer.

    BiT and SqueezeNet end in a 1 × 1 convolution, and a distilled transformer in two parallel linear layers.
    """
    module: Any
    for module in model.modules():
        if getattr(module, "num_classes", None) != class_count or is_projection(module, class_count):
            continue
        if hasattr(module, "reset_classifier"):  # a timm model
            classifier = module.get_classifier()
            module.reset_classifier(0)
            module.eval()
            return list(classifier) if isinstance(classifier, tuple) else [classifier]
        if type(module).__name__ == "SqueezeNet":
            classifier = module.classifier[1]
            module.classifier[1] = nn.Identity()
            return [classifier]
    return []


def is_projection(model: nn.Module, output_dim: int) -> bool:
    """Return whether a head with `output_dim` outputs is a CLIP projection, which timm stores as the classifier."""
    pretrained_dim = getattr(model, "pretrained_cfg", {}).get("num_classes")
    # timm's pretrained classifiers with 256 outputs or more have exactly 1,000 classes, or at least 10,000.
    return output_dim == pretrained_dim and 256 <= pretrained_dim < 10_000 and pretrained_dim != 1000


@torch.no_grad()
def to_linear_layer(layers: list[nn.Module], features: Tensor, logits: Tensor) -> nn.Linear | None:
    """Return one linear layer equal to the mean of `layers`, or None if it does not map `features` to `logits`."""

    def apply_layers(rows: Tensor) -> Tensor:
        outputs = [layer(rows[..., None, None] if isinstance(layer, nn.Conv2d) else rows) for layer in layers]
        return torch.stack(outputs).mean(dim=0).flatten(1)

    feature_dim = features.shape[1]
    linear = nn.Linear(feature_dim, logits.shape[1])
    try:
        bias = apply_layers(torch.zeros(1, feature_dim))[0]
        linear.bias.copy_(bias)
    except RuntimeError, NotImplementedError:  # the layers do not take these features as input
        return None
    basis_outputs = apply_layers(torch.eye(feature_dim))
    linear.weight.copy_((basis_outputs - linear.bias).T)
    error = (linear(features) - logits).norm()
    return linear if error <= _MAX_RELATIVE_ERROR * logits.norm() else None
