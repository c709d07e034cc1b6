"""Classification and escaping of file names, without reading the files."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import PurePath

from oodscope.data.decoding.images import IMAGE_SUFFIXES
from oodscope.data.text import normalize_nfc

# Directory names that denote a container of images, and no class.
IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages", "photos", "frames", "data"})
METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
TINY_IMAGENET_LABEL_FILE_NAME = "val_annotations.txt"
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts"})
VIDEO_SKIP_REASON = (
    "a video, which is not read. Extract frames first, as with `ffmpeg -i VIDEO -vf fps=1 frames/%06d.png`"
)

_NON_IMAGE_SUFFIXES = frozenset(
    {".txt", ".md", ".rst", ".bib", ".log", ".html", ".docx", ".xlsx", ".csv", ".tsv", ".lst", ".json", ".jsonl"}
    | {".xml", ".xmp", ".aae", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".db", ".sqlite", ".lock", ".cache"}
    | {".py", ".pyc", ".ipynb", ".sh", ".pt", ".pth", ".ckpt", ".safetensors"}
)
_NON_IMAGE_NAMES = ("readme", "license", "licence", "copying", "makefile", "icon\r", "dicomdir")
_RECOGNIZED_SUFFIXES = IMAGE_SUFFIXES | _NON_IMAGE_SUFFIXES


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file, or a directory that an operating system or a NAS creates."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def has_unknown_file_type(path: PurePath) -> bool:
    """Return whether the name of `path` does not identify its type, so that its header must be read."""
    return path.suffix.lower() not in _RECOGNIZED_SUFFIXES and path.name.lower() not in _NON_IMAGE_NAMES


def escape_file_name(name: str) -> str:
    """Return `name` as valid Unicode. Bytes that are not UTF-8 become escapes, so distinct names stay distinct."""
    return normalize_nfc(os.fsencode(name).decode(errors="backslashreplace"))


def compile_exclude_patterns(patterns: Sequence[str]) -> re.Pattern[str]:
    """Compile glob `patterns` into a regex that matches a relative path by its file name or any parent directory."""
    expressions = []
    for pattern in patterns:
        relative_pattern = normalize_nfc(pattern).replace("\\", "/").removeprefix("./").strip("/")
        escaped_pattern = relative_pattern.replace("[", "[[]")
        for variant in (f"**/{escaped_pattern}", f"**/{escaped_pattern}/**"):
            expressions.append(glob.translate(variant, recursive=True, include_hidden=True, seps="/"))
    return re.compile("|".join(expressions) or "(?!)")
