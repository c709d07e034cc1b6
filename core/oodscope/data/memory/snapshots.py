"""Immutable copies of sets that were given as Python objects, and the sources that read them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, override

import numpy as np

from oodscope.cache.keys import hash_bytes, hash_json
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.cache.store import CacheStore
from oodscope.data.decoding.images import OpenedImage, open_image
from oodscope.data.memory.scale import UNIT_SCALE, TensorScale, infer_scale
from oodscope.data.memory.spool import Spool, SpooledImage
from oodscope.data.memory.transform import ImageTransform
from oodscope.data.readers.columns import LabelColumnSelector
from oodscope.data.readers.lists import ImageTable, read_image_table
from oodscope.data.set_spec import Role, SetSpec
from oodscope.data.source import UNLABELED, Source, SourceContents, list_classes, to_label_names
from oodscope.data.text import resolve_user_path
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

# The key in `ImageSnapshot.class_names` of the names that apply to any label column.
ANY_COLUMN = ""


@dataclass(frozen=True)
class SourceContext:
    """The settings of a study that determine how one snapshot is read.

    Attributes:
        name: The set's name.
        role: The set's role.
        spec: The set's options.
        store: The study's cache.
        tensor_scale: The scale of the study's first set of tensors, or None if it has none.
        has_module: Whether a model takes the tensors as they are, so that all sets have `tensor_scale`.
        train_class_names: The names that the integer labels of `train` index.
    """

    name: str
    role: Role
    spec: SetSpec
    store: CacheStore
    tensor_scale: TensorScale | None = None
    has_module: bool = False
    train_class_names: Sequence[str] = ()

    @property
    def label_selector(self) -> LabelColumnSelector:
        """The policy that selects the label column."""
        return LabelColumnSelector(self.spec.labels, is_required=self.role in ("train", "id"))


class SetSnapshot(ABC):
    """A copy of a set, from the time when it was passed to oodscope."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash that distinguishes this set from others."""

    @abstractmethod
    def open_source(self, context: SourceContext) -> Source:
        """Return the reader of this set."""


@dataclass(frozen=True, eq=False)
class PathTableSnapshot(SetSnapshot):
    """A table of image paths, relative to `root`, with further `columns`. The files are read where they are."""

    title: str
    columns: dict[str, list[Any]]
    root: Path

    @property
    @override
    def digest(self) -> str:
        return hash_bytes(ascii((self.root, self.columns)).encode())

    @override
    def open_source(self, context: SourceContext) -> Source:
        text_columns = {name: to_label_names(cells) for name, cells in self.columns.items()}
        row_count = len(next(iter(self.columns.values())))
        table = ImageTable(Path(self.title), range(1, row_count + 1), text_columns, raw_columns=self.columns)
        root = resolve_user_path(context.spec.root or "", self.root)
        return read_image_table(table, root, context.store, context.label_selector, context.role != "audit")


@dataclass(frozen=True, eq=False)
class ImageSnapshot(SetSnapshot):
    """Tensors, or images that are decoded or encoded.

    Attributes:
        spool: The file that holds them.
        images: Their descriptions, in the set's order.
        class_names: The names that integer labels index, by column.
        transform: The function that made the tensors, if it is known.
    """

    spool: Spool
    images: Sequence[SpooledImage] = field(repr=False)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    transform: ImageTransform | None = None

    def __post_init__(self) -> None:
        if len({image.extents is None for image in self.images}) > 1:
            raise DataError("it mixes floating-point tensors with other images. Give all of them in one form.")

    @property
    def has_tensors(self) -> bool:
        """Whether the images are floating-point tensors."""
        return self.images[0].extents is not None

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape of the tensors, or None if there are none or their shapes differ."""
        shapes = {image.shape for image in self.images}
        return shapes.pop() if self.has_tensors and len(shapes) == 1 else None

    @locked_cached_property
    @override
    def digest(self) -> str:
        return hash_bytes("".join(image.digest for image in self.images).encode())

    @locked_cached_property
    def measured_scale(self) -> TensorScale | None:
        """The scale that `transform` gives to the tensors, if that is known."""
        return self.transform.measure_scale() if self.transform else None

    @locked_cached_property
    def scale(self) -> TensorScale:
        """The scale of the tensors, judging by this set alone."""
        return self.measured_scale or infer_scale(np.array([image.extents for image in self.images]))

    def _select_scale(self, context: SourceContext) -> TensorScale | None:
        if not self.has_tensors:
            return None
        study_scale = context.tensor_scale
        if study_scale and context.has_module:
            return study_scale
        # A range that is inferred from this set's values would hide a shift in brightness or contrast.
        is_ambiguous = not self.measured_scale and self.scale != UNIT_SCALE
        return study_scale if study_scale and study_scale != UNIT_SCALE and is_ambiguous else self.scale

    def get_class_names(self, column: str) -> Sequence[str]:
        """Return the names that the integers in `column` index, or none."""
        return self.class_names.get(column) or self.class_names.get(ANY_COLUMN, ())

    @override
    def open_source(self, context: SourceContext) -> Source:
        column_names = dict.fromkeys(name for image in self.images for name in image.columns)
        columns = {name: [image.columns.get(name) for image in self.images] for name in column_names}
        selector = replace(context.label_selector, allows_inference=False)
        label_column = selector.select_column(Path("the dataset"), list(columns), columns.__getitem__)
        if label_column is None and context.spec.labels is None:
            label_column = next((name for name in self.class_names if name in columns), None)

        labels = [UNLABELED] * len(self.images)
        class_names: Sequence[str] = ()
        if label_column:
            inherited_names = context.train_class_names if context.role == "id" else ()
            class_names = self.get_class_names(label_column) or inherited_names
            labels = to_label_names(columns.pop(label_column), class_names)
        for name in columns.keys() & self.class_names.keys():
            columns[name] = [value or None for value in to_label_names(columns[name], self.class_names[name])]
        classes = list(dict.fromkeys([*class_names, *list_classes(labels)]))
        image_names = [_format_image_name(context.name, image, row) for row, image in enumerate(self.images)]
        source = SpoolSource(
            self, SourceContents(image_names, labels, classes), self._select_scale(context), context.store
        )
        source.listed_metadata = columns
        source.indexed_class_names = class_names
        return source


def _format_image_name(set_name: str, image: SpooledImage, row: int) -> str:
    """Return the name of `image`. An image without a file name has "#" and its index in the dataset, or else `row`."""
    if image.name.startswith("#"):
        return set_name + image.name
    return image.name or f"{set_name}#{row}"


class SpoolSource(Source):
    """The reader of an `ImageSnapshot`. If it has tensors, `scale` converts them to images."""

    def __init__(
        self, snapshot: ImageSnapshot, contents: SourceContents, scale: TensorScale | None, store: CacheStore
    ) -> None:
        super().__init__([], store)
        self._snapshot = snapshot
        self._contents = contents
        self._scale = scale
        self.has_tensors = snapshot.has_tensors

    @locked_cached_property
    @override
    def file_digests(self) -> Array:
        return np.array([self._snapshot.digest], DIGEST_DTYPE)

    @override
    def get_naming_parameters(self) -> Any:
        contents = self._contents
        return [self._scale_digest, contents.image_names, contents.labels, contents.classes]

    @property
    def _scale_digest(self) -> str:
        return hash_json(asdict(self._scale)) if self._scale else ""

    @override
    def read_contents(self) -> SourceContents:
        return self._contents

    @override
    def compute_digests(self) -> Array:
        digests = [image.digest for image in self._snapshot.images]
        if scale_digest := self._scale_digest:  # The cached pixel statistics depend on the scale.
            digests = [hash_bytes((digest + scale_digest).encode()) for digest in digests]
        return np.array(digests, DIGEST_DTYPE)

    @override
    def compute_identities(self, digests: Array) -> Array:
        return np.array([image.digest for image in self._snapshot.images], DIGEST_DTYPE)

    def _read_values(self, row: int) -> Array:
        return self._snapshot.spool.read_image(self._snapshot.images[row])

    @override
    def read_tensor(self, row: int) -> Array:
        return self._read_values(row)

    @override
    def open(self, row: int) -> OpenedImage:
        values = self._read_values(row)
        if self._scale:
            return self._scale.to_image(values)
        return open_image(io.BytesIO(values.tobytes())) if values.ndim == 1 else np.atleast_3d(values)

    @override
    def read_original_bytes(self, row: int) -> bytes | None:
        values = self._read_values(row)
        return values.tobytes() if values.ndim == 1 else None
