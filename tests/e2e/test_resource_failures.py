"""Real processes that run concurrently, cannot write, or have a memory limit."""

import gzip
import os
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from oodscope import open_study
from support.factories import SMALL_MODEL_TOML, append_to_study, write_image_study
from support.processes import fork_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, limits and permissions")


def run_oodscope(*arguments, command_prefix=(), **options):
    command = [*command_prefix, sys.executable, "-m", "oodscope", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_concurrent_exports_equal_a_single_run(trained_study, tmp_path):
    study = write_image_study(tmp_path, SMALL_MODEL_TOML)
    files = [tmp_path / f"{name}.parquet" for name in "ab"]
    processes = [
        fork_python(["-m", "oodscope", "export", study, file], tmp_path, file.with_suffix(".log")) for file in files
    ]
    assert [process.wait() for process in processes] == [0, 0]
    for file in files:
        pd.testing.assert_frame_equal(pd.read_parquet(file), open_study(trained_study).scores())


def test_read_only_cache_is_readable_and_write_error_names_the_cause(outputs_study, cli):
    expected = cli("table", outputs_study).stdout
    subprocess.run(["chmod", "-R", "a-w", outputs_study.parent / "cache"], check=True)
    drop_root_privileges = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert run_oodscope("table", outputs_study, command_prefix=drop_root_privileges).stdout == expected
    process = run_oodscope("table", outputs_study, "--intervals", command_prefix=drop_root_privileges)
    assert process.returncode == 2
    assert "Cannot write" in process.stderr
    assert "Permission denied" in process.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", ["audit", "table"])
def test_output_to_full_disk_gives_one_error_message(cli, outputs_study, command, unbuffered):
    assert len(cli(command, outputs_study, "--format", "csv").stdout) > 1000
    with outputs_study.with_name("out.csv").open("wb") as file:
        process = subprocess.run(
            ["prlimit", "--fsize=1000", sys.executable, "-B", "-m", "oodscope", command, outputs_study, "--format=csv"],
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert process.returncode == 2
    summary_line_count = 2 if command == "audit" else 0
    assert process.stderr.splitlines()[summary_line_count:] == [
        "Error: Cannot write the output: File too large. What was written is incomplete."
    ]


def build_npz_writer_with_declared_size(size):
    def write_input(directory):
        with zipfile.ZipFile(directory / "far.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("features.npy", bytes(1000))
            archive.filelist[0].file_size = size

    return write_input


def build_idx_writer(image_count):
    def write_input(directory):
        (directory / "x-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, image_count, 1000, 1000)))
        (directory / "study.toml").write_text(f'[data]\ntrain = "x-idx3-ubyte.gz"\n{remaining_toml}')

    remaining_toml = 'id = "x-idx3-ubyte.gz"\n[models.m]\noutputs = "{set}.npz"'
    return write_input


def write_oversized_image(directory):
    (directory / "far").mkdir()
    Image.new("1", (12_000, 12_000)).save(directory / "far/scan.png")
    (directory / "study.toml").write_text('[data]\ntrain = "far"\nid = "far"\n[models.m]\noutputs = "{set}.npz"')


def write_oversized_k(directory):
    np.savez(directory / "far.npz", features=np.random.default_rng(0).normal(size=(60_000, 12)))
    append_to_study(directory / "study.toml", '[detectors]\nuse = [{ name = "knn-distance", k = 10000 }]')
    shutil.copy(directory / "far.npz", directory / "train.npz")


@pytest.mark.parametrize(
    ("write_input", "message"),
    [
        (build_npz_writer_with_declared_size(17 * 2**30), "above the limit of 16 GiB"),
        (build_npz_writer_with_declared_size(3 * 10**9), "needs 3.0 GB of memory"),
        (build_idx_writer(20_000), "above the limit of 16 GiB"),
        (build_idx_writer(3000), "needs 3.0 GB of memory"),
        (write_oversized_image, "larger than the limit of 100 megapixels"),
        (lambda directory: np.savez(directory / "far.npz", features=np.ones((2, 16_385))), "above the limit of 16384"),
        (write_oversized_k, "10,000 neighbours of 60,000 images needs 4.8 GB of memory"),
    ],
)
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(outputs_study, write_input, message):
    write_input(outputs_study.parent)
    resource_limits = ["prlimit", f"--as={5 * 2**29}", "--cpu=15", "taskset", "-c", str(min(os.sched_getaffinity(0)))]
    process = run_oodscope("table", outputs_study, command_prefix=resource_limits)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr
