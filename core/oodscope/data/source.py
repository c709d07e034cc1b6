"""`Source`, the interface of every dataset reader, and the content hashes of files and arrays."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, override

import numpy as np

from oodscope.cache.keys import FILES, SOURCES, CacheKey, hash_bytes, hash_json
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data.decoding.errors import translate_decoding_errors
from oodscope.data.decoding.images import OpenedImage, open_image
from oodscope.data.text import normalize_nfc
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.parallel import map_in_parallel, split_into_blocks
from oodscope.runtime.progress import ProgressCallback

UNLABELED = ""
_DIGEST_SHARD_ROWS = 4096
_DIGEST_BLOCK_FILES = 512  # at most eight threads a shard, since opening a file holds the GIL

# Maps a column's name to its values, one per image of a source, as a list, an array or a pandas Series.
MetadataColumns = Mapping[str, Any]


@dataclass(frozen=True)
class SourceContents:
    """The name and label of each image in a source. `classes` is in the order of a classifier's outputs."""

    image_names: Sequence[str] | Array
    labels: Sequence[str] | Array
    classes: Sequence[str]


def list_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels`, sorted numerically if all are integers and otherwise as strings."""
    names = sorted(set(labels) - {UNLABELED})
    are_integers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(names, key=int) if are_integers else names


def to_label_names(values: Iterable[Any], class_names: Sequence[str] = ()) -> list[str]:
    """Convert stored label `values` to strings. An integer indexes `class_names`; −1, None and NaN are unlabelled."""
    return [_to_label_name(value, class_names) for value in values]


def _to_label_name(value: Any, class_names: Sequence[str]) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_nan = value != value
    if value is None or is_nan or value in (-1, "-1"):
        return UNLABELED
    if isinstance(value, int) and 0 <= value < len(class_names):
        return class_names[value]
    return normalize_nfc(str(value))


def compute_row_digests(values: Array) -> Array:
    """Return a hash of the shape and bytes of each row of `values`, shape (N,)."""
    shape_bytes = str(values.shape[1:]).encode()
    return np.array([hash_bytes(shape_bytes + row.tobytes()) for row in values], DIGEST_DTYPE)


def compute_file_stamps(files: Sequence[Path]) -> Array:
    """Return a hash of the path, size and timestamps of each of `files`, which changes whenever the file does."""
    return np.array([_compute_file_stamp(path) for path in files], DIGEST_DTYPE)


def _compute_file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError, ValueError:  # The file is missing, or its name is invalid.
        return hash_bytes(bytes(path))
    return hash_bytes(b"%s %d %d %d" % (bytes(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def compute_file_digest(path: Path) -> str:
    """Return a hash of the contents of `path`, or of the error number if it is missing or forbidden."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except (FileNotFoundError, PermissionError) as error:
        # The reader reports the cause when it opens the file.
        return hash_json(error.errno)
    except OSError as error:  # The error may be transient, as on a network drive, so it must not be cached.
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def get_file_digests(files: Sequence[Path], store: CacheStore, stamps: Array | None = None) -> Array:
    """Return the content hash of each of `files`, cached in `store` under `stamps` (default: their current stamps)."""

    def hash_files(file_indices: Array, advance: ProgressCallback) -> CacheEntry:
        def hash_block(block: slice) -> list[str]:
            return [compute_file_digest(files[index]) for index in file_indices[block]]

        block_digests = map_in_parallel(hash_block, split_into_blocks(len(file_indices), _DIGEST_BLOCK_FILES))
        digests = [digest for block in block_digests for digest in block]
        advance(len(file_indices))
        return {"content": np.array(digests, DIGEST_DTYPE)}

    if stamps is None:
        stamps = compute_file_stamps(files)
    rows = store.get_or_compute_rows(CacheKey(FILES, None), stamps, hash_files, "Hashing files", _DIGEST_SHARD_ROWS)
    return rows.read("content")


def read_file_bytes(path: Path) -> bytes:
    """Return the contents of the image file at `path`, raising `UnreadableImageError` on an I/O error."""
    with translate_decoding_errors():
        return path.read_bytes()


def build_file_changed_error(path: Path) -> DataError:
    """Return the error for a `path` whose contents no longer match their hash."""
    return DataError(f"{path} was changed or removed while the study was open. Open it again to load the change.")


class Source(ABC):
    """The reader of a dataset in one format. Constructing it finds the files, and decodes no image."""

    # Whether it is a published dataset that is identified by its name, and has no user files.
    is_builtin = False
    # (name, reason) for each file that could be an image but is not read.
    skipped_files: Sequence[tuple[str, str]] = ()
    # The number of trailing images that were appended to those of the set's configured path.
    added_count = 0
    # Messages about input that is ignored, such as masks and bounding boxes.
    notes: Sequence[str] = ()
    # The number of files that the set's `exclude` patterns removed before the images were listed.
    excluded_count = 0
    # Whether each image is a model's input tensor, which `read_tensor` returns.
    has_tensors = False
    # The class names that the stored integer labels index, including any that no image has.
    indexed_class_names: Sequence[str] = ()
    # The metadata that was parsed when the source was opened. It is part of no cache key.
    listed_metadata: Mapping[str, list[Any]] = MappingProxyType({})
    # The file in the set's directory that `listed_metadata` comes from. It is not among `files`, which are hashed.
    metadata_file: Path | None = None

    def __init__(self, files: Sequence[Path], store: CacheStore) -> None:
        self.files = files
        self.store = store
        self._digest_by_new_stamp: dict[bytes, str] = {}

    @property
    def base_source(self) -> Source:
        """The source of the set's configured path, without any added images."""
        return self

    def get_path(self, row: int) -> Path:
        """Return the file on disk that contains the image at `row`."""
        return self.files[0] if self.files else Path()

    @locked_cached_property
    def file_digests(self) -> Array:
        """The content hash of each of `files`."""
        return get_file_digests(self.files, self.store, self.file_stamps)

    @locked_cached_property
    def file_stamps(self) -> Array:
        """The `compute_file_stamps` of `files`, from the time when their contents were hashed."""
        return compute_file_stamps(self.files)

    def is_unchanged(self, file_index: int) -> bool:
        """Return whether `files[file_index]` still has the contents that were hashed."""
        path = self.files[file_index]
        expected_digest = self.file_digests[file_index].decode()
        (current_stamp,) = compute_file_stamps([path])
        if current_stamp == self.file_stamps[file_index]:
            return True
        # Memoised so that an archive whose timestamp changed is not rehashed for each of its images.
        if current_stamp not in self._digest_by_new_stamp:
            self._digest_by_new_stamp[current_stamp] = compute_file_digest(path)
        return self._digest_by_new_stamp[current_stamp] == expected_digest

    def get_verified_path(self, file_index: int) -> Path:
        """Return `files[file_index]`, or raise if it has changed, since results would be cached under a stale key."""
        if not self.is_unchanged(file_index):
            raise build_file_changed_error(self.files[file_index])
        return self.files[file_index]

    @locked_cached_property
    def key(self) -> CacheKey:
        """The cache key of the images, their names and their labels."""
        content_digest = hash_bytes(self.file_digests.tobytes())
        parameters = (type(self).__name__, content_digest, self.get_naming_parameters())
        return CacheKey(SOURCES, parameters, CacheKey(FILES, None))

    def get_naming_parameters(self) -> Any:
        """Return the JSON values, other than file contents, that determine the image names and labels."""
        return [path.name for path in self.files]

    @abstractmethod
    def read_contents(self) -> SourceContents:
        """Return the image names, labels and classes."""

    def read_metadata(self) -> MetadataColumns:
        """Return the dataset's columns other than its images and labels. They must be part of no cache key."""
        return self.listed_metadata

    @abstractmethod
    def compute_digests(self) -> Array:
        """Return the content hash of each image, shape (N,)."""

    def get_digests(self) -> Array:
        """Return the cached result of `compute_digests`."""
        return self.store.get_or_compute(self.key, lambda: {"all": self.compute_digests()})["all"]

    def compute_identities(self, digests: Array) -> Array:
        """Convert `digests` to the hashes that stored verdicts and weights use, which no release may change."""
        return digests

    @abstractmethod
    def open(self, row: int) -> OpenedImage:
        """Return the image at `row`, not yet decoded."""

    def read_tensor(self, row: int) -> Array:
        """Return the float32 tensor at `row`, if the source `has_tensors`."""
        raise NotImplementedError

    def read_original_bytes(self, row: int) -> bytes | None:
        """Return the encoded file of the image at `row` exactly as stored, or None if the image is an array."""
        return None


class FileSource(Source):
    """A source in which each image is one file on disk."""

    def __init__(
        self,
        files: Sequence[Path],
        contents: SourceContents,
        store: CacheStore,
        skipped_files: Sequence[tuple[str, str]] = (),
    ) -> None:
        super().__init__(files, store)
        self.skipped_files = skipped_files
        self._contents = contents

    @override
    def get_naming_parameters(self) -> Any:
        return [self._contents.image_names, self._contents.labels]

    @override
    def read_contents(self) -> SourceContents:
        return self._contents

    @override
    def compute_digests(self) -> Array:
        return self.file_digests

    @override
    def get_path(self, row: int) -> Path:
        return self.files[row]

    @override
    def open(self, row: int) -> OpenedImage:
        return open_image(self.get_verified_path(row))

    @override
    def read_original_bytes(self, row: int) -> bytes:
        return read_file_bytes(self.get_verified_path(row))
