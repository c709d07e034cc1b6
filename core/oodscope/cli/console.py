"""The commands' terminal output: results on standard output, and warnings about the data on standard error."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from oodscope import StorageError

if TYPE_CHECKING:
    from oodscope import Results

logger = logging.getLogger(__name__)


def open_study_with_warnings(study_path: Path, cache_directory: Path | None) -> Results:
    """Open a study, and log the files that were skipped and any other issue in reading its datasets."""
    from oodscope.api import list_read_issues, open_study

    results = open_study(study_path, cache_directory)
    for issue in list_read_issues(results):
        logger.warning(issue)
    return results


def write_stdout(text: str) -> None:
    """Write all of `text`, or raise `StorageError`. An unbuffered `sys.stdout.write` ignores partial writes."""
    remaining = memoryview(text.encode(errors="replace"))
    try:
        while remaining:
            written_byte_count = sys.stdout.buffer.write(remaining)
            remaining = remaining[written_byte_count:]
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # The reader, such as `head`, has exited. `main` handles that.
        raise
    except OSError as error:
        discard_output(sys.stdout)
        raise StorageError(f"Cannot write the output: {error.strerror}. What was written is incomplete.") from error


def discard_output(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that the interpreter's final flush cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
