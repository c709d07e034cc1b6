"""Compare a guard's latency per image with one forward pass of its backbone, and its flags with those of `audit`.

The study's first model must have a timm backbone, and its first audit set must be a directory. The baseline is timm's
own network in the guard's precision, on a prepared tensor. The measurements alternate, and each time is a median.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import timm
import torch
from PIL import Image

from benchmarks.support.command_line import create_parser
from oodscope import Results, load_guard, open_study
from oodscope.deploy import Guard

MAX_DECODED_IMAGES = 200
# Latencies are reported for this many checks at the start and at the end, to reveal any slowdown or memory growth.
WINDOW_SIZE = 300


def measure_seconds(function: Callable[[Any], Any], argument: Any) -> float:
    """Return the wall time of `function(argument)`."""
    start_time = time.perf_counter()
    function(argument)
    return time.perf_counter() - start_time


def print_latencies(guard: Guard, backbone: str, paths: list[Path], check_count: int) -> None:
    """Run `check_count` checks on the images at `paths`, and print the latencies in the first and last window."""
    images = [Image.open(path).convert("RGB") for path in paths[:MAX_DECODED_IMAGES]]
    image_size = guard.network.get_encoder().resize.size
    precision = guard.network.precision
    size_options: dict[str, Any] = {"img_size": image_size} if "vit" in backbone else {}
    network = timm.create_model(backbone.removeprefix("timm:"), num_classes=0, **size_options).eval()
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    input_tensor = torch.rand(1, 3, height, width)

    def run_forward_pass(tensor: torch.Tensor) -> None:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            network(tensor)

    seconds = []
    memory_gb = []
    for check_index in range(check_count):
        image_index = check_index % len(images)
        path_seconds = network_seconds = np.nan
        if check_index < WINDOW_SIZE or check_index >= check_count - WINDOW_SIZE:
            path_seconds = measure_seconds(guard.check, paths[image_index])
            network_seconds = measure_seconds(run_forward_pass, input_tensor)
        image_seconds = measure_seconds(guard.check, images[image_index])
        seconds.append([image_seconds, path_seconds, network_seconds])
        memory_gb.append(psutil.Process().memory_info().rss / 1e9)

    print(f"{precision}, images of {images[0].size} pixels")
    for window_name, window in (("first", slice(WINDOW_SIZE)), ("last", slice(-WINDOW_SIZE, None))):
        image_ms, path_ms, network_ms = 1000 * np.median(seconds[window], axis=0)
        print(
            f"The {window_name} {WINDOW_SIZE} checks: forward pass {network_ms:.1f} ms, "
            f"decoded image {image_ms:.1f} ms ({image_ms / network_ms:.2f}×), "
            f"path {path_ms:.1f} ms ({path_ms / network_ms:.2f}×); {memory_gb[window][-1]:.2f} GB"
        )


def print_flag_agreement(guard: Guard, results: Results, set_name: str, paths: list[Path]) -> None:
    """Print how many of the guard's flags on `paths` differ from the audit of the set `set_name`."""
    ranking = results.flag(sets=[set_name], detector=guard.detector.label).ranking
    expected = ranking.sort_values("row")["flagged"].to_numpy()
    loaders: dict[str, Callable[[Path], Any]] = {"paths": Path, "decoded images": lambda path: Image.open(path).copy()}
    for input_type, load_input in loaders.items():
        actual = np.array([guard.check(load_input(path))["flagged"].item() for path in paths])
        mismatch_count = (actual != expected).sum()
        print(
            f"As {input_type}: {mismatch_count} of {len(paths):,} differ from the audit, which flags {expected.sum()}"
        )


def main() -> None:
    """Save and load the study's guard, and measure it on the first audit set."""
    parser = create_parser(__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--checks", type=int, default=10_000)
    options = parser.parse_args()
    results = open_study(options.study)
    audit_set = results.sets[results.list_pool_names("audit")[0]]
    paths = [audit_set.source.files[row] for row in audit_set.source_rows]
    with tempfile.TemporaryDirectory() as temporary_directory:
        guard_directory = Path(temporary_directory, "guard")
        results.save_guard(guard_directory)
        guard = load_guard(guard_directory)

    print(f"{len(results.sets['train']):,} training images")
    print_latencies(guard, results.model_run().spec.backbone, paths, options.checks)
    print_flag_agreement(guard, results, audit_set.name, paths)


if __name__ == "__main__":
    main()
