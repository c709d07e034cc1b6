"""A source with added image files appended to it."""

from pathlib import Path
from typing import override

import numpy as np

from oodscope.cache.keys import SOURCES, CacheKey
from oodscope.data.decoding.images import OpenedImage
from oodscope.data.source import UNLABELED, FileSource, Source, SourceContents, list_classes
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property


class ConcatenatedSource(Source):
    """The images of `base`, followed by those of `added`. If `base` has no classes, the added labels are dropped."""

    def __init__(self, base: Source, added: FileSource) -> None:
        super().__init__([*base.files, *added.files], base.store)
        self._base = base
        self._added = added
        self.is_builtin = base.is_builtin
        self.skipped_files = base.skipped_files
        self.added_count = len(added.files)

    @property
    @override
    def base_source(self) -> Source:
        return self._base

    @locked_cached_property
    @override
    def key(self) -> CacheKey:
        return CacheKey(SOURCES, "joined", self._base.key, self._added.key)

    @locked_cached_property
    def _base_count(self) -> int:
        return len(self._base.read_contents().image_names)

    @override
    def read_contents(self) -> SourceContents:
        base = self._base.read_contents()
        added = self._added.read_contents()
        added_labels = list(added.labels) if len(base.classes) else [UNLABELED] * self.added_count
        added_classes = [name for name in list_classes(added_labels) if name not in base.classes]
        return SourceContents(
            image_names=[*base.image_names, *added.image_names],
            labels=[*base.labels, *added_labels],
            classes=[*base.classes, *added_classes],
        )

    @override
    def compute_digests(self) -> Array:
        return np.concatenate([self._base.compute_digests(), self._added.compute_digests()])

    @override
    def compute_identities(self, digests: Array) -> Array:
        base_identities = self._base.compute_identities(digests[: -self.added_count])
        return np.concatenate([base_identities, digests[-self.added_count :]])

    def _locate_row(self, row: int) -> tuple[Source, int]:
        """Return the source that contains `row`, and the row's index in that source."""
        return (self._base, row) if row < self._base_count else (self._added, row - self._base_count)

    @override
    def open(self, row: int) -> OpenedImage:
        source, source_row = self._locate_row(row)
        return source.open(source_row)

    @override
    def read_original_bytes(self, row: int) -> bytes | None:
        source, source_row = self._locate_row(row)
        return source.read_original_bytes(source_row)

    @override
    def get_path(self, row: int) -> Path:
        source, source_row = self._locate_row(row)
        return source.get_path(source_row)
