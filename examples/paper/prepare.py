"""Write the example's datasets and train its three checkpoints, in this file's directory. Nothing is downloaded.

The images are scikit-learn's handwritten digits, of which 0 to 5 are ID, and patches of its two sample photographs.
"""

from pathlib import Path

import numpy as np
import torch
from network import build
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits, load_sample_images

EXAMPLE_DIRECTORY = Path(__file__).parent
ID_CLASS_COUNT = 6
FAR_OOD_COUNT = 200
SEED_COUNT = 3
EPOCH_COUNT = 8
BATCH_SIZE = 50

Images = NDArray[np.floating]  # Shape (n_images, 8, 8), with values in [0, 1].
Labels = NDArray[np.integer]


def sample_photo_patches(rng: np.random.Generator) -> Images:
    """Return random 64 × 64 patches of the two 427 × 640 photographs, in greyscale and subsampled to 8 × 8."""
    photos = [photo.mean(axis=2) / 255 for photo in load_sample_images().images]
    corners = rng.integers(0, [427 - 64, 640 - 64], (FAR_OOD_COUNT, 2))
    patches = []
    for index, (top, left) in enumerate(corners):
        patches.append(photos[index % 2][top : top + 64 : 8, left : left + 64 : 8])
    return np.array(patches)


def write_sets(output_directory: Path) -> tuple[Images, Labels]:
    """Write one `.npz` file per set to `output_directory`, and return the training images and labels."""
    rng = np.random.default_rng(0)
    digits = load_digits()
    # The noise causes some classification errors, which the detectors can then be tested on.
    digit_images = rng.normal(digits.images / 16, 0.2).clip(0, 1)
    digit_labels = digits.target
    id_rows = rng.permutation(np.flatnonzero(digit_labels < ID_CLASS_COUNT))
    train_rows, validation_rows, test_rows, blurred_rows = np.split(id_rows, [600, 700, 950])
    sets = {
        "train": (digit_images[train_rows], digit_labels[train_rows]),
        "validation": (digit_images[validation_rows], digit_labels[validation_rows]),
        "test": (digit_images[test_rows], digit_labels[test_rows]),
        "blurred": (gaussian_filter(digit_images[blurred_rows], (0, 0.6, 0.6)), digit_labels[blurred_rows]),
        "digits": (digit_images, digit_labels),
        "photos": (sample_photo_patches(rng), np.zeros(FAR_OOD_COUNT, int)),
        "noise": (rng.random((FAR_OOD_COUNT, 8, 8)), np.zeros(FAR_OOD_COUNT, int)),
    }
    output_directory.mkdir(exist_ok=True)
    for set_name, (images, labels) in sets.items():
        np.savez(output_directory / set_name, images=np.rint(255 * images).astype(np.uint8), labels=labels)
    return sets["train"]


def train_checkpoint(images: Images, labels: Labels, seed: int, checkpoint_path: Path) -> None:
    """Train the example's network on `images` with cross-entropy, and save its state dict to `checkpoint_path`."""
    torch.manual_seed(seed)
    network = build()
    inputs = torch.tensor(images).float()[:, None].expand(-1, 3, -1, -1)
    targets = torch.tensor(labels)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    for _ in range(EPOCH_COUNT):
        for batch_indices in torch.randperm(len(inputs)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(inputs[batch_indices]), targets[batch_indices])
            loss.backward()
            optimizer.step()
    checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), checkpoint_path)


if __name__ == "__main__":
    train_images, train_labels = write_sets(EXAMPLE_DIRECTORY / "datasets")
    for seed in range(SEED_COUNT):
        train_checkpoint(train_images, train_labels, seed, EXAMPLE_DIRECTORY / f"checkpoints/s{seed}/best.pth")
