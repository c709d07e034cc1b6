"""Library messages go through the `oodscope` logger, which an application can configure."""

import logging
from logging.handlers import BufferingHandler

import numpy as np
import pytest

from oodscope.runtime.logs import configure_logging
from support.dataset_files import read

WARNING_TEXT = "is not used as a layer"


@pytest.fixture
def logger():
    """Yield the `oodscope` logger, and restore its configuration afterwards."""
    logger = logging.getLogger("oodscope")
    level = logger.level
    handlers = list(logger.handlers)
    yield logger
    logger.setLevel(level)
    logger.handlers = handlers


def read_file_with_invalid_layer(directory):
    np.savez(directory / "z.npz", features=np.eye(3), block=np.full((3, 2), np.nan))
    images = read(directory, "z.npz")
    images.source.read_outputs(images.source_rows)


def test_warning_is_written_once_to_stderr_by_default(tmp_path, capsys):
    configure_logging()  # a second call, after the one on import, must not add a handler
    read_file_with_invalid_layer(tmp_path)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.count(WARNING_TEXT) == 1


def test_logger_level_suppresses_warning(logger, tmp_path, capsys):
    logger.setLevel(logging.ERROR)
    configure_logging()
    read_file_with_invalid_layer(tmp_path)
    assert capsys.readouterr().err == ""


def test_application_handler_replaces_stderr_handler(logger, tmp_path, capsys):
    handler = BufferingHandler(capacity=100)
    logger.handlers = [handler]
    configure_logging()
    read_file_with_invalid_layer(tmp_path)
    (record,) = handler.buffer
    assert WARNING_TEXT in record.getMessage()
    assert capsys.readouterr().err == ""


def test_stderr_handler_replaces_control_characters(logger, capsys):
    logger.getChild("data").info("Skipped a\x1b[2J\rb.png\nand c.png")
    assert capsys.readouterr().err == "Skipped a?[2J?b.png\nand c.png\n"
