"""File locks, and atomic writes of files and directories."""

import atexit
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from oodscope.runtime.errors import StorageError
from oodscope.runtime.progress import check_cancelled

_TEMPORARY_DIRECTORY_PATTERN = f".oodscope-{'[0-9a-f]' * 16}.partial"
_LOCK_POLL_INTERVAL_SECONDS = 0.5


@cache
def get_process_directory() -> Path:
    """Return a private temporary directory, which is deleted when this process exits."""
    directory = Path(tempfile.mkdtemp(prefix="oodscope-"))
    owner_id = os.getpid()

    def remove_directory() -> None:
        if os.getpid() == owner_id:  # A forked process inherits the exit handlers.
            shutil.rmtree(directory, ignore_errors=True)

    atexit.register(remove_directory)
    return directory


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the enclosed code to a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Make sure that the directory is writable and "
            "its disk has free space, then run again. Finished steps stay in the cache."
        ) from error


@contextmanager
def acquire_file_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` across threads and processes. The wait for the lock can be cancelled."""
    from filelock import FileLock, Timeout

    lock = FileLock(path.with_name(path.name + ".lock"))
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            check_cancelled()
            with suppress(Timeout):
                lock.acquire(timeout=_LOCK_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def open_atomic(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` on success. With `durable`, call fsync first."""
    with translate_write_errors(path), create_temporary_directory(path.parent) as temporary_directory:
        temporary_path = temporary_directory / "output"
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `path` on success. `path` must be missing or an empty directory."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(path.parent) as temporary_directory:
            staging_directory = temporary_directory / "output"
            staging_directory.mkdir()
            yield staging_directory
            if path.exists():
                path.rmdir()  # Fails if another writer has filled it in the meantime.
            staging_directory.rename(path)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden, uniquely named directory in `parent`, after removing those left by killed processes.

    The directory's lock is held from before its creation until after its removal. The operating system releases the
    locks of a killed process, so a directory whose lock can be acquired is stale.
    """
    from filelock import FileLock

    parent.stat()  # Raises for a missing `parent`, which FileLock would create.
    remove_stale_temporary_directories(parent)
    directory = parent / f".oodscope-{secrets.token_hex(8)}.partial"
    lock_path = directory.with_suffix(".lock")
    try:
        with FileLock(lock_path):
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock_path.unlink()


def remove_stale_temporary_directories(parent: Path) -> None:
    """Remove each directory that `create_temporary_directory` made in `parent` for a process that has since died."""
    from filelock import FileLock, Timeout

    for directory in list(parent.glob(_TEMPORARY_DIRECTORY_PATTERN)):
        lock_path = directory.with_suffix(".lock")
        # Timeout: the writer is still running. OSError: the directory belongs to another account.
        with suppress(Timeout, OSError):
            with FileLock(lock_path, blocking=False):
                shutil.rmtree(directory, ignore_errors=True)
            lock_path.unlink()
