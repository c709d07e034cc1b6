"""The pytorch-ood adapter and the built-in OpenOOD variants, compared with direct calls to pytorch-ood."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pytorch_ood import detector as pytorch_ood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from oodscope import OodscopeError, open_study, score
from oodscope.detectors.distance.nnguide import NnGuide
from oodscope.detectors.external.pytorch_ood import INPUT_TYPES
from support.factories import append_to_study, make_blob_outputs, write_study

STD = [0.2, 0.25, 0.3]
NETWORK_SOURCE = """
from torch import nn

def build():
    stages = [nn.Sequential(nn.Conv2d(inputs, width, 3, 2, 1), nn.Softplus(5)) for inputs, width in ((3, 5), (5, 6))]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
"""
# Each builder takes the full network: `net[:3]` gives pooled maps, `net[:4]` features, and `net[4]` is the classifier.
DETECTOR_BUILDERS = {
    **{
        name: lambda net, name=name: getattr(pytorch_ood, name)(net)
        for name in (
            "EnergyBased",
            "Entropy",
            "GEN",
            "KLMatching",
            "MaxLogit",
            "MaxSoftmax",
            "OpenMax",
            "TemperatureScaling",
        )
    },
    **{
        name: lambda net, name=name: getattr(pytorch_ood, name)(net[:4])
        for name in ("GMM", "KNN", "Mahalanobis", "RMD")
    },
    **{
        name: lambda net, name=name: getattr(pytorch_ood, name)(net[:4], net[4])
        for name in ("fDBD", "LTS", "NCI", "NNGuide", "PNML", "SHE")
    },
    **{
        name: lambda net, name=name: getattr(pytorch_ood, name)(net[:3], net[3:])
        for name in ("ASH", "ReAct", "SCALE", "VRA")
    },
    "DICE": lambda net: pytorch_ood.DICE(net[:4], net[4].weight, net[4].bias, 0.9),
    "ViM": lambda net: pytorch_ood.ViM(net[:4], 3, net[4].weight, net[4].bias),
    "MCM": lambda net: pytorch_ood.MCM(net[:4], net[4].weight),
    "MultiMahalanobis": lambda net: pytorch_ood.MultiMahalanobis([net[0], net[1]]),
    "GradNorm": lambda net: pytorch_ood.GradNorm(net, lambda name: name.startswith("4.")),
    "GradUncertainty": lambda net: pytorch_ood.GradUncertainty(net, lambda name: name.startswith("4.")),
    "ODIN": lambda net: pytorch_ood.ODIN(net, norm_std=STD),
    "MahalanobisODIN": lambda net: pytorch_ood.MahalanobisODIN(net[:4], norm_std=STD),
}


@pytest.fixture(scope="module")
def adapter_study(tmp_path_factory):
    """Return the results of a study, its trained network, a training DataLoader and the normalised pool images."""
    directory = tmp_path_factory.mktemp("adapter")
    rng = np.random.default_rng(0)
    (directory / "adapted_network.py").write_text(NETWORK_SOURCE)
    namespace = runpy.run_path(str(directory / "adapted_network.py"))
    inputs = {}
    labels = np.arange(150) % 3
    for name, count in (("train", 150), ("id", 21), ("novel", 21)):
        tints = rng.random((count, 3)) * 80 + 60 * np.eye(3)[labels[:count]] * (name != "novel")
        images = (rng.random((count, 8, 8, 3)) * 110 + tints[:, None, None]).astype(np.uint8)
        np.savez(directory / name, images=images, labels=labels[:count])
        inputs[name] = torch.tensor((images / 255 - 0.5) / STD).float().permute(0, 3, 1, 2).contiguous()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = namespace["build"]()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs["train"]), torch.tensor(labels)).backward()
        optimizer.step()
    torch.save(network.state_dict(), directory / "weights.pt")
    model = (
        '[models.m]\nbackbone = "adapted_network:build"\nweights = "weights.pt"\nimage_size = 8\nlayers = ["0", "1"]\n'
        f"mean = [0.5, 0.5, 0.5]\nstd = {STD}\n[detectors]\nuse = {[f'pytorch-ood:{name}' for name in INPUT_TYPES]}"
    )
    study = write_study(directory, 'train = "train.npz"\nid = "id.npz"\nood.novel = "novel.npz"', model)
    loader = DataLoader(TensorDataset(inputs["train"], torch.tensor(labels)), 50)
    return open_study(study), network.eval(), loader, torch.cat([inputs["id"], inputs["novel"]])


@pytest.mark.parametrize("name", sorted(INPUT_TYPES))
def test_adapter_matches_direct_pytorch_ood_call(adapter_study, name):
    results, network, loader, images = adapter_study
    expected = DETECTOR_BUILDERS[name](network).fit(loader)(images).detach().numpy()
    actual = results.pool().scores(f"pytorch-ood:{name}")
    assert len(np.unique(expected)) > 10
    assert_allclose(actual, expected, atol=0.02 * expected.std())


def test_adapter_parameters_are_settable_and_tunable_but_labels_cannot_name_code(adapter_study, outputs_study):
    results, network, loader, images = adapter_study
    expected = pytorch_ood.KNN(network[:4], k=3).fit(loader)(images)
    assert_allclose(results.pool().scores("pytorch-ood:KNN(k=3)"), expected, atol=1e-4)
    for label in ("pytorch-ood:ASH(detector=os.system)", "pytorch-ood:KNN(encoder=x)", "pytorch-ood:os.system"):
        with pytest.raises(OodscopeError, match=r"no parameter|Unknown detector"):
            results.pool().scores(label)
    with pytest.raises(OodscopeError, match="Unknown detector"):
        open_study(outputs_study).pool().scores("pytorch-ood:SHE")
    with pytest.raises(OodscopeError, match="cannot hold"):
        results.save_guard(outputs_study.with_name("guard"), detector="pytorch-ood:SHE")
    tuning_toml = '[data.tune]\nid = "incoming.npz"\nood = "far.npz"\n[detectors]\n'
    append_to_study(outputs_study, tuning_toml + 'use = [{ name = "pytorch-ood:dice", tune = { p = [0.1, 0.9] } }]')
    trials = open_study(outputs_study).record()["runs"][0]["detectors"]["pytorch-ood:DICE(tuned)"]["trials"]
    assert trials[0]["auroc"] != trials[1]["auroc"]


@pytest.mark.parametrize(("name", "message"), [("Gram", "cut into stages"), ("torch", "Unknown"), ("SHEE", '"she"')])
def test_unsupported_detector_name_reports_cause(name, message):
    with pytest.raises(OodscopeError, match=message):
        score(f"pytorch-ood:{name}", *make_blob_outputs()[:2])


@pytest.mark.parametrize(
    ("name", "parameters", "pytorch_ood_name", "pytorch_ood_parameters"),
    [
        ("ash", {"variant": "b", "kept": 0.2}, "ASH", {"variant": "ash-b", "percentile": 0.8}),
        ("ash", {"variant": "p", "kept": 0.2}, "ASH", {"variant": "ash-p", "percentile": 0.8}),
        ("gen", {"gamma": 2, "top": 3}, "GEN", {"gamma": 2, "M": 3}),
        ("vim", {"dim": 4}, "ViM", {"d": 4}),
    ],
)
def test_variant_matches_pytorch_ood(name, parameters, pytorch_ood_name, pytorch_ood_parameters):
    train, _, ood_outputs = make_blob_outputs(class_sizes=[40] * 6, feature_dim=20)
    expected = score(f"pytorch-ood:{pytorch_ood_name}", train, ood_outputs, **pytorch_ood_parameters)
    assert_allclose(score(name, train, ood_outputs, **parameters), expected, rtol=2e-3, atol=1e-4)


def test_nnguide_bank_samples_every_class():
    train, _, ood_outputs = make_blob_outputs(class_sizes=[300] * 3)
    rows = NnGuide(share=0.01).sample_bank_indices(900)
    assert np.bincount(train.labels[rows]).min() > 50
    bank = train.select_rows(rows)
    assert_allclose(score("nnguide", train, ood_outputs, share=0.01), score("nnguide", bank, ood_outputs), rtol=1e-5)


def test_uncentred_fdbd_normalizes_by_distance_to_origin():
    train, _, ood_outputs = make_blob_outputs(class_sizes=[300] * 3)
    distances_to_mean = np.linalg.norm(ood_outputs.features - train.features.mean(axis=0), axis=1)
    distances_to_origin = np.linalg.norm(ood_outputs.features, axis=1)
    expected = score("fdbd", train, ood_outputs) * distances_to_mean / distances_to_origin
    assert_allclose(score("fdbd", train, ood_outputs, centred=False), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["GMM", "Mahalanobis", "RMD", "SHE"])
def test_labels_with_gaps_are_scored_like_consecutive_labels(name):
    train, _, ood_outputs = make_blob_outputs(class_sizes=[40] * 6, feature_dim=20)
    kept_classes = [1, 3, 4]
    subset = train.select_rows(np.flatnonzero(np.isin(train.labels, kept_classes)))
    subset = replace(subset, head_weight=train.head_weight, head_bias=train.head_bias)
    head = nn.Linear(20, 3)
    weight, bias = (torch.tensor(values[kept_classes]) for values in (train.head_weight, train.head_bias))
    head.load_state_dict({"weight": weight, "bias": bias})
    arguments = (None, head) if name == "SHE" else (None,)
    targets = torch.tensor(np.searchsorted(kept_classes, subset.labels))
    library_detector = getattr(pytorch_ood, name)(*arguments).fit_features(torch.tensor(subset.features), targets)
    expected = library_detector.predict_features(torch.tensor(ood_outputs.features)).detach()
    assert_allclose(score(f"pytorch-ood:{name}", subset, ood_outputs), expected, rtol=1e-4)
