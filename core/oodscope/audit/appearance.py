"""Appearance statistics: brightness, contrast, colour and sharpness, which do not depend on an image's content."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_in_parallel

ANALYSIS_SIDE_PIXELS = 192  # close to a network's input resolution
TRAIN_SAMPLE_SIZE = 400
TAIL_FRACTION = 0.02  # of the training images, on each side of a statistic's normal range
JPEG_QUALITY_50_TABLE_MEAN = 57.625  # the mean of the JPEG standard's luminance quantization table
MAX_JPEG_QUALITY = 100
# Description of a low value, description of a high value, and the smallest visible difference.
APPEARANCE_STATISTICS = {
    "brightness": ("darker", "brighter", 0.05),
    "contrast": ("flatter in contrast", "higher in contrast", 0.15),
    "colour": ("greyer", "more colourful", 0.05),
    "warmth": ("bluer", "more orange", 0.05),
    "tint": ("more purple", "greener", 0.05),
    "sharpness": ("more blurred", "sharper or grainier", 0.15),
}


@dataclass(frozen=True)
class AppearanceSample:
    """The appearance of a sample of one set's images.

    Attributes:
        indices: Indices of the sampled images in their set, shape (n_sampled,).
        statistics: Their `APPEARANCE_STATISTICS`, shape (n_sampled, 6).
        jpeg_quality: The estimated JPEG quality of their files, shape (n_sampled,).
    """

    indices: Array
    statistics: Array
    jpeg_quality: Array


def compute_appearance_statistics(image: Image.Image) -> Array:
    """Return the `APPEARANCE_STATISTICS` of an RGB `image`, shape (6,).

    All statistics after the first are relative to the brightness, so that dimming an image changes only the first.
    """
    resized = image.resize((ANALYSIS_SIDE_PIXELS, ANALYSIS_SIDE_PIXELS), Image.Resampling.BICUBIC)
    channels = np.moveaxis(np.asarray(resized, np.float32), 2, 0)
    red, green, blue = channels
    gray = _blur_grayscale(resized, radius=0)
    lightly_blurred = _blur_grayscale(resized, radius=1)
    heavily_blurred = _blur_grayscale(resized, radius=4)

    # The constant offsets keep each ratio finite for a black or uniform image.
    mean_intensity = gray.mean() + 2
    fine_detail = (gray - lightly_blurred).std() + 0.1
    coarse_detail = (lightly_blurred - heavily_blurred).std() + 2

    brightness = gray.mean() / 255
    contrast = np.log((gray.std() + 1) / mean_intensity)
    saturation = np.ptp(channels, axis=0).mean() / mean_intensity
    warmth = (red - blue).mean() / mean_intensity
    tint = (green - (red + blue) / 2).mean() / mean_intensity
    sharpness = np.log(fine_detail / coarse_detail)
    return np.array([brightness, contrast, saturation, warmth, tint, sharpness])


def sample_appearance(images: ImageSet, count: int = TRAIN_SAMPLE_SIZE) -> AppearanceSample:
    """Return the cached appearance of at most `count` of the `images`."""
    return measure_appearance(images, images.sample_indices(count))


def measure_appearance(images: ImageSet, indices: Array) -> AppearanceSample:
    """Return the cached appearance of the `images` at `indices`."""

    def measure_image(index: int) -> Array:
        statistics = compute_appearance_statistics(images.load_image(index, ANALYSIS_SIDE_PIXELS))
        return np.r_[statistics, _estimate_jpeg_quality(images, index)]

    def measure_sample() -> CacheEntry:
        measurements = np.array(list(map_in_parallel(measure_image, indices)))
        return {"statistics": measurements[:, :-1], "jpeg_quality": measurements[:, -1]}

    key = CacheKey(METADATA, ("appearance", indices.tolist()), images.key)
    entry = images.store.get_or_compute(key, measure_sample)
    return AppearanceSample(indices, entry["statistics"], entry["jpeg_quality"])


def describe_appearance_differences(statistics: Array, train_statistics: Array) -> list[str]:
    """Describe each of one image's `statistics` that is visibly outside the normal range, the most extreme first.

    `statistics` has shape (6,). The normal range comes from `train_statistics`, shape (n_images, 6).
    """
    lower_bounds, medians, upper_bounds = np.quantile(train_statistics, [TAIL_FRACTION, 0.5, 1 - TAIL_FRACTION], axis=0)
    differences = []
    for column, (low_description, high_description, min_difference) in enumerate(APPEARANCE_STATISTICS.values()):
        difference = statistics[column] - medians[column]
        is_in_range = lower_bounds[column] <= statistics[column] <= upper_bounds[column]
        if abs(difference) > min_difference and not is_in_range:
            effect_size = abs(difference) / (upper_bounds[column] - lower_bounds[column] + min_difference)
            differences.append((effect_size, high_description if difference > 0 else low_description))
    return [description for _, description in sorted(differences, reverse=True)]


def _blur_grayscale(image: Image.Image, radius: int) -> Array:
    blurred = image.convert("L").filter(ImageFilter.GaussianBlur(radius))
    return np.asarray(blurred, np.float32)


def _estimate_jpeg_quality(images: ImageSet, index: int) -> float:
    """Return libjpeg's quality, 1 to 100, from the file's first quantization table. Other formats return 100."""
    image = images.source.open(int(images.source_rows[index]))
    if not isinstance(image, Image.Image):
        return MAX_JPEG_QUALITY
    with image:
        quantization_tables = getattr(image, "quantization", None)
    if not quantization_tables:
        return MAX_JPEG_QUALITY
    luminance_table = next(iter(quantization_tables.values()))
    scale_percent = 100 * np.mean(luminance_table) / JPEG_QUALITY_50_TABLE_MEAN
    # The inverse of libjpeg's mapping from quality to table scale.
    return float(100 - scale_percent / 2 if scale_percent <= 100 else 5000 / scale_percent)
