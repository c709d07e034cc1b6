"""Decoding errors and size limits. Each error message is a predicate that completes "The file is ..."."""

from collections.abc import Iterator
from contextlib import contextmanager

from oodscope.runtime.errors import DataError, OodscopeError

MAX_IMAGE_PIXELS = 100_000_000
# JPEG has a higher limit because it can be decoded at half resolution, and phones take photos of 200 megapixels.
MAX_JPEG_PIXELS = 250_000_000
TOO_LARGE_REASON = (
    f"larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels ({MAX_JPEG_PIXELS // 10**6} for a JPEG)"
)
CLOSED_IMAGE_REASON = "a closed Pillow image: pass it inside its `with` block and before `close()`, or pass its path"
# Git LFS writes a pointer file instead of a large file that it has not fetched.
LFS_POINTER_PREFIX = b"version https://git-lfs"
LFS_POINTER_REASON = "only a Git LFS pointer: run `git lfs pull`"


class UnreadableImageError(DataError):
    """One image cannot be read or decoded. A set skips such an image and reports the message."""


@contextmanager
def translate_decoding_errors() -> Iterator[None]:
    """Convert any I/O or decoder exception in the block to `UnreadableImageError`."""
    try:
        yield
    except OodscopeError:
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt data.
        if os_message := getattr(error, "strerror", None):
            raise UnreadableImageError(f"not readable: {os_message}") from error
        raise UnreadableImageError(f"corrupt: {error}") from error
