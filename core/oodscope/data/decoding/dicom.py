"""Decoding of the first frame of a DICOM file, in the modality's units."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.rasters import Raster, format_mode, invert_samples, to_path_or_stream
from oodscope.runtime.lazy_array import Array

# The values of these modalities do not scale with `BitsStored`.
_QUANTITATIVE_MODALITIES = ("MR", "PT", "NM")


def open_dicom(file: Path | bytes) -> Raster:
    """Read the header of `file`, raising `UnreadableImageError` if it has no pixel data."""
    from pydicom import dcmread

    def read_samples() -> Array:
        return _decode_samples(dcmread(to_path_or_stream(file)))

    header = dcmread(to_path_or_stream(file), stop_before_pixels=True)
    if "Rows" not in header:
        raise UnreadableImageError("a DICOM file with no image, such as a report, a plan or an index")
    mode = format_mode(header.SamplesPerPixel, "i", header.BitsAllocated)
    transformation = _get_value_transformation(header)
    has_units = _changes_values(transformation) or header.get("Modality") in _QUANTITATIVE_MODALITIES
    is_unsigned_gray = header.SamplesPerPixel == 1 and header.get("PixelRepresentation") == 0
    has_relative_values = is_unsigned_gray and header.BitsAllocated == 16 and not has_units
    return Raster(
        file,
        "DICOM",
        size=(header.Columns, header.Rows),
        mode=mode,
        read_samples=read_samples,
        bit_depth=header.BitsStored if has_relative_values else 0,
        is_corrected=transformation is not header and _changes_values(transformation),
    )


def _get_value_transformation(dataset: Any) -> Any:
    """Return the object with the first frame's rescale: a functional group in enhanced DICOM, otherwise `dataset`."""
    for keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        groups = dataset.get(keyword)
        if groups and groups[0].get("PixelValueTransformationSequence"):
            return groups[0].PixelValueTransformationSequence[0]
    return dataset


def _get_rescale(transformation: Any) -> tuple[float, float]:
    """Return the slope and the intercept, which are 1 and 0 where they are absent or empty."""
    return float(transformation.get("RescaleSlope") or 1), float(transformation.get("RescaleIntercept") or 0)


def _changes_values(transformation: Any) -> bool:
    return bool(transformation.get("ModalityLUTSequence")) or _get_rescale(transformation) != (1, 0)


def _decode_samples(dataset: Any) -> Array:
    """Return the first frame (H × W × C) in the modality's units, such as Hounsfield's, with higher values brighter."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    stored = _decode_stored_frame(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(stored, dataset)
        return (colors >> 8).astype(np.uint8) if colors.max() > 255 else colors.astype(np.uint8)
    if stored.ndim == 3:
        return stored
    values = stored
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = invert_samples(stored, dataset.BitsStored)
    slope, intercept = _get_rescale(_get_value_transformation(dataset))
    if dataset.get("ModalityLUTSequence"):
        values = apply_modality_lut(values, dataset)
    elif (slope, intercept) != (1, 0):
        values = values.astype(np.float64) * slope + intercept
    # Padding outside the field of view is not a measurement, and would widen the pixel range.
    padding_value = dataset.get("PixelPaddingValue")
    if values.dtype != np.uint8 and isinstance(padding_value, int):
        is_padding = stored == np.array(padding_value).astype(stored.dtype)
        values = np.where(is_padding, np.nan, values)
    return np.atleast_3d(values)


def _decode_stored_frame(dataset: Any) -> Array:
    """Return the stored values of the first frame, with colour converted to RGB."""
    from pydicom.encaps import get_frame
    from pydicom.pixels import convert_color_space, pixel_array

    decompress = _find_decompressor(dataset)
    if decompress is None:
        return pixel_array(dataset, index=0)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    stored = decompress(get_frame(dataset.PixelData, 0, number_of_frames=frame_count))
    if dataset.PhotometricInterpretation.startswith("YBR_FULL"):
        return convert_color_space(stored, "YBR_FULL", "RGB")
    if not dataset.PixelRepresentation:
        return stored
    # Sign-extend from `BitsStored` to the size of the container.
    unused_bit_count = 8 * stored.itemsize - dataset.BitsStored
    return (stored << unused_bit_count).view(f"i{stored.itemsize}") >> unused_bit_count


def _find_decompressor(dataset: Any) -> Callable[[bytes], Array] | None:
    """Return an imagecodecs decoder if pydicom would need another package for the transfer syntax of `dataset`."""
    import imagecodecs
    from pydicom import uid

    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax in uid.MPEGTransferSyntaxes:
        raise UnreadableImageError("a DICOM video: save its frames as images")
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit):
        # Equal input and output colour spaces disable conversion, since the DICOM header defines the colour space.
        color_space = "RGB" if dataset.SamplesPerPixel == 3 else None
        return partial(imagecodecs.jpeg8_decode, colorspace=color_space, outcolorspace=color_space)
    if syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode
    return imagecodecs.jpeg2k_decode if syntax in uid.JPEG2000TransferSyntaxes else None
