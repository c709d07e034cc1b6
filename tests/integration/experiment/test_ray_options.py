"""`run --ray` without a cluster: connection errors and task resources."""

import socket
import sys

import pytest

from oodscope.experiment.ray_cluster import _allocate_task_resources

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for this Python")


def test_unreachable_cluster_is_reported(cli, outputs_study):
    # A socket that is bound but not listening reserves the port, and accepts no connection.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        port = bound_socket.getsockname()[1]
        process = cli("run", outputs_study, "--ray", f"127.0.0.1:{port}")
    assert process.returncode == 2
    assert "Cannot reach a Ray cluster" in process.stderr


def test_tasks_reserve_at_most_four_cpus_without_gpus():
    assert _allocate_task_resources([{}, {"CPU": 16}, {"CPU": 6}]) == ({"num_cpus": 4}, 5)


def test_tasks_reserve_one_gpu_each():
    assert _allocate_task_resources([{"CPU": 4}, {"CPU": 32, "GPU": 4}]) == ({"num_gpus": 1, "num_cpus": 8}, 4)
