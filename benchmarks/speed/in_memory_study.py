"""Compare `create_study` with pytorch-ood, from a ResNet-18 and three loaders of 32 px images to five AUROCs.

Both sides get the same model and loaders, whose datasets are in memory and apply ToTensor and Normalize. The script
prints both times, each detector's two AUROCs, and the forward passes of a second study with one more detector.

pytorch-ood inverts covariance matrices in float32, and `rmd` is a small difference between two large distances. The
script therefore also prints the AUROC of pytorch-ood's RMD in float64, which is not timed.
"""

import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pytorch_ood.detector import KNN, RMD, EnergyBased, Mahalanobis, MaxSoftmax
from pytorch_ood.utils import extract_features
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

import oodscope
from benchmarks.support.command_line import create_parser
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source
from oodscope.runtime.device import get_device

IMAGE_SIZE = 32
CLASS_COUNT = 10
BATCH_SIZE = 128
TRAINING_STEP_COUNT = 20
NEIGHBOR_COUNT = 50
DETECTORS = ["msp", "energy", f"knn-plus(k={NEIGHBOR_COUNT})", "mahalanobis", "rmd"]
TRANSFORM = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))])

type Loaders = list[DataLoader[Any]]


class ArrayDataset(Dataset[Any]):
    """Images in a uint8 array, read as torchvision's CIFAR-10 reads them."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.pixels = pixels
        self.labels = labels.tolist()
        self.transform = TRANSFORM

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def make_synthetic_dataset(count: int, pattern_seed: int, noise_seed: int) -> ArrayDataset:
    """Return `count` smooth random images, each with a faint pattern of its class."""
    patterns = np.random.default_rng(pattern_seed).normal(size=(CLASS_COUNT, 3, 8, 8))
    labels = np.arange(count) % CLASS_COUNT
    coarse_images = 0.5 * patterns[labels] + np.random.default_rng(noise_seed).normal(size=(count, 3, 8, 8))
    images = nn.functional.interpolate(torch.tensor(coarse_images).float(), IMAGE_SIZE, mode="bicubic")
    return ArrayDataset((128 + 50 * images).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().numpy(), labels)


def read_dataset(path: str, count: int, cache_directory: Path) -> ArrayDataset:
    """Return at most `count` images of the set at `path`."""
    spec = SetSpec(path=path, limit=count)
    images = ImageSet(path, "train", open_source(spec, Path.cwd(), CacheStore(cache_directory)), spec)
    pixels = np.array([images.load_image(index).resize((IMAGE_SIZE, IMAGE_SIZE)) for index in range(len(images))])
    return ArrayDataset(pixels, np.unique(images.labels, return_inverse=True)[1])


def train_model(dataset: ArrayDataset) -> nn.Module:
    """Return a ResNet-18 after a few steps on `dataset`, so that its scores are not ties."""
    torch.manual_seed(0)
    model: nn.Module = models.resnet18(num_classes=max(dataset.labels) + 1).to(get_device())
    optimizer = torch.optim.Adam(model.parameters())
    for _, (images, labels) in zip(range(TRAINING_STEP_COUNT), DataLoader(dataset, 32, shuffle=True), strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(get_device())), labels.to(get_device())).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def run_pytorch_ood(model: nn.Module, loaders: Loaders) -> list[float]:
    """Return the AUROC of each of pytorch-ood's counterparts of `DETECTORS`."""
    train_loader, id_loader, ood_loader = loaders
    encoder: Any = copy.deepcopy(model)
    encoder.fc = nn.Identity()
    detectors = [
        MaxSoftmax(model),
        EnergyBased(model),
        KNN(encoder, NEIGHBOR_COUNT),
        Mahalanobis(encoder),
        RMD(encoder),
    ]
    aurocs = []
    for detector in detectors:
        detector.to(get_device())
        if detector.requires_fit:
            detector.fit(train_loader)
        id_scores, ood_scores = (
            torch.cat([detector(images.to(get_device())).cpu() for images, _ in loader])
            for loader in (id_loader, ood_loader)
        )
        is_ood = [False] * len(id_scores) + [True] * len(ood_scores)
        aurocs.append(float(roc_auc_score(is_ood, torch.cat([id_scores, ood_scores]))))
    return aurocs


@torch.no_grad()
def compute_float64_rmd_auroc(model: nn.Module, loaders: Loaders) -> float:
    """Return the AUROC of pytorch-ood's RMD, with the features converted to float64."""
    encoder: Any = copy.deepcopy(model)
    encoder.fc = nn.Identity()
    (train_features, labels), (id_features, _), (ood_features, _) = (
        extract_features(loader, encoder, str(get_device())) for loader in loaders
    )
    torch.set_default_dtype(torch.float64)
    detector = RMD(None).fit_features(train_features.double(), labels)
    scores = detector.predict_features(torch.cat([id_features, ood_features]).double())
    torch.set_default_dtype(torch.float32)
    return float(roc_auc_score([False] * len(id_features) + [True] * len(ood_features), scores))


def run_oodscope(model: nn.Module, loaders: Loaders, detectors: list[str]) -> list[float]:
    """Return the AUROC of each of `detectors`."""
    train_loader, id_loader, ood_loader = loaders
    results = oodscope.create_study(train_loader, id_loader, ood_loader, model=model, detectors=detectors)
    aurocs = results.table().set_index("detector")["auroc"]
    return [float(aurocs[detector.label]) for detector in results.study.detectors]


def measure_run(name: str, run: Callable[[], list[float]]) -> tuple[float, list[float]]:
    """Print the wall and CPU time of `run`, and return the wall time and its result."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    aurocs = run()
    seconds = time.perf_counter() - start_time
    print(f"{name}: {seconds:.1f} s ({time.process_time() - start_cpu_time:.1f} CPU s)", flush=True)
    return seconds, aurocs


def main() -> None:
    """Run both sides once, and then oodscope again with one more detector."""
    parser = create_parser(__doc__)
    parser.add_argument("--train", type=int, default=50_000, help="the number of training images")
    parser.add_argument("--test", type=int, default=10_000, help="the number of ID images, and of OOD images")
    parser.add_argument("--sets", nargs=3, metavar=("TRAIN", "ID", "OOD"), help="paths, in place of synthetic images")
    options = parser.parse_args()
    counts = options.train, options.test, options.test
    if options.sets:
        with tempfile.TemporaryDirectory() as directory:
            datasets = [read_dataset(*pair, Path(directory)) for pair in zip(options.sets, counts, strict=True)]
    else:
        datasets = list(map(make_synthetic_dataset, counts, (0, 0, 1), (2, 3, 4), strict=True))
    loaders = [DataLoader(dataset, BATCH_SIZE, shuffle=dataset is datasets[0]) for dataset in datasets]
    model = train_model(datasets[0])
    batch_sizes: list[int] = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))

    print(f"Images: {', '.join(f'{len(dataset):,}' for dataset in datasets)}. Device: {get_device()}.")
    own_seconds, own_aurocs = measure_run("oodscope", lambda: run_oodscope(model, loaders, DETECTORS))
    first_image_count = sum(batch_sizes)
    measure_run("oodscope, one more detector", lambda: run_oodscope(model, loaders, [*DETECTORS, "vim"]))
    print(f"Images in forward passes: {first_image_count:,}, then {sum(batch_sizes) - first_image_count:,}")
    peer_seconds, peer_aurocs = measure_run("pytorch-ood", lambda: run_pytorch_ood(model, loaders))
    print(f"Time ratio: {own_seconds / peer_seconds:.2f}")
    for name, own_auroc, peer_auroc in zip(DETECTORS, own_aurocs, peer_aurocs, strict=True):
        print(f"{name}: AUROC {own_auroc:.5f}, pytorch-ood {peer_auroc:.5f}, difference {own_auroc - peer_auroc:+.1e}")
    rmd_difference = own_aurocs[DETECTORS.index("rmd")] - compute_float64_rmd_auroc(model, loaders)
    print(f"rmd: difference from pytorch-ood in float64 {rmd_difference:+.1e}")


if __name__ == "__main__":
    main()
