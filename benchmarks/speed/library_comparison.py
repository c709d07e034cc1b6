"""Compare oodscope's speed with other libraries. Implementations alternate, each in a new process on the same input.

For each implementation, print the median time of the workload and of the whole process, the median speed-ups over the
fastest baseline of the same round, and the peak memory. The workload's time excludes the imports that an implementation
can make in advance.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.speed import implementations
from benchmarks.support.command_line import create_parser
from benchmarks.support.processes import measure_python
from benchmarks.support.synthetic_data import write_blobs, write_images, write_study_outputs

BASELINE_PREFIX = "baseline: "
NEIGHBOR_DETECTORS = (
    "knn-distance",
    "knn-plus",
    "knn-distpred",
    "knn-prediction",
    "nnguide",
    "typicality",
    "typicality-mean",
)
EMBEDDING_BACKBONES = {"resnet": "resnet50.a1_in1k", "dino": "vit_small_patch14_dinov2.lvd142m"}
TRAINING_BACKBONES = {"small-cnn": "oodscope:small-cnn", "resnet18": "timm:resnet18"}

# Maps the name of each implementation of a job to the function that prepares its workload.
Job = dict[str, Callable[[], implementations.Workload]]


def build_jobs() -> dict[str, Job]:
    """Return all jobs by name."""
    jobs: dict[str, Job] = {}
    jobs["detectors"] = {
        "three": partial(implementations.prepare_oodscope_table, "three"),
        "twelve": partial(implementations.prepare_oodscope_table, "twelve"),
        BASELINE_PREFIX + "pytorch-ood": implementations.prepare_pytorch_ood_scoring,
    }
    jobs["search"] = {
        "oodscope": partial(implementations.prepare_oodscope_search, preload_torch=False),
        "oodscope, torch loaded": partial(implementations.prepare_oodscope_search, preload_torch=True),
        "matrix products only": implementations.prepare_matrix_products,
        BASELINE_PREFIX + "faiss": implementations.prepare_faiss_search,
        BASELINE_PREFIX + "scikit-learn": implementations.prepare_sklearn_search,
    }
    for name in NEIGHBOR_DETECTORS:
        jobs[f"sweep-{name}"] = {
            "every K": partial(implementations.prepare_neighbor_metrics, name, sweep_k=True),
            BASELINE_PREFIX + "one K": partial(implementations.prepare_neighbor_metrics, name, sweep_k=False),
        }
    for name, backbone in EMBEDDING_BACKBONES.items():
        jobs[f"embed-{name}"] = {
            "oodscope": partial(implementations.prepare_oodscope_embedding, backbone),
            "oodscope, float32": partial(implementations.prepare_oodscope_embedding, backbone, "float32"),
            BASELINE_PREFIX + "plain loop": partial(implementations.prepare_baseline_embedding, backbone),
        }
    for name, backbone in TRAINING_BACKBONES.items():
        jobs[f"train-{name}"] = {
            "oodscope": partial(implementations.prepare_oodscope_epoch, backbone),
            BASELINE_PREFIX + "plain loop": partial(implementations.prepare_baseline_epoch, backbone),
        }
    for name, empty_numba_cache in (("first", True), ("later", False)):
        prepare_projection = partial(implementations.prepare_projection, empty_numba_cache=empty_numba_cache)
        jobs[f"map-{name}"] = {
            "oodscope": partial(prepare_projection, use_oodscope=True),
            BASELINE_PREFIX + "umap-learn": partial(prepare_projection, use_oodscope=False),
        }
    jobs["start"] = {
        "table": partial(implementations.prepare_command, "-m", "oodscope", "table", "twelve.toml"),
        "--help": partial(implementations.prepare_command, "-m", "oodscope", "--help"),
        BASELINE_PREFIX + "import pandas": partial(implementations.prepare_command, "-c", "import pandas"),
    }
    return jobs


JOBS = build_jobs()


def run_implementation(job_name: str, implementation_name: str) -> None:
    """Run one workload in this process. Print its time, the time of its quality check, and the quality as JSON."""
    run_workload = JOBS[job_name][implementation_name]()
    start_time = time.perf_counter()
    result = run_workload()
    end_time = time.perf_counter()
    quality = result() if callable(result) else ""
    print(json.dumps([end_time - start_time, time.perf_counter() - end_time, quality]))


def compare_implementations(job_name: str, data_directory: Path, round_count: int) -> None:
    """Run each implementation of a job `round_count` times in `data_directory`, and print the medians."""
    names = list(JOBS[job_name])
    # The last axis has the time of the workload and the time of the whole process.
    seconds = np.empty((round_count, len(names), 2))
    memory_gb = np.empty((round_count, len(names)))
    qualities = {}
    scratch_link = data_directory / implementations.SCRATCH_DIRECTORY
    for round_index in range(round_count):
        for index, name in enumerate(names):
            with tempfile.TemporaryDirectory() as scratch_directory:
                scratch_link.symlink_to(scratch_directory)
                arguments = ["-m", "benchmarks.speed.library_comparison", f"--implementation={name}", job_name]
                measurement = measure_python(*arguments, cwd=data_directory)
                scratch_link.unlink()
            workload_seconds, quality_check_seconds, qualities[name] = json.loads(measurement.stdout)
            seconds[round_index, index] = workload_seconds, measurement.seconds - quality_check_seconds
            memory_gb[round_index, index] = measurement.peak_memory_gb

    is_baseline = [name.startswith(BASELINE_PREFIX) for name in names]
    speedups = seconds[:, is_baseline].min(axis=1, keepdims=True) / seconds
    for index, name in enumerate(names):
        workload_seconds, process_seconds = np.median(seconds[:, index], axis=0)
        workload_speedup, process_speedup = np.median(speedups[:, index], axis=0)
        print(
            f"{job_name}, {name}: {workload_seconds:.2f} s, {workload_speedup:.2f}× "
            f"(as a process {process_seconds:.1f} s, {process_speedup:.2f}×), "
            f"{np.median(memory_gb[:, index]):.2f} GB {qualities[name]}",
            flush=True,
        )


def main() -> None:
    """Write the input data, and run the jobs named on the command line."""
    parser = create_parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=[""], help=f"a prefix of any of: {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=3, help="the number of rounds")
    parser.add_argument("--width", type=int, default=512, help="the dimension of the synthetic features")
    parser.add_argument("--times", type=int, default=1, help="multiply the number of images, to saturate a GPU")
    parser.add_argument("--study", type=Path, help="use this study's features in place of synthetic ones")
    parser.add_argument("--model", help="the model of --study")
    parser.add_argument("--implementation", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.implementation:
        run_implementation(options.jobs[0], options.implementation)
        return

    print("BLAS kernel:", *(library["architecture"] for library in threadpool_info() if "architecture" in library))
    job_names = [name for name in JOBS if name.startswith(tuple(options.jobs))]
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory)
        if options.study:
            write_study_outputs(data_directory, options.study, options.model)
        else:
            write_blobs(data_directory, width=options.width)
        if any(name.startswith(("embed", "train")) for name in job_names):
            write_images(data_directory, options.times)
        for job_name in job_names:
            compare_implementations(job_name, data_directory, options.repeats)


if __name__ == "__main__":
    main()
