"""Creation of a new study file from a commented template."""

import itertools
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tomlkit import dumps, inline_table
from tomlkit.items import InlineTable

from oodscope.cache.files import open_atomic
from oodscope.config.schema import parse_study
from oodscope.data.readers.builtin_datasets import is_builtin_dataset
from oodscope.data.readers.file_names import is_system_file
from oodscope.data.readers.locate import expand_path_pattern
from oodscope.data.readers.splits import differ_only_in_split
from oodscope.data.text import read_text, resolve_user_path
from oodscope.models.spec import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from oodscope.runtime.errors import InvalidInputError, OodscopeError, StorageError

_TEMPLATE = """\
# An oodscope study. Relative paths are resolved from the directory of this file.

[data]
# In-distribution (ID) images. Models and detectors are fitted on `train`, and evaluated and calibrated on `id`.
# If `id` is omitted, it is held out from `train`.
{id_entries}
[data.ood]
# Out-of-distribution (OOD) test sets. To use a random sample: name = {{ path = "...", limit = 5000 }}
{ood_entries}
[data.audit]
# Audit sets: images that may be ID or OOD. Likely outliers are flagged for review.
{audit_entries}
# `fit` is "probe" (a linear classifier on frozen features), "head" (a small network on frozen features),
# "finetune" or "scratch".
{model_table}
# By default, every detector that the model supports is run, except odin and patch-knn.
# [detectors]
# use = ["msp", "knn-distance", {{ name = "typicality", k = 20 }}]
"""
# Path components that do not identify a dataset: split names, glob patterns and IDX file names.
_GENERIC_PATH_COMPONENT = re.compile(r"^(train|test|val|id)\b|[*?]|ubyte")


def write_study(
    path: Path,
    train: str,
    id: str | None = None,
    ood: Sequence[str] = (),
    audit: Sequence[str] = (),
    backbone: str | None = None,
    image_size: int | None = None,
) -> None:
    """Write a commented study file. Relative paths in the arguments are resolved from the working directory.

    Args:
        path: The study file to create.
        train: The path of the training set. A directory in MVTec AD's layout also supplies the ID and OOD test sets.
        id: The path of the ID test set. By default, that set is held out from `train`.
        ood: The OOD sets, each as "PATH" or "NAME=PATH".
        audit: The audit sets, each as "PATH" or "NAME=PATH".
        backbone: The model's backbone, which is then fitted as a linear probe. By default, `DEFAULT_BACKBONE`.
        image_size: The model's input size in pixels. By default, the key is left unset.

    Raises:
        InvalidInputError: If `path` exists, or a set name is already in use.
        ConfigError: If the resulting study is invalid.
        DataError: If the path of a set does not exist.
        StorageError: If `path` cannot be written.
    """
    study_directory = path.resolve().parent
    if _is_anomaly_dataset(train):
        ood = [*ood, f"{train}/test"]
        train = f"{train}/train"
    id_entries: dict[str, Any] = {"train": _rebase_path(train, study_directory)}
    if id is not None:
        id_entries["id"] = _rebase_path(id, study_directory)
    used_names = {"train", "id"}
    ood_entries = _build_set_entries(ood, study_directory, used_names)
    audit_entries = _build_set_entries(audit, study_directory, used_names)

    # A test split that contains both the training classes and novel classes is divided into an ID and an OOD set.
    for name, ood_path in ood_entries.items():
        id_classes = _find_id_classes(id_entries["train"], ood_path, study_directory)
        if id_classes:
            ood_entries[name] = _build_inline_table(path=ood_path, drop=id_classes)
            id_entries.setdefault("id", _build_inline_table(path=ood_path, keep=id_classes))

    text = _TEMPLATE.format(
        id_entries=dumps(id_entries),
        ood_entries=dumps(ood_entries),
        audit_entries=dumps(audit_entries),
        model_table=_render_model_table(backbone, image_size),
    )
    parse_study(text, path)  # raises if the study is invalid
    _write_new_file(path, text)


def build_named_set_entry(name: str, path: str, study_directory: Path, used_names: set[str]) -> tuple[str, str]:
    """Return the name of a set and its path relative to `study_directory`, and add the name to `used_names`.

    If `name` is empty, an unused name is derived from `path`. `used_names` holds lowercase names.
    """
    if not name:
        name = _derive_set_name(path, used_names)
    elif name.lower() in used_names:
        raise InvalidInputError(f'The set name "{name}" is already in use. Choose another.')
    used_names.add(name.lower())
    return name, _rebase_path(path, study_directory)


def find_unused_study_name(directory: Path) -> str:
    """Return the first of "study", "study-2", ... for which `directory` has no study file and no saved directory."""

    def is_unused(name: str) -> bool:
        return not (directory / f"{name}.toml").exists() and not (directory / f"{name}.saved").exists()

    numbered_names = (f"study-{number}" for number in itertools.count(2))
    return next(filter(is_unused, itertools.chain(["study"], numbered_names)))


def find_data_only_studies(directory: Path) -> list[Path]:
    """Return the study files in `directory` that have only a [data] table and so run no user code, newest first."""

    def is_data_only(path: Path) -> bool:
        try:
            return tomllib.loads(read_text(path)).keys() == {"data"}
        except OSError, tomllib.TOMLDecodeError:
            return False

    study_paths = filter(is_data_only, directory.glob("*.toml"))
    return sorted(study_paths, key=lambda path: path.stat().st_mtime, reverse=True)


def _render_model_table(backbone: str | None, image_size: int | None) -> str:
    """Return the model's TOML table. Keys that the arguments do not set are comments that show the defaults."""
    defaults = {"backbone": DEFAULT_BACKBONE, "fit": "head", "image_size": DEFAULT_IMAGE_SIZE, "seeds": [0]}
    overrides: dict[str, str | int] = {}
    if backbone:
        overrides["backbone"] = backbone
        overrides["fit"] = "probe"
    if image_size:
        overrides["image_size"] = image_size
    lines = ["[models.main]\n" if overrides else "# [models.default]\n"]
    for key, default in defaults.items():
        lines.append(dumps({key: overrides[key]}) if key in overrides else "# " + dumps({key: default}))
    return "".join(lines)


def _write_new_file(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, and raise an error rather than overwrite an existing file."""
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except FileExistsError as error:
        raise InvalidInputError(f"{path} already exists, and was not overwritten. Choose another name.") from error
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        with open_atomic(path) as file:
            file.write(text.encode())
    except OodscopeError:
        path.unlink()  # the empty file would make a retry fail
        raise


def _build_set_entries(arguments: Sequence[str], study_directory: Path, used_names: set[str]) -> dict[str, Any]:
    """Return the path of each set by name, for `arguments` of the form "PATH" or "NAME=PATH"."""
    entries = {}
    for argument in arguments:
        name, path = _split_set_argument(argument)
        name, path = build_named_set_entry(name, path, study_directory, used_names)
        entries[name] = path
    return entries


def _split_set_argument(argument: str) -> tuple[str, str]:
    """Split "NAME=PATH" into its parts. A plain path, which may itself contain "=", gets an empty name."""
    name, separator, path = argument.partition("=")
    if separator and not Path(argument).exists() and not re.search(r"[/\\]", name):
        return name, path
    return "", argument


def _derive_set_name(path: str, used_names: set[str]) -> str:
    """Return the last component of `path` that identifies the dataset, numbered if it is in `used_names`."""
    stems = [component.partition(".")[0] for component in re.split(r"[/\\:]", path)]
    specific_stems = [stem for stem in stems if stem and not _GENERIC_PATH_COMPONENT.search(stem)]
    base_name = specific_stems[-1] if specific_stems else "set"
    numbered_names = (f"{base_name}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([base_name], numbered_names) if name.lower() not in used_names)


def _rebase_path(path: str, study_directory: Path) -> str:
    """Convert `path` from relative to the working directory to relative to `study_directory`.

    An absolute path stays absolute, and the name of a built-in dataset is returned unchanged.
    """
    if is_builtin_dataset(path):
        return path
    expand_path_pattern(path, Path.cwd())  # raises if nothing matches
    resolved_path = resolve_user_path(path, Path())
    if resolved_path.is_absolute() or Path.cwd().drive != study_directory.drive:
        return resolved_path.absolute().as_posix()
    return Path(os.path.relpath(resolved_path, study_directory)).as_posix()


def _is_anomaly_dataset(path: str) -> bool:
    """Return whether `path` has MVTec AD's layout: `test/` has the classes of `train/`, and others."""
    return bool(_find_id_classes(f"{path}/train", f"{path}/test", Path.cwd()))


def _find_id_classes(train_path: str, ood_path: str, base_directory: Path) -> list[str]:
    """Return the classes of `train_path` if `ood_path` is another split of the same dataset, or else an empty list.

    `ood_path` must contain all of those classes and at least one novel class.
    """
    train_classes = _list_class_directories(train_path, base_directory)
    if not train_classes:  # the path may name one class directory, as "tile/train/good" does
        train_path, _, class_name = train_path.rpartition("/")
        train_classes = {class_name}
    ood_classes = _list_class_directories(ood_path, base_directory)
    if differ_only_in_split(train_path, ood_path) and train_classes < ood_classes:
        return sorted(train_classes)
    return []


def _list_class_directories(path: str, base_directory: Path) -> set[str]:
    # `resolve` collapses "..", which cannot be traversed while `base_directory` does not exist yet.
    directory = resolve_user_path(path, base_directory).resolve()
    return {child.name for child in directory.glob("*/") if not is_system_file(child.name)}


def _build_inline_table(**values: str | list[str]) -> InlineTable:
    table = inline_table()
    table.update(values)
    return table
