"""Decoding of many images in worker processes. Pillow's header parsing holds the GIL, which limits threads."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from oodscope.data.decoding.images import OpenedImage, open_image
from oodscope.data.source import FileSource, Source, build_file_changed_error, compute_file_stamps
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import Memo, memoize
from oodscope.runtime.parallel import CPU_COUNT, map_in_parallel, prefetch, split_into_blocks
from oodscope.runtime.worker import WorkerProcess

ImageOpener = Callable[[], OpenedImage]
type BlockDecoder[Result] = Callable[[list[ImageOpener]], Result]

# With fewer cores or images than these, starting the processes takes longer than they save.
MIN_WORKER_COUNT = 4
MIN_WORKER_IMAGE_COUNT = 1000
_WORKER_COUNT = min(CPU_COUNT, 32)
_WORKER_IDLE_TIMEOUT_SECONDS = 30
_IMAGES_PER_BLOCK = 32

_memo: Memo = {}


def should_use_workers(image_count: int) -> bool:
    """Return whether worker processes can decode `image_count` images faster than threads."""
    can_start_processes = not multiprocessing.current_process().daemon
    return can_start_processes and _WORKER_COUNT >= MIN_WORKER_COUNT and image_count >= MIN_WORKER_IMAGE_COUNT


def decode_blocks[Result](
    decode: BlockDecoder[Result], source: Source, rows: Array, use_workers: bool
) -> Iterator[Result]:
    """Yield the result of `decode` for each block of the images at `rows` of `source`, in order.

    With `use_workers`, `decode` and its results must be picklable. A block that no worker can read, such as one of
    arrays or one with a file whose timestamp has changed, is decoded in this process.
    """

    def decode_locally(block_rows: Array) -> Result:
        return decode([partial(source.open, row) for row in block_rows.tolist()])

    def decode_in_worker(block_rows: Array) -> Result:
        with suppress(DataError, OSError):
            if openers := _build_picklable_openers(source, block_rows):
                return _call_worker(decode, openers)
        return decode_locally(block_rows)

    blocks = [rows[block] for block in split_into_blocks(len(rows), _IMAGES_PER_BLOCK)]
    if not use_workers:
        yield from map_in_parallel(decode_locally, blocks)
        return
    # With two threads for each worker, a worker that finishes a block finds the next one in its queue.
    with ThreadPoolExecutor(2 * _WORKER_COUNT) as executor:
        yield from prefetch(executor, decode_in_worker, blocks, 4 * _WORKER_COUNT)


def _build_picklable_openers(source: Source, rows: Array) -> list[ImageOpener] | None:
    """Return openers that work without `source`, or None if any of `rows` is not an encoded file."""
    if source.has_tensors:  # Its images are not those of its files.
        return None
    if isinstance(source, FileSource):
        return [partial(_open_unchanged_file, source.files[row], source.file_stamps[row]) for row in rows]
    openers: list[ImageOpener] = []
    for row in rows.tolist():
        data = source.read_original_bytes(row)
        if data is None:
            return None
        openers.append(partial(open_image, BytesIO(data)))
    return openers


def _open_unchanged_file(path: Path, expected_stamp: bytes) -> OpenedImage:
    if compute_file_stamps([path])[0] != expected_stamp:
        raise build_file_changed_error(path)
    return open_image(path)


def _call_worker[Result](decode: BlockDecoder[Result], openers: list[ImageOpener]) -> Result:
    """Return `decode(openers)` from a worker, through a private file. A pipe would need the GIL for every 64 KiB."""
    workers = memoize(
        _memo, "workers", lambda: WorkerProcess("decodes images", _WORKER_IDLE_TIMEOUT_SECONDS, _WORKER_COUNT)
    )
    with tempfile.NamedTemporaryFile(prefix="oodscope-", delete_on_close=False) as file:
        workers.call(_decode_to_file, decode, openers, Path(file.name))
        return pickle.load(file)


def _decode_to_file(decode: BlockDecoder[Any], openers: list[ImageOpener], path: Path) -> None:
    result = decode(openers)
    with path.open("r+b") as file:
        pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)
