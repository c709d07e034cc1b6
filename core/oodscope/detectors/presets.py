"""OpenOOD v1.5's names for detectors, and its variants and grids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DETECTOR_ALIASES = {
    "ebo": "energy",
    "klm": "kl-matching",
    "knn": "knn-plus",
    "mds": "mahalanobis",
    "mls": "max-logit",
    "rmds": "rmd",
}


@dataclass(frozen=True)
class PresetVariant:
    """A preset's title, parameters and grid for one built-in detector."""

    title: str
    fixed_parameters: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Used instead of `grid` in a study that does not tune.
    untuned_parameters: Mapping[str, Any] = field(default_factory=dict)
    fits_on_tuning_set: bool = False


Preset = Mapping[str, PresetVariant]

_KEPT_FRACTIONS = (0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)  # above the 65th to the 95th percentile
OPENOOD_PRESET: Preset = {
    "msp": PresetVariant("MSP"),
    "odin": PresetVariant("ODIN", grid={"temperature": (1, 10, 100, 1000), "epsilon": (0.0014, 0.0028)}),
    "mahalanobis": PresetVariant("MDS"),
    "rmd": PresetVariant("RMDS"),
    "energy": PresetVariant("EBO"),
    "react": PresetVariant("ReAct", grid={"quantile": (0.85, 0.9, 0.95, 0.99)}, fits_on_tuning_set=True),
    "max-logit": PresetVariant("MLS"),
    "kl-matching": PresetVariant("KLM", fits_on_tuning_set=True),
    "vim": PresetVariant("ViM", grid={"dim": (256, 1000)}),
    "knn-plus": PresetVariant("KNN", grid={"k": (50, 100, 200, 500, 1000)}, untuned_parameters={"k": 50}),
    "ash": PresetVariant("ASH", {"variant": "b"}, {"kept": _KEPT_FRACTIONS}, {"kept": 0.1}),
    "gen": PresetVariant(
        "GEN",
        grid={"gamma": (0.01, 0.1, 0.5, 1, 2, 5, 10), "top": (10, 50, 100, 200, 500, 1000)},
        untuned_parameters={"top": 100},
    ),
    "nnguide": PresetVariant("NNGuide", {"k": 100, "share": 0.01}),
    "scale": PresetVariant("SCALE", grid={"kept": _KEPT_FRACTIONS}, untuned_parameters={"kept": 0.15}),
    "fdbd": PresetVariant("fDBD", grid={"centred": (True, False)}),
}
PRESETS = {"openood": OPENOOD_PRESET}


def normalize_detector_name(name: str) -> str:
    """Return the built-in detector name for `name`, which may have any case or be one of OpenOOD's aliases."""
    lowercase_name = name.strip().lower()
    return DETECTOR_ALIASES.get(lowercase_name, lowercase_name)
