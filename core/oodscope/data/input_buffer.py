"""Network inputs that the image scan produces while it has each image decoded, held until a network reads them."""

import math
from weakref import WeakKeyDictionary

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.resize import Resize
from oodscope.runtime import memory
from oodscope.runtime.lazy_array import Array

_MAX_FREE_MEMORY_FRACTION = 1 / 3


class InputBuffer:
    """Pixels from one `Resize`, by image digest. An image that is not in the buffer is simply decoded again."""

    def __init__(self, resize: Resize) -> None:
        self.resize = resize
        self._pixels_by_digest: dict[bytes, Array] = {}

    def has_capacity(self, image_count: int) -> bool:
        """Return whether `image_count` more images keep the buffer small relative to the free memory."""
        byte_count = (len(self._pixels_by_digest) + image_count) * 3 * math.prod(self.resize.shape)
        return byte_count < _MAX_FREE_MEMORY_FRACTION * memory.get_available_bytes()

    def add(self, digests: Array, input_pixels: list[Array | None]) -> None:
        """Store each of `input_pixels` that is not None under its value in `digests`."""
        for digest, pixels in zip(digests.tolist(), input_pixels, strict=True):
            if pixels is not None:
                self._pixels_by_digest[digest] = pixels

    def pop(self, digests: Array) -> list[Array | None]:
        """Remove and return the pixels of each of `digests`, with None for those that are not stored."""
        return [self._pixels_by_digest.pop(digest, None) for digest in digests.tolist()]


# Each opened study has its own store, so its buffer is freed with it.
_buffers: WeakKeyDictionary[CacheStore, InputBuffer] = WeakKeyDictionary()


def create_input_buffer(store: CacheStore, resize: Resize) -> None:
    """Make the scans that write to `store` keep each image's pixels from `resize`."""
    _buffers[store] = InputBuffer(resize)


def get_input_buffer(store: CacheStore) -> InputBuffer | None:
    """Return the buffer of `store`, or None if it has none."""
    return _buffers.get(store)
