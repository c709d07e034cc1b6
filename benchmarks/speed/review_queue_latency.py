"""Measure the latency from a verdict to the reordered review queue, in Python and through the Review page's routes.

The audit set has Gaussian classes, and 8% of its images are from classes that `train` lacks. Each measurement records
the correct verdict for the first image in the queue, and then requests the queue. "First ordering" is the latency in a
process that has the flags but has not ordered them yet. The routes also cluster the start of the queue by similarity.
"""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import uvicorn
from starlette.applications import Starlette

from benchmarks.support.command_line import create_parser
from oodscope import Results, open_study
from oodscope.review.summary import get_ranked_identities
from oodscope.runtime.lazy_array import Array
from oodscope_dashboard.server.auth import AccessTokens
from oodscope_dashboard.server.file_monitor import FileChangeMonitor
from oodscope_dashboard.server.review_routes import build_review_routes
from oodscope_dashboard.server.study_manager import StudyManager, StudySnapshot

VERDICT_COUNTS = (1, 100, 2000)
ID_CLASS_COUNT = 100
OOD_CLASS_COUNT = 20
OOD_PREVALENCE = 0.08
DETECTOR = "fused-pool"
SNAPSHOT_ID = 1
ACCESS_TOKENS = AccessTokens(is_shared=False)
STUDY_TEXT = f"""
[data]
train = "train.npz"
id = "id.npz"
audit.incoming = "incoming.npz"

[detectors]
use = ["{DETECTOR}"]
"""

# Records the correct verdict for a rank, unless the rank is None, and returns the ranks in the queue's order.
ReviewStep = Callable[[int | None], Array | list[int]]


@dataclass(frozen=True)
class Timing:
    """The wall time and CPU time of one review step."""

    wall_ms: float
    cpu_ms: float


class SimulatedReviewer:
    """A reviewer who knows the correct verdict for each rank of the audit."""

    def __init__(self, study_path: Path, is_ood: Array) -> None:
        self.results = open_study(study_path, study_path.with_name("cache"))
        audit = self.results.flag(detector=DETECTOR)
        self.image_ids = get_ranked_identities(audit).to_numpy()
        self.correct_verdicts = np.where(is_ood[audit.ranking["row"]], "ood", "id")

    def reset_verdicts(self, verdict_count: int) -> None:
        """Replace the stored verdicts with the correct verdicts for the first `verdict_count` ranks."""
        self.results.verdicts.path.unlink(missing_ok=True)
        for verdict in ("ood", "id"):
            has_verdict = self.correct_verdicts[:verdict_count] == verdict
            self.results.verdicts.record(self.image_ids[:verdict_count][has_verdict], verdict)

    def review_in_python(self, rank: int | None) -> Array:
        """Record the verdict for `rank`, if any, and return the queue's ranks, through the Python API."""
        if rank is not None:
            self.results.verdicts.record([self.image_ids[rank]], self.correct_verdicts[rank])
        return self.results.queue(detector=DETECTOR).index.to_numpy()

    def review_over_http(self, base_url: str, include_unflagged: bool, rank: int | None) -> list[int]:
        """Record the verdict for `rank`, if any, and return the queue's first ranks, through the routes."""
        if rank is not None:
            verdict = self.correct_verdicts[rank]
            post_json(
                f"{base_url}/oodscope/verdicts",
                image_ids=[self.image_ids[rank]],
                verdict=verdict,
                note="",
                seen_verdicts={},
            )
        model = next(iter(self.results.models))
        response = post_json(
            f"{base_url}/oodscope/queue",
            flag_settings={"snapshot_id": SNAPSHOT_ID, "model": model, "seed": 0, "detector": DETECTOR, "rule": {}},
            verdicts=[""],
            sets=[],
            classes=[],
            unflagged=include_unflagged,
            grouped=True,
        )
        return [tile["rank"] for group in response["groups"] for tile in group["tiles"]]


def post_json(url: str, **body: Any) -> Any:
    """Post `body` to `url` as the dashboard's owner, and return the decoded response."""
    headers = {"Cookie": f"{ACCESS_TOKENS.cookie_name}={ACCESS_TOKENS.owner_token}"}
    request = Request(url, json.dumps(body).encode(), headers)
    with urlopen(request) as response:
        return json.load(response)


def write_study(directory: Path, image_count: int, feature_dim: int) -> tuple[Path, Array]:
    """Write the study to `directory`. Return its path, and a mask of the audit set's OOD rows."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 0.3, (ID_CLASS_COUNT + OOD_CLASS_COUNT, feature_dim)).astype(np.float32)
    is_ood = rng.random(image_count) < OOD_PREVALENCE
    rows = np.arange(image_count)
    labels_by_set = {
        "train": rng.integers(ID_CLASS_COUNT, size=5000),
        "id": rng.integers(ID_CLASS_COUNT, size=2000),
        "incoming": np.where(is_ood, ID_CLASS_COUNT + rows % OOD_CLASS_COUNT, rows % ID_CLASS_COUNT),
    }
    for set_name, labels in labels_by_set.items():
        noise = rng.standard_normal((len(labels), feature_dim), np.float32)
        np.savez(directory / set_name, features=centers[labels] + noise)
    study_path = directory / "study.toml"
    study_path.write_text(STUDY_TEXT)
    return study_path, is_ood


def serve_review_routes(results: Results) -> str:
    """Serve only the review routes, since a whole dashboard would first run UMAP. Return the base URL."""
    study_manager = StudyManager(results.cache_directory)
    study_manager.current_snapshot = StudySnapshot(SNAPSHOT_ID, results, FileChangeMonitor(results))
    app = Starlette(routes=build_review_routes(study_manager, ACCESS_TOKENS))
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def time_step(run_step: ReviewStep, rank: int | None) -> Timing:
    """Time `run_step(rank)`."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    run_step(rank)
    return Timing(1000 * (time.perf_counter() - wall_start), 1000 * (time.process_time() - cpu_start))


def time_reordering(reviewer: SimulatedReviewer, run_step: ReviewStep, repeat_count: int) -> list[list[Timing]]:
    """Return `repeat_count` timings of the step that reaches each of `VERDICT_COUNTS`."""
    timings_by_count = []
    for verdict_count in VERDICT_COUNTS:
        timings = []
        for _ in range(repeat_count):
            reviewer.reset_verdicts(verdict_count - 1)
            first_rank = run_step(None)[0]
            timings.append(time_step(run_step, first_rank))
        timings_by_count.append(timings)
    return timings_by_count


def time_first_ordering(study_path: Path, is_ood: Array, verdict_count: int) -> Timing:
    """Time the first ordering of the queue in a newly opened study that has `verdict_count` verdicts."""
    reviewer = SimulatedReviewer(study_path, is_ood)
    reviewer.reset_verdicts(verdict_count)
    return time_step(reviewer.review_in_python, None)


def print_row(title: str, timings_by_count: list[list[Timing]]) -> None:
    """Print a Markdown table row with one cell per verdict count."""
    cells = []
    for timings in timings_by_count:
        wall_ms = [timing.wall_ms for timing in timings]
        cpu_ms = [timing.cpu_ms for timing in timings]
        cells.append(f"{np.median(wall_ms):.0f} ({max(wall_ms):.0f}; {np.median(cpu_ms):.0f})")
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Print the latency table."""
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=100_000, help="the size of the audit set")
    parser.add_argument("--width", type=int, default=384, help="the feature dimension")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        study_path, is_ood = write_study(Path(temporary_directory), options.images, options.width)
        reviewer = SimulatedReviewer(study_path, is_ood)
        print(f"{options.images:,} images with {options.width} features.")
        print("Milliseconds: median wall time (maximum wall time; median CPU time).\n")
        print(f"| Verdicts | {' | '.join(f'{count:,}' for count in VERDICT_COUNTS)} |")
        print("|---|" + "---|" * len(VERDICT_COUNTS))
        print_row("Python", time_reordering(reviewer, reviewer.review_in_python, options.repeats))
        print_row("First ordering", [[time_first_ordering(study_path, is_ood, count)] for count in VERDICT_COUNTS])

        base_url = serve_review_routes(reviewer.results)
        for title, include_unflagged in (("Routes", False), ("Routes, with unflagged images", True)):
            run_step = partial(reviewer.review_over_http, base_url, include_unflagged)
            print_row(title, time_reordering(reviewer, run_step, options.repeats))


if __name__ == "__main__":
    main()
