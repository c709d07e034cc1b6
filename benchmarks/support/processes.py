"""Run a Python subprocess, and measure its wall time and the peak memory of its process tree."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
POLL_INTERVAL_SECONDS = 0.05
# The start of the log message that reports the recall of an approximate neighbour search.
RECALL_MESSAGE_PREFIX = "Neighbours in"


@dataclass(frozen=True)
class ProcessMeasurement:
    """The wall time, peak memory and standard output of a finished process."""

    seconds: float
    peak_memory_gb: float
    stdout: str


def get_resident_memory_gb(process: psutil.Process) -> float:
    """Return the total resident memory of `process` and its descendants, in gigabytes."""
    total_bytes = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total_bytes += member.memory_info().rss
    return total_bytes / 1e9


def measure_python(*arguments: str | Path, cwd: Path) -> ProcessMeasurement:
    """Run Python with `arguments` in `cwd`, and print any search recall that it logs.

    If the process fails, exit with its standard error.
    """
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        command = [sys.executable, *arguments]
        environment = _build_environment()
        peak_memory_gb = 0.0
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, stdout=stdout, stderr=stderr, env=environment)
        monitored_process = psutil.Process(process.pid)
        while process.poll() is None:
            peak_memory_gb = max(peak_memory_gb, get_resident_memory_gb(monitored_process))
            time.sleep(POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time

        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(stderr.read())
        for line in stderr:
            if RECALL_MESSAGE_PREFIX in line:
                print(line[line.index(RECALL_MESSAGE_PREFIX) :], end="", flush=True)
        return ProcessMeasurement(seconds, peak_memory_gb, stdout.read())


def _build_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # The caller's cache would not start empty.
    environment.pop("OODSCOPE_CACHE", None)
    # The `benchmarks` package is not installed, and the subprocess runs outside the repository.
    search_paths = [str(REPOSITORY_ROOT), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
    return environment
