"""Checkpoints as training scripts save them."""

import argparse
import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from oodscope import OodscopeError
from oodscope.models.backbones.factory import build_backbone
from oodscope.models.backbones.weights import load_weights, read_weights
from oodscope.models.spec import ModelSpec

IDENTITY_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}


class AttributeDict(dict):
    """The type in which Lightning stores hyperparameters."""


def build_network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def wrap_module(name, model, **other_entries):
    return nn.ModuleDict({name: model, **other_entries})


def build_lightning_checkpoint(model):
    return {
        "state_dict": wrap_module("model", model, criterion=nn.CrossEntropyLoss(torch.ones(2))).state_dict(),
        "hyper_parameters": AttributeDict(rate=0.1, data=Path("pets"), loss=nn.MSELoss()),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.9)}},
    }


def build_timm_checkpoint(model):
    other_entries = {
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(0.9),
        "state_dict_ema": build_network().state_dict(),
    }
    return {"epoch": 3, "state_dict": model.state_dict(), **other_entries}


CHECKPOINT_BUILDERS = {
    "Lightning": build_lightning_checkpoint,
    "timm": build_timm_checkpoint,
    "net": lambda model: {"net": nn.DataParallel(model).state_dict(), "acc": np.float32(93), "epoch": 9},
    "arbitrary key": lambda model: {
        "best": wrap_module("resnet", wrap_module("_orig_mod", model)).state_dict(),
        "epoch": 1,
    },
    "histories": lambda model: {
        "model": model.state_dict(),
        "random": np.random.default_rng(0),
        "losses": collections.defaultdict(list, train=[np.ones(2)]),
        "recent": collections.deque([1, 2]),
    },
}


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(list(actual.state_dict().values()), list(expected.state_dict().values()))


@pytest.mark.parametrize("layout", CHECKPOINT_BUILDERS)
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: wrap_module("model", model)], ids=["bare", "wrapped"]
)
def test_load_weights_supports_checkpoint_layout_and_keeps_safe_globals(tmp_path, layout, wrap):
    trained = build_network()
    path = tmp_path / "w.ckpt"
    torch.save(CHECKPOINT_BUILDERS[layout](trained), path)
    safe_globals = set(torch.serialization.get_safe_globals())
    model = wrap(build_network())
    load_weights(model, read_weights(path), path)
    assert_equal_weights(model, trained)
    assert set(torch.serialization.get_safe_globals()) == safe_globals


def test_build_backbone_takes_classifier_from_lightning_checkpoint(tmp_path):
    trained = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    torch.save(build_lightning_checkpoint(trained), tmp_path / "w.ckpt")
    spec = ModelSpec(
        backbone="torchvision:shufflenet_v2_x0_5", weights="w.ckpt", image_size=32, **IDENTITY_NORMALIZATION
    )
    assert_equal_weights(build_backbone(spec, tmp_path).classifier, trained.fc)


class FileCreatingPayload:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_read_weights_executes_no_pickled_code(tmp_path):
    state = {"net": build_network().state_dict(), "payload": FileCreatingPayload(tmp_path / "ran")}
    torch.save(state, tmp_path / "w.pt")
    assert read_weights(tmp_path / "w.pt").keys() == build_network().state_dict().keys()
    assert not (tmp_path / "ran").exists()


def write_truncated_checkpoint(path):
    torch.save(build_network().state_dict(), path)
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize(
    ("write_file", "cause"),
    [
        (write_truncated_checkpoint, "truncated or corrupt"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.write_text("<html>"), "not written by torch.save"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "written by pickle"),
        (lambda path: torch.save(build_network().state_dict(), path, pickle_protocol=4), "pickle_protocol above 2"),
        (lambda path: torch.save(build_network(), path), "a pickled torch.nn.modules.container.Sequential"),
        (lambda path: torch.save({"model": build_network()}, path), "a pickled torch.nn.modules.container.Sequential"),
        (
            lambda path: torch.save({name: build_network().state_dict() for name in "GD"}, path),
            "several networks: G, D",
        ),
        (lambda path: torch.save({"epoch": 1}, path), "no state_dict"),
        (
            lambda path: torch.save(build_network().state_dict(), path, _use_new_zipfile_serialization=False),
            "torch before 1.6",
        ),
    ],
)
def test_read_weights_reports_cause_for_invalid_file(tmp_path, write_file, cause):
    write_file(tmp_path / "w.pt")
    with pytest.raises(OodscopeError, match=cause):
        read_weights(tmp_path / "w.pt")
