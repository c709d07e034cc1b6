"""Cancellation, worker processes and thread limits."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import psutil
import pytest

from oodscope import Cancelled, OodscopeError, Progress
from oodscope.cache.files import acquire_file_lock
from oodscope.runtime.worker import WorkerProcess


def schedule_cancellation():
    progress = Progress()
    threading.Timer(0.2, progress.cancel).start()
    return progress


def test_waiting_for_file_lock_or_worker_can_be_cancelled(tmp_path):
    with (
        acquire_file_lock(tmp_path / "x"),
        pytest.raises(Cancelled),
        schedule_cancellation(),
        acquire_file_lock(tmp_path / "x"),
    ):
        pass
    with closing(WorkerProcess("sleeps")) as worker, pytest.raises(Cancelled), schedule_cancellation():
        worker.call(time.sleep, 600)


def test_worker_keeps_its_process_as_memory_grows_and_reports_its_exit():
    with closing(WorkerProcess("holds the index")) as worker:
        worker_pid = worker.call(os.getpid)
        worker.call(exec, "import sys, time; sys.buffer = b'x' * 400_000_000; time.sleep(1.2)")
        assert [worker.call(os.getpid) for _ in range(2)] == [worker_pid, worker_pid]
        with pytest.raises(OodscopeError, match="holds the index has died"):
            worker.call(os._exit, 1)


def test_stateless_worker_restarts_after_its_process_exits():
    with closing(WorkerProcess("computes the projection", idle_seconds=60)) as worker:
        with pytest.raises(OodscopeError, match="has died"):
            worker.call(os._exit, 1)
        assert worker.call(abs, -3) == 3


HOLD_GIL_SCRIPT = "import ctypes; print(flush=True); ctypes.PyDLL(None).sleep(600)"


@pytest.mark.parametrize(
    "statement",
    [
        "worker.call(abs, 1); print()",
        "worker.submit(abs, 1); print()",
        pytest.param(
            f"worker.submit(exec, {HOLD_GIL_SCRIPT!r})",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a child that holds the GIL"),
        ),
    ],
    ids=["idle", "starting", "holding the GIL"],
)
def test_worker_exits_when_parent_is_killed(statement):
    code = f"from oodscope.runtime.worker import WorkerProcess; worker = WorkerProcess(''); {statement}; input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        deadline = time.monotonic() + 30
        while (live_children := list(filter(is_alive, children))) and time.monotonic() < deadline:
            time.sleep(0.05)
    for child in live_children:
        child.kill()
    assert children
    assert not live_children


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_map_in_parallel_limits_late_loaded_blas_to_one_thread():
    script = """
from threadpoolctl import threadpool_info
from oodscope.runtime.parallel import map_in_parallel

list(map_in_parallel(abs, range(2)))
import scipy.linalg
for libraries in map_in_parallel(lambda _: threadpool_info(), range(2)):
    print(*(library["num_threads"] for library in libraries if library["user_api"] == "blas"))
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(stdout.split()) == {"1"}
