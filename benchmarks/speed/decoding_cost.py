"""Measure the CPU time that one photo costs before it reaches the network, which bounds the speed of a fast GPU.

It needs no GPU. The photos are those of `benchmarks.speed.gpu_audit`.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm

from benchmarks.speed.gpu_audit import read_batch, write_mosaics
from benchmarks.support.command_line import create_parser
from oodscope.data.decoding.images import open_image
from oodscope.data.decoding.resize import Resize
from oodscope.data.parallel_decoding import ImageOpener
from oodscope.data.scan import scan_block
from oodscope.data.source import compute_file_digest
from oodscope.models.spec import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE

ROUND_COUNT = 3


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    """Return the least CPU time that `work` takes in `ROUND_COUNT` calls."""
    seconds = []
    for _ in range(ROUND_COUNT):
        start_time = time.process_time()
        work()
        seconds.append(time.process_time() - start_time)
    return min(seconds)


def print_costs(paths: list[Path]) -> None:
    """Print the CPU time of each step for one of `paths`."""
    pretrained_config = timm.get_pretrained_cfg(DEFAULT_BACKBONE.removeprefix("timm:"))
    assert pretrained_config is not None
    data_config = timm.data.resolve_data_config(pretrained_cfg=pretrained_config.to_dict())
    transform = timm.data.create_transform(**data_config | {"input_size": DEFAULT_IMAGE_SIZE})
    openers: list[ImageOpener] = [partial(open_image, path) for path in paths]
    resize = Resize(DEFAULT_IMAGE_SIZE, None, "bicubic")
    work_by_name: dict[str, Callable[[], object]] = {
        "timm's transform": partial(read_batch, transform, paths),
        "oodscope, hash": lambda: [compute_file_digest(path) for path in paths],
        "oodscope, scan": partial(scan_block, (), None, 0, None, openers),
        "oodscope, scan and network input": partial(scan_block, (), None, 0, resize, openers),
    }
    for name, work in work_by_name.items():
        print(f"  {name}: {1000 * measure_cpu_seconds(work) / len(paths):.1f} ms")


def main() -> None:
    """Print the costs for photos of several sizes."""
    parser = create_parser(__doc__)
    parser.add_argument("sample_directory", type=Path, help="real photos, with one subdirectory per class")
    parser.add_argument("--count", type=int, default=16, help="photos of each size")
    options = parser.parse_args()
    class_directories = sorted(options.sample_directory.glob("*/"))
    for width, height in [(500, 375), (1600, 1200), (4000, 3000)]:
        with tempfile.TemporaryDirectory() as directory:
            write_mosaics(class_directories, Path(directory), (width, height), range(options.count))
            print(f"{width} × {height} pixels:")
            print_costs(sorted(Path(directory).rglob("*.jpg")))


if __name__ == "__main__":
    main()
