"""Extract the demo's sample from Fashion-MNIST's four IDX files: python cut_demo_sample.py DIRECTORY fashion.npz."""

import sys
from pathlib import Path

import numpy as np

from oodscope.data.readers.array_files import read_idx

CLASSES = [
    "T-shirt",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
OOD_LABELS = [CLASSES.index("Dress"), CLASSES.index("Sandal")]
# For each array: the source split, whether it has the OOD classes or the ID classes, and the range of those images.
SUBSETS = {
    "train": ("train", False, slice(4096)),
    "id": ("t10k", False, slice(1400)),
    "incoming": ("t10k", False, slice(1400, 1700)),
    "unseen": ("t10k", True, slice(600)),
    "strangers": ("t10k", True, slice(600, 606)),
}

input_directory = Path(sys.argv[1])
output_path = Path(sys.argv[2])
arrays = {"classes": np.array(CLASSES)}
for name, (split, is_ood, image_range) in SUBSETS.items():
    labels = read_idx(input_directory / f"{split}-labels-idx1-ubyte.gz")
    images = read_idx(input_directory / f"{split}-images-idx3-ubyte.gz")
    rows = np.flatnonzero(np.isin(labels, OOD_LABELS) == is_ood)[image_range]
    arrays[name] = images[rows]
    arrays[f"{name}_labels"] = labels[rows]
np.savez_compressed(output_path, **arrays)
