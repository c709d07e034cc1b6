"""Checks of the public API's arguments, which run before any computation starts."""

from collections.abc import Collection

from oodscope.config.schema import Study
from oodscope.runtime.errors import InvalidInputError, format_suggestion


def check_choice(value: object, choices: Collection[str], name: str) -> None:
    """Require that `value`, the argument for the parameter `name`, is one of `choices`."""
    if value not in choices:
        raise InvalidInputError(f'{name} has the unknown value "{value}". {format_suggestion(str(value), choices)}')


def check_type(value: object, expected_type: type, name: str, remedy: str) -> None:
    """Require that `value`, the argument for the parameter `name`, is an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        raise InvalidInputError(
            f"{name} must be of type {expected_type.__name__}; got {type(value).__name__}. {remedy}"
        )


def check_name_list(values: object, name: str) -> None:
    """Reject a single string for the parameter `name`, since it would be read as a sequence of characters."""
    if isinstance(values, str) and values:
        raise InvalidInputError(f'{name} must be a list of names; got the string "{values}". Pass ["{values}"].')


def check_ood_name(study: Study, ood: str, *, allow_group: bool = True) -> None:
    """Require that `ood` names one of the study's OOD sets or, if `allow_group`, a group of them."""
    valid_names = study.list_pool_names("ood")
    if allow_group:
        valid_names = [*valid_names, *study.groups]
    if ood in valid_names:
        return
    if ood in study.list_pool_names("audit"):
        raise InvalidInputError(
            f'Metrics need a set that is known to be OOD, but "{ood}" is an audit set, whose images may be ID or OOD. '
            "Use a set under [data.ood], or flag this set's images with `results.audit()`."
        )
    remedy = format_suggestion(str(ood), valid_names) if valid_names else "Add one under [data.ood]."
    raise InvalidInputError(f'The study has no OOD set{" or group" if allow_group else ""} "{ood}". {remedy}')
