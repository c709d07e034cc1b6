"""The contrastive recipe's augmentation with torchvision, for the baselines' `DataLoader`."""

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

_augment = transforms.Compose(
    [
        transforms.RandomResizedCrop(32, (0.2, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([transforms.GaussianBlur(3)]),
        transforms.ToTensor(),
    ]
)


def collate_two_views(batch: list[tuple[Image.Image, int]]) -> tuple[Tensor, Tensor]:
    """Return two augmented views of each image in `batch`, and their labels."""
    images, labels = zip(*batch * 2, strict=True)
    return torch.stack([_augment(image) for image in images]), torch.tensor(labels)
