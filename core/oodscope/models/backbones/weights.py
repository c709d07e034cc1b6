"""Loading of a user's checkpoint, without executing any code in it."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from oodscope.data.readers.torch_files import UnpickledStub, read_torch_file
from oodscope.models.backbone_names import MODEL_FORMAT_DESCRIPTIONS
from oodscope.runtime.errors import DataError

# The keys under which training scripts store a state dict, most common first.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state")
_SAVE_HINT = "Save torch.save(model.state_dict(), ...)."
# The class weights of a loss, which Lightning saves with the network's weights.
_LOSS_WEIGHT_PATTERN = re.compile(r"(criterion|loss|loss_fn|loss_func|loss_function|loss_module)\.(weight|pos_weight)")
_MAX_ERROR_WORDS = 45


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in the checkpoint at `path`, without the name prefixes that wrapper modules add."""
    try:
        checkpoint = load_file(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    except (SafetensorError, OSError) as error:
        raise DataError(f"{path} is not a valid safetensors file ({error}). Copy or save it again.") from error
    except DataError as error:
        if description := _describe_other_format(path):
            raise DataError(f"{path} {description}.") from error
        raise
    state = _extract_state_dict(checkpoint, path)
    return {short_name: state[name] for short_name, name in _map_unprefixed_names(state).items()}


def _describe_other_format(path: Path) -> str | None:
    """Return what `path` is, if it is a model in a format that holds no state dict, such as ONNX."""
    suffix = path.suffix.lower()
    with suppress(OSError, BadZipFile), ZipFile(path) as archive:
        if any(name.endswith("/archive_format") for name in archive.namelist()):
            suffix = ".pt2"
    return MODEL_FORMAT_DESCRIPTIONS.get(suffix)


def load_weights(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    """Load `state`, from `read_weights(path)`, into `model`. The class weights of a loss in `model` are kept."""
    model_state = model.state_dict()
    model_names = _map_unprefixed_names(model_state)
    loss_weights = {name: model_state[name] for name in model_state.keys() - model_names.values()}
    renamed_state = {model_names.get(name, name): tensor for name, tensor in state.items()}
    try:
        model.load_state_dict(loss_weights | renamed_state)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[:_MAX_ERROR_WORDS])
        raise DataError(f"{path} does not fit the backbone that the study names. {cause} ...") from error


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items())


def _extract_state_dict(checkpoint: Any, path: Path) -> Mapping[str, Tensor]:
    for key in _STATE_DICT_KEYS:
        if isinstance(checkpoint, Mapping) and isinstance(checkpoint.get(key), Mapping):
            checkpoint = checkpoint[key]
    if _is_state_dict(checkpoint):
        return checkpoint
    entries = checkpoint if isinstance(checkpoint, Mapping) else {"model": checkpoint}
    state_keys = [key for key, value in entries.items() if _is_state_dict(value)]
    if len(state_keys) == 1:
        return entries[state_keys[0]]
    if state_keys:
        names = ", ".join(map(str, state_keys))
        raise DataError(f"{path} holds the weights of several networks: {names}. Save only one of them.")
    for key in _STATE_DICT_KEYS:
        if isinstance(entries.get(key), UnpickledStub):
            class_name = type(entries[key]).__name__
            raise DataError(
                f"{path} holds more than tensors: a pickled {class_name}, whose code is never run. {_SAVE_HINT}"
            )
    raise DataError(f"{path} holds no state_dict. {_SAVE_HINT}")


def _map_unprefixed_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Return the full names in `state`, keyed by the names without their common prefix. Loss weights are omitted.

    DataParallel, torch.compile and Lightning each add such a prefix.
    """
    names = [name for name, tensor in state.items() if not (_LOSS_WEIGHT_PATTERN.fullmatch(name) and tensor.ndim <= 1)]
    prefix_length = _count_common_parents(names)
    return {".".join(name.split(".")[prefix_length:]): name for name in names}


def _count_common_parents(names: Collection[str]) -> int:
    """Return the number of leading module names that all the dotted parameter `names` share."""
    module_paths = [name.split(".")[:-1] for name in names]
    count = 0
    for components in zip(*module_paths, strict=False):
        if len(set(components)) > 1:
            break
        count += 1
    return count
