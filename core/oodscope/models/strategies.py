"""The training strategies that a model's `fit` setting selects.

A strategy divides a network into a frozen part, whose outputs are cached, and a trained part.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingStrategy:
    """The properties of one way to fit a model. The defaults describe a frozen backbone with no classifier.

    Attributes:
        is_pretrained: The backbone starts from pretrained or user-supplied weights.
        is_trainable: The model has a part that oodscope trains.
        keeps_classifier: The logits come from the backbone's original classifier.
        changes_features: The features come from the trained part, not from the frozen part.
        keeps_frozen_features: The frozen features are exposed as an additional layer.
        trains_on_features: The trained part takes frozen features, so it runs without the backbone.
        trains_on_pixels: The trained part takes pixels, so there is no frozen part.
        is_zero_shot: The classifier's weights are text embeddings of the class names.
        defaults: Default values of `TrainingConfig` fields.
        min_step_count: The default number of epochs is raised until training takes this many steps.
    """

    is_pretrained: bool = True
    is_trainable: bool = False
    keeps_classifier: bool = False
    changes_features: bool = False
    keeps_frozen_features: bool = False
    trains_on_features: bool = False
    trains_on_pixels: bool = False
    is_zero_shot: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    min_step_count: int = 0

    def get_unlabeled_fallback(self) -> TrainingStrategy | None:
        """Return the strategy to use when `train` has fewer than two classes, or None if there is none."""
        if not self.is_trainable:
            return self
        return FROZEN_BACKBONE if self.trains_on_features else None


FROZEN_BACKBONE = TrainingStrategy()
PRETRAINED_CLASSIFIER = TrainingStrategy(keeps_classifier=True)
ZERO_SHOT_CLASSIFIER = TrainingStrategy(is_zero_shot=True)

# A linear classifier on the frozen features.
LINEAR_PROBE = TrainingStrategy(
    is_trainable=True,
    trains_on_features=True,
    defaults={"epochs": 10, "batch_size": 256, "learning_rate": 3e-3},
    min_step_count=500,
)

# An MLP between the frozen features and the classifier.
PROJECTION_HEAD = TrainingStrategy(
    is_trainable=True,
    trains_on_features=True,
    changes_features=True,
    keeps_frozen_features=True,
    defaults={"epochs": 15, "batch_size": 512, "learning_rate": 2e-3, "loss": "supcon", "projection": 128},
    min_step_count=300,
)

FULL_FINETUNING = TrainingStrategy(
    is_trainable=True,
    changes_features=True,
    trains_on_pixels=True,
    defaults={"epochs": 2, "batch_size": 64, "learning_rate": 1e-4},
    min_step_count=200,
)

# Only the last `blocks` blocks are trained, on cached activations.
PARTIAL_FINETUNING = replace(FULL_FINETUNING, trains_on_pixels=False)

TRAINING_FROM_SCRATCH = TrainingStrategy(
    is_pretrained=False,
    is_trainable=True,
    changes_features=True,
    trains_on_pixels=True,
    defaults={"epochs": 30, "batch_size": 128, "learning_rate": 3e-3},
    min_step_count=300,
)

# The strategy for each value of `fit`, when `blocks` is not set.
TRAINING_STRATEGIES = {
    "none": PRETRAINED_CLASSIFIER,
    "zero-shot": ZERO_SHOT_CLASSIFIER,
    "probe": LINEAR_PROBE,
    "head": PROJECTION_HEAD,
    "finetune": FULL_FINETUNING,
    "scratch": TRAINING_FROM_SCRATCH,
}
