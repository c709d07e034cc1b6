"""The names of the saved weights hold a hash of this text. Do not edit it."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh()) for _ in "ab"))

    def forward_head(self, activations):
        return activations.mean(dim=(2, 3))

    def forward(self, images):
        return self.forward_head(self.blocks(self.stem(images)))


def build():
    """Its weights are whole numbers over 256, which are the same on every machine."""
    network = Network()
    for number, values in enumerate(network.parameters()):
        steps = (torch.arange(values.numel()) + 7 * number + 3) ** 3 % 251 - 125
        values.data = steps.reshape(values.shape) / 256 + (values.data == 1).all()
    return network
