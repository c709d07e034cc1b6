"""`open_study`, and the `Results` that it returns. Each module of this package defines one group of its methods."""

from collections.abc import Sequence
from pathlib import Path

from oodscope.api.results.display import DisplayMethods
from oodscope.api.results.exports import ExportMethods
from oodscope.api.results.plots import PlotMethods
from oodscope.api.results.review import ReviewMethods
from oodscope.api.results.selection import SelectionMethods
from oodscope.api.results.slices import SliceMethods
from oodscope.config.schema import Study
from oodscope.detectors import Detector
from oodscope.experiment import Workspace
from oodscope.experiment.cache_maintenance import register_study
from oodscope.review.orphans import check_no_orphaned_directory


def open_study(
    path: str | Path | Study, cache: str | Path | None = None, detectors: Sequence[Detector] = ()
) -> Results:
    """Open and validate a study file, without running any model.

    Args:
        path: The study's TOML file, or the `study` of other results.
        cache: The cache directory. Default: the environment variable `OODSCOPE_CACHE`, or else `cache/` beside the
            study file.
        detectors: Detector objects to evaluate in addition to those in the study file.

    Returns:
        The study's results, which are computed on demand.

    Raises:
        ConfigError: If the study file, or the settings of a model or detector, are invalid.
        DataError: If a dataset is missing, unreadable or inconsistent with the others.
    """
    workspace = Workspace(path, cache, detectors)
    workspace.validate()
    check_no_orphaned_directory(workspace)
    register_study(workspace)
    return Results(workspace)


class Results(DisplayMethods, PlotMethods, SliceMethods, ExportMethods, ReviewMethods, SelectionMethods):
    """The scores, metrics and flags of a study, as it was when `open_study` opened it.

    Each method computes only what the cache lacks, so the first call may train models and embed images. Any method
    that computes may therefore raise an `OodscopeError` about the data or a model, besides the errors that it lists.

    A `detector` argument is a `Detector`, or a label such as `"knn-distance(k=5)"`.
    """
