"""OOD detectors, one per module. A detector class in any module of this package is registered automatically."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from oodscope.data.text import resolve_user_path
from oodscope.detectors.base import Detector, Need, NeighborDetector, Paper, copy_with_attachments
from oodscope.detectors.external.from_file import ScoreFileDetector, get_scores_file
from oodscope.detectors.external.pytorch_ood import PYTORCH_OOD_PREFIX, get_adapter_class
from oodscope.detectors.grid import build_grid, get_tuned_values
from oodscope.detectors.introspection import is_builtin
from oodscope.detectors.parameters import copy_with_parameters, list_parameters
from oodscope.detectors.presets import DETECTOR_ALIASES, Preset, PresetVariant, normalize_detector_name
from oodscope.runtime import plugins
from oodscope.runtime.errors import ConfigError, UserCodeError, format_suggestion

__all__ = ["Detector", "Need", "NeighborDetector", "Paper", "build_detector", "built_in"]


@cache
def built_in() -> dict[str, type[Detector]]:
    """List the built-in detectors.

    Returns:
        The detector classes by name, in alphabetical order.
    """
    classes_by_name = {}
    for module_info in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(module_info.name)
        for member in vars(module).values():
            if _is_detector_class(member):
                classes_by_name[member.name] = member
    return dict(sorted(classes_by_name.items()))


def build_detector(
    entry: str | Mapping[str, Any], directory: Path = Path(), preset: Preset | None = None, can_tune: bool = False
) -> Detector:
    """Build a detector from its entry in a study file.

    Args:
        entry: A detector name, or a mapping with `name`, parameters, and optionally `tune`, `title` and `scores`.
        directory: The directory in which score files and users' modules are resolved.
        preset: Variants that replace the defaults of built-in detectors.
        can_tune: Whether the study has tuning sets, which enables the preset's grids.

    Returns:
        The unfitted detector.

    Raises:
        ConfigError: If the name, a parameter, the grid or the title is invalid.
        UserCodeError: If a user's detector class cannot be imported or instantiated.
    """
    settings: dict[str, Any] = {"name": entry} if isinstance(entry, str) else dict(entry)
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise ConfigError(f'The detector {settings} needs a name, as in {{ name = "typicality", k = 20 }}.')
    default_detector = _build_default_detector(name, settings.pop("scores", None), directory)
    # A user's detector may have a parameter called `tune` or `title`, which takes precedence.
    parameter_names = {parameter.name for parameter in list_parameters(default_detector)}
    grid_values = None if "tune" in parameter_names else settings.pop("tune", None)
    title = None if "title" in parameter_names else settings.pop("title", None)

    detector = copy_with_parameters(default_detector, settings).with_grid({} if grid_values is None else grid_values)
    conflicting_names = settings.keys() & get_tuned_values(detector).keys()
    if conflicting_names:
        raise ConfigError(f'Detector "{name}": {min(conflicting_names)} is both given and under `tune`. Keep one.')
    if preset and detector.name in preset and is_builtin(detector) and not get_scores_file(detector):
        detector = _apply_preset(default_detector, preset[detector.name], settings, grid_values, can_tune)
    return detector if title is None else detector.with_title(title)


def _is_detector_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Detector) and is_dataclass(value) and hasattr(value, "name")


def _build_default_detector(name: str, scores_path: Any, directory: Path) -> Detector:
    """Return the detector `name` with default parameters. With a `scores_path`, it reads its scores from that file."""
    if scores_path is not None:
        path_pattern = str(scores_path)
        return ScoreFileDetector(name, resolve_user_path(path_pattern, directory), path_pattern, directory)
    detector_class = _find_detector_class(name, directory)
    try:
        return detector_class()
    except TypeError as error:
        raise UserCodeError(
            f'Detector "{name}" needs a `score` method and a default for each field: {error}.'
        ) from error


def _find_detector_class(name: str, directory: Path) -> type[Detector]:
    if name.startswith(PYTORCH_OOD_PREFIX):
        return get_adapter_class(name.removeprefix(PYTORCH_OOD_PREFIX))
    if ":" in name:
        plugin = plugins.load_plugin(name, directory)
        if not _is_detector_class(plugin):
            raise UserCodeError(f'"{name}" must be a frozen dataclass that extends oodscope.Detector and has a name.')
        return plugin
    detector_class = built_in().get(normalize_detector_name(name))
    if detector_class is None:
        raise ConfigError(f'Unknown detector "{name}". {format_suggestion(name, [*built_in(), *DETECTOR_ALIASES])}')
    return detector_class


def _apply_preset(
    default_detector: Detector,
    variant: PresetVariant,
    settings: Mapping[str, Any],
    grid_values: Mapping[str, Any] | None,
    can_tune: bool,
) -> Detector:
    """Merge `variant` with the entry's `settings` and `grid_values`, which win. An empty grid disables tuning."""
    preset_settings = dict(variant.fixed_parameters)
    if variant.fits_on_tuning_set and can_tune:
        preset_settings["fit_on"] = "tune"
    preset_grid_values: dict[str, Any] = {}
    if can_tune and grid_values != {}:
        preset_grid_values = {name: values for name, values in variant.grid.items() if name not in settings}
    else:
        preset_settings |= variant.untuned_parameters
    detector = copy_with_parameters(default_detector, preset_settings | dict(settings))
    grid = build_grid(detector, preset_grid_values | dict(grid_values or {}), is_preset=not grid_values)
    # The preset's title would misdescribe a detector with custom settings.
    return copy_with_attachments(detector, grid=grid, title="" if settings else variant.title)
