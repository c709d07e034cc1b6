"""The files and class names of an `hf:` or `onnx:` backbone. This module imports neither torch nor transformers."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from oodscope.data.text import resolve_user_path
from oodscope.models.backbone_names import ONNX_PREFIX
from oodscope.models.backbones import hub
from oodscope.runtime.errors import DataError, ResourceError

CONFIG_FILE_NAME = "config.json"
PROCESSOR_FILE_NAMES = ("preprocessor_config.json", "processor_config.json")
_SETTINGS_FILE_NAMES = (CONFIG_FILE_NAME, *PROCESSOR_FILE_NAMES)
# In transformers' order of preference. A sharded checkpoint has an index named NAME.index.json instead.
_WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_REPOSITORY_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PLACEHOLDER_CLASS_PATTERN = re.compile(r"LABEL_\d+")
_CLASS_ID_PATTERN = re.compile(r"n?\d+")  # an index, or a WordNet ID
_MAX_ERROR_WORDS = 40


@dataclass(frozen=True)
class CheckpointFiles:
    """The files of a checkpoint.

    Attributes:
        directory: The directory of `settings`.
        settings: The transformers configuration files that exist.
        weights: The weights files. An ONNX model comes first, before the files of its external data.
        class_names: The name of each logit. It is empty if the checkpoint declares no names.
    """

    directory: Path
    settings: list[Path]
    weights: list[Path]
    class_names: list[str]

    @property
    def paths(self) -> list[Path]:
        """Every file that determines the model's outputs."""
        return [*self.weights, *self.settings]

    def can_name_classes(self, train_classes: Sequence[str]) -> bool:
        """Return whether `class_names` should name the logits. They do not if `train_classes` are the logits' IDs."""
        if not train_classes or not all(map(_CLASS_ID_PATTERN.fullmatch, train_classes)):
            return bool(self.class_names)
        return not set(train_classes).isdisjoint(self.class_names)


def import_extra(module_name: str, extra: str, backbone: str) -> Any:
    """Return the module `module_name`, which `backbone` needs and the optional dependency group `extra` installs."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ResourceError(f'"{backbone}" needs {module_name}, which is an extra: pip install ".[{extra}]"') from error


def summarize_error(error: Exception) -> str:
    """Return the start of a library's `error`, on one line."""
    return " ".join(str(error).split()[:_MAX_ERROR_WORDS]).rstrip(".")


def locate_checkpoint(backbone: str, base_directory: Path, needs_weights: bool) -> CheckpointFiles:
    """Return the files of `backbone`, whose path is relative to `base_directory`. A Hub model may be downloaded."""
    name = backbone.partition(":")[2]
    path = resolve_user_path(name, base_directory)
    if backbone.startswith(ONNX_PREFIX):
        return _locate_onnx_model(path, backbone)
    if not path.exists() and _REPOSITORY_ID_PATTERN.fullmatch(name):
        path = _get_hub_snapshot(name, path)
    if not (path / CONFIG_FILE_NAME).is_file():
        cause = f"is not a directory with a {CONFIG_FILE_NAME}" if path.exists() else "does not exist"
        raise DataError(f'"{backbone}": {path} {cause}. Name a Hub model, or a directory that save_pretrained wrote.')
    weights = _list_weights_files(path) if needs_weights else []
    if needs_weights and not weights:
        raise DataError(f'"{backbone}": {path} has no complete {" or ".join(_WEIGHTS_FILE_NAMES)}.')
    return CheckpointFiles(path, _list_settings_files(path), weights, _read_config_class_names(path))


def _get_hub_snapshot(repository_id: str, local_path: Path) -> Path:
    """Return the directory of `repository_id` in the Hub's cache, and download the model only if it is incomplete."""
    hub.configure_hub_client()
    config_path = hub.find_cached_file(repository_id, CONFIG_FILE_NAME)
    has_processor = any(hub.find_cached_file(repository_id, name) for name in PROCESSOR_FILE_NAMES)
    if config_path and has_processor and _list_weights_files(Path(config_path).parent):
        directory = Path(config_path).parent
    else:
        directory = _download_snapshot(repository_id, local_path)
    for path in _list_settings_files(directory) + _list_weights_files(directory):
        hub.check_cached_file(path)
    return directory


def _download_snapshot(repository_id: str, local_path: Path) -> Path:
    from huggingface_hub import snapshot_download

    for weights_file in map(Path, _WEIGHTS_FILE_NAMES):
        weights_patterns = [
            str(weights_file),
            f"{weights_file}.index.json",
            f"{weights_file.stem}-*{weights_file.suffix}",
        ]
        try:
            directory = Path(
                snapshot_download(repository_id, allow_patterns=[*_SETTINGS_FILE_NAMES, *weights_patterns])
            )
        except Exception as error:  # the Hub client raises the exception types of its HTTP library
            remedy = f"There is no directory {local_path} either. Check the name, or connect and run again."
            raise hub.build_download_error(repository_id, error, remedy) from error
        if _list_weights_files(directory):
            break
    return directory


def _list_settings_files(directory: Path) -> list[Path]:
    return [directory / name for name in _SETTINGS_FILE_NAMES if (directory / name).is_file()]


def _list_weights_files(directory: Path) -> list[Path]:
    """Return the files that transformers loads from `directory`, or none if any of them is missing."""
    for name in _WEIGHTS_FILE_NAMES:
        if (directory / name).is_file():
            return [directory / name]
        index_path = directory / f"{name}.index.json"
        if index_path.is_file():
            shard_names = set(_read_json_object(index_path).get("weight_map", {}).values())
            shards = [directory / shard_name for shard_name in sorted(shard_names)]
            return [index_path, *shards] if all(map(Path.is_file, shards)) else []
    return []


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read as a JSON object ({summarize_error(error)}).") from error


def _read_config_class_names(directory: Path) -> list[str]:
    config_path = directory / CONFIG_FILE_NAME
    config = _read_json_object(config_path) if config_path.is_file() else {}
    is_classifier = "Classification" in str(config.get("architectures") or "Classification")
    return _order_class_names(config.get("id2label")) if is_classifier else []


def _order_class_names(names_by_index: Any) -> list[str]:
    """Return the values of `names_by_index` by index, or none if they are placeholders or an index is missing."""
    if not isinstance(names_by_index, dict):
        return []
    names_by_digits = {str(index): str(name) for index, name in names_by_index.items()}
    names = [names_by_digits.get(str(index), "") for index in range(len(names_by_digits))]
    return names if all(names) and not all(map(_PLACEHOLDER_CLASS_PATTERN.fullmatch, names)) else []


def read_onnx_model(path: Path, backbone: str, with_external_data: bool) -> Any:
    """Return the `ModelProto` in `path`. The onnx package reads external data only from the directory of `path`."""
    onnx = import_extra("onnx", "onnx", backbone)
    if not path.is_file():
        raise DataError(f'"{backbone}": the file {path} does not exist.')
    try:
        return onnx.load(path, format="protobuf", load_external_data=with_external_data)
    except Exception as error:  # protobuf and onnx each raise their own exception types
        raise DataError(f"{path} cannot be read as an ONNX model ({summarize_error(error)}).") from error


def _locate_onnx_model(path: Path, backbone: str) -> CheckpointFiles:
    model = read_onnx_model(path, backbone, with_external_data=False)
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    data_names = sorted({entry.value for entry in entries if entry.key == "location"})
    data_paths = [path.parent / name for name in data_names]
    if missing_paths := [data_path for data_path in data_paths if not data_path.is_file()]:
        raise DataError(f"{path} keeps its weights in {missing_paths[0]}, which does not exist. Copy both files.")
    # Optimum writes the configuration beside the model, and Hub repositories keep the model in "onnx/" below it.
    is_in_subdirectory = path.parent.name == "onnx" and not _list_settings_files(path.parent)
    directory = path.parent.parent if is_in_subdirectory else path.parent
    class_names = _read_metadata_class_names(model.metadata_props) or _read_config_class_names(directory)
    return CheckpointFiles(directory, _list_settings_files(directory), [path, *data_paths], class_names)


def _read_metadata_class_names(properties: Iterable[Any]) -> list[str]:
    """Return the classes in the metadata property "names", which Ultralytics writes as a Python dict literal."""
    literal = next((entry.value for entry in properties if entry.key == "names"), "")
    try:
        return _order_class_names(ast.literal_eval(literal))
    except SyntaxError, ValueError, TypeError:
        return []
