"""Readers of `.npy`, `.npz` and IDX files. They never unpickle."""

import gzip
import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np

from oodscope.runtime import memory
from oodscope.runtime.errors import DataError, ResourceError
from oodscope.runtime.lazy_array import Array

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 16 * 2**30
_MEMORY_REMEDY = "Save it as a .npy file, which is memory-mapped."
_IDX_UINT8_TYPE_CODE = 8
_IDX_CHUNK_BYTES = 2**24


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        cause = str(error)
        if "pickle" in cause.lower() or "Python objects" in cause:
            cause = "it holds Python objects, which are never loaded. Save numbers, and text as dtype=str"
        raise DataError(f"Cannot read {path}: {cause}.") from error
    except MemoryError as error:
        raise ResourceError(f"Cannot read {path}: it does not fit in memory.") from error


def _check_unpacked_size(byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"it unpacks to {byte_count / 2**30:.0f} GiB, above the limit of {MAX_UNPACKED_BYTES // 2**30} GiB. "
            "Save it as a .npy file, which has no limit"
        )


def read_array_names(path: Path) -> list[str]:
    """Return the names of the arrays in the `.npz` file at `path`, after checking its decompressed size."""
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        _check_unpacked_size(sum(member.file_size for member in archive.infolist()))
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in the `.npz` file at `path`, reading only the headers.

    An array with a corrupt header gets the shape (). Reading that array raises the error.
    """
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(read_array_names(path), ())
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with suppress(ValueError, TokenError), archive.open(name) as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, _ = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, _ = np.lib.format.read_array_header_2_0(member)
                shapes[name.removesuffix(".npy")] = shape
    return shapes


def read_npz(path: Path, *names: str) -> dict[str, Array]:
    """Return the arrays among `names` that the `.npz` file at `path` contains."""
    stored_names = read_array_names(path)
    selected_names = [name for name in names if name in stored_names]
    with _translate_read_errors(path), np.load(path) as archive:
        members = [info for info in archive.zip.infolist() if info.filename.removesuffix(".npy") in selected_names]
        byte_count = sum(member.file_size for member in members)
        memory.require_memory(byte_count, f"Reading {path}", _MEMORY_REMEDY)
        return {name: np.asarray(archive[name]) for name in selected_names}


def read_npz_columns(path: Path, row_count: int, omitted_names: Collection[str]) -> dict[str, Array]:
    """Return the arrays of shape (`row_count`,) in the `.npz` file at `path`, except `omitted_names`."""
    columns = {}
    for name, shape in read_array_shapes(path).items():
        if shape != (row_count,) or name in omitted_names:
            continue
        try:
            values = read_npz(path, name)[name]
        except DataError as error:
            logger.warning(f'"{name}" is not used as metadata. {error}')
            continue
        if values.dtype.kind in "biufUMS":
            columns[name] = np.strings.decode(values, errors="backslashreplace") if values.dtype.kind == "S" else values
    return columns


def read_npy(path: Path) -> Array:
    """Memory-map the `.npy` file at `path`, read-only."""
    with _translate_read_errors(path):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def read_idx(path: Path) -> Array:
    """Read a uint8 IDX file, such as those of MNIST. It is decompressed if `path` ends in `.gz`."""
    is_gzipped = path.suffix.lower() == ".gz"
    with _translate_read_errors(path), gzip.open(path) if is_gzipped else path.open("rb") as file:
        magic_prefix, type_code, axis_count = struct.unpack(">HBB", file.read(4))
        if magic_prefix != 0 or type_code != _IDX_UINT8_TYPE_CODE or not 1 <= axis_count <= 4:
            raise ValueError("its header is not that of an IDX file of unsigned bytes")
        shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
        byte_count = math.prod(shape)
        _check_unpacked_size(byte_count)
        memory.require_memory(byte_count, f"Reading {path}", _MEMORY_REMEDY)
        # Reading in chunks allocates only what the file contains, even if its header declares more.
        data = bytearray()
        while len(data) <= byte_count and (chunk := file.read(_IDX_CHUNK_BYTES)):
            data += chunk
        if len(data) != byte_count:
            raise ValueError(f"its header declares {byte_count} bytes of shape {shape}, but its data has another size")
        return np.frombuffer(data, np.uint8).reshape(shape)


def read_array(path: Path) -> Array:
    """Read `path` as `.npy` if it has that suffix, and otherwise as IDX."""
    return read_npy(path) if path.suffix.lower() == ".npy" else read_idx(path)
