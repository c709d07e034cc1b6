"""Listing, validating and replacing a detector's parameters, which are its dataclass fields."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any, get_type_hints

from annotated_types import Interval
from pydantic import TypeAdapter, ValidationError

from oodscope.runtime.errors import ConfigError, format_suggestion

if TYPE_CHECKING:
    from oodscope.detectors.base import Detector

# The `metadata` of a detector's field that is not a parameter.
NOT_A_PARAMETER = {"is_parameter": False}
_EXCLUSIVE_BOUND_MARGIN = 1e-6


@dataclass(frozen=True)
class DetectorParameter:
    """One parameter of a detector. `minimum` and `maximum` are inclusive, or None if unbounded."""

    name: str
    value: Any
    default: Any
    minimum: float | None
    maximum: float | None

    def parse_value(self, text: str) -> Any:
        """Return the value in `text`, which comes from an input field or a detector label such as `knn-distance(k=5)`.

        The text of the current value gives that value, and a Python container or None is evaluated as a literal. Any
        other text stays a string, which `validate_parameters` converts to the parameter's type.
        """
        text = text.strip()
        if text == str(self.value):
            return self.value
        if not isinstance(self.value, str) and text.startswith(("[", "(", "{", "None")):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                return ast.literal_eval(text)
        return text


def list_parameters(detector: Detector) -> list[DetectorParameter]:
    """Return the parameters of `detector` in declaration order, but with `group` last."""
    annotations = _get_annotations(type(detector))
    parameters = []
    for field in fields(detector):
        if field.metadata == NOT_A_PARAMETER:
            continue
        value = getattr(detector, field.name)
        default = None if field.default is MISSING else field.default
        minimum, maximum = _get_inclusive_bounds(annotations[field.name], value)
        parameters.append(DetectorParameter(field.name, value, default, minimum, maximum))
    return sorted(parameters, key=lambda parameter: parameter.name == "group")


def validate_parameters(detector: Detector) -> dict[str, Any]:
    """Return the non-default parameters of `detector` converted to their annotated types, or raise `ConfigError`."""
    annotations = _get_annotations(type(detector))
    values = {}
    for parameter in list_parameters(detector):
        if parameter.value is parameter.default:
            continue
        try:
            values[parameter.name] = TypeAdapter(annotations[parameter.name]).validate_python(parameter.value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].replace("Input", "it")
            raise ConfigError(
                f'Detector "{detector.name}": {parameter.name} is {parameter.value!r}, but {cause}.'
            ) from error
    return values


def copy_with_parameters[DetectorT: Detector](detector: DetectorT, settings: Mapping[str, Any]) -> DetectorT:
    """Return a copy of `detector` with the parameter values in `settings`, and without its attachments.

    Each other parameter is reset to its default, or keeps its current value if its default is missing or None.
    """
    defaults = {
        parameter.name: parameter.value if parameter.default is None else parameter.default
        for parameter in list_parameters(detector)
    }
    for name in settings:
        if name not in defaults:
            raise ConfigError(
                f'Detector "{detector.name}" has no parameter "{name}". {format_suggestion(name, defaults)}'
            )
    return replace(detector, **defaults | dict(settings))


def _get_inclusive_bounds(annotation: Any, value: Any) -> tuple[float | None, float | None]:
    constraints = getattr(annotation, "__metadata__", ())
    interval: Any = next((constraint for constraint in constraints if isinstance(constraint, Interval)), Interval())
    margin = 1 if isinstance(value, int) else _EXCLUSIVE_BOUND_MARGIN
    minimum = interval.ge if interval.gt is None else interval.gt + margin
    maximum = interval.le if interval.lt is None else interval.lt - margin
    return minimum, maximum


@cache
def _get_annotations(detector_class: type) -> dict[str, Any]:
    return get_type_hints(detector_class, include_extras=True)
