"""Preparation of Hugging Face datasets for reading. The package `datasets` is imported only by their owner."""

import sys
from collections.abc import Sequence
from typing import Any

from oodscope.data.source import to_label_names
from oodscope.runtime.errors import DataError


def is_hugging_face_dataset(data: Any) -> bool:
    """Return whether `data` is a `datasets.Dataset` or a `datasets.IterableDataset`."""
    datasets = sys.modules.get("datasets")
    return hasattr(datasets, "IterableDataset") and isinstance(data, datasets.Dataset | datasets.IterableDataset)  # type: ignore[union-attr]


def check_single_split(data: Any) -> None:
    """Raise `DataError` if `data` is a `DatasetDict`."""
    if type(data).__name__ in ("DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, data))
        raise DataError(f'it is a {type(data).__name__} with the splits {splits}. Select one, as in dataset["test"].')


def read_class_names(dataset: Any) -> dict[str, Sequence[str]]:
    """Return the names of each `ClassLabel` column of `dataset`, or none if it is no Hugging Face dataset."""
    features = (dataset.features or {}) if is_hugging_face_dataset(dataset) else {}
    return {name: to_label_names(feature.names) for name, feature in features.items() if hasattr(feature, "names")}


def has_user_transform(dataset: Any) -> bool:
    """Return whether the rows of `dataset` can depend on a function that runs while they are read."""
    return not hasattr(dataset, "format") or dataset.format["type"] == "custom"


def disable_decoding(dataset: Any) -> Any:
    """Return a view of `dataset` whose rows have encoded files, NumPy tensors, and otherwise Python values."""
    import datasets

    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
    tensor_columns = [
        name
        for name, feature in dataset.features.items()
        if hasattr(feature, "shape") or hasattr(getattr(feature, "feature", None), "feature")
    ]
    if not tensor_columns:
        return dataset.with_format(None)
    return dataset.with_format("numpy", columns=tensor_columns, output_all_columns=True)
