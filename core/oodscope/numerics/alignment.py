"""Image registration, and the pixel-level test of whether two images are duplicates."""

from functools import partial

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageStat

from oodscope.runtime.lazy_array import Array

MAX_COMPARISON_SIDE = 1024  # pixels; body text on a scanned page is legible at this size
SCREENING_SIDE = 320
REGISTRATION_SIDES = (16, 32, 64, 128)
MAX_REGISTRATION_STEPS = 8  # at each of REGISTRATION_SIDES
MIN_REGISTRATION_GAIN = 0.1  # the contrast of the moving image relative to the fixed image
REGISTRATION_TOLERANCE_PIXELS = 0.05
MIN_REGISTERED_CORRELATION = 0.85
MIN_OVERLAP_FRACTION = 0.6
NOISE_LEVEL = 12  # 8-bit levels of local error that are attributed to lossy compression
MAX_LOCAL_ERROR = 0.7  # relative to the local contrast plus NOISE_LEVEL
MAX_CHROMA_ERROR = 35  # 8-bit levels
ERROR_WINDOW_SIDE = 5
MIN_DETAIL_CORRELATION = 0.8
MAX_SAMPLE_PIXEL_COUNT = 20_000
GRAYSCALE_CHANNEL_TOLERANCE = 3  # 8-bit levels
WARP_BORDER_PIXELS = 3
# Small images, two-tone images and silhouettes are compared without registration.
MIN_REGISTERED_SIDE = 30  # pixels
TONE_BIN_COUNT = 32
MIN_TWO_TONE_FRACTION = 0.75
MAX_SILHOUETTE_SIDE = 64
MIN_BACKGROUND_FRACTION = 0.2
MAX_UNREGISTERED_ERROR = 0.04  # relative to the image's range of grey levels
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# The symmetries of a square. An orientation is an index into this tuple.
ORIENTATIONS = (None, *Image.Transpose)


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` flipped or rotated by `ORIENTATIONS[orientation]`."""
    method = ORIENTATIONS[orientation]
    return image if method is None else image.transpose(method)


def compute_duplicate_similarity(first: Image.Image, second: Image.Image, orientation: int = 0) -> float:
    """Return the correlation of two RGB images after registration, or 0 if they are not duplicates.

    Duplicates may differ by resizing, cropping, a small rotation, brightness and lossy compression. A local difference,
    such as one word on a page, makes them distinct. The result is 1 only for identical pixels. `orientation` is the
    index into `ORIENTATIONS` that is applied to `first`.
    """
    if first.size == second.size and first.tobytes() == second.tobytes():
        return 1.0
    # The smaller image sets the resolution.
    oriented_first = orient_image(first, orientation)
    fixed, moving = sorted((oriented_first, second), key=lambda image: image.width * image.height)
    can_register = max(fixed.size) >= MIN_REGISTERED_SIDE and not _is_graphic(fixed) and not _is_graphic(moving)
    compare_unregistered = partial(_compare_unregistered, had_equal_sizes=fixed.size == moving.size)
    compare_images = _compare_registered if can_register else compare_unregistered
    # Most distinct pairs are rejected at the lower resolution, which is cheaper.
    for side in (SCREENING_SIDE, MAX_COMPARISON_SIDE):
        scale = min(1, side / max(fixed.size))
        size = max(1, round(scale * fixed.width)), max(1, round(scale * fixed.height))
        similarity = compare_images(fixed.resize(size), moving.resize(size))
        if not similarity or scale == 1:
            break
    return similarity


def _is_graphic(image: Image.Image) -> bool:
    """Return whether `image` is mostly flat: two-tone, as a drawing or a page is, or a tiny silhouette."""
    histogram = np.array(image.convert("L").histogram())
    level_counts = np.trim_zeros(histogram)
    bin_counts, _ = np.histogram(np.arange(len(level_counts)), TONE_BIN_COUNT, weights=level_counts)
    fractions = np.sort(bin_counts) / bin_counts.sum()
    is_two_tone = fractions[-2:].sum() > MIN_TWO_TONE_FRACTION
    is_silhouette = max(image.size) <= MAX_SILHOUETTE_SIDE and fractions[-1] > MIN_BACKGROUND_FRACTION
    return bool(is_two_tone or is_silhouette)


def _compare_unregistered(fixed: Image.Image, moving: Image.Image, *, had_equal_sizes: bool) -> float:
    """Compare without registration or tone matching, which would map one simple shape onto another."""
    fixed_pixels, moving_pixels = _smooth_channels(fixed), _smooth_channels(moving)
    fixed_luma, moving_luma = fixed_pixels @ _LUMA_WEIGHTS, moving_pixels @ _LUMA_WEIGHTS
    tolerance = MAX_UNREGISTERED_ERROR * np.ptp(fixed_luma)
    if _compute_local_rms(fixed_luma - moving_luma).max() >= tolerance:
        return 0.0
    # Smoothing hides a difference in texture or sensor noise, which is small but covers the image. A resized copy
    # has such a difference too, so it counts only between images of equal size.
    unsmoothed_difference = ImageChops.difference(fixed.convert("L"), moving.convert("L"))
    if had_equal_sizes and ImageStat.Stat(unsmoothed_difference).rms[0] >= tolerance:
        return 0.0
    if _compute_chroma_error(fixed_pixels, moving_pixels, np.ones(fixed_luma.shape, bool)) > MAX_CHROMA_ERROR:
        return 0.0
    return _compute_correlation(fixed_luma.ravel(), moving_luma.ravel())


def _compare_registered(fixed: Image.Image, moving: Image.Image) -> float:
    """Register `moving` to `fixed`, and return their luma correlation, or 0 if they differ in any region."""
    transform = _register_images(fixed, moving)
    if transform is None:
        return 0.0
    warped, overlap = _warp_image(moving, transform)
    if not overlap.any():
        return 0.0
    fixed_pixels, warped_pixels = _smooth_channels(fixed), _smooth_channels(warped)
    fixed_luma, warped_luma = fixed_pixels @ _LUMA_WEIGHTS, warped_pixels @ _LUMA_WEIGHTS
    if _compute_detail_correlation(fixed_luma, warped_luma, overlap) < MIN_DETAIL_CORRELATION:
        return 0.0
    if _compute_chroma_error(fixed_pixels, warped_pixels, overlap) > MAX_CHROMA_ERROR:
        return 0.0
    if _compute_local_error(fixed_pixels, warped_pixels, overlap) > MAX_LOCAL_ERROR:
        return 0.0
    return _compute_correlation(fixed_luma[overlap], warped_luma[overlap])


def _compute_correlation(first: Array, second: Array) -> float:
    """Return the Pearson correlation of two vectors, capped just below 1."""
    first = first - first.mean()
    second = second - second.mean()
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    correlation = first @ second / max(norm_product, 1e-6)
    return min(float(correlation), 0.9999)  # a similarity of 1 means identical pixels


def _register_images(fixed: Image.Image, moving: Image.Image) -> Array | None:
    """Return the 2 × 3 affine map from `fixed` to `moving`, with x and y in [-0.5, 0.5], or None if none fits."""
    transform = np.eye(2, 3)
    gray_images = fixed.convert("L"), moving.convert("L")
    for side in REGISTRATION_SIDES:
        fixed_pixels, moving_pixels = (
            np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32) for image in gray_images
        )
        refined = _refine_transform(fixed_pixels, moving_pixels, transform)
        if refined is None:
            return None
        transform = refined
        if side >= max(fixed.size):
            break
    area_ratio = abs(np.linalg.det(transform[:, :2]))
    return transform if MIN_OVERLAP_FRACTION < area_ratio < 1 / MIN_OVERLAP_FRACTION else None


def _refine_transform(fixed: Array, moving: Array, transform: Array) -> Array | None:
    """Run Gauss-Newton steps (Lucas-Kanade, with gain and offset) on two square arrays. Return None if they fail."""
    from scipy.ndimage import map_coordinates

    side = len(fixed)
    y, x = (np.indices(fixed.shape).reshape(2, -1) + 0.5) / side - 0.5
    points = np.array([x, y, np.ones_like(x)])
    gradient_y, gradient_x = (side * gradient.ravel() for gradient in np.gradient(fixed))
    target = fixed.ravel()
    # One row for each of the 6 affine parameters, then for gain and offset.
    jacobian = np.vstack([gradient_x * points, gradient_y * points, target - target.mean(), points[2]])
    max_coordinate = 0.5 - 1.5 / side  # border pixels may be blended with a rotation's fill colour
    is_interior = np.abs(points[:2]).max(axis=0) < max_coordinate
    for _ in range(MAX_REGISTRATION_STEPS):
        mapped_points = transform @ points
        center_distances = np.abs(mapped_points).max(axis=0)
        is_inside = center_distances < 0.5
        if is_inside.mean() < MIN_OVERLAP_FRACTION:
            return None
        is_used = is_interior & (center_distances < max_coordinate)
        pixel_coordinates = (mapped_points[::-1, is_used] + 0.5) * side - 0.5
        warped = map_coordinates(moving, pixel_coordinates, order=1)
        used_jacobian = jacobian[:, is_used]
        solution = np.linalg.lstsq(used_jacobian @ used_jacobian.T, used_jacobian @ warped)[0]
        gain = solution[6]
        if gain < MIN_REGISTRATION_GAIN:
            return None
        step = solution[:6].reshape(2, 3) / gain
        transform = transform - transform[:, :2] @ step
        if np.abs(step).max() * side < REGISTRATION_TOLERANCE_PIXELS:
            break
    return transform if _compute_correlation(target[is_used], warped) > MIN_REGISTERED_CORRELATION else None


def _warp_image(image: Image.Image, transform: Array) -> tuple[Image.Image, Array]:
    """Return `image` resampled under `transform`, and the mask of its valid pixels without a border."""
    from scipy.ndimage import minimum_filter

    width, height = image.size
    to_pixels = np.array([[width, 0, width / 2], [0, height, height / 2], [0, 0, 1]])
    pixel_transform = to_pixels @ np.vstack([transform, [0, 0, 1]]) @ np.linalg.inv(to_pixels)
    coefficients = pixel_transform[:2].ravel().tolist()
    warped = image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC)
    coverage = Image.new("L", image.size, 1).transform(image.size, Image.Transform.AFFINE, coefficients)
    return warped, minimum_filter(np.asarray(coverage), 2 * WARP_BORDER_PIXELS + 1, mode="constant") > 0


def _smooth_channels(image: Image.Image) -> Array:
    """Return `image` as floats, shape (height, width, 3), without the frequencies that resampling changes."""
    return np.asarray(image.filter(ImageFilter.GaussianBlur(1)), np.float32)


def _compute_local_mean(values: Array, side: int = ERROR_WINDOW_SIDE) -> Array:
    from scipy.ndimage import uniform_filter

    return uniform_filter(values, side, axes=(0, 1))


def _compute_local_rms(values: Array) -> Array:
    mean_squares = _compute_local_mean(values**2)
    return np.sqrt(np.maximum(mean_squares, 0))


def _compute_detail_correlation(fixed: Array, moving: Array, overlap: Array) -> float:
    """Correlate two luma arrays without their illumination, which distinct images from one camera share."""
    fine_side = 2 * (max(fixed.shape) // 128) + 1
    mask = overlap.astype(np.float32)

    def extract_detail(luma: Array) -> Array:
        fine, coarse = (
            _compute_local_mean(luma * mask, side)[overlap] / _compute_local_mean(mask, side)[overlap]
            for side in (fine_side, 5 * fine_side)
        )
        return fine - coarse

    return _compute_correlation(extract_detail(fixed), extract_detail(moving))


def _compute_local_error(fixed: Array, moving: Array, overlap: Array) -> float:
    """Return the largest RMS luma difference in any window of two RGB arrays, relative to that window's contrast."""
    fixed_sample, moving_sample = _sample_pixels(fixed, overlap), _sample_pixels(moving, overlap)
    darker, brighter = (fixed, moving) if fixed_sample.mean() < moving_sample.mean() else (moving, fixed)
    if _is_grayscale(fixed_sample) or _is_grayscale(moving_sample):
        darker, brighter = (np.dstack([pixels @ _LUMA_WEIGHTS] * 3) for pixels in (darker, brighter))
    # Matching each channel's histogram removes a monotonic change of tone, including clipped highlights.
    quantiles = np.linspace(0.001, 0.999, 33)
    levels = np.quantile(_sample_pixels(darker, overlap), quantiles, axis=0)
    offsets = np.quantile(_sample_pixels(brighter, overlap), quantiles, axis=0) - levels
    corrections = [np.interp(darker[..., channel], levels[:, channel], offsets[:, channel]) for channel in range(3)]
    difference = (brighter - darker - np.dstack(corrections)) @ _LUMA_WEIGHTS
    lumas = darker @ _LUMA_WEIGHTS, brighter @ _LUMA_WEIGHTS
    variances = [_compute_local_mean(luma**2) - _compute_local_mean(luma) ** 2 for luma in lumas]
    min_variance = np.minimum(*variances)
    contrast = np.sqrt(np.maximum(min_variance, 0))
    relative_error = _compute_local_rms(difference * overlap) / (contrast + NOISE_LEVEL)
    return float(relative_error[overlap].max())


def _sample_pixels(pixels: Array, mask: Array) -> Array:
    """Return the pixels within `mask`, shape (n_pixels, 3), subsampled to `MAX_SAMPLE_PIXEL_COUNT`."""
    indices = np.flatnonzero(mask)
    stride = 1 + len(indices) // MAX_SAMPLE_PIXEL_COUNT
    return pixels.reshape(-1, 3)[indices[::stride]]


def _is_grayscale(pixels: Array) -> bool:
    channel_differences = np.abs(np.diff(pixels, axis=-1))
    return bool(channel_differences.max() < GRAYSCALE_CHANNEL_TOLERANCE)


def _compute_chroma_error(fixed: Array, moving: Array, overlap: Array) -> float:
    """Return the largest local difference in chroma between two RGB arrays, or 0 if either is greyscale."""
    if any(_is_grayscale(_sample_pixels(pixels, overlap)) for pixels in (fixed, moving)):
        return 0.0
    difference = (fixed - moving) * overlap[..., None]
    chroma_difference = difference - (difference @ _LUMA_WEIGHTS)[..., None]
    # JPEG stores chroma at a lower resolution, so the window is wider than for luma.
    local_difference = _compute_local_mean(chroma_difference, 2 * ERROR_WINDOW_SIDE)
    return float(np.abs(local_difference).max())
