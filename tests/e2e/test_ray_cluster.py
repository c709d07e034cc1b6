"""`run --ray` on a cluster of this machine."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from oodscope import open_study
from support.factories import SMALL_MODEL_TOML, write_head_model, write_image_study
from support.servers import find_free_port

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Ray runs several nodes only on Linux"),
    pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for this Python"),
]
DETECTORS = '[detectors]\nuse = ["msp", "knn-combined"]'


@pytest.fixture
def cluster(tmp_path):
    """Start a head node without CPUs and two worker nodes with one CPU each, all on loopback."""
    # Without this file the head asks the clouds' metadata addresses where it runs, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    telemetry_settings = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    auth_settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment, port = os.environ | telemetry_settings | auth_settings, find_free_port()
    start_command = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--block",
        "--node-ip-address=127.0.0.1",
        "--num-gpus=0",
    ]
    start_command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
    worker_options = [f"--address=127.0.0.1:{port}", "--num-cpus=1"]
    nodes = []
    try:
        for options in (
            ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"],
            worker_options,
            worker_options,
        ):
            with (log := tmp_path / f"node-{len(nodes)}.log").open("w") as output:
                nodes.append(psutil.Popen([*start_command, *options], env=environment, stdout=output, stderr=output))
            while "Ray runtime started" not in log.read_text():
                assert nodes[-1].poll() is None, log.read_text()
                time.sleep(0.1)
        # The last setting keeps the driver on loopback too.
        yield f"127.0.0.1:{port}", nodes, environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    finally:
        for node in nodes:
            kill_process_tree(node)


def kill_process_tree(node):
    with suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_running_task(node):
    with suppress(psutil.NoSuchProcess):
        return any("ray::_run_task" in " ".join(process.cmdline()) for process in node.children(recursive=True))


def test_cluster_scores_equal_local_scores_after_worker_is_killed(cluster, tmp_path, operation_counts):
    address, nodes, environment = cluster
    studies = []
    for directory in (tmp_path / "local", tmp_path / "cluster"):
        directory.mkdir()
        studies.append(
            write_image_study(directory, write_head_model(directory, (0, 1, 2)) + SMALL_MODEL_TOML + DETECTORS)
        )
    local_study, cluster_study = studies
    command = [sys.executable, "-m", "oodscope"]
    # Rounding depends on the thread count, so the local run uses one thread, as each worker does.
    single_thread_environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, "export", local_study, tmp_path / "local.parquet"], env=single_thread_environment, check=True
    )

    driver = subprocess.Popen([*command, "run", cluster_study, "--ray", address], env=environment)
    while not (list(cluster_study.parent.glob("study.saved/weights/*.lock")) and is_running_task(nodes[1])):
        assert driver.poll() is None
        time.sleep(0.02)
    kill_process_tree(nodes[1])
    assert driver.wait(300) == 0
    scores = open_study(cluster_study).scores()
    assert not operation_counts
    pd.testing.assert_frame_equal(scores, pd.read_parquet(tmp_path / "local.parquet"), rtol=1e-4, atol=1e-6)
