"""The preprocessing of a checkpoint, which its transformers image processor defines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from PIL import Image

from oodscope.data.decoding.resize import ImageSize, Resize, to_image_size
from oodscope.models.backbones.checkpoint_files import (
    PROCESSOR_FILE_NAMES,
    CheckpointFiles,
    import_extra,
    summarize_error,
)
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import ConfigError
from oodscope.runtime.lazy_array import Array

_MAX_JPEG_SIDE_PIXELS = 65_535
_LANDSCAPE_PROBE_SIZE = (96, 64)
_PORTRAIT_PROBE_SIZE = (64, 96)


@dataclass(frozen=True)
class Preprocessing:
    """A resize, and the mean and standard deviation of each channel, for pixels in [0, 1]."""

    resize: Resize
    mean: Sequence[float]
    std: Sequence[float]


@dataclass(frozen=True)
class ProcessorResize(Resize):
    """Runs `processor` and inverts its normalization, which maps 0 to `black` and 255 to `white` in each channel."""

    processor: Any
    black: Array
    white: Array

    @property
    @override
    def short_side(self) -> int:
        """A length that prevents decoding a JPEG at a reduced size, which would change the logits slightly."""
        return _MAX_JPEG_SIDE_PIXELS

    @override
    def __call__(self, image: Image.Image) -> Array:
        pixels = 255 * (_run_processor(self.processor, image) - self.black) / (self.white - self.black)
        return pixels.round().clip(0, 255).astype(np.uint8)


def resolve_checkpoint_preprocessing(
    spec: ModelSpec, files: CheckpointFiles, fixed_size: ImageSize | None = None
) -> Preprocessing:
    """Return the checkpoint's preprocessing, overridden by the keys of `spec`. The model takes only `fixed_size`."""
    size = spec.image_size or fixed_size
    if size and spec.mean and spec.std:
        return Preprocessing(Resize(size, spec.crop, spec.interpolation), spec.mean, spec.std)
    if not any(path.name in PROCESSOR_FILE_NAMES for path in files.settings):
        values_by_key = {"image_size": size, "mean": spec.mean, "std": spec.std}
        missing_keys = [key for key, value in values_by_key.items() if value is None]
        raise ConfigError(
            f'"{spec.backbone}" has no {PROCESSOR_FILE_NAMES[0]}, so its preprocessing is unknown. '
            f"Add {', '.join(missing_keys)} to the model."
        )

    processor_resize = _load_processor(spec, files)
    std = 1 / (processor_resize.white - processor_resize.black)
    mean = -processor_resize.black * std
    resize: Resize = processor_resize
    if spec.image_size or spec.crop or "interpolation" in spec.model_fields_set:
        _check_channel_order(processor_resize, spec.backbone)
        resize = Resize(size or processor_resize.size, spec.crop, spec.interpolation)
    elif processor_resize(Image.new("RGB", _PORTRAIT_PROBE_SIZE)).shape[:2] != processor_resize.shape:
        raise ConfigError(f'The image processor of "{spec.backbone}" keeps the aspect ratio. Set image_size.')
    return Preprocessing(resize, spec.mean or mean.tolist(), spec.std or std.tolist())


def _load_processor(spec: ModelSpec, files: CheckpointFiles) -> ProcessorResize:
    """Load the processor, and measure its output size and its normalization on uniform images."""
    transformers = import_extra("transformers", "hf", spec.backbone)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(files.directory, trust_remote_code=False)
        black_image = _run_processor(processor, Image.new("RGB", _LANDSCAPE_PROBE_SIZE, "black"))
        white_image = _run_processor(processor, Image.new("RGB", _LANDSCAPE_PROBE_SIZE, "white"))
    except Exception as error:  # transformers raises many exception types on an invalid configuration
        raise ConfigError(
            f'The image processor of "{spec.backbone}" cannot be used ({summarize_error(error)}). Code in a checkpoint '
            "is never run. Add image_size, mean and std to the model."
        ) from error
    height, width, _ = black_image.shape
    center = height // 2, width // 2  # the border may be padding
    size = to_image_size(height, width)
    return ProcessorResize(size, None, spec.interpolation, processor, black_image[center], white_image[center])


def _run_processor(processor: Any, image: Image.Image) -> Array:
    """Return the normalized input that `processor` makes of `image`, shape (height, width, 3)."""
    (channels_first,) = processor(image, return_tensors="pt")["pixel_values"]
    return channels_first.permute(1, 2, 0).numpy()


def _check_channel_order(resize: ProcessorResize, backbone: str) -> None:
    red_pixels = resize(Image.new("RGB", _LANDSCAPE_PROBE_SIZE, "red"))
    if red_pixels.mean(axis=(0, 1)).argmax() != 0:
        raise ConfigError(
            f'The image processor of "{backbone}" reorders the colour channels, so it cannot be replaced. '
            "Remove image_size, crop and interpolation."
        )
