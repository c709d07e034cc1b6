"""Exit statuses that scheduled jobs depend on."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from support.factories import write_shapes


def run_with_closed_pipe(arguments, stream_names=("stdout",)):
    """Run a command whose `stream_names` are connected to a pipe that has no reader."""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        streams = {"stderr": subprocess.PIPE} | dict.fromkeys(stream_names, pipe)
        return subprocess.run([sys.executable, "-m", "oodscope", *arguments], **streams, check=False)


def test_fail_on_rejects_darker_audit_set(cli, image_study, tmp_path):
    audit_directory = tmp_path / "darker"
    write_shapes(audit_directory, dict(zip("abcd", range(4), strict=True)), 15, 7)
    for path in audit_directory.rglob("*.png"):
        Image.open(path).point(lambda value: int(0.72 * value)).save(path)
    summary_path = tmp_path / "summary.json"
    failed = cli("audit", image_study, audit_directory, "--fail-on", "new kind,shift", "--summary", summary_path)
    assert failed.returncode == 1
    assert f'Failed: "{audit_directory}" has the finding "shift".' in failed.stderr
    assert json.loads(summary_path.read_text())[0]["finding"] == "shift"
    assert cli("audit", image_study, audit_directory, "--fail-on", "shift", "--fail-on", "strangers").returncode == 1
    assert cli("audit", image_study, audit_directory, "--fail-on", "strangers").returncode == 0


@pytest.mark.parametrize("value", ["shifted", "", "shift,"])
def test_fail_on_rejects_unknown_finding(cli, outputs_study, value):
    completed = cli("audit", outputs_study, "--fail-on", value)
    assert completed.returncode == 2
    assert "--fail-on has the unknown finding" in completed.stderr


@pytest.mark.parametrize(("command", "file_option"), [("audit", "--summary"), ("table", "--record")])
@pytest.mark.slow
def test_closed_pipe_exits_with_141_after_writing_files(outputs_study, command, file_option):
    output_path = outputs_study.with_name("output.json")
    completed = run_with_closed_pipe([command, outputs_study, file_option, output_path])
    assert completed.returncode == 141
    assert b"Error" not in completed.stderr
    assert json.loads(output_path.read_text())


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["audit", "missing.toml", "--fail-above", "2"]])
def test_closed_pipe_on_both_streams_exits_with_141(arguments):
    assert run_with_closed_pipe(arguments, ("stdout", "stderr")).returncode == 141
