"""A copy of a set that was given as `Outputs` or as a matrix of features, and the source that reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import numpy as np

from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.data.memory.snapshots import SetSnapshot, SourceContext
from oodscope.data.outputs import Outputs
from oodscope.data.readers.arrays import parse_label_array
from oodscope.data.readers.outputs_file import OUTPUT_FIELDS, OutputsFile
from oodscope.data.source import MetadataColumns, Source, SourceContents, list_classes
from oodscope.data.text import find_existing_file
from oodscope.runtime.fingerprint import compute_fingerprint
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property


@dataclass(frozen=True, eq=False)
class OutputsSnapshot(SetSnapshot):
    """The arrays that a file of outputs would have, and the class names in the order of the logits."""

    arrays: dict[str, Array]
    layers: dict[str, Array]
    classes: list[str]
    root: Path  # the base of relative image names

    @classmethod
    def from_outputs(cls, outputs: Outputs) -> OutputsSnapshot:
        """Copy the arrays of `outputs`."""
        fields = {name: getattr(outputs, "image_names" if name == "paths" else name) for name in OUTPUT_FIELDS}
        arrays = {name: np.array(values) for name, values in fields.items() if values is not None}
        layers = {name: np.array(values) for name, values in outputs.layers.items()}
        return cls(arrays, layers, [str(name) for name in outputs.classes], Path.cwd())

    @locked_cached_property
    @override
    def digest(self) -> str:
        return compute_fingerprint((self.arrays, self.layers, self.classes))

    @override
    def open_source(self, context: SourceContext) -> Source:
        return _OutputsSource(self, context)


class _OutputsSource(OutputsFile):
    """The reader of an `OutputsSnapshot`, which has no files."""

    def __init__(self, snapshot: OutputsSnapshot, context: SourceContext) -> None:
        super().__init__([], context.store)
        self._snapshot = snapshot
        self._set_name = context.name
        self.indexed_class_names = snapshot.classes or (context.train_class_names if context.role == "id" else ())

    @locked_cached_property
    @override
    def file_digests(self) -> Array:
        return np.array([self._snapshot.digest], DIGEST_DTYPE)

    @override
    def get_naming_parameters(self) -> Any:
        return [self._set_name, self.indexed_class_names]

    @locked_cached_property
    @override
    def arrays(self) -> dict[str, Array]:
        return self._snapshot.arrays

    @locked_cached_property
    @override
    def layers(self) -> dict[str, Array]:
        return self._snapshot.layers

    @override
    def read_contents(self) -> SourceContents:
        row_count = len(self.arrays["features"])
        labels = parse_label_array(row_count, self.arrays.get("labels"), self._set_name, self.indexed_class_names)
        image_names = self.paths or [f"{self._set_name}#{row}" for row in range(row_count)]
        classes = list(dict.fromkeys([*self.indexed_class_names, *list_classes(labels)]))
        return SourceContents(image_names, labels, classes)

    @override
    def read_metadata(self) -> MetadataColumns:
        return {}

    @override
    def find_image_file(self, row: int) -> Path | None:
        return find_existing_file(self.paths[row], self._snapshot.root) if self.paths else None

    @override
    def get_path(self, row: int) -> Path:
        return self.find_image_file(row) or Path()
