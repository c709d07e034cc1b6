"""The network of the example study."""

from torch import nn


def build() -> nn.Module:
    """Return an untrained three-stage CNN that classifies RGB images into six classes."""

    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    stages = stage(3, 16, 1), stage(16, 32, 2), stage(32, 64, 2)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 6))
