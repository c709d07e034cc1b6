"""The schema of a `[models.NAME]` table in a study file, and the training settings derived from it."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from oodscope.data.decoding.resize import ImageSize, to_image_size
from oodscope.data.outputs import FROZEN_LAYER, INNER_LAYER_DEPTHS, PIXELS_LAYER
from oodscope.models.backbone_names import (
    HF_PREFIX,
    LIBRARY_PREFIXES,
    ONNX_PREFIX,
    add_library_prefix,
    is_checkpoint_name,
)
from oodscope.models.strategies import PARTIAL_FINETUNING, TRAINING_STRATEGIES, TrainingStrategy

DEFAULT_BACKBONE = "timm:vit_small_patch16_224.augreg_in21k"
DEFAULT_IMAGE_SIZE = 192
SMALL_CNN = "oodscope:small-cnn"
LAST_LAYER = "last layer"  # the key of a network's return value among its layer outputs

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]

_MIN_SIDE_PIXELS = 8
_MAX_SQUARE_SIDE_PIXELS = 2048
_Side = Annotated[int, Field(ge=_MIN_SIDE_PIXELS)]
_IMAGE_SHAPE_ADAPTER = TypeAdapter(tuple[_Side, _Side])
_IMAGE_SIZE_REQUIREMENT = (
    f"must be an integer from {_MIN_SIDE_PIXELS} to {_MAX_SQUARE_SIDE_PIXELS}, or [height, width] with sides of at "
    f"least {_MIN_SIDE_PIXELS} and an area of at most {_MAX_SQUARE_SIDE_PIXELS} × {_MAX_SQUARE_SIDE_PIXELS}"
)

PREPROCESSING_KEYS = {"image_size", "crop", "interpolation", "mean", "std"}
_RESERVED_LAYER_NAMES = {FROZEN_LAYER, PIXELS_LAYER, LAST_LAYER, "digest", *INNER_LAYER_DEPTHS}

# A weights file is named by the hash of a description of its settings. These maps give each field's key in that
# description. Changing a key, or the default of a `TrainingConfig` or `Augmentation` field, would change the hash, so
# users' trained weights would no longer be found.
_STORED_ARCHITECTURE_KEYS = {
    "backbone": "backbone",
    "small_stem": "small_stem",
    "transform_input": "transform_input",
    "image_size": "image_size",
    "crop": "crop",
    "interpolation": "interpolation",
    "mean": "mean",
    "std": "std",
    "blocks": "blocks",
}
_STORED_TRAINING_KEYS = {
    "loss": "loss",
    "epochs": "epochs",
    "batch_size": "batch_size",
    "optimizer": "optimizer",
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "projection": "projection",
    "augment": "augment",
    "momentum": "momentum",
    "schedule": "schedule",
    "temperature": "temperature",
    "max_steps": "max_steps",
}
_STORED_AUGMENTATION_KEYS = {
    "crop": "crop",
    "flip": "flip",
    "jitter": "jitter",
    "greyscale": "greyscale",
    "blur": "blur",
}


class _FrozenSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Augmentation(_FrozenSettings):
    """Random augmentation of training images. The defaults disable every transform."""

    crop: float = Field(default=1, gt=0, le=1)  # the minimum fraction of the area that a crop keeps
    flip: Fraction = 0
    jitter: tuple[Fraction, Fraction, Fraction, Fraction] = (0, 0, 0, 0)  # brightness, contrast, saturation, hue
    greyscale: Fraction = 0
    blur: Fraction = 0


class TrainingConfig(_FrozenSettings):
    """The resolved training settings of a model: its explicit settings over the defaults of its strategy."""

    loss: Literal["cross-entropy", "supcon"]
    epochs: int
    batch_size: int
    optimizer: Literal["adamw", "sgd"]
    learning_rate: float
    weight_decay: float
    projection: int
    augment: Augmentation = Augmentation()
    momentum: float = 0.9
    schedule: Literal["cosine", "constant"] = "cosine"
    temperature: float = 0.1
    max_steps: int | None = None

    def to_description(self) -> dict[str, Any]:
        """Return the non-default settings as JSON values, under their keys in a weights file's description."""
        settings = self.model_dump(mode="json", exclude_defaults=True)
        if "augment" in settings:
            settings["augment"] = _rename_keys(settings["augment"], _STORED_AUGMENTATION_KEYS)
        return _rename_keys(settings, _STORED_TRAINING_KEYS)


def _rename_keys(settings: dict[str, Any], stored_keys: dict[str, str]) -> dict[str, Any]:
    return {stored_keys[name]: value for name, value in settings.items()}


class ModelSpec(_FrozenSettings):
    """A validated `[models.NAME]` table. Each field is a TOML key."""

    outputs: str | None = None

    backbone: str = DEFAULT_BACKBONE
    weights: str | None = None
    classes: tuple[str, ...] | None = None
    small_stem: bool = False
    transform_input: bool | None = None
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    layers: tuple[str, ...] = ()

    image_size: ImageSize | None = None
    crop: float | None = Field(default=None, gt=0, le=1)
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    mean: tuple[float, float, float] | None = None
    std: tuple[Positive, Positive, Positive] | None = None

    fit: Literal["none", "zero-shot", "probe", "head", "finetune", "scratch"] = "head"
    blocks: int | None = Field(default=None, ge=1)
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = Field(default=(0,), min_length=1)

    prompts: tuple[str, ...] = Field(default=("a photo of a {}.",), min_length=1)
    class_names: dict[str, str] = {}
    negatives: str | tuple[str, ...] | None = None

    loss: Literal["cross-entropy", "supcon"] | None = None
    epochs: int | None = Field(default=None, ge=1)
    batch_size: int | None = Field(default=None, ge=2)
    optimizer: Literal["adamw", "sgd"] | None = None
    learning_rate: Positive | None = None
    weight_decay: float | None = Field(default=None, ge=0)
    momentum: Fraction | None = None
    schedule: Literal["cosine", "constant"] | None = None
    temperature: Positive | None = None
    projection: int | None = Field(default=None, ge=0)
    augment: Augmentation | None = None
    max_steps: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _apply_backbone_defaults(cls, table: Any) -> Any:
        """Prefix `backbone` with its library if it names none, and select the defaults of `fit` and `image_size`."""
        if not isinstance(table, dict) or "outputs" in table:
            return table
        backbone = add_library_prefix(str(table.get("backbone", DEFAULT_BACKBONE)))
        defaults: dict[str, Any] = {}
        if backbone == SMALL_CNN:
            defaults["fit"] = "scratch"
        elif "weights" in table or not backbone.startswith(LIBRARY_PREFIXES):
            defaults["fit"] = "none"
        elif "backbone" not in table:
            defaults["image_size"] = DEFAULT_IMAGE_SIZE
        return defaults | table | {"backbone": backbone}

    @field_validator("image_size", mode="before")
    @classmethod
    def _parse_image_size(cls, size: Any) -> ImageSize | None:
        """Return [N, N] as N, so that both name the same weights file."""
        if size is None:
            return None
        is_pair = isinstance(size, list | tuple)
        try:
            height, width = _IMAGE_SHAPE_ADAPTER.validate_python(size if is_pair else (size, size))
        except ValidationError as error:
            raise ValueError(_IMAGE_SIZE_REQUIREMENT) from error
        if height * width > _MAX_SQUARE_SIDE_PIXELS**2:
            raise ValueError(_IMAGE_SIZE_REQUIREMENT)
        return to_image_size(height, width)

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice")
        if self.outputs is not None:
            self._validate_precomputed_outputs(self.outputs)
        else:
            self._validate_fit()
            self._validate_network()
            self._validate_checkpoint()
        return self

    def _validate_precomputed_outputs(self, path_template: str) -> None:
        if extra_keys := sorted(self.model_fields_set - {"outputs", "classes", "seeds"}):
            raise ValueError(f'"{extra_keys[0]}" has no meaning beside "outputs", which are already computed')
        if "{set}" not in path_template:
            raise ValueError('"outputs" needs {set} in its path, as a placeholder for the name of each set')
        if len(self.seeds) > 1 and "{seed}" not in path_template:
            raise ValueError('with several seeds, "outputs" needs {seed} in its path')

    def _validate_fit(self) -> None:
        """Raise `ValueError` for a setting that conflicts with `fit`."""
        if self.fit in ("none", "zero-shot"):
            if self.training_keys:
                raise ValueError(f'"{self.training_keys[0]}" needs a fit, such as fit = "head"')
            if len(self.seeds) > 1 and not self.has_per_seed_checkpoints:
                raise ValueError('"seeds" needs a fit, such as fit = "head", or {seed} in the path of "weights"')
        if self.fit == "zero-shot":
            if not self.backbone.startswith("open_clip:"):
                raise ValueError('"zero-shot" needs a backbone that reads text, such as "open_clip:ViT-B-32/openai"')
            if invalid_prompts := [prompt for prompt in self.prompts if "{}" not in prompt]:
                raise ValueError(f'the prompt "{invalid_prompts[0]}" needs {{}}, as a placeholder for the class name')
        if self.fit == "probe" and (self.loss == "supcon" or self.projection):
            raise ValueError('a probe leaves the features unchanged. For "supcon" or a projection, use fit = "head"')
        if self.fit == "head" and self.projection == 0:
            raise ValueError("a head needs a projection above 0")
        if self.fit == "scratch" and self.weights:
            raise ValueError('fit = "scratch" would discard "weights". Use fit = "finetune"')
        zero_shot_keys = sorted(self.model_fields_set & {"prompts", "class_names", "negatives"})
        if zero_shot_keys and self.fit != "zero-shot":
            raise ValueError(f'"{zero_shot_keys[0]}" needs fit = "zero-shot"')
        if self.blocks and self.fit != "finetune":
            raise ValueError('"blocks" needs fit = "finetune"')

    def _validate_network(self) -> None:
        """Raise `ValueError` for a setting that the backbone or its weights do not support."""
        if self.precision == "int8" and not self.supports_int8:
            raise ValueError('precision = "int8" is for the default backbone, kept frozen')
        if self.augment and not self.strategy.trains_on_pixels:
            raise ValueError('"augment" needs fit = "scratch", or "finetune" without "blocks"')
        needs_pretrained_weights = self.strategy.is_pretrained and not self.weights
        if needs_pretrained_weights and self.backbone == SMALL_CNN:
            raise ValueError(f'{SMALL_CNN} has no pretrained weights, so it needs fit = "scratch"')
        if needs_pretrained_weights and self.small_stem:
            raise ValueError('"small_stem" has no pretrained weights, so it needs fit = "scratch" or "weights"')
        if self.transform_input is not None and not self.is_inception_checkpoint:
            raise ValueError('"transform_input" is for the `weights` of torchvision\'s googlenet or inception_v3')
        missing_keys = sorted({"image_size", "mean", "std"} - self.model_fields_set)
        if missing_keys and self.is_user_trained and self.has_custom_backbone and self.backbone.startswith(HF_PREFIX):
            directory_name = self.backbone.removeprefix(HF_PREFIX)
            hint = f'For a transformers directory, write "hf:./{directory_name}"'
            raise ValueError(f'"{self.backbone}" names a function, which needs {", ".join(missing_keys)}. {hint}')
        if missing_keys and self.is_user_trained and not self.has_checkpoint_backbone:
            raise ValueError(f"a model that you trained must state its preprocessing. Add {', '.join(missing_keys)}")
        if reserved_names := sorted(_RESERVED_LAYER_NAMES & set(self.layers)):
            raise ValueError(f'the layer name "{reserved_names[0]}" is reserved. Name a module of the backbone')

    def _validate_checkpoint(self) -> None:
        """Raise `ValueError` for a setting that a transformers or ONNX checkpoint does not support."""
        if not self.has_checkpoint_backbone:
            return
        if conflicting_keys := [key for key in ("weights", "small_stem", "blocks") if getattr(self, key)]:
            raise ValueError(
                f'"{conflicting_keys[0]}" does not apply to "{self.backbone}", which is a whole checkpoint'
            )
        if not self.has_onnx_backbone:
            return
        if not self.is_frozen:
            raise ValueError('an ONNX model has no gradients, so its fit must be "none", "probe" or "head"')
        if self.layers:
            raise ValueError('"layers" names torch modules, which an ONNX model does not have')
        if self.precision == "bfloat16":
            raise ValueError('an ONNX model runs in the precision of its file. Remove "precision"')

    @property
    def is_frozen(self) -> bool:
        """Whether `fit` is "none", "probe" or "head", which all run the entire backbone with unchanged weights."""
        return self.fit in ("none", "probe", "head")

    @property
    def supports_int8(self) -> bool:
        """Whether this is the frozen default backbone, the only one whose accuracy in int8 has been measured."""
        return self.backbone == DEFAULT_BACKBONE and not self.weights and self.is_frozen

    @property
    def has_custom_backbone(self) -> bool:
        """Whether `backbone` names a user's factory function."""
        return self.has_external_backbone and not self.has_checkpoint_backbone

    @property
    def has_checkpoint_backbone(self) -> bool:
        """Whether `backbone` names a transformers or ONNX checkpoint, which includes its weights."""
        return is_checkpoint_name(self.backbone)

    @property
    def has_onnx_backbone(self) -> bool:
        """Whether `backbone` names an ONNX file."""
        return self.has_checkpoint_backbone and self.backbone.startswith(ONNX_PREFIX)

    @property
    def has_external_backbone(self) -> bool:
        """Whether `backbone` is a function or a checkpoint, whose network is run without any optimization."""
        return self.backbone != SMALL_CNN and not self.backbone.startswith(LIBRARY_PREFIXES)

    @property
    def is_inception_checkpoint(self) -> bool:
        """Whether `weights` is a checkpoint of torchvision's GoogLeNet or Inception v3."""
        return bool(self.weights) and self.backbone.startswith(("torchvision:googlenet", "torchvision:inception_v3"))

    @property
    def has_per_seed_checkpoints(self) -> bool:
        """Whether `weights` names a separate file for each seed."""
        return "{seed}" in (self.weights or "")

    @property
    def is_user_trained(self) -> bool:
        """Whether the user may have trained the model, in which case it has seen all of `train`."""
        return bool(self.outputs or self.weights or (self.has_external_backbone and self.strategy.is_pretrained))

    @property
    def strategy(self) -> TrainingStrategy:
        """The training strategy that `fit` and `blocks` select."""
        return PARTIAL_FINETUNING if self.blocks else TRAINING_STRATEGIES[self.fit]

    @property
    def training_keys(self) -> list[str]:
        """The sorted names of the training settings that are set explicitly."""
        return sorted(self.model_fields_set & {*TrainingConfig.model_fields, "blocks"})

    @property
    def has_independent_seeds(self) -> bool:
        """Whether each seed has different features. Seeds that share frozen features are not independent runs."""
        return self.outputs is not None or self.has_per_seed_checkpoints or self.strategy.changes_features

    def get_architecture_settings(self) -> dict[str, Any]:
        """Return the settings that determine the backbone's output, apart from user-supplied weights and code."""
        settings = {stored_key: getattr(self, name) for name, stored_key in _STORED_ARCHITECTURE_KEYS.items()}
        return {key: value for key, value in settings.items() if value is not None}

    def build_training_config(self, image_count: int) -> TrainingConfig:
        """Return the training settings for a training set of `image_count` images."""
        explicit_settings = self.model_dump(include=set(TrainingConfig.model_fields), exclude_none=True)
        defaults = {"optimizer": "adamw", "weight_decay": 0.05, "loss": "cross-entropy", **self.strategy.defaults}
        defaults.setdefault("projection", 128 if self.loss == "supcon" else 0)
        if self.strategy.trains_on_pixels:
            defaults["augment"] = Augmentation(crop=0.8)  # no flip, which would turn a "b" into a "d"
        batch_size = explicit_settings.get("batch_size", defaults["batch_size"])
        steps_per_epoch = max(1, image_count // batch_size)
        min_epoch_count = math.ceil(self.strategy.min_step_count / steps_per_epoch)
        defaults["epochs"] = max(defaults["epochs"], min_epoch_count)
        return TrainingConfig(**defaults | explicit_settings)
