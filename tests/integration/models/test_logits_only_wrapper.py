"""A user's module whose output is logits, and which exposes no features."""

import pytest

from oodscope import OodscopeError, open_study
from support.factories import write_image_study

WRAPPER_TEMPLATE = """
import torch

class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(192, {output_dimension})

    def forward(self, images):
        return self.linear(images.flatten(1)) / 2
"""
MODEL_TOML = '[models.m]\nbackbone = "wrapper:Wrapper"\nimage_size = 8\nmean = [0, 0, 0]\nstd = [1, 1, 1]\n'


@pytest.mark.parametrize("fit", ["none", "head"])
def test_output_with_one_value_per_class_is_rejected(tmp_path, fit):
    (tmp_path / "wrapper.py").write_text(WRAPPER_TEMPLATE.format(output_dimension=4))
    study_path = write_image_study(tmp_path, f'{MODEL_TOML}fit = "{fit}"', 2)
    for _ in ("cold cache", "warm cache"):
        with pytest.raises(OodscopeError, match=r"4 values per image for 4 classes.*features"):
            open_study(study_path)


def test_wider_output_is_used_as_features(tmp_path):
    (tmp_path / "wrapper.py").write_text(WRAPPER_TEMPLATE.format(output_dimension=9))
    results = open_study(write_image_study(tmp_path, MODEL_TOML, 2))
    assert results.model_run().get_outputs(results.sets["id"]).features.shape == (4, 9)
