"""Adding and removing sets in a study file, preserving its comments and formatting."""

import shutil
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import tomlkit
from tomlkit.container import OutOfOrderTableProxy
from tomlkit.items import Table

from oodscope.cache.files import open_atomic
from oodscope.config.schema import normalize_study_path, parse_study, read_study
from oodscope.config.template import build_named_set_entry
from oodscope.data.text import read_text
from oodscope.experiment.workspace import Workspace
from oodscope.runtime.errors import DataError, InvalidInputError, StorageError


def add_set(
    study_path: Path, cache_directory: Path, role: Literal["audit", "ood"], set_path: str, name: str = ""
) -> str:
    """Add the set at `set_path`, which is relative to the working directory, and return its name.

    The default `name` is that of the set's directory. The file is written only if the edited study opens.
    """
    study = read_study(study_path)
    reserved_names = {"id", *map(str.lower, study.sets)}
    name, entry_path = build_named_set_entry(name.strip(), set_path, study.directory, reserved_names)
    with _edit_data_table(study_path, cache_directory, name) as data_table:
        # The new set must come last, since sets are shown in file order. Each TOML style appends differently.
        role_table = data_table.get(role)
        if role_table is None:
            data_table[role] = {name: entry_path}
        elif any(isinstance(entry, Table) for entry in role_table.values()):
            role_table[name] = {"path": entry_path}
        elif isinstance(role_table, OutOfOrderTableProxy) and isinstance(data_table, Table):
            data_table.append(tomlkit.key([role, name]), entry_path)
        else:
            role_table[name] = entry_path
    return name


def remove_set(study_path: Path, name: str) -> None:
    """Remove the OOD or audit set `name` from the study file. Its images and verdicts are not deleted."""
    study = read_study(study_path)
    if name not in study.list_pool_names():
        raise InvalidInputError(f'The study has no OOD or audit set "{name}".')
    role, _ = study.sets[name]
    with _edit_data_table(study_path) as data_table:
        del data_table[role][name]


@contextmanager
def _edit_data_table(
    study_path: Path, cache_directory: Path | None = None, added_name: str = ""
) -> Iterator[MutableMapping[str, Any]]:
    """Yield the [data] table, then save the study if it parses and, given a `cache_directory`, opens `added_name`."""
    study_path = normalize_study_path(study_path)
    original_text = read_text(study_path)
    document: Any = tomlkit.parse(original_text)
    yield document["data"]
    edited_text = tomlkit.dumps(document)
    edited_study = parse_study(edited_text, study_path)
    if cache_directory:
        workspace = Workspace(edited_study, cache_directory)
        if added_name in workspace.missing_sets:
            raise DataError(workspace.missing_sets[added_name])
        workspace.validate()
    if read_text(study_path) != original_text:
        raise StorageError(f"{study_path.name} was changed meanwhile, and is left as it is. Try again.")
    resolved_path = study_path.resolve()
    with open_atomic(resolved_path, durable=True) as file:
        shutil.copymode(resolved_path, file.name)
        file.write(edited_text.encode())
