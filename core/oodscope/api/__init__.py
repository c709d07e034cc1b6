"""The boundary of the library: everything that the command line and the dashboard use.

They import only this package, `oodscope` and `oodscope.analysis`. This package's modules validate arguments and
dataset roles, and hide the workspace, the cache and its keys:

- `results`: `open_study` and `Results`, with `tables`, `precompute` and `validation` behind them.
- `comparison`: choosing and comparing detectors.
- `review` and `verdicts`: the review queue, and the reviewers' verdicts.
- `quality`: outliers, duplicates and label errors within one dataset.
- `explorer`: selections of a pool's images, and their aggregates.
- `images` and `heatmaps`: image IDs, uploads and anomaly heatmaps.
- `background`: partial rankings and warm-up, for a server.
- `estimates`: results on a stand-in OOD set.
- `cache`: the cache's size, and pruning.

Value types, formatters, and functions that take only paths or public objects are re-exported without a wrapper.
"""

from oodscope.api.background import PartialResults, iter_partial_results, warm_up
from oodscope.api.cache import CacheUsage, measure_cache
from oodscope.api.comparison import (
    compute_max_neighbor_count,
    compute_mean_metrics,
    get_selectable_detectors,
    render_ranking,
)
from oodscope.api.estimates import EstimatedResults, can_estimate_results, open_estimated_results
from oodscope.api.explorer import Explorer
from oodscope.api.heatmaps import (
    Heatmap,
    find_heatmap_pool,
    get_heatmap_calibration_id,
    get_heatmap_id,
    render_pool_heatmap,
    render_subject_heatmap,
)
from oodscope.api.images import check_has_network, decode_upload, find_image_set, get_content_id, has_labels
from oodscope.api.quality import QualityReport, check, check_training_set, list_read_issues
from oodscope.api.results import Results, open_study
from oodscope.api.review import (
    MAX_PAGE_IMAGES,
    FlagExplanation,
    ImageGroup,
    QueuedImage,
    QueueFilters,
    QueuePage,
    ReviewSession,
    explain_ranked_image,
)
from oodscope.api.studies import create_study
from oodscope.api.verdicts import (
    RecordedVerdict,
    build_export_table,
    build_review_table,
    count_pending_changes,
    list_training_classes,
    record_verdict,
)
from oodscope.audit.diagnosis import Diagnosis, Finding, build_summary_table
from oodscope.audit.flags import AuditResult, FlagRule
from oodscope.config.schema import Study
from oodscope.config.template import find_data_only_studies, find_unused_study_name, write_study
from oodscope.data import ImageSet
from oodscope.demo import delete_trained_weights, write_demo
from oodscope.detectors.explanations import has_typicality_terms
from oodscope.detectors.introspection import get_description, is_transductive, needs_ood_neighbors
from oodscope.detectors.parameters import DetectorParameter, copy_with_parameters, list_parameters
from oodscope.display.formats import TableFormat, format_count, format_distance, format_p_value, render_table
from oodscope.display.thumbnails import (
    MAX_UPLOAD_MB,
    encode_image,
    encode_thumbnail,
    estimate_aspect_ratio,
    select_evenly_spaced_indices,
    to_data_url,
)
from oodscope.evaluation.binning import MISSING_LABEL, BinnedColumn
from oodscope.evaluation.exploration.selection import ScatterPlot, Selection
from oodscope.evaluation.exploration.summary import DetectionSummary, ImageOrder, SelectionSummary
from oodscope.evaluation.exploration.table import AGREEMENT_COLUMN, OUTCOME_COLUMN, PURITY_COLUMN
from oodscope.evaluation.image_analysis import distort_image
from oodscope.evaluation.metrics_table import (
    METRIC_TITLES,
    get_wilcoxon_skip_reason,
    rank_detectors,
    summarize_metrics_table,
    to_higher_is_better,
)
from oodscope.evaluation.selection.expectation import RecallExpectation
from oodscope.evaluation.selection.ranking import DetectorSelection
from oodscope.evaluation.statistics.intervals import describe_paired_test
from oodscope.experiment import Pool, Run
from oodscope.experiment.anomaly_maps import calibrate_anomaly_maps, is_calibrated, supports_anomaly_maps
from oodscope.experiment.cache_maintenance import mark_cache_in_use
from oodscope.experiment.study_editor import add_set, remove_set
from oodscope.experiment.workspace import resolve_cache_directory
from oodscope.quality.preview import SetPreview, preview_set
from oodscope.review.sorting import describe_sort_result, find_unused_directory
from oodscope.review.summary import (
    add_settings_columns,
    compute_detector_agreement,
    compute_review_progress,
    count_verdicts,
    describe_review_status,
)
from oodscope.review.verdicts import VERDICT_VALUES, Verdict
from oodscope.runtime.errors import format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.logs import replace_control_characters
from oodscope.runtime.progress import ProgressBar, check_cancelled

__all__ = [
    "AGREEMENT_COLUMN",
    "MAX_PAGE_IMAGES",
    "MAX_UPLOAD_MB",
    "METRIC_TITLES",
    "MISSING_LABEL",
    "OUTCOME_COLUMN",
    "PURITY_COLUMN",
    "VERDICT_VALUES",
    "Array",
    "AuditResult",
    "BinnedColumn",
    "CacheUsage",
    "DetectionSummary",
    "DetectorParameter",
    "DetectorSelection",
    "Diagnosis",
    "EstimatedResults",
    "Explorer",
    "Finding",
    "FlagExplanation",
    "FlagRule",
    "Heatmap",
    "ImageGroup",
    "ImageOrder",
    "ImageSet",
    "PartialResults",
    "Pool",
    "ProgressBar",
    "QualityReport",
    "QueueFilters",
    "QueuePage",
    "QueuedImage",
    "RecallExpectation",
    "RecordedVerdict",
    "Results",
    "ReviewSession",
    "Run",
    "ScatterPlot",
    "Selection",
    "SelectionSummary",
    "SetPreview",
    "Study",
    "TableFormat",
    "Verdict",
    "add_set",
    "add_settings_columns",
    "build_export_table",
    "build_review_table",
    "build_summary_table",
    "calibrate_anomaly_maps",
    "can_estimate_results",
    "check",
    "check_cancelled",
    "check_has_network",
    "check_training_set",
    "compute_detector_agreement",
    "compute_max_neighbor_count",
    "compute_mean_metrics",
    "compute_review_progress",
    "copy_with_parameters",
    "count_pending_changes",
    "count_verdicts",
    "create_study",
    "decode_upload",
    "delete_trained_weights",
    "describe_paired_test",
    "describe_review_status",
    "describe_sort_result",
    "distort_image",
    "encode_image",
    "encode_thumbnail",
    "estimate_aspect_ratio",
    "explain_ranked_image",
    "find_data_only_studies",
    "find_heatmap_pool",
    "find_image_set",
    "find_unused_directory",
    "find_unused_study_name",
    "format_count",
    "format_distance",
    "format_p_value",
    "format_suggestion",
    "get_content_id",
    "get_description",
    "get_heatmap_calibration_id",
    "get_heatmap_id",
    "get_selectable_detectors",
    "get_wilcoxon_skip_reason",
    "has_labels",
    "has_typicality_terms",
    "is_calibrated",
    "is_transductive",
    "iter_partial_results",
    "list_parameters",
    "list_read_issues",
    "list_training_classes",
    "mark_cache_in_use",
    "measure_cache",
    "needs_ood_neighbors",
    "open_estimated_results",
    "open_study",
    "preview_set",
    "rank_detectors",
    "record_verdict",
    "remove_set",
    "render_pool_heatmap",
    "render_ranking",
    "render_subject_heatmap",
    "render_table",
    "replace_control_characters",
    "resolve_cache_directory",
    "select_evenly_spaced_indices",
    "summarize_metrics_table",
    "supports_anomaly_maps",
    "to_data_url",
    "to_higher_is_better",
    "warm_up",
    "write_demo",
    "write_study",
]
