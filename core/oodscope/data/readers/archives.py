"""A zip or tar as a read-only directory tree. Nothing is extracted, so member names never reach the file system."""

import glob
import posixpath
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Self, override

import numpy as np

from oodscope.cache.keys import METADATA, SOURCES, CacheKey, hash_bytes, hash_json
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import (
    IMAGE_SUFFIXES,
    OpenedImage,
    build_decoder_key,
    get_non_image_reason,
    open_image,
)
from oodscope.data.readers.archive_readers import (
    ARCHIVE_ERRORS,
    MAX_MEMBER_BYTES,
    ArchiveEntry,
    TarReader,
    ZipReader,
    open_archive_reader,
    translate_archive_errors,
)
from oodscope.data.readers.file_names import (
    METADATA_FILE_NAMES,
    TINY_IMAGENET_LABEL_FILE_NAME,
    has_unknown_file_type,
    is_system_file,
)
from oodscope.data.source import FileSource, Source, SourceContents, compute_file_stamps, get_file_digests
from oodscope.data.text import normalize_nfc
from oodscope.runtime.errors import DataError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.progress import open_progress_bar

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
_LABEL_FILE_NAMES = (*METADATA_FILE_NAMES, TINY_IMAGENET_LABEL_FILE_NAME)


def is_archive(path: PurePath) -> bool:
    """Return whether `path` has the suffix of a zip or tar."""
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def find_enclosing_archive(path: Path) -> Path | None:
    """Return the archive file that is `path` or one of its parents, or None."""
    return next((prefix for prefix in (path, *path.parents) if is_archive(prefix) and prefix.is_file()), None)


@dataclass(frozen=True)
class _MemberMetadata:
    offset: int
    size: int
    digest: str
    # Why the member's contents cannot be read.
    read_error: str | None = None
    # Why the member is not an image. Its header is tested only if its name does not identify its type.
    non_image_reason: str | None = None


def _read_member_metadata(entry: ArchiveEntry) -> _MemberMetadata:
    if entry.link_target is not None:
        read_error = "a link to no file in the archive"
    elif entry.read is None:
        read_error = "not a regular file"
    elif entry.size > MAX_MEMBER_BYTES:
        read_error = f"larger than the limit of {MAX_MEMBER_BYTES // 2**30} GiB for a file in an archive"
    else:
        try:
            data = entry.read()
        except ARCHIVE_ERRORS as error:
            # An operating system error may be transient, as on a network drive, so it must not be cached.
            if getattr(error, "errno", None):
                raise
            read_error = f"corrupt: {error}"
        else:
            non_image_reason = get_non_image_reason(data) if has_unknown_file_type(PurePosixPath(entry.name)) else None
            return _MemberMetadata(entry.offset, entry.size, hash_bytes(data), None, non_image_reason)
    return _MemberMetadata(entry.offset, entry.size, hash_json(read_error), read_error, read_error)


@lru_cache(4)
def _get_shared_reader(path: Path, content_digest: bytes) -> ZipReader | TarReader:
    """Return one reader for all sets in an archive. `content_digest` invalidates it when the file changes."""
    return open_archive_reader(path)


def _normalize_member_name(name: str) -> str:
    return normalize_nfc(posixpath.normpath(name))


class Archive:
    """A zip or tar file, with an index of its members that is cached in `store`."""

    def __init__(self, path: Path, store: CacheStore) -> None:
        self.path = path
        self.file_stamps = compute_file_stamps([path])
        self.content_digest = bytes(get_file_digests([path], store, self.file_stamps)[0])
        self.key = CacheKey(SOURCES, self.content_digest.decode())
        self.root = ArchiveMember(path.as_posix(), archive=self)
        index_key = CacheKey(METADATA, "members", self.key, build_decoder_key())
        index = store.get_or_compute(index_key, self._index_members)["members"]
        self.members = {name: _MemberMetadata(*fields) for name, fields in index.items()}

    @locked_cached_property
    def _reader(self) -> ZipReader | TarReader:
        return _get_shared_reader(self.path, self.content_digest)

    def _index_members(self) -> CacheEntry:
        """Read and hash every member. A link gets the metadata of its target."""
        members = {}
        link_targets = {}
        with translate_archive_errors(self.path), open_progress_bar(f"Reading {self.path.name}", 0, "files") as advance:
            for entry in self._reader.iter_entries():
                entry_path = PureWindowsPath(entry.name)  # accepts both separators, and drive letters
                if entry_path.anchor or ".." in entry_path.parts:
                    raise DataError(f'{self.path} names a path outside itself, "{entry.name}", so it is not read.')
                name = _normalize_member_name(entry.name)
                members[name] = _read_member_metadata(entry)
                if entry.link_target is not None:
                    link_targets[name] = _normalize_member_name(entry.link_target)
                advance(1)
        members |= {name: members[target] for name, target in link_targets.items() if target in members}
        return {"members": {name: astuple(metadata) for name, metadata in members.items()}}

    def read_member(self, name: str) -> bytes:
        """Return the contents of the member `name`, raising `UnreadableImageError` if it has none."""
        metadata = self.members[name]
        if metadata.read_error:
            raise UnreadableImageError(metadata.read_error)
        with translate_archive_errors(self.path):
            return self._reader.read(metadata.offset, metadata.size)

    @locked_cached_property
    def directories(self) -> set[str]:
        """The name of every directory that contains a member, with "." for the root."""
        parent_names = {posixpath.dirname(name) for name in self.members}
        directories = {"."}
        for parent in map(PurePosixPath, parent_names):
            directories.update(map(str, (parent, *parent.parents)))
        return directories

    @locked_cached_property
    def content_root(self) -> ArchiveMember:
        """The deepest directory that contains all images and label files. It is often below `root`."""
        dataset_files = filter(_is_dataset_file, self.root.list_files())
        parent_names = {posixpath.dirname(member.member_name) for member in dataset_files}
        return self.root / posixpath.commonpath(parent_names or [""])

    def find_matches(self, pattern: str) -> list[ArchiveMember]:
        """Return the files and directories that `pattern` names or matches, below `root` or else `content_root`."""
        if pattern == ".":
            return [self.content_root]
        escaped_pattern = normalize_nfc(pattern).replace("[", "[[]")
        for base_directory in (self.root, self.content_root):
            literal_path = base_directory / pattern
            if literal_path.is_file() or literal_path.is_dir():
                return [literal_path]
            full_pattern = posixpath.join(glob.escape(base_directory.member_name), escaped_pattern)
            all_names = (*self.directories, *self.members)
            matching_names = [name for name in all_names if PurePosixPath(name).full_match(full_pattern)]
            if matching_names:
                return [self.root / name for name in sorted(matching_names)]
        suggestion = format_suggestion(pattern, sorted(self.directories - {"."}))
        raise DataError(f'{self.path} holds no "{pattern}". {suggestion}')


def _is_dataset_file(member: ArchiveMember) -> bool:
    if member.suffix.lower() in IMAGE_SUFFIXES or member.name in _LABEL_FILE_NAMES:
        return True
    return has_unknown_file_type(member) and not member.metadata.non_image_reason


class ArchiveMember(PurePosixPath):
    """A path inside `archive`, with the subset of the `Path` interface that the readers use."""

    def __init__(self, *segments: Any, archive: Archive) -> None:
        super().__init__(*segments)
        self.archive = archive

    @override
    def with_segments(self, *segments: Any) -> Self:
        return type(self)(*segments, archive=self.archive)

    @property
    def member_name(self) -> str:
        """The path relative to the archive's root. A path outside the archive gives "..", which no member has."""
        path = f"{self}/"
        root_prefix = f"{self.archive.root}/"
        return _normalize_member_name(path.removeprefix(root_prefix)) if path.startswith(root_prefix) else ".."

    @property
    def metadata(self) -> _MemberMetadata:
        """The member's entry in the archive's index."""
        return self.archive.members[self.member_name]

    def is_file(self) -> bool:
        """Return whether the archive has a member at this path."""
        return self.member_name in self.archive.members

    def is_dir(self) -> bool:
        """Return whether this path is the archive's root or has members below it."""
        return self.member_name in self.archive.directories

    def read_bytes(self) -> bytes:
        """Return the member's contents, raising `DataError` if they cannot be read."""
        try:
            return self.archive.read_member(self.member_name)
        except UnreadableImageError as error:
            raise DataError(f"{self} is {error}.") from error

    def list_files(self) -> list[ArchiveMember]:
        """Return the members below this directory, in the order that `walk.list_files` gives after extraction."""
        prefix = "" if self.member_name == "." else f"{self.member_name}/"
        sort_keys = []
        for name in self.archive.members:
            if not name.startswith(prefix):
                continue
            parts = name.removeprefix(prefix).split("/")
            if not any(map(is_system_file, parts)):
                *directory_names, file_name = parts
                sort_keys.append((directory_names[:1], "/".join(directory_names), file_name))
        return [self.joinpath(parent, file_name) for _, parent, file_name in sorted(sort_keys)]


FilePath = Path | ArchiveMember


class ArchiveSource(Source):
    """A source in which each image is an archive member, with the same digest as the extracted file."""

    def __init__(
        self,
        members: Sequence[ArchiveMember],
        contents: SourceContents,
        store: CacheStore,
        skipped_files: Sequence[tuple[str, str]],
    ) -> None:
        archives = dict.fromkeys(member.archive for member in members)
        super().__init__([archive.path for archive in archives], store)
        self.skipped_files = skipped_files
        self._members = members
        self._contents = contents
        self._file_index_by_archive = {archive: index for index, archive in enumerate(archives)}

    @locked_cached_property
    @override
    def file_stamps(self) -> Array:
        return np.concatenate([archive.file_stamps for archive in self._file_index_by_archive])

    @locked_cached_property
    @override
    def file_digests(self) -> Array:
        return np.array([archive.content_digest for archive in self._file_index_by_archive], DIGEST_DTYPE)

    @locked_cached_property
    @override
    def key(self) -> CacheKey:
        archive_keys = [archive.key for archive in self._file_index_by_archive]
        return CacheKey(SOURCES, self.get_naming_parameters(), *archive_keys)

    @override
    def get_naming_parameters(self) -> Any:
        member_names = [member.member_name for member in self._members]
        return [member_names, self._contents.image_names, self._contents.labels]

    @override
    def read_contents(self) -> SourceContents:
        return self._contents

    @override
    def compute_digests(self) -> Array:
        return np.array([member.metadata.digest for member in self._members], DIGEST_DTYPE)

    @override
    def get_path(self, row: int) -> Path:
        return self._members[row].archive.path

    @override
    def read_original_bytes(self, row: int) -> bytes:
        member = self._members[row]
        self.get_verified_path(self._file_index_by_archive[member.archive])
        return member.archive.read_member(member.member_name)

    @override
    def open(self, row: int) -> OpenedImage:
        return open_image(BytesIO(self.read_original_bytes(row)))


def build_file_source(
    files: Sequence[FilePath],
    contents: SourceContents,
    store: CacheStore,
    skipped_files: Sequence[tuple[str, str]] = (),
) -> Source:
    """Return a source for `files`, which must be either all on disk or all in archives."""
    if members := [file for file in files if isinstance(file, ArchiveMember)]:
        return ArchiveSource(members, contents, store, skipped_files)
    return FileSource([file for file in files if isinstance(file, Path)], contents, store, skipped_files)
