"""Helpers that save a network's weights for a study, and read the study's outputs and weights."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from oodscope import open_study
from support.factories import write_image_study

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def inputs_of(image_set, size):
    """Return `image_set` as a normalized tensor, shape (n_images, 3, size, size)."""
    pixels = np.array([image_set.load_image(index).resize((size, size)) for index in range(len(image_set))])
    normalized = (torch.tensor(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return normalized.permute(0, 3, 1, 2).contiguous()


def outputs_of(directory, backbone, network, size, extra=""):
    """Return the outputs of the `id` set under the weights of `network`, and that set as an input tensor."""
    save_file(network.state_dict(), directory / "w.safetensors")
    model = f"backbone = '{backbone}'\nweights = 'w.safetensors'\nimage_size = {size}\nmean = {MEAN}\nstd = {STD}\n"
    results = open_study(write_image_study(directory, f"[models.m]\n{model}{extra}", 2))
    id_set = results.sets["id"]
    return results.model_run().get_outputs(id_set), inputs_of(id_set, size)


def assert_close(actual, expected):
    assert_allclose(actual, expected.detach(), atol=1e-3 * float(expected.detach().abs().max()))


PREPROCESSING = "image_size = 32\nmean = [0.5, 0.4, 0.3]\nstd = [0.2, 0.3, 0.4]\nprecision = 'float32'\n"


def weights_of(study):
    """Return the state dict in the only weights file of `study`."""
    (path,) = study.with_suffix(".saved").glob("weights/*.safetensors")
    return load_file(path)


def own_weights(directory, network):
    """Save the weights of `network`, and return the TOML lines of a model that loads them."""
    save_file(network.state_dict(), directory / "own.safetensors")
    return f"weights = 'own.safetensors'\n{PREPROCESSING}"
