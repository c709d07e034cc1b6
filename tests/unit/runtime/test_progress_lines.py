"""Progress output when standard error is not a terminal."""

import time
from types import SimpleNamespace

import pytest

from oodscope import Progress
from oodscope.runtime import progress
from oodscope.runtime.progress import open_progress_bar


@pytest.fixture
def clock(monkeypatch):
    """Yield the progress module's clock, which the test advances by setting `elapsed_seconds`."""
    clock = SimpleNamespace(elapsed_seconds=0)
    start_time = time.monotonic()
    clock.monotonic = lambda: start_time + clock.elapsed_seconds
    monkeypatch.setattr(progress, "time", clock)
    with Progress():
        yield clock


def test_progress_is_written_as_one_complete_line_per_interval(clock, capsys):
    with open_progress_bar("Embedding", 4000) as advance:
        for elapsed_seconds in (0, 60, 61, 120):
            clock.elapsed_seconds = elapsed_seconds
            advance(1000)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr == "Embedding: 2,000 of 4,000 images (50%)\nEmbedding: 4,000 of 4,000 images (100%)\n"


def test_unchanged_progress_line_is_written_once_without_control_characters(clock, capsys):
    with open_progress_bar("Reading a\r\x1b[2Jb", 2, unit=None) as advance:
        for elapsed_seconds in (60, 120):
            clock.elapsed_seconds = elapsed_seconds
            advance(1)
    assert capsys.readouterr().err == "Reading a??[2Jb\n"
