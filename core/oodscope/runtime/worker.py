"""Worker processes for image decoding, and for faiss and UMAP, whose OpenMP runtimes can conflict with torch's."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future, wait
from contextlib import suppress
from typing import Any

from oodscope.runtime.errors import ResourceError
from oodscope.runtime.progress import check_cancelled


class WorkerProcess:
    """A child process that runs calls sequentially, and keeps module-level state between them.

    `job` completes the phrase "The process that ..." in errors. With `idle_seconds`, state is not guaranteed to
    persist: the process exits after that long without work, and is restarted on demand, also after a crash.
    With a `process_count` above 1, each call runs in whichever of that many processes is free.
    """

    def __init__(self, job: str, idle_seconds: float | None = None, process_count: int = 1) -> None:
        self._job = job
        self._idle_seconds = idle_seconds
        self._process_count = process_count
        # No data is sent through this pipe. The OS closes the parent's end when the parent exits, even on a crash.
        self._child_connection, self._parent_connection = multiprocessing.Pipe(duplex=False)
        self._executor = _create_executor(process_count, idle_seconds, self._child_connection)
        atexit.register(self.close)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Schedule `function(*arguments)` in the worker process, and return its future."""
        try:
            return self._executor.submit(function, *arguments)
        except BrokenExecutor:
            if not self._idle_seconds:
                raise
            self._executor = _create_executor(self._process_count, self._idle_seconds, self._child_connection)
            return self._executor.submit(function, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` from the worker process, checking for cancellation while waiting."""
        try:
            future = self.submit(function, *arguments)
            while wait([future], timeout=0.1).not_done:
                check_cancelled()
            return future.result()
        except (BrokenExecutor, CancelledError) as error:
            raise ResourceError(f"The process that {self._job} has died, perhaps for lack of memory.") from error

    def close(self) -> None:
        """Kill the worker process."""
        atexit.unregister(self.close)
        self._executor.shutdown(kill_workers=True)


def _create_executor(process_count: int, idle_seconds: float | None, child_connection: Any) -> Any:
    # Unlike `multiprocessing`, loky does not import the caller's `__main__` script again in the child process.
    from loky import ProcessPoolExecutor

    # Disable loky's memory leak check, which would mistake a growing index for a leak.
    environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    if process_count > 1:
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return ProcessPoolExecutor(
        process_count,
        timeout=idle_seconds,
        initializer=_exit_with_parent,
        initargs=(child_connection,),
        env=environment,
    )


def _exit_with_parent(child_connection: Any) -> None:
    """Make this worker exit when the parent closes the other end of `child_connection`."""

    def wait_for_parent_exit() -> None:
        with suppress(EOFError, OSError):
            child_connection.recv_bytes()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C prints no second traceback
    if sys.platform == "linux":
        import fcntl

        # The thread cannot run while compiled code holds the GIL, as UMAP does for minutes. SIGIO needs no GIL.
        fcntl.fcntl(child_connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(child_connection, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
