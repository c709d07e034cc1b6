"""Print `signatures.json`: the parameters of each callable in the manual. Only commit 5cbd318 may run this script."""

import inspect
import json
import pkgutil

from oodscope import analysis
from oodscope_dashboard import figures

RESULTS_METHODS = (
    "add_to_training audit bibtex compare diagnose export flag formatted_table gains intervals plan queue record run "
    "save_guard scores sort table what_changed"
)
OTHER_NAMES = (
    "built_in check check_detector evaluate load_guard open_study p_values score Guard.check Progress.cancel "
    "Reference.head Reference.neighbors Detector.fit Detector.score Detector.with_grid Detector.with_title "
    "NeighborDetector.sweep"
)
names = [
    *(f"oodscope:{name}" for name in OTHER_NAMES.split()),
    *(f"oodscope:Results.{name}" for name in RESULTS_METHODS.split()),
    *(
        f"oodscope.analysis:{name}"
        for name in analysis.__all__
        if name not in ("Subject", "passing_at", "when_rare", "caught_only_by")
    ),
    *(f"oodscope.analysis:Subject.{name}" for name in ("in_pool", "of_picture", "percentiles", "distances")),
    *(f"oodscope_dashboard.figures:{name}" for name in figures.__all__ if not name.endswith("_trend")),
    "oodscope_dashboard.report:write_report",
]
# The manual calls the first parameter of some analysis functions `results`; they passed it on as `workspace`.
signatures = {
    name: " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters).replace("workspace", "results")
    for name in names
}
signatures["oodscope:Detector.with_grid"] = "self values"  # the manual does not show `is_preset`
print(json.dumps(signatures, indent=2))
