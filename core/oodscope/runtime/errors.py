"""The exceptions that oodscope raises for problems that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_NAMES = 30


class OodscopeError(Exception):
    """The base class of oodscope's errors. The message names the cause and the remedy."""


class InvalidInputError(OodscopeError):
    """An argument of a function or command is invalid, or does not apply to this study."""


class ConfigError(OodscopeError):
    """A study file, or the settings of a model or detector, are invalid."""


class DataError(OodscopeError):
    """A set's images, labels, features or scores, or a user's checkpoint, are unreadable or inconsistent."""


class StorageError(OodscopeError):
    """A file cannot be written, or a file that oodscope stored is corrupt or has a newer format."""


class ResourceError(OodscopeError):
    """Memory, a device, a port, a download or an optional package is unavailable."""


class UserCodeError(OodscopeError):
    """A user's detector or backbone cannot be imported, raised an exception, or broke its contract."""


class NotReadyError(OodscopeError):
    """The requested value depends on a job that has not run yet."""


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `unknown_name`, or else lists the valid names."""
    names = list(valid_names)
    close_matches = get_close_matches(unknown_name.lower(), names, n=1)
    if close_matches:
        return f'Did you mean "{close_matches[0]}"?'
    ending = ", ..." if len(names) > MAX_LISTED_NAMES else "."
    return f"Choose from: {', '.join(names[:MAX_LISTED_NAMES])}{ending}"
