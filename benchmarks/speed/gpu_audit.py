"""Time a whole `oodscope audit` process on a GPU from an empty cache, against a bfloat16 `DataLoader` loop.

The photos are distinct JPEG mosaics of a sample of real photos. Half are the training set, and half are audited.
The baseline runs the same backbone at the same image size, and flags by a k-nearest-neighbour distance on the GPU.
"""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.support.command_line import create_parser
from benchmarks.support.processes import measure_python

# With this first argument, the script runs only the baseline. Imports are local, so that it does not load oodscope.
BASELINE_FLAG = "--baseline"
TILE_SIDE_PIXELS = 180
PHOTOS_PER_TASK = 250
BASELINE_BATCH_SIZE = 128


def write_mosaics(class_directories: list[Path], output_directory: Path, size: tuple[int, int], indices: range) -> None:
    """Write the photos with `indices`. Each is tiled with random crops, so it has a real photo's detail per pixel."""
    rng = np.random.default_rng(indices.start)
    class_directory = class_directories[rng.integers(len(class_directories))]
    samples = [Image.open(path).convert("RGB") for path in sorted(class_directory.iterdir())]
    for index in indices:
        photo = Image.new("RGB", size)
        for position in product(range(0, size[0], TILE_SIDE_PIXELS), range(0, size[1], TILE_SIDE_PIXELS)):
            sample = samples[rng.integers(len(samples))]
            left, top = (int(rng.integers(max(1, side - TILE_SIDE_PIXELS))) for side in sample.size)
            photo.paste(sample.crop((left, top, left + TILE_SIDE_PIXELS, top + TILE_SIDE_PIXELS)), position)
        path = output_directory / ("train", "audit")[index % 2] / class_directory.name / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo.save(path, quality=90)


def write_photos(sample_directory: Path, output_directory: Path, count: int, size: tuple[int, int]) -> None:
    """Write `count` photos to the subdirectories `train` and `audit` of `output_directory`."""
    write = partial(write_mosaics, sorted(sample_directory.glob("*/")), output_directory, size)
    tasks = [range(start, min(start + PHOTOS_PER_TASK, count)) for start in range(0, count, PHOTOS_PER_TASK)]
    with ProcessPoolExecutor() as executor:
        list(executor.map(write, tasks))


def read_batch(transform: Any, paths: list[Path]) -> Any:
    """Return the transformed images at `paths` as one tensor."""
    import torch

    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def run_baseline(photo_directory: Path, backbone: str, image_size: int, worker_count: int) -> None:
    """Print the audited photos that are further from the training photos than 95% of those that are held out."""
    import timm
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = timm.create_model(backbone, pretrained=True, num_classes=0, img_size=image_size).eval().to(device)
    data_config = timm.data.resolve_model_data_config(network) | {"input_size": image_size}
    train_paths = sorted(photo_directory.glob("train/*/*"))
    audit_paths = sorted(photo_directory.glob("audit/*/*"))
    dataset: Any = train_paths + audit_paths
    loader = torch.utils.data.DataLoader(
        dataset,
        BASELINE_BATCH_SIZE,
        num_workers=worker_count,
        collate_fn=partial(read_batch, timm.data.create_transform(**data_config)),
        pin_memory=device == "cuda",
    )
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        features = torch.cat([network(batch.to(device, non_blocking=True)) for batch in loader])
    train_features, audit_features = torch.nn.functional.normalize(features.float()).tensor_split([len(train_paths)])
    is_held_out = torch.arange(len(train_paths)) % 5 == 0

    def compute_scores(queries: torch.Tensor) -> torch.Tensor:
        return 1 - (queries @ train_features[~is_held_out].T).topk(10).values.mean(dim=1)

    threshold = compute_scores(train_features[is_held_out]).quantile(0.95)
    for index in (compute_scores(audit_features) > threshold).nonzero().flatten().tolist():
        print(audit_paths[index])


def main() -> None:
    """Print the time and speed-up of both implementations in each round."""
    from oodscope.models.spec import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE

    parser = create_parser(__doc__)
    parser.add_argument("sample_directory", type=Path, help="real photos, with one subdirectory per class")
    parser.add_argument("photo_directory", type=Path, help="where the photos are written, unless it exists")
    parser.add_argument("--count", type=int, default=40_000)
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--workers", type=int, default=16, help="the baseline's DataLoader workers")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    photo_directory = options.photo_directory.resolve()
    if not photo_directory.exists():
        write_photos(options.sample_directory, photo_directory, options.count, tuple(options.size))
    train_path = json.dumps(str(photo_directory / "train"))
    audit_path = json.dumps(str(photo_directory / "audit"))
    backbone = DEFAULT_BACKBONE.removeprefix("timm:")
    baseline_arguments = [BASELINE_FLAG, photo_directory, backbone, str(DEFAULT_IMAGE_SIZE), str(options.workers)]

    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            (directory / "study.toml").write_text(f"[data]\ntrain = {train_path}\naudit.incoming = {audit_path}")
            baseline = measure_python("-m", "benchmarks.speed.gpu_audit", *baseline_arguments, cwd=directory)
            audit = measure_python("-m", "oodscope", "audit", "study.toml", cwd=directory)
        speedup = baseline.seconds / audit.seconds
        print(f"DataLoader loop: {baseline.seconds:.1f} s; oodscope: {audit.seconds:.1f} s; {speedup:.2f}×", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == [BASELINE_FLAG]:
        run_baseline(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    else:
        main()
