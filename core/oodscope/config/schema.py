"""`Study`, the validated configuration of a study, and its construction from tables or from a TOML file."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oodscope.cache.keys import hash_bytes
from oodscope.config.memory_inputs import MemoryInputs
from oodscope.config.tables import DataTable, StudyFile, format_validation_error
from oodscope.data import Role, SetSpec
from oodscope.data.text import read_text
from oodscope.detectors import Detector, Need, build_detector, built_in
from oodscope.detectors.introspection import needs_tuning_sets
from oodscope.detectors.labels import parse_label_parameters
from oodscope.detectors.parameters import copy_with_parameters
from oodscope.detectors.presets import PRESETS, normalize_detector_name
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import ConfigError, InvalidInputError, format_suggestion

TUNING_SET_NAMES = ("tune-id", "tune-ood")
# These detectors need additional forward passes, so they run only if a study lists them.
_OPT_IN_DETECTOR_NAMES = ("neglabel", "odin", "patch-knn")
_WINDOWS_PATH_HINT = "Write a Windows path with / or in single quotes, as in 'C:\\photos'."


@dataclass(frozen=True)
class Study:
    """The sets, models and detectors of a study, from a study file or from `create_study`."""

    # The base of relative paths: the directory of the study file, or else the working directory.
    directory: Path
    # In order: train, id (if given), the OOD sets, the audit sets, the shifted sets, the tuning sets.
    # A role describes a set's images, so shifted sets have the role "id", and the tuning sets "id" and "ood".
    sets: dict[str, tuple[Role, SetSpec]]
    models: dict[str, ModelSpec]
    detectors: list[Detector]
    # Whether neighbour search is exact regardless of set size.
    use_exact_search: bool
    pixel_range: tuple[float, float] | None
    # The directory of the study's trained weights and verdicts.
    saved_directory: Path
    # The names of the OOD sets in each group.
    groups: dict[str, list[str]] = field(default_factory=dict)
    shifted_set_names: tuple[str, ...] = ()
    tuning_set_names: tuple[str, ...] = ()
    preset: str | None = None
    # If false, `sets["train"]` is the `id` set. It supplies only the class names, and no detector may read it.
    has_train: bool = True
    # The audit sets whose paths did not exist when the study was opened. They are not in `sets`.
    missing_audit_sets: dict[str, SetSpec] = field(default_factory=dict)
    path: Path | None = None  # the study file, if there is one
    name: str = "study"  # for titles and the names of output files
    digest: str = ""  # the hash of the file's text, or of the arguments of `create_study`
    memory: MemoryInputs = field(default_factory=MemoryInputs, repr=False)
    # Whether `saved_directory` is deleted when the process exits.
    is_temporary: bool = False

    @property
    def source(self) -> Path | Study:
        """The argument of `open_study` that opens this study again: its file, or else this object."""
        return self.path or self

    def list_pool_names(self, *roles: Role) -> list[str]:
        """Return the names of the sets with one of `roles` (default: "ood" and "audit"), except the tuning sets."""
        roles = roles or ("ood", "audit")
        return [name for name, (role, _) in self.sets.items() if role in roles and name not in self.tuning_set_names]

    def parse_detector_label(self, label: str) -> Detector:
        """Return the study's detector or the built-in detector that `label` names, with the label's parameters.

        A label may come from a URL, so it never causes a module or file to be imported.
        """
        for detector in self.detectors:
            if detector.label == label:
                return detector
        name, parameter_text = self._split_detector_label(label.strip())
        matches = self._find_detectors(name) or self._find_detectors(normalize_detector_name(name))
        if len(matches) == 1 and not parameter_text and (matches[0].attachments.grid or self.preset):
            # A name without parameters selects the tuned or preset detector, which is the one in the study's tables.
            return matches[0]
        if not matches and ":" in name:
            suggestion = format_suggestion(name, (detector.label for detector in self.detectors))
            raise InvalidInputError(f'Unknown detector "{name}". {suggestion}')
        detector = matches[0] if matches else build_detector(name)
        return copy_with_parameters(detector, parse_label_parameters(detector, parameter_text))

    def copy_with_detectors(self, added_detectors: Sequence[Detector]) -> Study:
        """Return a copy of the study with `added_detectors` appended. A repeated detector is included once."""
        detectors_by_label: dict[str, Detector] = {}
        for detector in (*self.detectors, *added_detectors):
            if not isinstance(detector, Detector) or not hasattr(detector, "name"):
                raise InvalidInputError(
                    f"{detector!r} is not a detector. Pass an instance of a Detector subclass that defines `name`."
                )
            existing = detectors_by_label.setdefault(detector.label, detector)
            if (existing, existing.attachments.grid) != (detector, detector.attachments.grid):
                raise ConfigError(f'Two different detectors are called "{detector.label}". Rename one.')
            if needs_tuning_sets(detector) and not self.tuning_set_names:
                raise ConfigError(
                    f'Detector "{detector.label}" needs sets to tune on. Add `id` and `ood` under [data.tune], '
                    "with images that are not in the test sets."
                )
        return replace(self, detectors=list(detectors_by_label.values()))

    def _find_detectors(self, name: str) -> list[Detector]:
        return [detector for detector in self.detectors if detector.name == name]

    def _split_detector_label(self, label: str) -> tuple[str, str]:
        """Split `label` into a detector name and the parameter text between the parentheses that follow it."""
        # A name may itself contain parentheses, as "Ours (v2)" does, so the study's longest matching name is preferred.
        study_names = [detector.name for detector in self.detectors]
        matching_names = [name for name in study_names if re.match(rf"{re.escape(name)}\s*(\(|$)", label)]
        name = max(matching_names, key=len, default=label.partition("(")[0])
        parenthesized_text = label.removeprefix(name).lstrip()
        return name, parenthesized_text.removeprefix("(").removesuffix(")")


def normalize_study_path(path: Path) -> Path:
    """Return the absolute form of the study file's `path`."""
    # Only the directory is resolved: if the file is a symbolic link, paths are relative to the link's location.
    return path.expanduser().absolute().parent.resolve() / path.name


def read_study(path: Path) -> Study:
    """Read and validate the study file at `path`."""
    path = normalize_study_path(path)
    try:
        return parse_study(read_text(path), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the study {path}: {error.strerror}. `oodscope new` writes one.") from error


def parse_study(text: str, path: Path) -> Study:
    """Validate the TOML `text` as the contents of a study file at `path`, which need not exist."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path.name} is not valid TOML: {_format_syntax_error(error, text)}") from error
    study = build_study(tables, path.name, path.parent, path.with_suffix(".saved"))
    return replace(study, path=path, name=path.stem, digest=hash_bytes(text.encode()))


def build_study(
    tables: Mapping[str, Any],
    origin: str,
    directory: Path,
    saved_directory: Path,
    detector_entries: Sequence[str | Mapping[str, Any] | Detector] | None = None,
) -> Study:
    """Validate the `tables` of a study.

    Args:
        tables: The tables and keys that a study file may have.
        origin: The name of their source in error messages.
        directory: The base of relative paths.
        saved_directory: The directory of the trained weights and verdicts.
        detector_entries: The detectors, in place of `detectors.use`.
    """
    try:
        study_file = StudyFile.model_validate(tables)
    except ValidationError as error:
        raise ConfigError(f"{origin}: {format_validation_error(error)}") from error
    data = study_file.data
    sets = _collect_sets(study_file, origin)
    study = Study(
        directory=directory,
        sets=sets,
        models=study_file.models,
        detectors=[],
        use_exact_search=study_file.search == "exact",
        pixel_range=data.pixel_range,
        saved_directory=saved_directory,
        groups=_collect_groups(data, list(sets), origin),
        shifted_set_names=tuple(data.shifted),
        tuning_set_names=TUNING_SET_NAMES if data.tune else (),
        preset=study_file.detectors.preset,
        has_train=data.train is not None,
    )
    if detector_entries is None:
        detector_entries = study_file.detectors.use or _list_default_detectors(study_file)
    preset = PRESETS.get(study.preset or "")
    detectors = [
        build_detector(entry, directory, preset, can_tune=data.tune is not None)
        if isinstance(entry, str | Mapping)
        else entry
        for entry in detector_entries
    ]
    return study.copy_with_detectors(detectors)


def _format_syntax_error(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Return the message of `error`, followed by the offending line of `text` and a hint about the likely cause."""
    sentences = [f"{error}."]
    line_match = re.search(r"at line (\d+)", str(error))
    if line_match:
        line = text.split("\n")[int(line_match[1]) - 1]
        sentences.append(f"The line is {line!r}.")
    if "\\" in text:
        sentences.append(_WINDOWS_PATH_HINT)
    elif re.search("[“”‘’]", text):
        sentences.append("TOML strings need straight quotes.")
    return " ".join(sentences)


def _collect_sets(study_file: StudyFile, origin: str) -> dict[str, tuple[Role, SetSpec]]:
    """Return the role and specification of each set by name, after validating the names and paths."""
    data = study_file.data
    sets: dict[str, tuple[Role, SetSpec]] = {
        "train": ("train", data.train or _get_train_substitute(study_file, origin))
    }
    if data.id:
        sets["id"] = ("id", data.id)
    tables: list[tuple[Role, Mapping[str, SetSpec]]] = [("ood", data.ood), ("audit", data.audit), ("id", data.shifted)]
    if data.tune:
        tuning_id_name, tuning_ood_name = TUNING_SET_NAMES
        tables.append(("id", {tuning_id_name: data.tune.id}))
        tables.append(("ood", {tuning_ood_name: data.tune.ood}))
    for role, specs in tables:
        for name, spec in specs.items():
            if not _is_name_available(name, sets):
                raise ConfigError(f'{origin}: the set name "{name}" is already in use or empty. Choose another.')
            sets[name] = (role, spec)
    for name, (_, spec) in sets.items():
        if re.search(r"[\x00-\x1f]", spec.path):
            raise ConfigError(f'Set "{name}": path {spec.path!r} contains a control character. {_WINDOWS_PATH_HINT}')
    return sets


def _is_name_available(name: str, set_names: Iterable[str]) -> bool:
    """Return whether `name` is non-empty and differs, ignoring case, from "id" and from all `set_names`."""
    return name.lower() not in {"id", "", *map(str.lower, set_names)}


def _get_train_substitute(study_file: StudyFile, origin: str) -> SetSpec:
    """Return the `id` set, which supplies the class names in a zero-shot study that has no `train` set."""
    model_specs = study_file.models.values()
    if not model_specs or not all(spec.strategy.is_zero_shot for spec in model_specs):
        raise ConfigError(f'{origin}: "data.train" is missing. It is optional only for fit = "zero-shot" models.')
    if study_file.data.id is None:
        raise ConfigError(f'{origin}: "data.id" is missing, and there is no `train` set to hold it out from.')
    return study_file.data.id


def _collect_groups(data: DataTable, set_names: list[str], origin: str) -> dict[str, list[str]]:
    """Return the OOD set names in each group. Group names are case-insensitive, and the first spelling is used."""
    groups: dict[str, list[str]] = {}
    first_spellings: dict[str, str] = {}
    for set_name, spec in data.ood.items():
        if spec.group is None:
            continue
        group_name = spec.group.strip()
        if not _is_name_available(group_name, set_names):
            raise ConfigError(f'{origin}: the group name "{group_name}" is a set name or empty. Choose another.')
        group_name = first_spellings.setdefault(group_name.lower(), group_name)
        groups.setdefault(group_name, []).append(set_name)
    return groups


def _list_default_detectors(study_file: StudyFile) -> list[str]:
    """Return the names of the preset's detectors, or else of the built-in defaults."""
    preset = PRESETS.get(study_file.detectors.preset or "")
    has_zero_shot_model = any(spec.strategy.is_zero_shot for spec in study_file.models.values())
    default_names = preset or [
        name
        for name, detector_class in built_in().items()
        if has_zero_shot_model or Need.WORDS not in detector_class.needs
    ]
    return [name for name in default_names if name not in _OPT_IN_DETECTOR_NAMES]
