"""Benchmark datasets that are read by name, such as `torchvision:CIFAR100/train` and `tiny-imagenet:val`."""

import sys
from contextlib import redirect_stdout
from itertools import compress
from pathlib import Path
from typing import Any, override

import numpy as np

from oodscope.cache.keys import METADATA, SOURCES, CacheKey
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data.decoding.images import is_image_file
from oodscope.data.readers.archives import FilePath
from oodscope.data.readers.arrays import ArraySource, ImageArrays
from oodscope.data.readers.directories import read_directory, read_files
from oodscope.data.readers.walk import list_files
from oodscope.data.source import Source
from oodscope.runtime.errors import ConfigError, DataError, ResourceError, format_suggestion
from oodscope.runtime.memoize import locked_cached_property

BUILTIN_DATASET_NAMES = [
    *(
        f"torchvision:{dataset}/{split}"
        for dataset in ("CIFAR10", "CIFAR100", "SVHN", "MNIST", "FashionMNIST", "KMNIST", "Caltech256")
        for split in ("train", "test")
    ),
    *(f"tiny-imagenet:{split}" for split in ("train", "val", "test")),
]

# The sizes that the datasets' authors publish.
CALTECH_IMAGE_COUNT = 30_607
TINY_IMAGENET_IMAGE_COUNTS = {"train": 100_000, "val": 10_000, "test": 10_000}


def is_builtin_dataset(path: str) -> bool:
    """Return whether a set's `path` has the prefix of a built-in dataset."""
    return path.lower().startswith(("torchvision:", "tiny-imagenet:"))


def read_builtin_dataset(name: str, root: Path, store: CacheStore) -> Source:
    """Return the dataset `name` (case-insensitive), whose files are in `root` or will be downloaded there."""
    canonical_names = {dataset_name.lower(): dataset_name for dataset_name in BUILTIN_DATASET_NAMES}
    if name.lower() not in canonical_names:
        raise ConfigError(f'Unknown dataset "{name}". {format_suggestion(name, BUILTIN_DATASET_NAMES)}')
    prefix, _, identifier = canonical_names[name.lower()].partition(":")
    if prefix == "tiny-imagenet":
        return _read_tiny_imagenet(identifier, root, store)
    dataset_name, split = identifier.split("/")
    if dataset_name == "Caltech256":
        return _read_caltech256(split, root, store)
    return TorchvisionSource(dataset_name, split, root, store)


def _read_tiny_imagenet(split: str, root: Path, store: CacheStore) -> Source:
    directory = root / "tiny-imagenet-200" / split
    if not directory.is_dir():
        raise DataError(f"{directory} does not exist. Unpack tiny-imagenet-200.zip into {root}.")
    source = read_directory(directory / "images" if split == "test" else directory, store)
    _check_complete(directory, len(source.files), TINY_IMAGENET_IMAGE_COUNTS[split], "tiny-imagenet-200.zip")
    return source


def _check_complete(directory: Path, image_count: int, expected_count: int, archive_name: str) -> None:
    if image_count < expected_count:
        raise DataError(
            f"{directory} is incomplete: it has {image_count:,} of {expected_count:,} images. Extract {archive_name} "
            "again or, to use a subset, give that directory as the set's path."
        )


def load_torchvision_dataset(dataset_name: str, root: Path, **options: Any) -> Any:
    """Construct the torchvision dataset `dataset_name`, downloading it to `root` if it is not there."""
    import torchvision

    try:
        with redirect_stdout(sys.stderr):
            return getattr(torchvision.datasets, dataset_name)(str(root), download=True, **options)
    except (OSError, RuntimeError) as error:
        raise ResourceError(
            f"{dataset_name} is not in {root} and cannot be downloaded ({error}). Connect, or copy it there."
        ) from error


def _read_caltech256(split: str, root: Path, store: CacheStore) -> Source:
    """Read `split` of Caltech-256. It has no official split, so a seeded fifth of each class is the test set."""
    directory = root / "caltech256" / "256_ObjectCategories"
    if not directory.is_dir():
        load_torchvision_dataset("Caltech256", root)
    files: list[FilePath] = []
    image_count = 0
    rng = np.random.default_rng(0)
    for class_directory in sorted(directory.glob("[0-9]*/")):
        class_files = [path for path in list_files(class_directory, store) if is_image_file(Path(path))]
        image_count += len(class_files)
        is_test = rng.permutation(len(class_files)) < len(class_files) // 5
        files += compress(class_files, is_test if split == "test" else ~is_test)
    _check_complete(directory, image_count, CALTECH_IMAGE_COUNT, "256_ObjectCategories.tar")
    return read_files(files, directory, store)


class TorchvisionSource(ArraySource):
    """One split of a torchvision dataset, cached as arrays. It is immutable, so its name is its cache key."""

    is_builtin = True

    def __init__(self, dataset_name: str, split: str, root: Path, store: CacheStore) -> None:
        super().__init__([], store)
        self._dataset_name = dataset_name
        self._split = split
        self._root = root

    @property
    @override
    def display_name(self) -> str:
        return f"{self._dataset_name}/{self._split}"

    @locked_cached_property
    @override
    def key(self) -> CacheKey:
        return CacheKey(SOURCES, ("torchvision", self.display_name))

    @override
    def load_arrays(self) -> ImageArrays:
        entry = self.store.get_or_compute(CacheKey(METADATA, "arrays", self.key), self._convert_dataset)
        return ImageArrays(entry["pixels"], entry["labels"], entry["classes"])

    def _convert_dataset(self) -> CacheEntry:
        if self._dataset_name == "SVHN":
            dataset = load_torchvision_dataset("SVHN", self._root, split=self._split)
            return {"pixels": dataset.data, "labels": dataset.labels, "classes": []}
        dataset = load_torchvision_dataset(self._dataset_name, self._root, train=self._split == "train")
        return {"pixels": np.asarray(dataset.data), "labels": np.asarray(dataset.targets), "classes": dataset.classes}
