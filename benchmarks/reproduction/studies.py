"""The studies in examples/reproduction, and the titles of their datasets in the manual."""

from pathlib import Path

from oodscope import Results, open_study

STUDY_DIRECTORY = Path(__file__).parents[2] / "examples" / "reproduction"
DATASET_TITLES = {
    "cifar100": "CIFAR-100",
    "cifar10": "CIFAR-10",
    "mnist": "MNIST",
    "fashion": "Fashion-MNIST",
    "roman": "roman",
}
CIFAR100_OOD_SETS = ["cifar10", "mnist", "fashion"]


def open_reproduction_study(name: str) -> Results:
    """Open `examples/reproduction/NAME.toml`."""
    return open_study(STUDY_DIRECTORY / f"{name}.toml")


def format_pair(id_name: str, ood_name: str) -> str:
    """Return a title such as "CIFAR-100 → MNIST"."""
    return f"{DATASET_TITLES[id_name]} → {DATASET_TITLES[ood_name]}"
