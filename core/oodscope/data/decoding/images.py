"""The decoding pipeline: `open_image` reads a header, and `decode_image` gives the 8-bit RGB that a viewer shows."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from oodscope.cache.keys import DECODED_IMAGES, CacheKey
from oodscope.data.decoding import alpha, icc, jpeg
from oodscope.data.decoding.bit_depth import (
    PixelRange,
    compute_bit_depth_scale,
    compute_extent,
    infer_pixel_range,
    to_uint8,
)
from oodscope.data.decoding.dicom import open_dicom
from oodscope.data.decoding.errors import (
    CLOSED_IMAGE_REASON,
    LFS_POINTER_PREFIX,
    LFS_POINTER_REASON,
    MAX_IMAGE_PIXELS,
    MAX_JPEG_PIXELS,
    TOO_LARGE_REASON,
    UnreadableImageError,
    translate_decoding_errors,
)
from oodscope.data.decoding.orientation import orient_image, orient_samples, read_orientation
from oodscope.data.decoding.rasters import MODES_BY_CHANNEL_COUNT, Bands, Raster, to_path_or_stream
from oodscope.data.decoding.tiff import open_tiff
from oodscope.runtime.lazy_array import Array

# An 8-bit Pillow image, or the H × W × C samples of a high-bit-depth image.
LoadedImage = Image.Image | Array
OpenedImage = LoadedImage | Raster

IMAGE_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# HEIC is listed even if its decoder is not installed, so that such photos are reported instead of ignored.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"}
    | {".bmp", ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif"}
)
ALL_IMAGE_SUFFIXES = IMAGE_SUFFIXES | {".jp2", ".dcm", ".dicom"}

_DICOM_PREAMBLE_BYTES = 128
# The number of leading bytes that identify a file's format.
_SIGNATURE_BYTES = _DICOM_PREAMBLE_BYTES + 4
# Values of the TIFF tags SampleFormat and PlanarConfiguration.
_UNSIGNED_SAMPLE_FORMAT = 1
_SIGNED_SAMPLE_FORMAT = 2
_SEPARATE_PLANES = 2

# pillow-heif is optional because its wheels are under the GPL.
with suppress(ModuleNotFoundError):
    import pillow_heif

    pillow_heif.register_heif_opener()
    IMAGE_FORMATS += ("HEIF",)

# `open_image` enforces the size limits. Pillow's limit is process-wide, and it raises at twice the configured value.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS // 2)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF data|Truncated File Read", module="PIL")


def build_decoder_key() -> CacheKey:
    """Return the cache key of the decoder's version and the installed formats."""
    return CacheKey(DECODED_IMAGES, IMAGE_FORMATS)


def open_image(file: Path | IO[bytes]) -> Image.Image | Raster:
    """Read the header of `file`, raising `UnreadableImageError` if it is not an image or exceeds the size limit."""
    with translate_decoding_errors():
        image = _open_by_signature(file if isinstance(file, Path) else _read_from_start(file))
    width, height = image.size
    max_pixel_count = MAX_JPEG_PIXELS if isinstance(image, JpegImageFile) else MAX_IMAGE_PIXELS
    if width * height > max_pixel_count:
        _close_image(image)
        raise UnreadableImageError(TOO_LARGE_REASON)
    return image


def _read_from_start(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read()


def _read_signature(file: Path | bytes) -> bytes:
    if isinstance(file, bytes):
        return file[:_SIGNATURE_BYTES]
    with translate_decoding_errors(), file.open("rb") as stream:
        return stream.read(_SIGNATURE_BYTES)


def _is_dicom(signature: bytes) -> bool:
    return signature[_DICOM_PREAMBLE_BYTES:] == b"DICM"


def _open_by_signature(file: Path | bytes) -> Image.Image | Raster:
    signature = _read_signature(file)
    if _is_dicom(signature):  # Tested first, since the preamble can be a TIFF header.
        return open_dicom(file)
    tiff = None
    if signature.startswith(tuple(TiffImagePlugin.PREFIXES)):
        with suppress(Exception):  # Pillow tolerates some malformed files that tifffile rejects.
            tiff = open_tiff(file)
    if tiff and not tiff.is_pillow_compatible:
        return tiff
    try:
        return Image.open(to_path_or_stream(file), formats=IMAGE_FORMATS)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(TOO_LARGE_REASON) from error
    except UnidentifiedImageError as error:
        if tiff:
            return tiff
        raise UnreadableImageError(_describe_unidentified_file(signature)) from error


def _describe_unidentified_file(signature: bytes) -> str:
    if not signature:
        return "empty"
    if signature.startswith(LFS_POINTER_PREFIX):
        return LFS_POINTER_REASON
    for format_name in IMAGE_FORMATS:
        _, accepts_prefix = Image.OPEN[format_name]
        if accepts_prefix and accepts_prefix(signature[:16]):
            return f"a {format_name} file whose header is corrupt, or a variant that has no decoder"
    if signature[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "a HEIC photo: pip install pillow-heif"
    if signature.startswith((b"\x08\0", b"\0\x08\0")):  # the first tag of a DICOM dataset, in either byte order
        return "perhaps DICOM with no file header: save it with one"
    return f"none of {', '.join(IMAGE_FORMATS)} or DICOM"


def _close_image(image: Image.Image | Raster) -> None:
    if isinstance(image, Image.Image):
        image.close()


def get_non_image_reason(file: Path | bytes) -> str | None:
    """Return why the header of `file` is not that of a readable image, or None if it is. The name is ignored."""
    try:
        if not _is_dicom(_read_signature(file)):
            image = open_image(to_path_or_stream(file))
            _close_image(image)
    except UnreadableImageError as error:
        return str(error)
    return None


def is_image_file(path: Path) -> bool:
    """Return whether `path` is a file with the suffix or the header of an image."""
    return path.is_file() and (path.suffix.lower() in IMAGE_SUFFIXES or not get_non_image_reason(path))


def get_image_mode(image: OpenedImage) -> str:
    """Return the Pillow mode of `image`, with ";16" appended for colour that Pillow would truncate to 8 bits."""
    if isinstance(image, np.ndarray):
        return MODES_BY_CHANNEL_COUNT[image.shape[2] - 1]
    return f"{image.mode};16" if image.mode in ("RGB", "RGBA") and _needs_imagecodecs(image) else image.mode


def _needs_imagecodecs(image: Any) -> bool:
    """Return whether Pillow would truncate the colour of `image` to 8 bits, or misread the sign of its samples."""
    if not getattr(image, "tile", None):  # already decoded
        return False
    if image.format == "PNG":
        return image.mode.startswith("RGB") and ";16" in image.tile[0].args
    if image.format == "TIFF":
        bit_count = np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1))
        sample_format = np.max(image.tag_v2.get(ExifTags.Base.SampleFormat, _UNSIGNED_SAMPLE_FORMAT))
        has_wrong_sign = (bit_count, sample_format) in ((32, _UNSIGNED_SAMPLE_FORMAT), (8, _SIGNED_SAMPLE_FORMAT))
        return has_wrong_sign or (image.mode.startswith("RGB") and bit_count > 8)
    return False


def select_bands(image: Any, bands: Bands) -> OpenedImage:
    """Reopen an undecoded TIFF `image` so that it decodes `bands`. Other formats are returned unchanged."""
    if not bands or getattr(image, "format", None) != "TIFF":
        return image
    with translate_decoding_errors():
        if isinstance(image, Raster):
            return open_tiff(image.file, bands)
        with image:
            return open_tiff(_read_from_start(image.fp), bands)


def load_pixels(image: OpenedImage, size: int | None = None) -> LoadedImage:
    """Decode the first frame of `image`, upright, and close it. A JPEG is downscaled to no less than twice `size`."""
    if isinstance(image, np.ndarray):
        samples = alpha.drop_spectral_band(image)
        return _to_pillow_image(samples) if samples.dtype == np.uint8 else samples
    with translate_decoding_errors():
        if isinstance(image, Raster):
            samples = orient_samples(image.read_samples(), image.orientation)
            samples = icc.convert_samples_to_srgb(samples, image.icc_profile)
            return _to_pillow_image(samples) if samples.dtype == np.uint8 else samples
        with image:
            if _needs_imagecodecs(image):
                samples = _decode_with_imagecodecs(image)
                return icc.convert_samples_to_srgb(samples, image.info.get(icc.PROFILE_KEY))
            upright_image = orient_image(_decode_with_pillow(image, size))
    is_high_bit_depth = upright_image.mode.startswith(("I", "F"))
    return np.atleast_3d(np.asarray(upright_image)) if is_high_bit_depth else upright_image


def _decode_with_pillow(image: Any, size: int | None) -> Image.Image:
    jpeg.set_draft_size(image, size)
    try:
        image.load()
    except OSError:
        if not isinstance(image, JpegImageFile) or not image.fp:
            raise
        repaired_data = jpeg.repair_end_marker(_read_from_start(image.fp))
        if repaired_data is None:
            raise
        image = Image.open(io.BytesIO(repaired_data), formats=["JPEG"])
        jpeg.set_draft_size(image, size)
        image.load()
    return image


def _decode_with_imagecodecs(image: Any) -> Array:
    """Return the upright H × W × C samples of an undecoded PNG or TIFF `image`, in their stored dtype."""
    from imagecodecs import imread

    data = _read_from_start(image.fp)
    samples = np.atleast_3d(imread(data, imagecodec=image.format.lower()))
    is_planar = image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if is_planar and image.mode.startswith("RGB"):
        samples = np.moveaxis(samples, 0, 2)
    # A fourth band that is not alpha, such as infrared, is dropped so that it does not mask the other three.
    max_channel_count = 4 if image.mode == "RGBA" else 3
    return orient_samples(samples, read_orientation(image))[..., :max_channel_count]


def _to_pillow_image(samples: Array) -> Image.Image:
    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def to_rgb(image: LoadedImage, pixel_range: PixelRange | None = None) -> Image.Image:
    """Convert `image` to opaque 8-bit sRGB. An array is scaled by `pixel_range` (default: inferred from its values)."""
    with translate_decoding_errors():
        if isinstance(image, np.ndarray):
            pixel_range = pixel_range or infer_pixel_range(*compute_extent(image))
            image = _to_pillow_image(to_uint8(image, pixel_range))
        image = icc.convert_image_to_srgb(image)
        if image.has_transparency_data:
            return alpha.composite_image(image)
        return image if image.mode == "RGB" else image.convert("RGB")


def get_bit_depth(image: OpenedImage) -> int:
    """Return the DICOM `BitsStored` that the values of `image` are relative to, or 0 if there is none."""
    return image.bit_depth if isinstance(image, Raster) else 0


def convert_bit_depth(image: LoadedImage, bit_depth: int, target_bit_depth: int) -> LoadedImage:
    """Return `image` scaled from `bit_depth` to `target_bit_depth`, or unchanged if either is 0."""
    if not isinstance(image, np.ndarray) or bit_depth in (0, target_bit_depth):
        return image
    _, high = compute_extent(image)
    scale = compute_bit_depth_scale(bit_depth, target_bit_depth, high)
    return image if scale == 1 else image * scale


def is_corrected(opened_image: OpenedImage, loaded_image: LoadedImage, rgb_image: Image.Image) -> bool:
    """Return whether decoding applied a correction, such as an ICC conversion or a background other than white.

    `ImageSet.content_hash` includes the result, so weights that were trained on uncorrected pixels are retrained, and
    all other weights files keep their names.
    """
    if alpha.BACKGROUND_KEY in rgb_image.info:
        return True
    if isinstance(opened_image, Image.Image):
        return icc.get_transform(opened_image.info.get(icc.PROFILE_KEY)) is not None
    if isinstance(opened_image, Raster) and (opened_image.is_corrected or icc.get_transform(opened_image.icc_profile)):
        return True
    return get_image_mode(opened_image).startswith("RGBA") and get_image_mode(loaded_image) == "RGB"


def copy_image(image: Image.Image) -> Image.Image:
    """Return a copy of a caller's `image`, which decoding would otherwise close."""
    try:
        return image.copy()
    except (AssertionError, ValueError) as error:  # Pillow asserts that an image which is not loaded has a file.
        raise UnreadableImageError(CLOSED_IMAGE_REASON) from error


def decode_image(
    image: OpenedImage,
    size: int | None = None,
    pixel_range: PixelRange | None = None,
    bands: Bands = (),
    bit_depth: int = 0,
) -> Image.Image:
    """Decode `image` to upright, opaque, 8-bit sRGB, and close it.

    Args:
        image: The result of `open_image`, or an H × W × C array.
        size: The side in pixels that the caller will resize to. A JPEG is downscaled to no less than twice this.
        pixel_range: The values of black and white in a high-bit-depth image. By default it is inferred.
        bands: The one-based bands to read from a TIFF.
        bit_depth: The DICOM `BitsStored` that `pixel_range` refers to, or 0 for no conversion.
    """
    loaded_image = load_pixels(select_bands(image, bands), size)
    converted_image = convert_bit_depth(loaded_image, get_bit_depth(image), bit_depth)
    return to_rgb(converted_image, pixel_range)
