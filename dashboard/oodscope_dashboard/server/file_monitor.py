"""Detection of changes to a study's input files since it was opened."""

import threading
import time

from oodscope import Results

# Listing a large dataset takes seconds, so background checks are limited to this fraction of the server's time.
MAX_CHECK_TIME_FRACTION = 1 / 20


class FileChangeMonitor:
    """Produces a warning that starts with `base_warning`, and lists the input files of `results` that have changed."""

    def __init__(self, results: Results, base_warning: str = "") -> None:
        self._results = results
        self._base_warning = base_warning
        self._warning = base_warning
        self._lock = threading.Lock()
        self._check_thread: threading.Thread | None = None
        self._next_check_time = 0.0

    def check_now(self) -> str:
        """Check the files, and return the warning, which is `base_warning` if nothing has changed."""
        start_time = time.monotonic()
        changes = self._results.changes()
        if changes:
            self._warning = " ".join([self._base_warning, *changes, "These results predate the changes."]).strip()
        else:
            self._warning = self._base_warning
        self._next_check_time = start_time + (time.monotonic() - start_time) / MAX_CHECK_TIME_FRACTION
        return self._warning

    def check_with_timeout(self, timeout_seconds: float) -> str:
        """Check in the background, and return the warning, or after `timeout_seconds` the previous warning."""
        with self._lock:
            is_checking = self._check_thread is not None and self._check_thread.is_alive()
            if not is_checking and time.monotonic() > self._next_check_time:
                self._check_thread = threading.Thread(target=self.check_now, daemon=True)
                self._check_thread.start()
        if self._check_thread:
            self._check_thread.join(timeout_seconds)
        return self._warning
