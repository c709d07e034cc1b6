"""Parameter grids for tuning a detector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from oodscope.detectors.parameters import copy_with_parameters
from oodscope.runtime.errors import ConfigError

if TYPE_CHECKING:
    from oodscope.detectors.base import Detector

MAX_GRID_SIZE = 1000


@dataclass(frozen=True)
class ParameterGrid:
    """The candidate values of each tuned parameter."""

    values: Mapping[str, tuple[Any, ...]]
    # A preset's values were selected for other data, so those that are too large for this data are skipped.
    is_preset: bool = False

    def list_settings(self) -> list[dict[str, Any]]:
        """Return every combination. The first parameter varies fastest, so ties are broken as in OpenOOD."""
        combinations = product(*reversed(list(self.values.values())))
        return [dict(zip(self.values, reversed(combination), strict=True)) for combination in combinations]


def build_grid(
    detector: Detector, values: Mapping[str, Sequence[Any]], is_preset: bool = False
) -> ParameterGrid | None:
    """Return a grid of the distinct `values`, validated as parameters of `detector`, or None if `values` is empty."""
    if not isinstance(values, Mapping) or not all(map(_is_nonempty_sequence, values.values())):
        raise ConfigError(f'Detector "{detector.name}": `tune` needs lists of values, as in {{ k = [5, 10] }}.')
    grid_size = math.prod(map(len, values.values()))
    if grid_size > MAX_GRID_SIZE:
        raise ConfigError(
            f'Detector "{detector.name}": its grid has {grid_size:,} settings. The limit is {MAX_GRID_SIZE:,}.'
        )
    distinct_values = {}
    for name, raw_values in values.items():
        validated_values = [getattr(copy_with_parameters(detector, {name: value}), name) for value in raw_values]
        # A value may be an unhashable list, so values are compared by their repr.
        distinct_values[name] = tuple({repr(value): value for value in validated_values}.values())
    return ParameterGrid(distinct_values, is_preset) if distinct_values else None


def list_candidates[DetectorT: Detector](detector: DetectorT) -> list[DetectorT]:
    """Return an unfitted detector without a grid for each combination in the grid of `detector`."""
    grid = detector.attachments.grid or ParameterGrid({})
    return [replace(detector, **settings) for settings in grid.list_settings()]


def get_tuned_values(detector: Detector) -> dict[str, Any]:
    """Return the current values of the parameters in the grid of `detector`: after tuning, the selected values."""
    grid = detector.attachments.grid
    return {name: getattr(detector, name) for name in grid.values} if grid else {}


def has_preset_grid(detector: Detector) -> bool:
    """Return whether `detector` has a grid that comes from a preset."""
    grid = detector.attachments.grid
    return grid is not None and grid.is_preset


def _is_nonempty_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) and len(value) > 0
