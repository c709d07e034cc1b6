"""Time tuning and evaluation on precomputed features, against pytorch-ood over the same grids.

The set sizes are those of OpenOOD's CIFAR-100 benchmark with two OOD sets. Imports are not timed. oodscope starts with
an empty cache. pytorch-ood is refitted only where a parameter changes its fit.
"""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_ood import detector as baselines
from pytorch_ood.metrics import OODMetrics
from torch import Tensor, nn

from benchmarks.support.command_line import create_parser
from oodscope import open_study
from oodscope.detectors.distance.nnguide import NnGuide
from oodscope.detectors.presets import OPENOOD_PRESET

SET_SIZES = {"train": 50_000, "id": 9000, "near": 9000, "far": 9000, "tune-id": 1000, "tune-ood": 1000}
FEATURE_DIM = 512
CLASS_COUNT = 100
BATCH_SIZE = 1000
AUROC_TOLERANCE = 0.001
STUDY_TEXT = """
[data]
train = "train.npz"
id = "id.npz"
ood = { near = "near.npz", far = "far.npz" }
tune = { id = "tune-id.npz", ood = "tune-ood.npz" }

[detectors]
preset = "openood"
use = [
    "msp", "mds", "rmds", "ebo", "react", "mls", "klm", "knn", "ash", "gen", "nnguide", "scale",
    { name = "vim", tune = { dim = [128, 256] } },
    { name = "fdbd", tune = {} },  # pytorch-ood has only one variant of fDBD.
]
"""

# The AUROC for each (detector name, OOD set name).
AurocTable = dict[tuple[str, str], float]
SetTensors = dict[str, Tensor]


@dataclass(frozen=True)
class BaselineDetector:
    """A pytorch-ood detector and its search grid.

    Attributes:
        input_name: What the detector scores: "logits", "features" or "feature_maps".
        build: A function from one grid point's values to a fitted detector.
        grid: The grid points. By default, there is one point with no values.
    """

    input_name: str
    build: Callable[..., Any]
    grid: Sequence[tuple[Any, ...]] = ((),)


def write_study(directory: Path, size_fraction: float) -> Path:
    """Write non-negative features of overlapping classes and a study file to `directory`, and return its path."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 0.3, (2 * CLASS_COUNT, FEATURE_DIM)).astype(np.float32)
    weight = centers[:CLASS_COUNT] / 2
    bias = -weight.sum(axis=1)
    for set_name, size in SET_SIZES.items():
        first_label = CLASS_COUNT if set_name in ("near", "far", "tune-ood") else 0
        labels = first_label + rng.integers(CLASS_COUNT, size=round(size_fraction * size))
        noise_scale = 1.05 if set_name == "far" else 1
        noise = rng.standard_normal((len(labels), FEATURE_DIM), np.float32) * noise_scale
        features = np.maximum(1 + centers[labels] + noise, 0.01 * np.abs(noise))
        logits = features @ weight.T + bias
        np.savez(
            directory / set_name, features=features, logits=logits, labels=labels, head_weight=weight, head_bias=bias
        )
    study_path = directory / "study.toml"
    study_path.write_text(STUDY_TEXT)
    return study_path


def evaluate_with_oodscope(study_path: Path) -> AurocTable:
    """Tune and evaluate the study's detectors."""
    results = open_study(study_path, study_path.with_name("cache"))
    rows = json.loads(results.formatted_table("json", layout="paper"))
    return {(row["detector"].partition("(")[0], row["ood"]): row["auroc"] for row in rows}


def evaluate_with_pytorch_ood(study_path: Path) -> AurocTable:
    """Tune and evaluate pytorch-ood's equivalents of the study's detectors."""
    sets = {set_name: _load_tensors(study_path.with_name(f"{set_name}.npz")) for set_name in SET_SIZES}
    table = {}
    for name, baseline in _build_baselines(sets["train"], sets["tune-id"]).items():
        best_values = baseline.grid[0]
        if len(baseline.grid) > 1:
            tuning_aurocs = [
                _compute_aurocs(baseline, values, sets["tune-id"], sets["tune-ood"])[0] for values in baseline.grid
            ]
            best_values = baseline.grid[int(np.argmax(tuning_aurocs))]
        near_auroc, far_auroc = _compute_aurocs(baseline, best_values, sets["id"], sets["near"], sets["far"])
        table[name, "near"] = near_auroc
        table[name, "far"] = far_auroc
    return table


def _load_tensors(path: Path) -> SetTensors:
    tensors = {key: torch.from_numpy(array) for key, array in np.load(path).items()}
    tensors["feature_maps"] = tensors["features"][:, :, None, None]
    return tensors


def _list_grid_points(detector_name: str) -> list[tuple[Any, ...]]:
    """Return the points of the OpenOOD preset's grid, with the first parameter varying fastest."""
    axes = list(OPENOOD_PRESET[detector_name].grid.values())
    return [values[::-1] for values in product(*reversed(axes))]


def _build_baselines(train: SetTensors, tune_id: SetTensors) -> dict[str, BaselineDetector]:
    """Return pytorch-ood's detectors under oodscope's names."""
    features = train["features"]
    labels = train["labels"]
    weight = train["head_weight"]
    bias = train["head_bias"]
    head = nn.Linear(FEATURE_DIM, CLASS_COUNT)
    head.load_state_dict({"weight": weight, "bias": bias})
    feature_map_head = nn.Sequential(nn.Flatten(), head)
    bank_indices = NnGuide(share=0.01).sample_bank_indices(len(features))
    knn = baselines.KNN(None).fit_features(features, labels)

    def fit_kl_matching() -> Any:
        return baselines.KLMatching(None).fit_logits(tune_id["logits"], tune_id["labels"])

    def build_gen(gamma: float, top_class_count: int) -> Any:
        return baselines.GEN(None, gamma, min(top_class_count, CLASS_COUNT))

    def fit_nnguide() -> Any:
        return baselines.NNGuide(None, head, 100).fit_features(features[bank_indices], labels[bank_indices])

    def fit_vim(dim: int) -> Any:
        return baselines.ViM(None, dim, weight, bias).fit_features(features, labels)

    def build_ash(kept_fraction: float) -> Any:
        return baselines.ASH(None, feature_map_head, "ash-b", 1 - kept_fraction)

    def build_scale(kept_fraction: float) -> Any:
        return baselines.SCALE(None, feature_map_head, 1 - kept_fraction)

    def fit_react(percentile: float) -> Any:
        detector = baselines.ReAct(None, feature_map_head, percentile=percentile)
        return detector.fit_feature_maps(tune_id["feature_maps"], tune_id["labels"])

    return {
        "msp": BaselineDetector("logits", lambda: baselines.MaxSoftmax(None)),
        "energy": BaselineDetector("logits", lambda: baselines.EnergyBased(None)),
        "max-logit": BaselineDetector("logits", lambda: baselines.MaxLogit(None)),
        "kl-matching": BaselineDetector("logits", fit_kl_matching),
        "gen": BaselineDetector("logits", build_gen, _list_grid_points("gen")),
        "mahalanobis": BaselineDetector("features", lambda: baselines.Mahalanobis(None).fit_features(features, labels)),
        "rmd": BaselineDetector("features", lambda: baselines.RMD(None).fit_features(features, labels)),
        "fdbd": BaselineDetector("features", lambda: baselines.fDBD(None, head).fit_features(features, labels)),
        "nnguide": BaselineDetector("features", fit_nnguide),
        "knn-plus": BaselineDetector("features", lambda k: knn.set_hyperparameters(k=k), _list_grid_points("knn-plus")),
        "vim": BaselineDetector("features", fit_vim, [(128,), (256,)]),
        "ash": BaselineDetector("feature_maps", build_ash, _list_grid_points("ash")),
        "scale": BaselineDetector("feature_maps", build_scale, _list_grid_points("scale")),
        "react": BaselineDetector("feature_maps", fit_react, _list_grid_points("react")),
    }


def _compute_aurocs(
    baseline: BaselineDetector, values: tuple[Any, ...], id_set: SetTensors, *ood_sets: SetTensors
) -> list[float]:
    """Build `baseline` at the grid point `values`, and return its AUROC on each of `ood_sets`."""
    predict = getattr(baseline.build(*values), f"predict_{baseline.input_name}")

    def compute_scores(tensors: SetTensors) -> Tensor:
        return torch.cat([predict(batch) for batch in tensors[baseline.input_name].split(BATCH_SIZE)])

    id_scores = compute_scores(id_set)
    aurocs = []
    for ood_set in ood_sets:
        ood_scores = compute_scores(ood_set)
        # pytorch-ood marks OOD samples with a negative label.
        labels = torch.tensor([0] * len(id_scores) + [-1] * len(ood_scores))
        metrics = OODMetrics()
        metrics.update(torch.cat([id_scores, ood_scores]), labels)
        aurocs.append(float(metrics.compute()["AUROC"]))
    return aurocs


def main() -> None:
    """Print both libraries' times, and the detectors whose AUROCs differ."""
    parser = create_parser(__doc__)
    parser.add_argument("size_fraction", type=float, nargs="?", default=1, help="scales the size of every set")
    size_fraction: float = parser.parse_args().size_fraction

    seconds = {}
    tables = {}
    with tempfile.TemporaryDirectory() as temporary_directory, torch.no_grad():
        study_path = write_study(Path(temporary_directory), size_fraction)
        for library, evaluate_study in (
            ("oodscope", evaluate_with_oodscope),
            ("pytorch-ood", evaluate_with_pytorch_ood),
        ):
            start_time = time.perf_counter()
            tables[library] = evaluate_study(study_path)
            seconds[library] = time.perf_counter() - start_time
            print(f"{library}: {seconds[library]:.1f} s")
    print(f"{seconds['pytorch-ood'] / seconds['oodscope']:.1f} times as fast")

    aurocs = pd.DataFrame(tables)
    differences = (aurocs["pytorch-ood"] - aurocs["oodscope"]).abs()
    max_differences = differences.groupby(level=0).max().sort_values()
    large_differences = max_differences[max_differences > AUROC_TOLERANCE].round(4).to_dict()
    print(f"AUROC differences above {AUROC_TOLERANCE}: {large_differences or 'none'}")


if __name__ == "__main__":
    main()
