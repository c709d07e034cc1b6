"""Atomic writes under concurrent writers and killed processes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from oodscope import OodscopeError, open_study
from oodscope.cache import files
from oodscope.cache.store import CacheStore
from oodscope.demo import write_demo

# os._exit skips all cleanup, as SIGKILL does.
KILLED_FILE_WRITER = """
import os, pathlib, sys
from oodscope.cache.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    os._exit(0)
"""
KILLED_DEMO_WRITER = """
import os, pathlib, sys
from oodscope import demo
demo.write_fashion_sets = lambda directory: os._exit(0)
demo.write_demo(pathlib.Path(sys.argv[1]))
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def run_script(script, path):
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_export_preserves_user_file_with_partial_suffix(outputs_study):
    user_file = outputs_study.with_name("x.csv.partial")
    user_file.write_text("user data")
    open_study(outputs_study).export(outputs_study.with_name("x.csv"))
    assert user_file.read_text() == "user data"


def test_overlapping_writers_each_publish_a_complete_file(outputs_study):
    results = open_study(outputs_study)
    path = outputs_study.with_name("summary.json")
    with results.open_output_file(path, ".json") as first_file:
        first_file.write(b'["first", ')
        first_file.flush()
        with results.open_output_file(path, ".json") as second_file:
            second_file.write(b'["second", "writer", "longer"]')
        assert json.loads(path.read_text()) == ["second", "writer", "longer"]
        first_file.write(b'"writer"]')
    assert json.loads(path.read_text()) == ["first", "writer"]


def test_concurrent_writers_never_remove_each_others_temporary_files(tmp_path):
    def write_byte(value):
        with files.open_atomic(tmp_path / "output") as file:
            file.write(bytes([value]) * 20_000)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(write_byte, range(200)))
    content = (tmp_path / "output").read_bytes()
    assert content == content[:1] * 20_000
    assert list_names(tmp_path) == ["output"]


def test_next_write_removes_temporary_files_of_killed_process(tmp_path):
    run_script(KILLED_FILE_WRITER, tmp_path / "first.csv")
    assert list_names(tmp_path)
    with files.open_atomic(tmp_path / "second.csv"):
        pass
    assert list_names(tmp_path) == ["second.csv"]


def test_prune_removes_temporary_files_of_killed_process(tmp_path):
    stage_directory = tmp_path / "scores"
    stage_directory.mkdir()
    run_script(KILLED_FILE_WRITER, stage_directory / f"{'0' * 32}.npz")
    CacheStore(tmp_path).prune([], np.array([]))
    assert list_names(stage_directory) == []


def test_demo_removes_temporary_directory_of_killed_run(tmp_path):
    run_script(KILLED_DEMO_WRITER, tmp_path)
    write_demo(tmp_path)
    assert list_names(tmp_path) == ["demo-data", "demo.saved", "demo.toml"]


def test_second_directory_writer_fails_and_preserves_first_output(tmp_path):
    path = tmp_path / "output"
    slow_writer = ExitStack()
    slow_directory = slow_writer.enter_context(files.create_directory_atomically(path))
    (slow_directory / "slow").touch()
    with files.create_directory_atomically(path) as fast_directory:
        (fast_directory / "fast").touch()
    with pytest.raises(OodscopeError, match="not empty"):
        slow_writer.close()
    assert list_names(tmp_path) == ["output"]
    assert list_names(path) == ["fast"]


def test_file_write_does_not_create_missing_parent(tmp_path):
    with pytest.raises(OodscopeError, match="No such file"), files.open_atomic(tmp_path / "missing/x.csv"):
        pass
    assert list_names(tmp_path) == []


def test_file_with_longest_valid_name_gets_default_permissions(tmp_path):
    path = tmp_path / ("x" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    with files.open_atomic(path):
        pass
    (tmp_path / "reference").touch()
    assert path.stat().st_mode == (tmp_path / "reference").stat().st_mode
