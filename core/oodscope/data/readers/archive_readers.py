"""Zip and tar readers, with one sequential pass over the entries and thread-safe random access by offset."""

import bz2
import gzip
import lzma
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, override

from cachetools import LRUCache

from oodscope.data.decoding.errors import LFS_POINTER_PREFIX, LFS_POINTER_REASON
from oodscope.runtime import memory
from oodscope.runtime.errors import DataError
from oodscope.runtime.memoize import locked_cached_property

MAX_UNPACKED_BYTES = 2**40
# Deflate can reach a ratio of 1,032, while images seldom exceed 10.
MAX_COMPRESSION_RATIO = 200
# An archive that unpacks to less than this can have any compression ratio.
RATIO_CHECK_THRESHOLD_BYTES = 2**26
# The limit for a tar whose compression has no random access, and which is therefore decompressed into memory.
MAX_IN_MEMORY_BYTES = 2**31
MAX_MEMBER_BYTES = 2**30
ARCHIVE_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)

_SOLID_OPENER_BY_SIGNATURE: dict[bytes, Callable[..., Any]] = {
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
    b"\x28\xb5\x2f": zstd.open,
}
_ZIP_ENCRYPTED_FLAG = 1
_ZIP_DIRECTORY_RECORD_SIGNATURE = b"PK\1\2"
_MAX_LINK_TARGET_BYTES = 4096
# A gzip index stores a 32 KiB window for each block, so the number of blocks is bounded.
_TARGET_GZIP_BLOCK_COUNT = 4096
_MIN_GZIP_BLOCK_BYTES = 2**18
_GZIP_CACHE_BYTES = 2**27
_SOLID_CHUNK_BYTES = 2**27
_EXTRACT_REMEDY = "Extract it, and give the directory as the path."


@dataclass(frozen=True)
class ArchiveEntry:
    """A file or link in an archive. `offset` is a byte offset in a tar, and a member index in a zip."""

    name: str
    offset: int
    size: int
    # Returns the contents, and is valid only until the next entry is requested. None unless it is a regular file.
    read: Callable[[], bytes] | None
    # The target of a link, relative to the root of the archive.
    link_target: str | None = None


def open_archive_reader(path: Path) -> ZipReader | TarReader:
    """Return the reader for the signature of the file at `path`. The suffix is ignored, since it is often wrong."""
    with translate_archive_errors(path), path.open("rb") as file:
        signature = file.read(len(LFS_POINTER_PREFIX))
    if not signature:
        raise DataError(f"{path} is empty.")
    if signature == LFS_POINTER_PREFIX:
        raise DataError(f"{path} is {LFS_POINTER_REASON}.")
    if signature.startswith((b"PK\3\4", b"PK\5\6")):
        return ZipReader(path)
    if signature.startswith(b"\x1f\x8b"):
        return GzipTarReader(path, gzip.open)
    if open_solid_stream := _SOLID_OPENER_BY_SIGNATURE.get(signature[:3]):
        return SolidTarReader(path, open_solid_stream)
    return TarReader(path, open)


@contextmanager
def translate_archive_errors(path: Path) -> Iterator[None]:
    """Convert I/O and decompression errors in the block to a `DataError` that names `path`."""
    try:
        yield
    except (*ARCHIVE_ERRORS, tarfile.TarError, NotImplementedError) as error:
        if os_message := getattr(error, "strerror", None):
            raise DataError(f"Cannot read {path}: {os_message}.") from error
        raise DataError(f"{path} is not a complete zip or tar ({error}). Download or create it again.") from error


def _check_decompression_limits(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    remedy = "If you trust it, extract it and give the directory as the path."
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise DataError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**40} TiB. {remedy}")
    if unpacked_bytes > max(RATIO_CHECK_THRESHOLD_BYTES, MAX_COMPRESSION_RATIO * packed_bytes):
        raise DataError(f"{path} unpacks to more than the limit of {MAX_COMPRESSION_RATIO} times its size. {remedy}")


def _resolve_symlink_target(link_name: str, target: str) -> str:
    return str(PurePosixPath(link_name).parent / target)


class ZipReader:
    """The reader of an unencrypted zip whose members are stored or deflated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    @locked_cached_property
    def _file(self) -> zipfile.ZipFile:
        try:  # macOS writes UTF-8 names without setting the UTF-8 flag.
            return zipfile.ZipFile(self.path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(self.path)

    def iter_entries(self) -> Iterator[ArchiveEntry]:
        """Yield the files and links, after checking the archive's size, encryption and compression methods."""
        members = self._file.infolist()
        self._check_members(members)
        for index, member in enumerate(members):
            name = member.filename.replace("\\", "/")
            size = member.file_size
            unix_mode = member.external_attr >> 16
            if stat.S_ISLNK(unix_mode):
                target = self.read(index, min(size, _MAX_LINK_TARGET_BYTES)).decode(errors="surrogateescape")
                yield ArchiveEntry(name, index, size, None, _resolve_symlink_target(name, target))
            elif not name.endswith("/"):
                yield ArchiveEntry(name, index, size, partial(self.read, index, size))
            elif size:
                self.read(index, 0)  # verifies the name, since a directory with contents may be a misnamed file

    def _check_members(self, members: list[zipfile.ZipInfo]) -> None:
        # After a corrupt length field, zipfile reads the following records as a comment, and omits their members.
        if any(_ZIP_DIRECTORY_RECORD_SIGNATURE in member.comment for member in members):
            raise self._build_directory_error()
        unpacked_bytes = sum(member.file_size for member in members)
        _check_decompression_limits(self.path, self.path.stat().st_size, unpacked_bytes)
        if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
            raise DataError(f"{self.path} needs a password. {_EXTRACT_REMEDY}")
        # zipfile does not bound the output size of the other methods.
        other_methods = {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
        if other_methods:
            method = zipfile.compressor_names.get(min(other_methods), "an unknown method")  # type: ignore[attr-defined]
            raise DataError(f"{self.path} is compressed with {method}, not deflate. Extract it, or zip it again.")

    def read(self, offset: int, size: int) -> bytes:
        """Return at most `size` bytes of the member whose index is `offset`."""
        try:
            with self._lock, self._file.open(self._file.infolist()[offset]) as member:
                return member.read(size)
        except zipfile.BadZipFile as error:
            # Under a corrupt name, an image could be ignored as another type of file instead of reported as skipped.
            if str(error).startswith("File name in directory"):
                raise self._build_directory_error() from error
            raise

    def _build_directory_error(self) -> DataError:
        return DataError(f"{self.path} has a corrupt list of members. Download or create it again.")


class _SizeCheckedStream:
    """A stream that calls `check_size` with each offset before it decompresses up to that offset."""

    def __init__(self, stream: IO[bytes], check_size: Callable[[int], None]) -> None:
        self._stream = stream
        self._check_size = check_size
        self.last_read = b""

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int) -> bytes:
        self._check_size(self.tell() + size)
        self.last_read = self._stream.read(size)
        return self.last_read

    def seek(self, offset: int) -> int:
        self._check_size(offset)
        return self._stream.seek(offset)


class TarReader:
    """The reader of an uncompressed tar. Subclasses add random access to compressed ones."""

    def __init__(self, path: Path, open_stream: Callable[..., Any]) -> None:
        self.path = path
        self._open_stream = open_stream
        self._packed_bytes = path.stat().st_size

    def _check_size(self, unpacked_bytes: int) -> None:
        _check_decompression_limits(self.path, self._packed_bytes, unpacked_bytes)

    def iter_entries(self) -> Iterator[ArchiveEntry]:
        """Yield every entry except directories, then verify that the archive is complete."""
        with self._open_stream(self.path, "rb") as unchecked_stream:
            stream: Any = _SizeCheckedStream(unchecked_stream, self._check_size)
            with tarfile.TarFile(fileobj=stream, errors="surrogateescape", encoding="utf-8") as tar:
                for member in tar:
                    if not member.isdir():
                        yield _build_tar_entry(member, stream)
            # tarfile treats a corrupt header as the end of the archive.
            if stream.last_read != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("its end-of-archive marker is missing")
            # The decompressor verifies its checksum only at the end of the stream.
            while stream.read(2**16):
                pass

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` in the decompressed tar."""
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _build_tar_entry(member: tarfile.TarInfo, stream: _SizeCheckedStream) -> ArchiveEntry:
    link_target = None
    if member.issym():
        link_target = _resolve_symlink_target(member.name, member.linkname)
    elif member.islnk():
        link_target = member.linkname
    is_regular_file = member.isfile() and not member.issparse()
    read_contents = partial(stream.read, member.size) if is_regular_file else None
    return ArchiveEntry(member.name, member.offset_data, member.size, read_contents, link_target)


class GzipTarReader(TarReader):
    """The reader of a gzipped tar, which seeks through an index and caches recently decompressed blocks."""

    def __init__(self, path: Path, open_stream: Callable[..., Any]) -> None:
        super().__init__(path, open_stream)
        self._block_bytes = max(_MIN_GZIP_BLOCK_BYTES, self._packed_bytes // _TARGET_GZIP_BLOCK_COUNT)
        self._blocks: LRUCache[int, bytes] = LRUCache(max(_GZIP_CACHE_BYTES, self._block_bytes), len)
        self._lock = threading.Lock()

    @locked_cached_property
    def _file(self) -> Any:
        from indexed_gzip import IndexedGzipFile

        return IndexedGzipFile(
            str(self.path), skip_crc_check=True, spacing=self._block_bytes, readbuf_size=2**16, buffer_size=2**12
        )

    def _read_block(self, block_index: int) -> bytes:
        with self._lock:
            if block_index not in self._blocks:
                self._blocks[block_index] = self._file.pread(self._block_bytes, block_index * self._block_bytes)
            return self._blocks[block_index]

    @override
    def read(self, offset: int, size: int) -> bytes:
        first_block, start = divmod(offset, self._block_bytes)
        last_block = (offset + size - 1) // self._block_bytes
        blocks = map(self._read_block, range(first_block, last_block + 1))
        return b"".join(blocks)[start : start + size]


class SolidTarReader(TarReader):
    """The reader of a bzip2, xz or Zstandard tar, which it decompresses into memory."""

    @override
    def _check_size(self, unpacked_bytes: int) -> None:
        super()._check_size(unpacked_bytes)
        if max(unpacked_bytes, self._packed_bytes) > MAX_IN_MEMORY_BYTES:
            raise DataError(
                f"{self.path} unpacks to more than {MAX_IN_MEMORY_BYTES // 2**30} GiB, the limit for bzip2, xz and "
                "Zstandard, which have no random access. Extract it, or convert it to .zip, .tar or .tar.gz."
            )

    @locked_cached_property
    def _decompressed_bytes(self) -> bytearray:
        data = bytearray()
        with self._open_stream(self.path, "rb") as stream:
            while chunk := stream.read(_SOLID_CHUNK_BYTES):
                memory.require_memory(len(chunk), f"Decompressing {self.path}", _EXTRACT_REMEDY)
                data += chunk
                self._check_size(len(data))
        return data

    @override
    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._decompressed_bytes[offset : offset + size])
