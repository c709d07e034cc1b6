"""Trained weights files: safetensors, with the training history in a JSON header."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from oodscope.cache.files import acquire_file_lock, open_atomic
from oodscope.runtime.errors import OodscopeError, StorageError

FORMAT_VERSION = 1
_METADATA_KEY = "oodscope"
# Field of `WeightsHeader` -> key in the stored header. Users' files contain these keys, so they must not change.
_STORED_HEADER_KEYS = {
    "precision": "precision",
    "history": "history",
    "description": "description",
    "has_resolved_preprocessing": "has_resolved_preprocessing",
}


@dataclass(frozen=True)
class WeightsHeader:
    """The metadata of a weights file.

    Attributes:
        precision: The precision in which the model was trained.
        history: For each finished epoch, the "loss" and "accuracy" on its training batches, and its "seconds".
        description: The model's settings and the hash of its training data. Its hash is the name of the file.
        has_resolved_preprocessing: False for files from releases that took no preprocessing defaults from the preset
            or from open_clip's config.
    """

    precision: str
    history: list[dict[str, float]]
    description: dict[str, Any]
    has_resolved_preprocessing: bool = False


def get_checkpoint_path(weights_path: Path) -> Path:
    """Return the path of the checkpoint from which the training of `weights_path` resumes."""
    return weights_path.with_suffix(".unfinished")


def read_header(path: Path) -> WeightsHeader:
    """Return the header of the weights file at `path`. Raise `StorageError` if it is corrupt or has a newer format."""
    try:
        with safe_open(path, "numpy") as file:
            stored = json.loads(file.metadata()[_METADATA_KEY])
        if stored["format"] > FORMAT_VERSION:
            raise StorageError(f"{path} was written by a newer oodscope. Upgrade to open it.")
        return WeightsHeader(**{name: stored[key] for name, key in _STORED_HEADER_KEYS.items() if key in stored})
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is corrupt ({error}). Restore it, or delete it to train again.") from error


def write_weights(path: Path, tensors: dict[str, Any], header: WeightsHeader) -> None:
    """Write `tensors` and `header` to `path` atomically."""
    from safetensors.torch import save

    stored = {"format": FORMAT_VERSION} | {key: getattr(header, name) for name, key in _STORED_HEADER_KEYS.items()}
    cpu_tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with open_atomic(path, durable=True) as file:
        file.write(save(cpu_tensors, {_METADATA_KEY: json.dumps(stored)}))


def copy_weights(source_path: Path, target_path: Path) -> Path:
    """Copy `source_path` to `target_path` and return `target_path`, or `source_path` if the copy cannot be written."""
    try:
        with acquire_file_lock(target_path), open_atomic(target_path, durable=True) as file:
            file.write(source_path.read_bytes())
    except OodscopeError:
        return source_path
    return target_path
