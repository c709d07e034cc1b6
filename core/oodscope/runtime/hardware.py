"""Checks for a GPU that do not wait for torch's import, which takes seconds."""

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def get_requested_device_name() -> str:
    """Return the value of OODSCOPE_DEVICE in lower case, or "" if it is not set."""
    return os.environ.get("OODSCOPE_DEVICE", "").strip().lower()


def may_use_cuda() -> bool:
    """Return whether an NVIDIA driver is installed, and OODSCOPE_DEVICE selects no other device."""
    return get_requested_device_name() in ("", "cuda") and shutil.which("nvidia-smi") is not None


@contextmanager
def import_in_background(module_name: str) -> Iterator[None]:
    """Import `module_name` on another thread while the enclosed code runs. That code must not import it."""

    def import_module() -> None:
        with suppress(Exception):  # The code that needs the module imports it again, and reports the error.
            importlib.import_module(module_name)

    if module_name in sys.modules:
        yield
        return
    thread = threading.Thread(target=import_module)
    thread.start()
    try:
        yield
    finally:
        # Concurrent imports of a package with import cycles can see its modules partially initialized.
        thread.join()
