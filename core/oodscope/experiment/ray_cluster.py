"""Embedding and training on a Ray cluster whose nodes mount the study, its images and the cache at the same paths."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from oodscope.experiment.plan import Plan
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.workspace import Workspace
from oodscope.models.spec import LAST_LAYER
from oodscope.runtime.errors import InvalidInputError, ResourceError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import ProgressCallback, open_progress_bar, track_progress

IMAGES_PER_TASK = 256
MAX_TASKS_PER_SHARD = 128
# Beyond this many CPUs for one task, running more tasks is faster than giving each more CPUs.
MAX_CPUS_PER_TASK = 4
CONNECTION_TIMEOUT_SECONDS = 10


def precompute_on_cluster(address: str, workspace: Workspace) -> None:
    """Cache every network model's outputs, using the cluster at `address`. Tasks of a dead worker are retried."""
    if workspace.study.path is None:
        raise InvalidInputError("A Ray worker opens the study from its file, but this study is from create_study.")
    runs = [run for run in workspace.list_runs() if run.has_network]
    # A model's seeds share one frozen backbone, unless each seed has its own checkpoint and so its own model.
    seed_by_model = {run.model: run.seed for run in runs}
    with _connect_to_cluster(address) as ray:
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        task_resources, concurrent_task_count = _allocate_task_resources(node_resources)
        # max_calls=0 keeps a GPU worker, and the model that it has loaded, alive between tasks.
        remote_task = ray.remote(**task_resources, max_retries=10, max_calls=0)(_run_task)
        submit_task = partial(
            remote_task.remote, workspace.study.path, workspace.store.root, _compute_study_fingerprint(workspace)
        )

        def embed_on_cluster(
            model_name: str, seed: int, set_name: str, indices: Array, advance: ProgressCallback
        ) -> dict[str, Array]:
            blocks = split_into_blocks(len(indices), IMAGES_PER_TASK)
            tasks = [submit_task(_embed_images, model_name, seed, set_name, indices[block]) for block in blocks]
            block_layers = []
            for task in tasks:
                layers = ray.get(task)
                block_layers.append(layers)
                advance(len(layers[LAST_LAYER]))
            return {name: np.concatenate([layers[name] for layers in block_layers]) for name in block_layers[0]}

        shard_size = IMAGES_PER_TASK * min(4 * concurrent_task_count, MAX_TASKS_PER_SHARD)
        for model, seed in seed_by_model.items():
            assert isinstance(model, NetworkModel)
            if model.spec.strategy.trains_on_pixels:
                continue
            for set_name, image_set in workspace.input_sets.items():
                model.get_embeddings(image_set, partial(embed_on_cluster, model.name, seed, set_name), shard_size)
        Plan(workspace.build_set_jobs()).run()
        training_tasks = [submit_task(_prepare_run, run.name, run.seed) for run in runs]
        for task in track_progress(training_tasks, "Training on the cluster", "seeds"):
            ray.get(task)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`, and translate its errors into ResourceError."""
    try:
        import ray
    except ImportError as error:
        raise ResourceError('--ray needs Ray. With Python 3.14, install the extra: pip install ".[ray]"') from error
    try:
        if address != "auto":
            # Ray would retry an unreachable address for many minutes.
            url = urlsplit(address if "//" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=CONNECTION_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises its own types for authentication and version errors.
        raise ResourceError(
            f'Cannot reach a Ray cluster at "{address}": {error}. Give HOST:PORT, or "auto".'
        ) from error
    try:
        yield ray
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise ResourceError(f"A task on the cluster failed, and finished work is kept: {cause}") from error
    finally:
        ray.shutdown()


def _allocate_task_resources(node_resources: list[dict[str, float]]) -> tuple[dict[str, int], int]:
    """Return the resources that one task reserves, and how many tasks can run at once: one per GPU, if any."""
    gpu_nodes = [node for node in node_resources if node.get("GPU")]
    if gpu_nodes:
        cpus_per_gpu = min(node.get("CPU", 0) // node["GPU"] for node in gpu_nodes)
        gpu_count = sum(node["GPU"] for node in gpu_nodes)
        return {"num_gpus": 1, "num_cpus": int(cpus_per_gpu)}, int(gpu_count)
    cpu_counts = [int(node["CPU"]) for node in node_resources if node.get("CPU")] or [1]
    cpus_per_task = min(MAX_CPUS_PER_TASK, *cpu_counts)
    return {"num_cpus": cpus_per_task}, sum(cpu_count // cpus_per_task for cpu_count in cpu_counts)


def _compute_study_fingerprint(workspace: Workspace) -> list[str]:
    """Return values that differ between two machines that see different images or model settings."""
    set_hashes = [image_set.key.hash for image_set in workspace.input_sets.values()]
    return [*set_hashes, repr(workspace.study.models)]


_open_cached_workspace = cache(Workspace)


def _run_task(
    study_path: Path,
    cache_directory: Path,
    expected_fingerprint: list[str],
    function: Callable[..., Any],
    *arguments: Any,
) -> Any:
    """Call `function(workspace, *arguments)` on a worker, after checking that it sees the driver's study."""
    if not (study_path.is_file() and cache_directory.is_dir()):
        raise ResourceError(
            f"A worker cannot see {study_path} and {cache_directory}. Mount them at the same paths on every node."
        )
    workspace = _open_cached_workspace(study_path, cache_directory)
    if _compute_study_fingerprint(workspace) != expected_fingerprint:
        raise ResourceError(f"A worker sees another {study_path.name}, or other images, than this machine does.")
    return function(workspace, *arguments)


def _embed_images(workspace: Workspace, model_name: str, seed: int, set_name: str, indices: Array) -> dict[str, Array]:
    model = workspace.get_model(model_name).get_seed_model(seed)
    assert isinstance(model, NetworkModel)
    with open_progress_bar("Embedding", len(indices)) as advance:
        return model.embed(workspace.input_sets[set_name], indices, advance)


def _prepare_run(workspace: Workspace, model_name: str, seed: int) -> None:
    workspace.prepare_run(model_name, seed)
