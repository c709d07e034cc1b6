"""Measure the time and peak memory of each command on large synthetic studies.

Each job's study and cache stay in DIRECTORY/JOB, so that `page_latency` can be run on them.
"""

import shutil
from pathlib import Path

from benchmarks.support.command_line import create_parser
from benchmarks.support.processes import measure_python
from benchmarks.support.synthetic_data import write_blobs

# The dimension of the subspace that holds most of the features' variance.
FEATURE_RANK = 48
# The arguments of `write_blobs` for each job.
JOB_SIZES = {
    "usual": {"train": 50_000, "queries": 20_000, "width": 512},
    "tenfold": {"train": 500_000, "queries": 200_000, "width": 512},
    "imagenet": {"train": 1_280_000, "queries": 100_000, "width": 768, "classes": 1000},
    "half-imagenet": {"train": 640_000, "queries": 50_000, "width": 768, "classes": 1000},
    "million": {"train": 50_000, "queries": 1_000_000, "width": 768},
}
# Python's arguments for each step. The steps run in this order, and share one cache.
STEPS = {
    "table, empty cache": ["-m", "oodscope", "table", "default.toml"],
    "UMAP projection": ["-c", "import oodscope; oodscope.open_study('default.toml').pool().coordinates"],
    "run, remaining work": ["-m", "oodscope", "run", "default.toml"],
    "table": ["-m", "oodscope", "table", "default.toml"],
    "export": ["-m", "oodscope", "export", "default.toml", "scores.parquet"],
    "audit": ["-m", "oodscope", "audit", "default.toml", "--format", "csv", "ood.npz"],
    "report": ["-m", "oodscope", "report", "default.toml", "report.html"],
    "cache": ["-m", "oodscope", "cache", "default.toml", "--prune"],
}


def measure_job(job_name: str, directory: Path) -> None:
    """Write the job's study to `directory` if it is missing, empty its cache, and print each step's cost."""
    if not (directory / "default.toml").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_blobs(directory, **JOB_SIZES[job_name], rank=FEATURE_RANK)
    shutil.rmtree(directory / "cache", ignore_errors=True)
    for step_name, arguments in STEPS.items():
        measurement = measure_python(*arguments, cwd=directory)
        print(f"{job_name}, {step_name}: {measurement.seconds:.1f} s, {measurement.peak_memory_gb:.2f} GB", flush=True)


def main() -> None:
    """Run the jobs named on the command line."""
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOB_SIZES), help=", ".join(JOB_SIZES))
    options = parser.parse_args()
    for job_name in options.jobs:
        measure_job(job_name, options.directory.resolve() / job_name)


if __name__ == "__main__":
    main()
