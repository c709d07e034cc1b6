"""A model whose outputs are read from the user's files, and the matching of their rows to a set's images."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from oodscope.cache.keys import CacheKey
from oodscope.data import ImageSet, OutputsFile
from oodscope.data.outputs import Outputs
from oodscope.data.source import build_file_changed_error
from oodscope.data.text import resolve_user_path
from oodscope.experiment.providers.base import Model
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array

_PATHS_HINT = 'add each image\'s name in "paths"'


@dataclass(eq=False)
class PrecomputedModel(Model):
    """A model with no network. Its outputs come from the files in `spec.outputs`, or from the sets themselves."""

    # The key of each file when it was first opened, which shows whether the file has changed since.
    _file_keys: dict[Path, CacheKey] = field(default_factory=dict)

    def _resolve_path(self, seed: int, set_name: str) -> Path:
        path = str(self.spec.outputs).replace("{seed}", str(seed)).replace("{model}", self.name)
        return resolve_user_path(path.replace("{set}", set_name), self.study_directory)

    def list_input_files(self) -> list[Path]:
        """Return the outputs file of each seed and set."""
        if not self.spec.outputs:
            return []
        return [self._resolve_path(seed, set_name) for seed in self.spec.seeds for set_name in self.sets]

    def _open_file(self, seed: int, images: ImageSet) -> OutputsFile:
        if self.spec.outputs is None or images is not self.sets.get(images.name):
            if not isinstance(images.source, OutputsFile):
                raise self.build_no_network_error()
            return images.source
        path = self._resolve_path(seed, images.name)
        if not path.is_file():
            raise DataError(f'Model "{self.name}" has no outputs for set "{images.name}": {path} does not exist.')
        file = OutputsFile([path], self.store)
        if self._file_keys.setdefault(path, file.key).hash != file.key.hash:
            raise build_file_changed_error(path)
        return file

    def validate(self) -> None:
        """Check that every seed and set has an outputs file."""
        for seed in self.spec.seeds:
            for images in self.sets.values():
                self._open_file(seed, images)

    def get_outputs_key(self, seed: int, images: ImageSet) -> CacheKey:
        """Return the cache key of the outputs of `images` for `seed`."""
        return self._build_outputs_key(seed, images, self._open_file(seed, images).key, images.key)

    def get_provenance(self, seed: int) -> dict[str, Any]:
        """Return the digest of each set's outputs file for `seed`."""
        files = {name: self._open_file(seed, images) for name, images in self.sets.items()}
        return {"outputs": {name: file.file_digests[0].decode() for name, file in files.items()}}

    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        """Return the rows of the outputs file for `seed` that correspond to `images`."""
        outputs = self._read_outputs(self._open_file(seed, images), images, output_fields)
        return outputs.attach_cache(self.store, self.get_outputs_key(seed, images))

    def _read_outputs(self, file: OutputsFile, images: ImageSet, output_fields: dict[str, Any]) -> Outputs:
        if file is images.source:
            return file.read_outputs(images.source_rows, **output_fields)
        error_prefix = f'Model "{self.name}": {file.files[0].name}'
        # Images that are rows of an array have no file names to match against the paths.
        has_file_names = not images.image_names[0].endswith(f"#{images.source_rows[0]}")
        if file.paths and has_file_names:
            rows = _match_rows_by_path(file.paths, images, error_prefix)
        else:
            rows = self._match_rows_by_order(file, images, error_prefix)
        file_labels = np.asarray(file.read_contents().labels)[rows]
        if output_fields["labels"] is None and (file_labels != "").all():
            output_fields["labels"] = file_labels
        return file.read_outputs(rows, **output_fields)

    def _match_rows_by_order(self, file: OutputsFile, images: ImageSet, error_prefix: str) -> Array:
        """Return each image's row in `file`, assuming the same order, and check that the labels agree with that."""
        row_count = len(file.arrays["features"])
        source_size = images.summary.source_image_count
        if row_count not in (source_size, len(images)):
            raise DataError(
                f'{error_prefix} has {row_count} rows, but set "{images.name}" has {source_size} images. '
                f"Export a row for each image in order, or {_PATHS_HINT}."
            )
        rows = images.source_rows if row_count == source_size else np.arange(row_count)
        file_labels = np.asarray(file.read_contents().labels)[rows].tolist()
        label_pairs = {pair for pair in zip(images.labels.tolist(), file_labels, strict=True) if all(pair)}
        set_class_count = len({set_label for set_label, _ in label_pairs})
        file_class_count = len({file_label for _, file_label in label_pairs})
        has_conflict = len(label_pairs) > max(set_class_count, file_class_count)
        # With directories 0 to 11, the labels 0, 1, 2 may mean directories 0, 1, 10 or directories 0, 1, 2.
        is_numeric = all(set_label.isdecimal() and file_label.isdecimal() for set_label, file_label in label_pairs)
        if is_numeric and not has_conflict and _has_different_class_order(label_pairs):
            if not self.spec.classes:
                raise DataError(
                    f'{error_prefix} and set "{images.name}" number their classes differently, so the rows may be in '
                    f"another order. List the model's `classes` in the order of its labels, or {_PATHS_HINT}."
                )
            expected_labels = {name: str(index) for index, name in enumerate(self.spec.classes)}
            has_conflict = any(
                expected_labels.get(set_label, file_label) != file_label for set_label, file_label in label_pairs
            )
        if has_conflict:
            raise DataError(
                f'{error_prefix} has labels that disagree with those of set "{images.name}", so its rows seem to be '
                f"in another order. Export them unshuffled, or {_PATHS_HINT}."
            )
        return rows


def _has_different_class_order(label_pairs: set[tuple[str, str]]) -> bool:
    """Return whether the numeric (set label, file label) pairs sort differently by their two elements."""
    sorted_pairs = sorted((int(set_label), int(file_label)) for set_label, file_label in label_pairs)
    file_labels = [file_label for _, file_label in sorted_pairs]
    return file_labels != sorted(file_labels)


def _match_rows_by_path(paths: list[str], images: ImageSet, error_prefix: str) -> Array:
    """Return each image's index in `paths`. A path matches if it is a common prefix followed by the image's name."""
    image_paths = [PurePosixPath(name).parts for name in images.source.read_contents().image_names]
    row_paths = [PurePosixPath(path.replace("\\", "/")).parts for path in paths]
    if _is_row_aligned(image_paths, row_paths):
        return images.source_rows
    image_path_set = set(image_paths)
    prefix_counts: Counter[tuple[str, ...]] = Counter()
    rows_by_path: dict[tuple[str, ...], list[int]] = {}
    for row, path in enumerate(row_paths):
        prefix_counts.update(path[:length] for length in range(len(path)) if path[length:] in image_path_set)
        rows_by_path.setdefault(path, []).append(row)
    top_prefixes = prefix_counts.most_common(2)
    if len(top_prefixes) == 2 and top_prefixes[0][1] == top_prefixes[1][1]:
        first, second = (PurePosixPath(*parts) for parts, _ in top_prefixes)
        raise DataError(f'{error_prefix} has rows for set "{images.name}" under both {first} and {second}. Keep one.')
    prefix = top_prefixes[0][0] if top_prefixes else ()
    matches = [rows_by_path.get(prefix + image_paths[row], []) for row in images.source_rows]
    if invalid_indices := [index for index, rows in enumerate(matches) if len(rows) != 1]:
        index = invalid_indices[0]
        raise DataError(
            f'{error_prefix} has {len(matches[index]) or "no"} rows for "{images.image_names[index]}" of set '
            f'"{images.name}" ({len(invalid_indices):,} of its {len(matches):,} images do not have exactly one row). '
            "If files were added or renamed, export their outputs again."
        )
    return np.array(matches)[:, 0]


def _is_row_aligned(image_paths: list[tuple[str, ...]], row_paths: list[tuple[str, ...]]) -> bool:
    """Return whether row i is image i: the paths are equal, or `row_paths` are distinct suffixes of `image_paths`."""
    if image_paths == row_paths:
        return True
    if not len(image_paths) == len(row_paths) == len(set(row_paths)):
        return False
    path_pairs = zip(image_paths, row_paths, strict=True)
    return all(image_path[-len(row_path) :] == row_path for image_path, row_path in path_pairs)
