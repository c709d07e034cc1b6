"""Parsing of detector labels such as `knn-distance(k=5)`."""

import re
from typing import Any

from oodscope.detectors.base import Detector
from oodscope.detectors.parameters import list_parameters


def parse_label_parameters(detector: Detector, parameter_text: str) -> dict[str, Any]:
    """Return the values in `parameter_text`, the part of a label of `detector` between its parentheses."""
    parsers = {parameter.name: parameter.parse_value for parameter in list_parameters(detector)}
    values = {}
    # A comma inside a list is not followed by a parameter name.
    for assignment in filter(None, re.split(r",\s*(?=\w+\s*=|$)", parameter_text)):
        name, _, value_text = assignment.partition("=")
        name = name.strip()
        values[name] = parsers.get(name, str)(value_text)
    return values
