"""Construction of a `Study` from the arguments of `create_study`, through the same tables as a study file."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from oodscope.cache.keys import hash_json
from oodscope.config.memory_inputs import build_memory_inputs
from oodscope.config.schema import TUNING_SET_NAMES, Study, build_study
from oodscope.data.memory.capture import SetInput, capture_set, is_path
from oodscope.data.memory.snapshots import SetSnapshot
from oodscope.detectors import Detector, build_detector
from oodscope.detectors.labels import parse_label_parameters
from oodscope.models.module_snapshot import ModuleSnapshot, is_module
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import ConfigError, InvalidInputError

# An `nn.Module`, a backbone's name, or a dictionary with the keys of a `[models.NAME]` table.
type ModelInput = Any
type DetectorInput = str | Mapping[str, Any] | Detector

_ORIGIN = "create_study"
_MODULE_FITS = ("none", "probe", "head")
_PREPROCESSING_PLACEHOLDERS = {"image_size": 32, "mean": (0, 0, 0), "std": (1, 1, 1)}
_KEYS_WITHOUT_EFFECT_ON_MODULES = {"weights", "small_stem", "crop", "interpolation", *_PREPROCESSING_PLACEHOLDERS}


@dataclass(frozen=True, kw_only=True)
class StudyArguments:
    """The arguments of `create_study`, which documents them."""

    train: SetInput = None
    id: SetInput = None
    ood: SetInput = None
    audit: SetInput = None
    shifted: SetInput = None
    tune: Mapping[str, SetInput] | None = None
    models: Mapping[str, ModelInput] = field(default_factory=dict)
    transform: Callable[[Any], Any] | None = None
    detectors: Sequence[DetectorInput] | None = None
    preset: str | None = None
    search: str = "auto"
    pixel_range: tuple[float, float] | None = None


def build_python_study(arguments: StudyArguments, name: str, get_saved_directory: Callable[[str], Path]) -> Study:
    """Copy the objects in `arguments`, and return their study.

    Args:
        arguments: The study's sets, models and settings.
        name: The study's name in titles.
        get_saved_directory: Maps a hash of the training set to the directory for weights and verdicts.
    """
    modules: dict[str, ModuleSnapshot] = {}
    model_tables = {
        model_name: _build_model_table(model_name, model, modules) for model_name, model in arguments.models.items()
    }
    snapshots: dict[str, SetSnapshot] = {}
    data_table = _build_data_table(arguments, snapshots)
    tables = {
        "search": arguments.search,
        "data": data_table,
        "models": {
            model_name: (_PREPROCESSING_PLACEHOLDERS if model_name in modules else {}) | table
            for model_name, table in model_tables.items()
        },
        "detectors": {"preset": arguments.preset},
    }
    if "train" not in data_table and "id" in snapshots:  # In a zero-shot study, `id` also supplies the class names.
        snapshots["train"] = snapshots["id"]
    memory = build_memory_inputs(snapshots, modules, arguments.transform)
    saved_directory = get_saved_directory(hash_json(str(Path.cwd()), repr(data_table.get("train"))))
    detector_entries = None if arguments.detectors is None else list(map(_expand_label, arguments.detectors))
    if detector_entries == []:
        raise InvalidInputError("detectors is empty. List at least one, or omit it for the built-in detectors.")
    study = build_study(tables, _ORIGIN, Path.cwd(), saved_directory, detector_entries)

    models = dict(study.models)
    for model_name in modules:
        given_keys = model_tables[model_name].keys() | {"fit"}
        models[model_name] = ModelSpec.model_construct(**{key: getattr(models[model_name], key) for key in given_keys})
    fingerprints = [module.fingerprint for module in modules.values()]
    labels = [detector.label for detector in study.detectors]
    digest = hash_json(repr(tables), fingerprints, memory.transform and memory.transform.digest, labels)
    return replace(study, name=name, models=models, memory=memory, digest=digest)


def _expand_label(entry: DetectorInput) -> DetectorInput:
    """Convert a label such as "knn-distance(k=5)" to an entry of a study file, and return any other unchanged."""
    if not isinstance(entry, str) or "(" not in entry:
        return entry
    name, _, parameter_text = entry.strip().removesuffix(")").partition("(")
    return {"name": name.strip(), **parse_label_parameters(build_detector(name.strip()), parameter_text)}


def _is_set_table(value: object) -> bool:
    """Return whether `value` is a dictionary of one set and its options, as opposed to one of sets by name."""
    return type(value) is dict and ("data" in value or "path" in value)


def _build_data_table(arguments: StudyArguments, snapshots: dict[str, SetSnapshot]) -> dict[str, Any]:
    """Return the [data] table for `arguments`, and add each set that is no path to `snapshots`."""
    snapshots_by_object: dict[int, SetSnapshot] = {}

    def build_entry(name: str, value: SetInput) -> dict[str, Any]:
        options = dict(value) if _is_set_table(value) else {"data": value}
        if "data" in options and "path" in options:
            raise InvalidInputError(f'Set "{name}" has both "data" and "path". Keep one.')
        data = options.pop("data" if "data" in options else "path")
        options = {key: os.fspath(option) if is_path(option) else option for key, option in options.items()}
        if is_path(data):
            return {"path": os.fspath(data), **options}
        if id(data) not in snapshots_by_object:
            snapshots_by_object[id(data)] = capture_set(data, name)
        snapshots[name] = snapshots_by_object[id(data)]
        return {"path": format_set_description(data, snapshots[name]), **options}

    table: dict[str, Any] = {}
    for key in ("train", "id"):
        if getattr(arguments, key) is not None:
            table[key] = build_entry(key, getattr(arguments, key))
    for key in ("ood", "audit", "shifted"):
        sets = getattr(arguments, key)
        if sets is None:
            continue
        if not isinstance(sets, Mapping) or (_is_set_table(sets) and len(sets) > 1):
            sets = {key: sets}
        table[key] = {str(name): build_entry(str(name), value) for name, value in sets.items()}
    if arguments.tune is not None:
        if not isinstance(arguments.tune, Mapping) or arguments.tune.keys() != {"id", "ood"}:
            raise InvalidInputError('tune must be a dictionary of two sets, with the keys "id" and "ood".')
        names = dict(zip(("id", "ood"), TUNING_SET_NAMES, strict=True))
        table["tune"] = {key: build_entry(name, arguments.tune[key]) for key, name in names.items()}
    if arguments.pixel_range is not None:
        table["pixel_range"] = arguments.pixel_range
    return table


def format_set_description(data: SetInput, snapshot: SetSnapshot) -> str:
    """Return the text that stands for the path of the set `data`. Equal descriptions mean equal images."""
    return f"<{type(data).__name__} {snapshot.digest}>"


def _build_model_table(name: str, model: ModelInput, modules: dict[str, ModuleSnapshot]) -> dict[str, Any]:
    """Return the `[models.NAME]` table for `model`, and add a copy of its `nn.Module`, if any, to `modules`."""
    is_table = isinstance(model, Mapping) and not is_module(model)
    table = {
        key: os.fspath(value) if is_path(value) else value
        for key, value in (model.items() if is_table else [("backbone", model)])
    }
    backbone = table.get("backbone", "")
    if isinstance(backbone, str):
        return table
    if not is_module(backbone):
        raise InvalidInputError(
            f'Model "{name}" is of type {type(backbone).__name__}. Give a torch.nn.Module, the name of a backbone, or '
            "a dictionary of model settings."
        )
    if unused_keys := sorted(table.keys() & _KEYS_WITHOUT_EFFECT_ON_MODULES):
        raise ConfigError(f'Model "{name}": "{unused_keys[0]}" does not apply to an nn.Module, which is used as it is.')
    if table.get("fit", "none") not in _MODULE_FITS:
        raise ConfigError(f'Model "{name}": an nn.Module stays frozen, so fit must be one of {_MODULE_FITS}.')
    modules[name] = ModuleSnapshot(backbone)
    return table | {"backbone": f"module:{modules[name].class_name}"}
