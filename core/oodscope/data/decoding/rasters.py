"""`Raster`, the lazily decoded image type for the TIFF and DICOM files that Pillow cannot read."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from oodscope.runtime.lazy_array import Array

# One-based band numbers: one for grayscale, or three for red, green and blue. If empty, the file's tags decide.
Bands = Sequence[int]
MODES_BY_CHANNEL_COUNT = ("L", "LA", "RGB", "RGBA")


@dataclass(frozen=True)
class Raster:
    """An image of which only the header has been read. `format`, `size` and `mode` are as in Pillow."""

    file: Path | bytes
    format: str
    size: tuple[int, int]
    mode: str
    # Decodes the H × W × C samples, with C from 1 to 4. The last channel is alpha if C is even.
    read_samples: Callable[[], Array]
    orientation: int = 1
    # Whether Pillow, if it can open the file, selects the correct bands.
    is_pillow_compatible: bool = False
    icc_profile: bytes | None = None
    # The `BitsStored` of a DICOM file whose values are unitless fractions of that range, and otherwise 0.
    bit_depth: int = 0
    # Whether `read_samples` inverts, masks or rescales by a tag that `images.is_corrected` must report.
    is_corrected: bool = False


def format_mode(channel_count: int, dtype_kind: str, bit_count: int) -> str:
    """Return the Pillow-style mode, such as "RGB;16", of `channel_count` samples of `bit_count` bits."""
    if channel_count == 1 and bit_count > 8:
        return "F" if dtype_kind == "f" else f"I;{bit_count}"
    mode = MODES_BY_CHANNEL_COUNT[channel_count - 1]
    return f"{mode};{bit_count}" if bit_count > 8 else mode


def to_path_or_stream(file: Path | bytes) -> Path | io.BytesIO:
    """Wrap the bytes of `file` in a stream. A path is returned unchanged."""
    return io.BytesIO(file) if isinstance(file, bytes) else file


def invert_samples(samples: Array, bit_count: int) -> Array:
    """Swap black and white in `samples` of `bit_count` bits. Floats are inverted about the range 0 to 1."""
    if samples.dtype.kind == "f":
        return 1 - samples
    return 2**bit_count - 1 - samples if samples.dtype.kind == "u" else ~samples
