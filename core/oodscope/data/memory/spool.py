"""A temporary file that holds a copy of a dataset's images, so that the copy need not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from oodscope.cache.keys import hash_bytes
from oodscope.data.memory.samples import Sample
from oodscope.data.memory.scale import compute_channel_extents
from oodscope.data.text import resolve_user_path
from oodscope.runtime.errors import DataError, StorageError
from oodscope.runtime.lazy_array import Array

_ALIGNMENT_BYTES = 8


@dataclass(frozen=True)
class SpooledImage:
    """The description of a `Sample` whose image is in a spool.

    Attributes:
        offset: The index of the image's first byte in the spool.
        shape: The shape of its array, which has one axis if the image is an encoded file.
        dtype: The type of that array.
        digest: The image's content hash.
        extents: The `compute_channel_extents` of a tensor, or None for any other image.
        columns: The sample's scalar values.
        name: The sample's name.
    """

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: str
    extents: Array | None = field(repr=False)
    columns: dict[str, Any]
    name: str


def _to_array(image: Path | bytes | Array) -> Array:
    if isinstance(image, Path):
        path = resolve_user_path(str(image), Path.cwd())
        try:
            image = path.read_bytes()
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from error
    return np.frombuffer(image, np.uint8) if isinstance(image, bytes) else image


def compute_image_digest(image: Path | bytes | Array) -> str:
    """Return the content hash of `image`. It equals that of the same file, or of the same row of a uint8 `.npy`."""
    values = _to_array(image)
    header = "" if values.ndim == 1 else str(values.shape)
    if values.dtype != np.uint8:
        header += values.dtype.str
    return hash_bytes(header.encode() + values.tobytes())


class Spool:
    """The images of `samples`, in a file that has no name and is deleted with this object.

    Attributes:
        images: The description of each sample, in order.
    """

    def __init__(self, samples: Iterable[Sample]) -> None:
        self.images: list[SpooledImage] = []
        try:
            with tempfile.TemporaryFile() as file:
                for sample in samples:
                    values = _to_array(sample.image)
                    self.images.append(self._describe_sample(sample, values, file.tell()))
                    file.write(values.data)
                    file.write(bytes(_ALIGNMENT_BYTES - values.nbytes % _ALIGNMENT_BYTES))
                if not self.images:
                    raise DataError("it holds no images.")
                file.flush()
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise StorageError(
                f"cannot copy more than {len(self.images):,} of its images to {tempfile.gettempdir()}: "
                f"{error.strerror}. Set the environment variable TMPDIR to a larger disk, or give the set as a path."
            ) from error

    def _describe_sample(self, sample: Sample, values: Array, offset: int) -> SpooledImage:
        is_tensor = values.dtype.kind == "f"
        if is_tensor and not np.isfinite(values).all():
            raise DataError(f"the tensor of image {len(self.images)} contains NaN or infinity.")
        extents = compute_channel_extents(values) if is_tensor else None
        digest = compute_image_digest(values)
        return SpooledImage(offset, values.shape, values.dtype, digest, extents, sample.columns, sample.name)

    def read_image(self, image: SpooledImage) -> Array:
        """Return the read-only array of `image`."""
        return np.ndarray(image.shape, image.dtype, self._buffer, image.offset)
