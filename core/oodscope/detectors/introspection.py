"""Properties of a detector that follow from its class, its parameters and its `Attachments` (grid and title)."""

from inspect import cleandoc

from oodscope.detectors.base import Detector, Need, NeighborDetector


def get_description(detector: Detector) -> str:
    """Return the class docstring of `detector` as one line."""
    docstring = cleandoc(type(detector).__doc__ or "")
    return " ".join(docstring.split())


def get_display_name(detector: Detector) -> str:
    """Return the title of `detector`, or its label if it has no title."""
    return detector.attachments.title or detector.label


def is_builtin(detector: Detector) -> bool:
    """Return whether `detector` runs only oodscope's code, rather than a user's or another library's."""
    return type(detector).__module__.startswith("oodscope.") and not detector.traits.wraps_library


def has_fit(detector: Detector) -> bool:
    """Return whether `detector` overrides `fit`."""
    return type(detector).fit is not Detector.fit


def is_transductive(detector: Detector) -> bool:
    """Return whether a score of `detector`, or of any candidate in its grid, depends on other images of the pool."""
    grid = detector.attachments.grid
    tuned_group_sizes = grid.values.get("group", ()) if grid else ()
    return Need.POOL in detector.needs or any(size > 1 for size in (detector.group, *tuned_group_sizes))


def needs_ood_neighbors(detector: Detector) -> bool:
    """Return whether `detector` performs poorly on an outlier that has no similar outliers in the pool."""
    if detector.traits.uses_entire_pool:  # Such a detector gives an isolated outlier its inductive score.
        return detector.group > 1
    return is_transductive(detector)


def uses_neighbor_search(detector: Detector) -> bool:
    """Return whether `detector` may search the training set. This is assumed for any detector that is not built in."""
    return not is_builtin(detector) or isinstance(detector, NeighborDetector) or detector.traits.searches_train


def fits_on_tuning_set(detector: Detector) -> bool:
    """Return whether `detector` is fitted on the ID set under [data.tune] instead of the training set."""
    return is_builtin(detector) and getattr(detector, "fit_on", None) == "tune"


def needs_tuning_sets(detector: Detector) -> bool:
    """Return whether `detector` requires the sets under [data.tune]."""
    return detector.attachments.grid is not None or fits_on_tuning_set(detector)
