"""Child processes forked from a server that has already imported torch, Streamlit and oodscope.

A child has the caller's environment variables and uses PCA in place of UMAP. Use `subprocess` instead to test
interpreter start-up, lazy imports, or an environment variable that a library reads on import.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from support.fast_projection import replace_umap_with_pca

INITIAL_ENVIRONMENT = dict(os.environ)

if "forkserver" in multiprocessing.get_all_start_methods():
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(["support.preload"])
else:
    CONTEXT = multiprocessing.get_context("spawn")


class ForkedProcess:
    """Run `function(*arguments)` in a child process, which has the control methods of `subprocess.Popen`."""

    def __init__(self, function, *arguments):
        self._process = CONTEXT.Process(target=_call_in_child, args=(dict(os.environ), function, arguments))
        # The first call starts the fork server, which must not inherit one test's environment variables.
        with mock.patch.dict(os.environ, INITIAL_ENVIRONMENT, clear=True), pytest.MonkeyPatch.context() as monkeypatch:
            # The child would execute `__main__`, which Streamlit's AppTest replaces with its last script.
            monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def kill(self):
        self._process.kill()


def fork_python(arguments, cwd, log_path):
    """Start `python -m MODULE ...` or `python -c CODE ...`, with both output streams appended to `log_path`."""
    return ForkedProcess(_execute_python, list(map(str, arguments)), cwd, log_path, log_path)


def run_forked_python(*arguments, cwd=None):
    """Run `python -m MODULE ...` or `python -c CODE ...`, and return a CompletedProcess with its output as text."""
    with tempfile.TemporaryDirectory() as directory:
        output_paths = Path(directory, "stdout"), Path(directory, "stderr")
        process = ForkedProcess(_execute_python, list(map(str, arguments)), cwd or Path.cwd(), *output_paths)
        exit_code = process.wait()
        return subprocess.CompletedProcess(arguments, exit_code, *(path.read_text("utf-8") for path in output_paths))


def _call_in_child(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    replace_umap_with_pca(pytest.MonkeyPatch())
    function(*arguments)


def _execute_python(arguments, cwd, stdout_path, stderr_path):
    for stream, path in ((sys.stdout, stdout_path), (sys.stderr, stderr_path)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(cwd)
    sys.path.insert(0, str(cwd))
    option, target, *script_arguments = arguments
    sys.argv = [option, *script_arguments]
    if option == "-m":
        runpy.run_module(target, run_name="__main__")
    else:
        exec(target, vars(sys.modules["__main__"]))
