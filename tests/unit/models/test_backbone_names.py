"""Names and files that people give as a `backbone` or as `weights`, and corrupt downloads."""

import re
import sys
from zipfile import ZipFile

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from oodscope import OodscopeError
from oodscope.models.backbones.factory import build_backbone
from oodscope.models.backbones.weights import read_weights
from oodscope.models.spec import ModelSpec
from support.dataset_files import put

TRUNCATED_SAFETENSORS = save({"weight": torch.zeros(100)})[:-10]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet50", "timm:resnet50"),
        ("timm/resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("runs/checkpoint-500", "hf:runs/checkpoint-500"),
        ("C:\\runs\\final", "hf:C:\\runs\\final"),
        ("export/model.ONNX", "onnx:export/model.ONNX"),
        ("open_clip:ViT-B-32/openai", "open_clip:ViT-B-32/openai"),
    ],
)
def test_library_is_inferred_from_name(name, expected):
    assert ModelSpec(backbone=name).backbone == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "runs/best.pt"}, "is a weights file.*`weights`.*Ultralytics"),
        ({"backbone": "model.pt2"}, "torch.export program.*torch.onnx.export"),
        ({"backbone": "model.keras"}, "Keras model"),
        ({"backbone": "hf:checkpoint"}, 'write "hf:./checkpoint"'),
        ({"backbone": "hf:a/b", "weights": "best.pt"}, '"weights" does not apply'),
    ],
)
def test_invalid_backbone_is_described(settings, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec(**settings)


@pytest.mark.parametrize("file_name", ["model.pt2", "renamed.pt"])
def test_exported_program_as_weights_is_described(tmp_path, file_name):
    with ZipFile(tmp_path / file_name, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    with pytest.raises(OodscopeError, match=r"torch\.export program.*torch\.onnx\.export"):
        read_weights(tmp_path / file_name)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(OodscopeError, match=r'pip install ".\[onnx\]"'):
        build_backbone(ModelSpec(backbone="model.onnx"), tmp_path)


@pytest.mark.parametrize(
    ("backbone", "repository_name"), [("resnet18.a1_in1k", "timm--resnet18.a1_in1k"), ("hf:a/b", "a--b")]
)
def test_corrupt_file_in_hub_cache_is_named(tmp_path, monkeypatch, backbone, repository_name):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / f"models--{repository_name}"
    put(repository / "refs/main", b"0123")
    put(repository / "blobs/4567", TRUNCATED_SAFETENSORS)
    put(repository / "snapshots/0123/config.json", b"{}")
    put(repository / "snapshots/0123/preprocessor_config.json", b"{}")
    (repository / "snapshots/0123/model.safetensors").symlink_to("../../blobs/4567")
    with pytest.raises(OodscopeError, match=re.escape(f"corrupt. Delete {repository / 'blobs/4567'} and")):
        build_backbone(ModelSpec(backbone=backbone), tmp_path)


def test_corrupt_file_in_torchvision_cache_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub/checkpoints/squeezenet1_1-b8a52dc0.pth"
    put(path, b"")
    with pytest.raises(OodscopeError, match=re.escape(f"corrupt. Delete {path} and")):
        build_backbone(ModelSpec(backbone="torchvision:squeezenet1_1"), tmp_path)
