"""Decoding with tifffile, for TIFFs that have several bands or a sample type that Pillow does not support."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from oodscope.data.decoding.alpha import drop_spectral_band
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.rasters import Bands, Raster, format_mode, invert_samples, to_path_or_stream
from oodscope.runtime.lazy_array import Array

MAX_PIXEL_BYTES = 2**31
# A TIFF that is tagged as RGB but has more bands than this needs explicit `bands`.
_MAX_RGB_BAND_COUNT = 6

# Both libraries log the errors that they also raise, and those that they recover from.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())


def open_tiff(file: Path | bytes, bands: Bands = ()) -> Raster:
    """Read the header of the first image in `file`. The raster decodes `bands`, or the file's gray or RGB bands."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    with _open_first_series(file) as series:
        page = series.keyframe
        container, axes = _find_image_container(series, pages_are_bands=bool(bands))
        axis_sizes = dict(zip(axes, container.shape, strict=True))
        byte_count = container.nbytes
        dtype = page.dtype
        orientation = int(page.tags.valueof("Orientation", 1))
        nodata = _parse_nodata(page.tags.valueof("GDAL_NODATA"))
        icc_profile = None if bands else page.iccprofile
        # By default, tifffile and GDAL mark any fourth band as alpha.
        is_from_array = page.is_shaped or page.is_geotiff

    band_count = axis_sizes.get("S", 1)
    bit_count = int(np.max(page.bitspersample))
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    is_gray = is_inverted or page.photometric == PHOTOMETRIC.MINISBLACK
    is_rgb = page.photometric == PHOTOMETRIC.RGB and band_count <= _MAX_RGB_BAND_COUNT
    has_alpha = band_count in (2, 4) and page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    is_alpha_uncertain = is_rgb and band_count == 4 and not is_premultiplied and (is_from_array or bit_count > 8)
    if bands:
        band_indices = [band - 1 for band in bands]
    elif has_alpha or band_count in (1, 3):
        band_indices = list(range(band_count))
    else:
        band_indices = [0, 1, 2] if is_rgb else []

    def read_samples() -> Array:
        _check_band_indices(band_indices, band_count)
        if dtype is None or dtype.kind not in "fiub" or not (bands or is_gray or is_rgb):
            color_space = getattr(page.photometric, "name", "unknown")
            raise UnreadableImageError(
                f"a TIFF of {dtype} samples in the {color_space} colour space: save it as grey or RGB"
            )
        if byte_count > MAX_PIXEL_BYTES:
            raise UnreadableImageError(f"larger than the limit of {MAX_PIXEL_BYTES // 2**30} GiB of pixels")
        with _open_first_series(file) as reopened_series:
            reopened_container, _ = _find_image_container(reopened_series, pages_are_bands=bool(bands))
            array = reopened_container.asarray(maxworkers=1).reshape(container.shape)
        samples = _select_first_frame(array, axes)[..., band_indices]
        if is_alpha_uncertain:
            samples = drop_spectral_band(samples)
        return _interpret_samples(samples, bit_count, is_inverted, nodata)

    is_corrected = bit_count > 8 and (is_inverted or nodata is not None)
    has_standard_layout = not bands and container is page and (band_count == 1 or has_alpha or not is_gray)
    return Raster(
        file,
        "TIFF",
        size=(axis_sizes["X"], axis_sizes["Y"]),
        mode=format_mode(len(band_indices) or 3, "u" if dtype is None else dtype.kind, bit_count),
        read_samples=read_samples,
        orientation=orientation,
        is_pillow_compatible=has_standard_layout and not is_corrected and not is_alpha_uncertain,
        icc_profile=icc_profile,
        is_corrected=is_corrected,
    )


@contextmanager
def _open_first_series(file: Path | bytes) -> Iterator[Any]:
    from tifffile import TiffFile

    # A microscopy TIFF can reference other files. They are not hashed and not part of the set, so they stay unopened.
    with TiffFile(to_path_or_stream(file), _multifile=False) as tiff:
        yield tiff.series(squeeze=True)[0]


def _find_image_container(series: Any, pages_are_bands: bool) -> tuple[Any, str]:
    """Return the object that holds the first image (`series` or its first page) and its axes, with S for bands."""
    page = series.keyframe
    if page.samplesperpixel == 1:
        if "C" in series.axes:
            return series, series.axes.replace("C", "S")
        if series.axes == "QYX":  # an array that was saved without axis metadata
            is_channels_last = series.shape[2] < min(series.shape[:2])
            return series, "YXS" if is_channels_last else "SYX"
        if len(series.axes) == 3 and pages_are_bands:
            return series, "SYX"
    return page, page.axes


def _check_band_indices(band_indices: list[int], band_count: int) -> None:
    if not band_indices:
        example_bands = [3, 2, 1] if band_count > 2 else [1]
        raise UnreadableImageError(
            f"a TIFF of {band_count} bands: choose one, or three for red, green and blue, "
            f'as in {{ path = "...", bands = {example_bands} }}'
        )
    if max(band_indices) >= band_count:
        raise UnreadableImageError(
            f"a TIFF of {band_count} band{'s' if band_count > 1 else ''}, so it has no band {max(band_indices) + 1}: "
            "give its set other `bands`, or bands = []"
        )


def _select_first_frame(array: Array, axes: str) -> Array:
    """Return H × W × bands samples from `array`, taking index 0 along each of its other `axes`."""
    frame = array[tuple(slice(None) if axis in "YXS" else 0 for axis in axes)]
    frame_axes = [axis for axis in axes if axis in "YXS"]
    if "S" in frame_axes:
        frame = np.moveaxis(frame, frame_axes.index("S"), 2)
    return np.atleast_3d(frame)


def _parse_nodata(text: str | None) -> float | None:
    """Return the value of a GDAL_NODATA tag, or None if it is absent, invalid, or NaN, which needs no masking."""
    try:
        nodata = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return None if np.isnan(nodata) else nodata


def _interpret_samples(stored: Array, bit_count: int, is_inverted: bool, nodata: float | None) -> Array:
    """Return H × W × C `stored` samples with higher values brighter, and NaN for `nodata` if `bit_count` exceeds 8."""
    values = stored.astype(np.float32) if stored.dtype == np.float16 else stored.copy()
    color_count = 3 if stored.shape[2] > 2 else 1
    if is_inverted:
        values[..., :color_count] = invert_samples(values[..., :color_count], bit_count)
    if values.dtype == bool:
        return values * np.uint8(255)
    if nodata is None or bit_count <= 8:
        return values
    with np.errstate(over="ignore"):  # `nodata` may exceed the range of float32.
        is_missing = stored == nodata
    is_missing[..., color_count:] = False
    return np.where(is_missing, np.nan, values) if is_missing.any() else values
