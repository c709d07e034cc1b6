"""Normalisation of class names, which decides whether two labels denote the same class."""

from collections.abc import Iterable

import numpy as np

from oodscope.data.text import normalize_nfc
from oodscope.runtime.lazy_array import Array


def normalize_class_name(name: str) -> str:
    """Collapse whitespace in `name` and fold its case. A single letter keeps its case, as glyph datasets need."""
    collapsed_name = " ".join(normalize_nfc(name).split())
    return collapsed_name.casefold() if len(collapsed_name) > 1 else collapsed_name


def find_canonical_spellings(labels: Array) -> list[str]:
    """Return the most frequent spelling of each class in `labels` (N,). A tie goes to the first in sorted order."""
    names, counts = np.unique(labels, return_counts=True)
    ascending_order = np.lexsort((-np.arange(len(names)), counts))
    spelling_by_class = {normalize_class_name(name): name for name in names[ascending_order].tolist()}
    return list(spelling_by_class.values())


def apply_spellings(labels: Array, spellings: Iterable[str]) -> Array:
    """Replace each of `labels` (N,) with the entry of `spellings` that denotes the same class, if there is one."""
    spelling_by_class = {normalize_class_name(name): name for name in spellings}
    names, name_indices = np.unique(labels, return_inverse=True)
    respelled_names = [spelling_by_class.get(normalize_class_name(name), name) for name in names.tolist()]
    return np.array(respelled_names, str)[name_indices]
