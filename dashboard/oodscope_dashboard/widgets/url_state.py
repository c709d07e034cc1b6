"""Widgets that are bound to a URL query parameter, so that a copied link restores the view.

Streamlit silently replaces an invalid parameter with the widget's default. These wrappers raise an error instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from oodscope import OodscopeError
from oodscope.api import format_suggestion

_PREVIOUS_DEFAULTS_KEY = "_previous_defaults"


class InvalidQueryParameterError(OodscopeError):
    """The URL has a value for the parameter `key` that the page cannot display."""

    def __init__(self, key: str, value: str, reason: str) -> None:
        super().__init__(f'The URL parameter "{key}" has the invalid value "{value}". {reason}')
        self.key = key


@dataclass(frozen=True)
class _Parameter:
    key: str
    # Converts all of the parameter's occurrences in the URL to a widget value.
    parse: Callable[[list[str]], Any]
    # Returns why a widget value is invalid, or None if it is valid.
    get_error: Callable[[Any], str | None]
    # Returns whether a URL value is an option itself, where Streamlit recognises only the option's display text.
    is_unformatted: Callable[[str], bool] = lambda _: False

    def validate_url(self) -> None:
        """Raise if the URL's value is invalid, unless it is the widget's own value from the previous run.

        Another widget can invalidate that value: for example, selecting a smaller set invalidates the image number.
        """
        if texts := st.query_params.get_all(self.key):
            value = self.parse(texts)
            error = self.get_error(value)
            if error and value != st.session_state.get(self.key):
                raise InvalidQueryParameterError(self.key, ", ".join(texts), error)

    def bind_widget(self, default: Any) -> dict[str, Any]:
        """Set the widget's value if the URL has no valid one, and return the widget's binding arguments.

        A value that the user selected persists across pages. A default follows the data, such as the selected pool.
        """
        self.validate_url()
        state = st.session_state
        previous_defaults = state.setdefault(_PREVIOUS_DEFAULTS_KEY, {})
        texts = st.query_params.get_all(self.key)
        if not texts or self.get_error(self.parse(texts)):
            value = state.get(self.key)
            is_user_selected = value is not None and value != previous_defaults.get(self.key)
            # Assigning the value, even an unchanged one, makes Streamlit write it to the URL.
            state[self.key] = value if is_user_selected and not self.get_error(value) else default
        elif any(map(self.is_unformatted, texts)):
            state[self.key] = self.parse(texts)
        previous_defaults[self.key] = default
        return {"key": self.key, "bind": "query-params"}


def _get_option_error(value: str, options: Sequence[str]) -> str | None:
    if value in options:
        return None
    return format_suggestion(value, options) if options else "This study has no options for it."


def _parse_option(text: str, options: Sequence[str], format_option: Callable[[str], str]) -> str:
    return next((option for option in options if format_option(option) == text), text)


def _build_option_parameter(key: str, options: Sequence[str], format_option: Callable[[str], str] = str) -> _Parameter:
    return _Parameter(
        key,
        parse=lambda texts: _parse_option(texts[-1], options, format_option),
        get_error=lambda value: _get_option_error(value, options),
        is_unformatted=lambda text: format_option(text) != text,
    )


def _build_multi_option_parameter(
    key: str, options: Sequence[str], format_option: Callable[[str], str] = str
) -> _Parameter:
    def get_error(values: list[str]) -> str | None:
        errors = (_get_option_error(value, options) for value in values)
        return next(filter(None, errors), None)

    return _Parameter(
        key,
        parse=lambda texts: [_parse_option(text, options, format_option) for text in texts if text],
        get_error=get_error,
        is_unformatted=lambda text: format_option(text) != text,
    )


def _build_number_parameter(key: str, minimum: float | None, maximum: float | None, is_integer: bool) -> _Parameter:
    def parse_number(texts: list[str]) -> float:
        try:
            return int(texts[-1]) if is_integer else float(texts[-1])
        except ValueError:
            return math.nan

    def get_error(value: float) -> str | None:
        if isinstance(value, float) and not math.isfinite(value):
            return f"It must be {'an integer' if is_integer else 'a finite number'}."
        if minimum is not None and value < minimum:
            return f"The minimum is {minimum}."
        if maximum is not None and value > maximum:
            return f"The maximum is {maximum}."
        return None

    return _Parameter(key, parse_number, get_error)


def validate_option(key: str, options: Sequence[str]) -> None:
    """Validate the parameter of a select box that is not displayed."""
    _build_option_parameter(key, options).validate_url()


def validate_options(key: str, options: Sequence[str]) -> None:
    """Validate the parameter of a multiselect that is not displayed."""
    _build_multi_option_parameter(key, options).validate_url()


def select_option(
    label: str,
    key: str,
    options: Sequence[str],
    default: str | None = None,
    format_option: Callable[[str], str] = str,
    **settings: Any,
) -> str:
    """Display a select box. `default=None` selects the first option. The URL may have an option or its display text."""
    index = 0 if default is None else options.index(default)
    parameter = _build_option_parameter(key, options, format_option)
    return st.selectbox(label, options, index, format_option, **parameter.bind_widget(options[index]), **settings)


def select_options(
    label: str, key: str, options: Sequence[str], default: Sequence[str] = (), format_option: Callable[[str], str] = str
) -> list[str]:
    """Display a multiselect. The URL may have options or their display texts."""
    binding = _build_multi_option_parameter(key, options, format_option).bind_widget(list(default))
    return st.multiselect(label, options, list(default), format_option, **binding)


def select_tab(key: str, titles: Sequence[str]) -> tuple[str, DeltaGenerator]:
    """Display tabs, and return the title and the container of the open one."""
    binding = _build_option_parameter(key, titles).bind_widget(titles[0])
    tabs = st.tabs(titles, **binding)
    return next((title, tab) for title, tab in zip(titles, tabs, strict=True) if tab.open)


def render_number_input[Number: (int, float)](
    label: str, key: str, minimum: Number | None, maximum: Number | None, default: Number, **settings: Any
) -> Number:
    """Display a number input. It accepts only integers if `default` is an integer."""
    binding = _build_number_parameter(key, minimum, maximum, isinstance(default, int)).bind_widget(default)
    value: Any = st.number_input(label, minimum, maximum, default, **binding, **settings)
    return value


def select_integer(label: str, key: str, minimum: int, maximum: int, default: int) -> int:
    """Display a slider, unless `minimum` equals `maximum`."""
    parameter = _build_number_parameter(key, minimum, maximum, is_integer=True)
    if minimum == maximum:
        parameter.validate_url()
        return minimum
    return st.slider(label, minimum, maximum, default, **parameter.bind_widget(default))


def render_text_input(label: str, key: str, default: str, **settings: Any) -> str:
    """Display a text input."""
    binding = _Parameter(key, lambda texts: texts[-1], lambda _: None).bind_widget(default)
    return st.text_input(label, default, **binding, **settings)


def render_toggle(label: str, key: str, default: bool) -> bool:
    """Display a toggle."""
    parameter = _Parameter(
        key,
        lambda texts: {"true": True, "false": False}.get(texts[-1].lower(), texts[-1]),
        lambda value: None if isinstance(value, bool) else 'It must be "true" or "false".',
    )
    return st.toggle(label, default, **parameter.bind_widget(default))
