"""The default logging configuration: messages at INFO and above go to standard error."""

import logging
import re
import sys

LOGGER_NAMES = ("oodscope", "oodscope_dashboard")


class StderrHandler(logging.Handler):
    """Write log records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record` without control characters, since it may contain users' file and class names."""
        from tqdm import tqdm

        tqdm.write(replace_control_characters(self.format(record)), file=sys.stderr)


def configure_logging() -> None:
    """Attach a `StderrHandler` to each of oodscope's loggers that the application has not configured."""
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if not logger.handlers:
            logger.addHandler(StderrHandler())
            logger.propagate = False


def replace_control_characters(text: str) -> str:
    """Return `text` with "?" in place of each terminal control character other than the newline."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)
