"""The delay of background work until the first page is drawn, so that the two do not compete for the cores."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# How long to wait for a browser to request the page, and then for the server to render it.
REQUEST_TIMEOUT_SECONDS = 5
RENDER_TIMEOUT_SECONDS = 60
BROWSER_DRAWING_SECONDS = 3


class FirstPageMonitor:
    """Tracks the first script run that displays a study's results."""

    def __init__(self) -> None:
        self._requested = threading.Event()
        self._rendered = threading.Event()

    @property
    def is_rendered(self) -> bool:
        """Whether such a script run has ended."""
        return self._rendered.is_set()

    @contextmanager
    def track_script_run(self) -> Iterator[None]:
        """Record the start and the end of a script run that displays results."""
        self._requested.set()
        yield
        self._rendered.set()

    def wait_until_drawn(self) -> None:
        """Block until a browser has had time to draw the first page, or until a timeout."""
        if self._requested.wait(REQUEST_TIMEOUT_SECONDS) and self._rendered.wait(RENDER_TIMEOUT_SECONDS):
            time.sleep(BROWSER_DRAWING_SECONDS)
