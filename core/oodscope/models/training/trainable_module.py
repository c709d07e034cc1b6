"""The trained part of a network. Training strategies differ only in its `body`.

The attribute and buffer names in this module are keys in users' weights files, so they must not change.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodscope.runtime.lazy_array import Array

_PROJECTION_HIDDEN_DIM = 1024
# L2-normalized features are scaled by this, so that the classifier need not learn large weights.
_NORMALIZED_FEATURE_GAIN = 10


class Standardize(nn.Module):
    """Per-feature standardization with a stored mean and scale."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_dim: int, scale: float = 1) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("scale", torch.full((feature_dim,), float(scale)))

    def fit(self, features: Tensor) -> None:
        """Set the mean and scale from `features`, shape (n_images, feature_dim)."""
        stds = features.std(dim=0, correction=0)
        # Without a lower bound, a feature that is nearly constant in `train` would be amplified in other sets.
        min_scale = max(float(stds.mean()) / 4, 1e-12)
        self.mean.copy_(features.mean(dim=0))
        self.scale.copy_(stds.clamp(min=min_scale))

    def forward(self, features: Tensor) -> Tensor:
        """Return the standardized `features`."""
        return (features - self.mean) / self.scale


class TrainableModule(nn.Module):
    """A `body`, a projection MLP with L2-normalized output unless `projection_dim` is 0, and a linear classifier."""

    def __init__(
        self, body: nn.Module, feature_dim: int, class_count: int, projection_dim: int, dropout: float = 0
    ) -> None:
        super().__init__()
        self.body = body
        self.projection = None
        if projection_dim:
            self.projection = nn.Sequential(
                nn.Dropout(dropout),
                nn.Linear(feature_dim, _PROJECTION_HIDDEN_DIM),
                nn.GELU(),
                nn.Linear(_PROJECTION_HIDDEN_DIM, projection_dim),
            )
        output_dim = projection_dim or feature_dim
        self.standardize = Standardize(output_dim, 1 / _NORMALIZED_FEATURE_GAIN if projection_dim else 1)
        self.linear = nn.Linear(output_dim, class_count)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the float32 features of `inputs`, shape (n_images, output_dim). `classify` maps them to logits."""
        features = self.body(inputs)
        if self.projection is None:
            return features.float()
        return functional.normalize(self.projection(features).float(), dim=1)

    def classify(self, features: Tensor) -> Tensor:
        """Return the logits of `features`, shape (n_images, class_count)."""
        return self.linear(self.standardize(features))

    def get_classifier(self) -> tuple[Array, Array]:
        """Return the weight and bias that map features to logits, with the standardization folded in."""
        weight = self.linear.weight.detach() / self.standardize.scale
        bias = self.linear.bias.detach() - weight @ self.standardize.mean
        return weight.cpu().numpy(), bias.cpu().numpy()
