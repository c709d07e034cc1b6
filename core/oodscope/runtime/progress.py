"""Progress reporting, to standard error and to other threads, and cooperative cancellation."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from oodscope.runtime.logs import replace_control_characters

# Called with the number of images or steps completed since the previous call.
ProgressCallback = Callable[[int], None]

_DISPLAY_DELAY_SECONDS = 1
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_LINE_INTERVAL_SECONDS = 10


class Cancelled(BaseException):
    """Raised in cancelled work. Like `KeyboardInterrupt`, it is not caught by `except Exception`."""


class Progress:
    """A context whose enclosed work can be monitored and cancelled from any thread."""

    def __init__(self) -> None:
        # The open bars, outermost first: the plan's job, and then that job's current operation.
        self.bars: list[ProgressBar] = []
        self.is_cancelled = False

    def __enter__(self) -> Self:
        self._context_token = _current_progress.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current_progress.reset(self._context_token)

    def cancel(self) -> None:
        """Make the work raise `Cancelled` after its current batch. Finished results are kept."""
        self.is_cancelled = True


_current_progress: ContextVar[Progress] = ContextVar("progress")


def _get_current_progress() -> Progress:
    if _current_progress.get(None) is None:
        _current_progress.set(Progress())
    return _current_progress.get()


def check_cancelled() -> None:
    """Raise `Cancelled` if the current work is cancelled, or else refresh its bars. Long loops must call this."""
    progress = _get_current_progress()
    if progress.is_cancelled:
        raise Cancelled
    for bar in progress.bars:
        if time.monotonic() - bar.start_time > _DISPLAY_DELAY_SECONDS:
            bar.draw()


@dataclass(eq=False)
class ProgressBar:
    """The progress of one operation: a tqdm bar on a terminal, or periodic lines when standard error is redirected."""

    label: str
    total: int
    # None if the items differ too much in duration for a rate to be meaningful. Only the label is then displayed.
    unit: str | None
    completed_count: int = 0
    start_time: float = field(default_factory=time.monotonic)
    _terminal_bar: Any = field(default=None, init=False)
    _last_line: str = field(default="", init=False)
    _next_line_time: float = field(default=0, init=False)

    @property
    def fraction(self) -> float:
        """The completed fraction, from 0 to 1."""
        return min(1, self.completed_count / max(self.total, 1))

    @property
    def seconds_left(self) -> float | None:
        """The estimated remaining time, or None if there is no rate to estimate it from."""
        if not (self.completed_count and self.unit):
            return None
        return (time.monotonic() - self.start_time) * (1 / self.fraction - 1)

    def __call__(self, count: int) -> None:
        """Record `count` more completed items, and raise `Cancelled` if the work is cancelled."""
        self.completed_count += count
        check_cancelled()

    def draw(self) -> None:
        """Display the current state on standard error, at a limited rate."""
        if sys.stderr.isatty():
            self._update_terminal_bar()
        elif time.monotonic() >= self._next_line_time:
            self._write_line()

    def close(self) -> None:
        """Remove the bar from the terminal."""
        if self._terminal_bar is not None:
            self._terminal_bar.close()

    def _update_terminal_bar(self) -> None:
        from tqdm import tqdm

        label = replace_control_characters(self.label)
        if self._terminal_bar is None:
            style = {"unit": f" {self.unit}"} if self.unit else {"bar_format": "{desc}"}
            self._terminal_bar = tqdm(
                desc=label,
                total=self.total,
                initial=self.completed_count,
                leave=False,
                miniters=0,
                mininterval=_TERMINAL_REFRESH_SECONDS,
                **style,
            )
        self._terminal_bar.set_description_str(label, refresh=False)
        self._terminal_bar.update(self.completed_count - self._terminal_bar.n)

    def _write_line(self) -> None:
        line = replace_control_characters(self.label)
        if self.unit:
            line += f": {self.completed_count:,} of {self.total:,} {self.unit} ({self.fraction:.0%})"
        if line != self._last_line:
            sys.stderr.write(f"{line}\n")
            self._last_line = line
            self._next_line_time = time.monotonic() + _LOG_LINE_INTERVAL_SECONDS


@contextmanager
def open_progress_bar(label: str, total: int, unit: str | None = "images") -> Iterator[ProgressBar]:
    """Yield a bar for `total` items, to be called as they complete. It is not displayed during the first second."""
    bars = _get_current_progress().bars
    bar = ProgressBar(label, total, unit)
    bars.append(bar)
    try:
        yield bar
    finally:
        bars.remove(bar)
        bar.close()


def track_progress[Item](items: Sequence[Item], label: str, unit: str) -> Iterator[Item]:
    """Yield `items`, advancing a progress bar after each one."""
    with open_progress_bar(label, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)
