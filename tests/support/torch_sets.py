"""Small torch datasets and classifiers, for studies that are created from Python objects."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

from support.factories import draw_shape

MEAN = (0.5, 0.4, 0.3)
STD = (0.2, 0.25, 0.3)
TRANSFORM = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
IMAGE_SIZE = 24


class ShapeDataset(Dataset):
    """Images of the shapes in `shape_indices`, labelled by their index in that sequence, as in torchvision."""

    def __init__(self, shape_indices, count_per_shape, seed, transform=TRANSFORM):
        rng = np.random.default_rng(seed)
        self.labels = np.repeat(range(len(shape_indices)), count_per_shape).tolist()
        self.images = [draw_shape(shape_indices[label], rng).convert("RGB") for label in self.labels]
        self.classes = [f"shape {index}" for index in shape_indices]
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(image) if self.transform else image, self.labels[index]

    def write_files(self, directory):
        for index, (image, label) in enumerate(zip(self.images, self.labels, strict=True)):
            (directory / self.classes[label]).mkdir(parents=True, exist_ok=True)
            image.save(directory / self.classes[label] / f"{index:03}.png")
        return directory


def make_shape_sets(transform=TRANSFORM):
    """Return the `train`, `id` and `ood` arguments of a study of three ID shapes and one OOD shape."""
    return {
        "train": ShapeDataset((0, 1, 2), 16, 0, transform),
        "id": ShapeDataset((0, 1, 2), 8, 1, transform),
        "ood": {"novel": ShapeDataset((3,), 16, 2, transform)},
    }


class SmallClassifier(nn.Module):
    forward_count = 0

    def __init__(self, channel_count=3):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body = nn.Sequential(
                nn.Conv2d(channel_count, 8, 3, 2),
                nn.BatchNorm2d(8),
                nn.ReLU(),
                nn.Conv2d(8, 12, 3, 2),
                nn.Tanh(),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Dropout(0.5),
            )
            self.head = nn.Linear(12, 3)

    def forward(self, images):
        SmallClassifier.forward_count += 1
        return self.head(self.body(images))


@torch.no_grad()
def compute_logits(model, dataset):
    """Return the logits of `model` for each item of `dataset`, one at a time and in evaluation mode."""
    model.eval()
    return np.concatenate([model(dataset[index][0][None]).numpy() for index in range(len(dataset))])
