"""Portable, collision-free output paths for `sort`."""

import itertools
import ntpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oodscope.data.class_names import find_canonical_spellings, normalize_class_name
from oodscope.data.text import normalize_nfc
from oodscope.experiment import Workspace
from oodscope.review.verdicts import Verdict

MAX_NAME_BYTES = 200  # File systems allow 255, which must include a counter and a suffix.


def assign_directories(workspace: Workspace, verdicts: Sequence[Verdict]) -> dict[Verdict, Path]:
    """Return the relative directory VERDICT/CLASS of each verdict. Different classes never share a directory."""
    train_classes = workspace.input_sets["train"].summary.classes
    labels = np.array([verdict.label for verdict in verdicts], str)
    spellings = {normalize_class_name(name): name for name in (*find_canonical_spellings(labels), *train_classes)}
    added_classes = set(train_classes) - set(workspace.input_sets["train"].original_classes)
    added_keys = {normalize_class_name(name) for name in added_classes}

    groups = {}
    for verdict in verdicts:
        key = normalize_class_name(verdict.label)
        # A class is OOD in the verdicts from before its refit, and ID in later ones.
        groups[verdict] = ("id" if key in added_keys else verdict.verdict, spellings[key])

    directories = {}
    used_paths: set[str] = set()
    # Classes whose names are valid file names come first, so that they keep those names.
    unique_groups = sorted(set(groups.values()), key=lambda group: (sanitize_file_name(group[1]) != group[1], group))
    for verdict_value, class_name in unique_groups:
        directory = Path(verdict_value)
        if class_name:
            directory = reserve_path(directory, sanitize_file_name(class_name), "", used_paths)
        directories[verdict_value, class_name] = directory
    return {verdict: directories[group] for verdict, group in groups.items()}


def reserve_path(directory: Path, stem: str, suffix: str, used_paths: set[str]) -> Path:
    """Return the first path in `directory` whose key is not in `used_paths`, and add that key."""
    candidates = (directory / f"{name}{suffix}" for name in generate_names(stem))
    path = next(candidate for candidate in candidates if make_path_key(candidate) not in used_paths)
    used_paths.add(make_path_key(path))
    return path


def generate_names(stem: str) -> Iterator[str]:
    """Yield `stem`, then `stem-2`, `stem-3` and so on."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def make_path_key(path: Path) -> str:
    """Return a key that is equal for paths that macOS or Windows treats as one."""
    return normalize_nfc(str(path)).casefold()


def sanitize_file_name(text: str) -> str:
    """Return `text` as one path component that is not hidden and is valid on Linux, macOS and Windows."""
    truncated = text.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$', "_", truncated)
    return f"_{name}" if not name or ntpath.isreserved(name) else name
