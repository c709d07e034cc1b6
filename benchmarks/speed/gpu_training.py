"""Time a contrastive ResNet-50 training step on a GPU, against plain loops with torchvision's augmentation.

Each side trains the network of examples/typicality/cifar100.toml on two views of 256 images of 32 px per step. The
first epoch is a warm-up, and the later epochs are timed.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

from benchmarks.support.command_line import create_parser
from benchmarks.support.contrastive_views import collate_two_views
from oodscope import analysis, open_study
from oodscope.models.training.losses import compute_supcon_loss
from oodscope.runtime.device import get_device

CLASS_COUNT = 100
STUDY_TEMPLATE = """
[data]
train = "train.npz"
id = "id.npz"

[models.contrastive]
backbone = "torchvision:resnet50"
small_stem = true
image_size = 32
fit = "scratch"
loss = "supcon"
epochs = {epoch_count}
batch_size = {batch_size}
optimizer = "sgd"
learning_rate = 0.03
weight_decay = 1e-4
augment = {{ crop = 0.2, flip = 0.5, jitter = [0.4, 0.4, 0.4, 0.1], greyscale = 0.2, blur = 0.5 }}
"""


def time_oodscope_epochs(images: np.ndarray, labels: np.ndarray, batch_size: int, epoch_count: int) -> list[float]:
    """Return the seconds that each epoch of a study takes."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        np.savez(directory / "train.npz", images=images, labels=labels)
        np.savez(directory / "id.npz", images=255 - images[:batch_size], labels=labels[:batch_size])
        (directory / "study.toml").write_text(STUDY_TEMPLATE.format(epoch_count=epoch_count, batch_size=batch_size))
        results = open_study(directory / "study.toml", directory / "cache")
        training_job, *_ = results.models["contrastive"].build_jobs(0, results.sets["train"])
        training_job.run()
        return analysis.training_curves(results)["seconds"].tolist()


def build_loader(images: np.ndarray, labels: np.ndarray, batch_size: int, worker_count: int) -> Any:
    """Return a `DataLoader` whose `worker_count` processes augment `images` with torchvision."""
    dataset: Any = list(zip(map(Image.fromarray, images), labels.tolist(), strict=True))
    return torch.utils.data.DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=worker_count,
        collate_fn=collate_two_views,
        pin_memory=get_device().type == "cuda",
        persistent_workers=worker_count > 0,
    )


def time_baseline_epochs(loader: Any, epoch_count: int, use_bfloat16: bool) -> list[float]:
    """Return the seconds that each epoch of a plain loop takes. `use_bfloat16` also selects channels-last tensors."""
    device = get_device()
    memory_format = torch.channels_last if use_bfloat16 else torch.contiguous_format
    network = torchvision.models.resnet50()
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    network.fc = nn.Sequential(nn.Linear(2048, 1024), nn.GELU(), nn.Linear(1024, 128))
    network.to(device, memory_format=memory_format)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    epoch_seconds = []
    for _ in range(epoch_count):
        start_time = time.perf_counter()
        for views, labels in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                features = network(views.to(device, non_blocking=True, memory_format=memory_format))
            unit_features = nn.functional.normalize(features.float())
            loss = compute_supcon_loss(unit_features, labels.to(device, non_blocking=True), temperature=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        epoch_seconds.append(time.perf_counter() - start_time)
    return epoch_seconds


def main() -> None:
    """Print the time of a step on each side, and oodscope's speed-up."""
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=195, help="steps per epoch; the default is CIFAR-100's")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=16, help="the baselines' DataLoader workers")
    options = parser.parse_args()
    image_count = options.steps * options.batch_size
    images = np.random.default_rng(0).integers(0, 256, (image_count, 32, 32, 3), np.uint8)
    labels = np.arange(image_count) % CLASS_COUNT

    loader = build_loader(images, labels, options.batch_size, options.workers)
    seconds_by_side = {
        "oodscope": time_oodscope_epochs(images, labels, options.batch_size, options.epochs),
        "plain loop, float32": time_baseline_epochs(loader, options.epochs, use_bfloat16=False),
        "plain loop, bfloat16 and channels-last": time_baseline_epochs(loader, options.epochs, use_bfloat16=True),
    }
    step_ms = {side: 1000 * np.median(seconds[1:]) / options.steps for side, seconds in seconds_by_side.items()}
    for side, seconds in seconds_by_side.items():
        ratio = step_ms[side] / step_ms["oodscope"]
        print(f"{side}: {step_ms[side]:.1f} ms a step, {ratio:.2f}× oodscope's time; first epoch {seconds[0]:.1f} s")


if __name__ == "__main__":
    main()
