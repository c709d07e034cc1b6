"""The files of a guard's directory, and their checksums.

The directory holds `guard.json`, `network.safetensors`, `arrays.npz`, any custom modules under `code/`, and the
definition of an `hf:` or `onnx:` backbone under `backbone/`.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from oodscope.cache.keys import hash_json
from oodscope.data.source import compute_file_digest
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import InvalidInputError, StorageError
from oodscope.runtime.lazy_array import Array

FORMAT_VERSION = 1
METADATA_FILE_NAME = "guard.json"
NETWORK_FILE_NAME = "network.safetensors"
ARRAYS_FILE_NAME = "arrays.npz"
CODE_DIRECTORY_NAME = "code"

# `array_groups[group][name]` is stored in `arrays.npz` under the key "group/name", unless it is None.
ArrayGroups = Mapping[str, Mapping[str, Any]]


class GuardMetadata(BaseModel):
    """The schema of `guard.json`. The field names are the stored keys, so renaming one breaks saved guards."""

    format: int = FORMAT_VERSION
    model: dict[str, Any]
    precision: str
    transform_input: bool | None
    pixel_range: tuple[float, float] | None
    tiff_bands: tuple[int, ...] = ()
    bit_depth: int = 0
    classes: list[str]
    detector: dict[str, Any]  # in the form of a study file's detector entry
    detector_version: int
    depth: int  # the `max_k` of the neighbour search
    seed: int = 0
    false_alarm_rate: float
    files: dict[str, str] = {}  # the digest of every other file, by relative path


def write_guard_files(
    directory: Path, metadata: GuardMetadata, file_contents: Mapping[str, bytes], array_groups: ArrayGroups
) -> None:
    """Write `file_contents` (by relative path), `array_groups`, and `metadata` with their digests to `directory`."""
    for relative_path, content in file_contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    arrays: dict[str, Any] = {}
    for group_name, group in array_groups.items():
        arrays |= {f"{group_name}/{name}": values for name, values in group.items() if values is not None}
    np.savez(directory / ARRAYS_FILE_NAME, allow_pickle=False, **arrays)
    document = metadata.model_dump(mode="json")
    document["files"] = {name: compute_file_digest(directory / name) for name in (*file_contents, ARRAYS_FILE_NAME)}
    document["hash"] = hash_json(document)
    (directory / METADATA_FILE_NAME).write_text(json.dumps(document, indent=2), "utf-8")


def read_verified_metadata(directory: Path) -> tuple[GuardMetadata, ModelSpec]:
    """Return the metadata and the model's settings of the guard in `directory`, after verifying all checksums."""
    metadata_path = directory / METADATA_FILE_NAME
    if not metadata_path.is_file():
        raise InvalidInputError(
            f"{directory} is not a guard, since it has no {METADATA_FILE_NAME}. Create one with `oodscope guard`."
        )
    try:
        document = json.loads(metadata_path.read_bytes())
        if document["format"] > FORMAT_VERSION:
            raise StorageError(f"The guard in {directory} was saved by a newer oodscope. Upgrade to open it.")
        # An edit, such as another detector or image size, would invalidate the calibration scores.
        stored_hash = document.pop("hash")
        if stored_hash != hash_json(document):
            raise _build_corruption_error(directory, f"{METADATA_FILE_NAME} has been changed")
        metadata = GuardMetadata.model_validate(document)
        spec = ModelSpec.model_validate(metadata.model)
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"{METADATA_FILE_NAME} cannot be read ({type(error).__name__})"
        raise _build_corruption_error(directory, cause) from error
    for name in sorted({*metadata.files, NETWORK_FILE_NAME, ARRAYS_FILE_NAME}):
        path = directory / name
        if compute_file_digest(path) != metadata.files.get(name):
            cause = "is not the file that was saved" if path.exists() else "is missing"
            raise _build_corruption_error(directory, f"{name} {cause}")
    return metadata, spec


def read_array_groups(directory: Path) -> dict[str, dict[str, Array]]:
    """Return the arrays of the guard in `directory`, by group and name. A group that was not stored is empty."""
    array_groups: dict[str, dict[str, Array]] = defaultdict(dict)
    with np.load(directory / ARRAYS_FILE_NAME) as archive:
        for key, values in archive.items():
            group_name, _, name = key.partition("/")
            array_groups[group_name][name] = values
    return array_groups


def _build_corruption_error(directory: Path, cause: str) -> StorageError:
    return StorageError(f"The guard in {directory} is corrupt: {cause}. Copy it or save it again.")
