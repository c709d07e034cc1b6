"""Compare the `openood` preset with OpenOOD's own postprocessors, on the features of a study's first seed.

The study needs `preset = "openood"` and [data.tune]. OpenOOD searches the grids in its own configuration files. Only
its postprocessors are imported, so it need not be installed. Its calls to `.cuda()` are disabled.
"""

import sys
from contextlib import redirect_stdout
from importlib import import_module
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset

from benchmarks.support.command_line import create_parser
from oodscope import open_study
from oodscope.detectors.distance.nnguide import NnGuide
from oodscope.detectors.grid import get_tuned_values
from oodscope.experiment import Run
from oodscope.runtime.lazy_array import Array

# The batch size of OpenOOD's evaluator.
BATCH_SIZE = 200
# The name under which the study is registered in OpenOOD's tables of datasets.
DATASET_NAME = "study"
# Maps oodscope's detector names to the prefixes of OpenOOD's configuration file, module and class.
POSTPROCESSORS = {
    "msp": ("msp", "base", "Base"),
    "odin": ("odin", "odin", "ODIN"),
    "mahalanobis": ("mds", "mds", "MDS"),
    "rmd": ("rmds", "rmds", "RMDS"),
    "energy": ("ebo", "ebo", "EBO"),
    "react": ("react", "react", "React"),
    "max-logit": ("mls", "maxlogit", "MaxLogit"),
    "kl-matching": ("klm", "kl_matching", "KLMatching"),
    "vim": ("vim", "vim", "VIM"),
    "knn-plus": ("knn", "knn", "KNN"),
    "ash": ("ash", "ash", "ASH"),
    "gen": ("gen", "gen", "GEN"),
    "nnguide": ("nnguide", "nnguide", "NNGuide"),
    "scale": ("scale", "scale", "Scale"),
    "fdbd": ("fdbd", "fdbd", "fDBD"),
}
# The classes in which OpenOOD wraps the network for these detectors.
NETWORK_WRAPPERS = {"react": "ReactNet", "ash": "ASHNet", "scale": "ScaleNet"}


class LinearHead(nn.Module):
    """A classifier head with the interface of an OpenOOD network. Its inputs are precomputed features."""

    def __init__(self, weight: Array, bias: Array) -> None:
        super().__init__()
        class_count, feature_dim = weight.shape
        self.fc = nn.Linear(feature_dim, class_count)
        self.fc.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

    def forward(self, features: Tensor, return_feature: bool = False) -> Any:
        """Return the logits, and with `return_feature` also a copy of `features`."""
        logits = self.fc(features)
        return (logits, features.clone()) if return_feature else logits

    def get_fc(self) -> tuple[Array, Array]:
        """Return the weight, shape (n_classes, n_features), and the bias, shape (n_classes,)."""
        return self.fc.weight.detach().numpy(), self.fc.bias.detach().numpy()

    def get_fc_layer(self) -> nn.Module:
        """Return the linear layer."""
        return self.fc


def register_openood_modules(checkout: Path, class_count: int) -> None:
    """Make the modules in `checkout` importable, without the `__init__` files that import all of OpenOOD."""
    for package_name in ("openood", "openood.postprocessors", "openood.networks", "openood.utils"):
        package = ModuleType(package_name)
        package.__path__ = [str(checkout.joinpath(*package_name.split(".")))]
        sys.modules[package_name] = package
    transform_module: Any = ModuleType("transform")
    # The mean and standard deviation are 0 and 1, because oodscope's networks take pixels in [0, 1].
    transform_module.normalization_dict = {DATASET_NAME: [[0, 0, 0], [1, 1, 1]]}
    sys.modules["openood.preprocessors.transform"] = transform_module
    import_module("openood.postprocessors.info").num_classes_dict[DATASET_NAME] = class_count
    torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]


def build_postprocessor(checkout: Path, detector_name: str) -> tuple[Any, list[tuple[Any, ...]]]:
    """Return OpenOOD's postprocessor for `detector_name`, and its grid points (none if OpenOOD does not tune it)."""
    config_name, module_prefix, class_prefix = POSTPROCESSORS[detector_name]
    config_path = checkout / "configs" / "postprocessors" / f"{config_name}.yml"
    settings = yaml.safe_load(config_path.read_text())["postprocessor"]
    sweep = settings.get("postprocessor_sweep") or {}
    arguments = settings.get("postprocessor_args") or {}
    config = SimpleNamespace(
        postprocessor=SimpleNamespace(postprocessor_args=SimpleNamespace(**arguments), postprocessor_sweep=sweep),
        dataset=SimpleNamespace(name=DATASET_NAME),
    )
    module = import_module(f"openood.postprocessors.{module_prefix}_postprocessor")
    postprocessor = getattr(module, f"{class_prefix}Postprocessor")(config)
    if not settings["APS_mode"]:
        return postprocessor, []
    # The first parameter varies fastest.
    return postprocessor, [values[::-1] for values in product(*reversed(sweep.values()))]


def build_network(run: Run, detector_name: str) -> nn.Module:
    """Return the network that OpenOOD runs for `detector_name`: the whole model for ODIN, and otherwise its head."""
    if detector_name == "odin":
        return run.reference.train.network()
    head = LinearHead(*run.reference.head())
    if detector_name not in NETWORK_WRAPPERS:
        return head
    module = import_module(f"openood.networks.{detector_name}_net")
    return getattr(module, NETWORK_WRAPPERS[detector_name])(head)


def build_loader(run: Run, set_name: str, detector_name: str, leading_rows: Array | None = None) -> DataLoader:
    """Return a loader of a set's images for ODIN, and otherwise of its features with `leading_rows` first."""
    outputs = run.get_outputs(run.sets[set_name])
    rows = np.arange(len(outputs))
    if leading_rows is not None:
        rows = np.r_[leading_rows, np.setdiff1d(rows, leading_rows)]
    inputs: Any = torch.cat(list(outputs.batches())) if detector_name == "odin" else outputs.features[rows]
    labels: Any = outputs.codes[rows]
    return DataLoader(StackDataset(data=inputs, label=labels), BATCH_SIZE)


def compute_auroc(id_confidences: Array, ood_confidences: Array) -> float:
    """Return the AUROC of OpenOOD's confidences, where higher means more likely ID."""
    is_id = [1] * len(id_confidences) + [0] * len(ood_confidences)
    return roc_auc_score(is_id, np.r_[id_confidences, ood_confidences])


def compute_openood_aurocs(
    checkout: Path, run: Run, detector_name: str, ood_names: list[str], leading_train_rows: Array | None
) -> list[float]:
    """Fit and tune OpenOOD's postprocessor, and return its AUROC on each of `ood_names`.

    `leading_train_rows` are moved to the start of the training set.
    """
    postprocessor, grid = build_postprocessor(checkout, detector_name)
    network = build_network(run, detector_name)

    def compute_confidences(set_name: str) -> Array:
        loader = build_loader(run, set_name, detector_name)
        return postprocessor.inference(network, loader, progress=False)[1]

    def compute_tuning_auroc(values: tuple[Any, ...]) -> float:
        postprocessor.set_hyperparam(values)
        return compute_auroc(compute_confidences("tune-id"), compute_confidences("tune-ood"))

    id_loaders = {
        "train": build_loader(run, "train", detector_name, leading_train_rows),
        "val": build_loader(run, "tune-id", detector_name),
    }
    postprocessor.setup(network, id_loaders, None)
    if grid:
        train = run.reference.train
        # Above these values of the first parameter, OpenOOD's scores are NaN or constant.
        max_value = {"vim": train.feature_dim - 1, "knn-plus": len(train)}.get(detector_name, np.inf)
        valid_points = [values for values in grid if values[0] <= max_value]
        postprocessor.set_hyperparam(max(valid_points, key=compute_tuning_auroc))
    id_confidences = compute_confidences("id")
    return [compute_auroc(id_confidences, compute_confidences(ood_name)) for ood_name in ood_names]


def main() -> None:
    """Print both libraries' mean AUROC for each detector, and the largest difference on any OOD set."""
    parser = create_parser(__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of OpenOOD")
    parser.add_argument("study", type=Path)
    options = parser.parse_args()
    results = open_study(options.study)
    run = results.model_run()
    ood_names = results.list_pool_names("ood")
    register_openood_modules(options.checkout, len(run.classes))

    rows = []
    for label, detector in run.detectors.items():
        aurocs = np.array([results.pool(ood_name).compute_metrics(detector)[0] for ood_name in ood_names])
        leading_rows_by_title: dict[str, Array | None] = {label: None}
        if isinstance(detector, NnGuide):
            # OpenOOD's bank is the start of the training set.
            leading_rows_by_title[f"{label}, with the same bank"] = detector.sample_bank_indices(len(run.sets["train"]))
        for title, leading_rows in leading_rows_by_title.items():
            with redirect_stdout(sys.stderr):
                openood_aurocs = compute_openood_aurocs(options.checkout, run, detector.name, ood_names, leading_rows)
            max_difference = np.abs(aurocs - openood_aurocs).max()
            rows.append((title, aurocs.mean(), np.mean(openood_aurocs), max_difference, get_tuned_values(detector)))
    columns = ["detector", "oodscope mean AUROC", "OpenOOD mean AUROC", "largest difference", "tuned values"]
    print(pd.DataFrame(rows, columns=columns).to_markdown(index=False, floatfmt=".5f"))


if __name__ == "__main__":
    main()
