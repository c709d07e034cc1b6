"""The values of a model's `backbone` key: the library that a name belongs to, and files that are not backbones."""

import re
from pathlib import PurePath

LIBRARY_PREFIXES = ("timm:", "torchvision:", "open_clip:")
HF_PREFIX = "hf:"
ONNX_PREFIX = "onnx:"

_WINDOWS_DRIVE_PATTERN = re.compile(r"[A-Za-z]:[\\/]")
_STATE_DICT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_ONNX_REMEDY = 'and set backbone = "onnx:model.onnx"'
# What a file with each suffix is and how to use it, as a predicate whose subject is the file.
MODEL_FORMAT_DESCRIPTIONS = {
    ".onnx": 'is an ONNX model, which includes its architecture. Give it as backbone = "onnx:FILE", without `weights`',
    ".pt2": (
        "is a torch.export program, which is never loaded, since it can run code. If you trust it, convert it with "
        f'torch.onnx.export(torch.export.load(PATH), f="model.onnx"), {_ONNX_REMEDY}'
    ),
    **dict.fromkeys((".h5", ".keras"), f'is a Keras model. Export it with model.export(format="onnx"), {_ONNX_REMEDY}'),
    **dict.fromkeys((".pb", ".tflite"), f"is a TensorFlow model. Convert it with tf2onnx, {_ONNX_REMEDY}"),
    **dict.fromkeys(
        (".engine", ".plan"), f"is a TensorRT engine. Find the model that it was built from, {_ONNX_REMEDY}"
    ),
}


def add_library_prefix(name: str) -> str:
    """Return `name` with the prefix that its form implies. Raise `ValueError` for a file that is not a backbone."""
    if ":" in name and not _WINDOWS_DRIVE_PATTERN.match(name):
        return name
    suffix = PurePath(name).suffix.lower()
    if suffix == ".onnx":
        return ONNX_PREFIX + name
    if suffix in MODEL_FORMAT_DESCRIPTIONS:
        raise ValueError(f'the backbone "{name}" {MODEL_FORMAT_DESCRIPTIONS[suffix]}')
    if suffix in _STATE_DICT_SUFFIXES:
        raise ValueError(
            f'the backbone "{name}" is a weights file, which does not define an architecture. Give it as `weights`, '
            'beside a backbone such as "torchvision:resnet18". For a transformers checkpoint, name its directory. '
            f'Export an Ultralytics model with format="onnx", {_ONNX_REMEDY}'
        )
    if name.startswith("timm/"):  # the Hub's name of a timm model
        return name.replace("/", ":", 1)
    is_path_or_repository = "/" in name or "\\" in name or name.startswith(".")
    return HF_PREFIX + name if is_path_or_repository else f"timm:{name}"


def is_checkpoint_name(name: str) -> bool:
    """Return whether `name` is a transformers or ONNX checkpoint. "hf:build" is a function in a module named `hf`."""
    return name.startswith((HF_PREFIX, ONNX_PREFIX)) and not name.partition(":")[2].isidentifier()
