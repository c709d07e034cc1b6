"""Defaults for a model's `crop` and `interpolation` that come from its open_clip weights or the study's preset.

They are written into the `ModelSpec`, so cache keys, weights file names, records and guards all contain them.
"""

import logging
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.models.spec import PREPROCESSING_KEYS, SMALL_CNN, ModelSpec
from oodscope.models.training import checkpoints
from oodscope.runtime.errors import OodscopeError

logger = logging.getLogger(__name__)

# Image size -> OpenOOD's short side before the centre crop. For any other size, the short side is the image size.
OPENOOD_SHORT_SIDES = {224: 256, 299: 320, 331: 352}
_IMAGENET_IMAGE_SIZE = 224
_SMALL_CNN_IMAGE_SIZE = 32


def resolve_preprocessing(
    model_name: str, spec: ModelSpec, preset: str | None, saved_directory: Path, store: CacheStore
) -> ModelSpec:
    """Return `spec` with defaults for its unset keys, unless saved weights were trained without those defaults."""
    defaults = _get_defaults(spec, preset, store)
    updates = {key: value for key, value in defaults.items() if key not in spec.model_fields_set}
    resolved = spec.model_copy(update=updates)
    if resolved.get_architecture_settings() == spec.get_architecture_settings():
        return resolved
    if not _has_legacy_weights(spec, saved_directory):
        return resolved
    settings = " and ".join(f"{key} = {value!r}" for key, value in updates.items())
    logger.warning(
        f'Model "{model_name}" keeps the preprocessing of its saved weights. Set {settings} to retrain with those.'
    )
    return spec.model_copy(update={key: getattr(spec, key) for key in updates})


def _get_defaults(spec: ModelSpec, preset: str | None, store: CacheStore) -> dict[str, Any]:
    if spec.outputs is not None or spec.has_checkpoint_backbone:  # a checkpoint defines its own preprocessing
        return {}
    if spec.backbone.startswith("open_clip:"):
        return {"interpolation": _get_clip_interpolation(spec, store)}
    if preset == "openood":
        return {"crop": _get_openood_crop(spec), "interpolation": "bilinear"}
    return {}


def _get_clip_interpolation(spec: ModelSpec, store: CacheStore) -> str:
    """Cache the declared interpolation, so that a finished study opens without importing torch."""

    def read_config() -> CacheEntry:
        from oodscope.models.backbones.clip import get_declared_interpolation

        return {"interpolation": get_declared_interpolation(spec)}

    return store.get_or_compute(CacheKey(METADATA, ("interpolation", spec.backbone)), read_config)["interpolation"]


def _get_openood_crop(spec: ModelSpec) -> float:
    default_size = _SMALL_CNN_IMAGE_SIZE if spec.backbone == SMALL_CNN else _IMAGENET_IMAGE_SIZE
    image_size = spec.image_size or default_size
    if not isinstance(image_size, int):
        return 1
    return image_size / OPENOOD_SHORT_SIDES.get(image_size, image_size)


def _has_legacy_weights(spec: ModelSpec, saved_directory: Path) -> bool:
    """Return whether `saved_directory` has weights for `spec` from a release that did not apply these defaults."""
    if not spec.strategy.is_trainable:
        return False
    expected = to_jsonable_python(spec.get_architecture_settings() | {"fit": spec.fit})
    compared_keys = expected.keys() | PREPROCESSING_KEYS | {"blocks"}
    for path in (saved_directory / "weights").glob("*.safetensors"):
        try:
            header = checkpoints.read_header(path)
        except OodscopeError:  # the model that loads this file reports the error
            continue
        is_match = all(header.description.get(key) == expected.get(key) for key in compared_keys)
        if is_match and not header.has_resolved_preprocessing:
            return True
    return False
