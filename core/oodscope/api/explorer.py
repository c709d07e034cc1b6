"""The operations of the dashboard's Explorer: selections of a pool's images, and the explanation of one image."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.api.results import Results
from oodscope.detectors import Detector
from oodscope.detectors.external.from_file import get_scores_file
from oodscope.evaluation.binning import BinnedColumn
from oodscope.evaluation.exploration.selection import (
    ProjectionPlot,
    ScatterPlot,
    Selection,
    compute_selection_mask,
    get_column,
)
from oodscope.evaluation.exploration.summary import (
    ImageOrder,
    SelectionSummary,
    rank_selection,
    reorder_images,
    summarize_selection,
)
from oodscope.evaluation.exploration.table import VERDICT_COLUMN, ExplorerTable
from oodscope.evaluation.image_analysis import Subject
from oodscope.evaluation.image_columns import get_pool_metadata
from oodscope.evaluation.thresholds import compute_threshold
from oodscope.experiment import Pool
from oodscope.numerics.validation import check_fraction
from oodscope.review.summary import get_pool_identities
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class ImageAssessment:
    """How unusual one `detector` finds an image: its `percentile` among the ID scores, and whether it is flagged."""

    detector: Detector
    percentile: float
    is_above_threshold: bool


class Explorer:
    """One pool under two detectors and one threshold, with the verdicts that are stored when it is created.

    Args:
        results: The study.
        pool: The result of `results.pool`.
        detector: The label of the detector that gives the scores.
        second_detector: The label of the detector to compare it with.
        true_negative_rate: The fraction of ID images at or below each detector's threshold.

    Raises:
        InvalidInputError: If a detector is unknown or unsupported, or if `true_negative_rate` is not from 0 to 1.
    """

    def __init__(
        self, results: Results, pool: Pool, detector: str, second_detector: str, true_negative_rate: float
    ) -> None:
        check_fraction(true_negative_rate, "true_negative_rate")
        self.results = results
        self.pool = pool
        self.verdicts = {} if pool.has_ood_labels else results.verdicts.read_latest()
        self.table = ExplorerTable(
            pool,
            pool.run.get_detector(detector),
            pool.run.get_detector(second_detector),
            true_negative_rate,
            {identity: verdict.verdict for identity, verdict in self.verdicts.items()},
        )

    def get_column(self, column_name: str) -> BinnedColumn:
        """Return one of `table.columns`, or raise `InvalidInputError`."""
        return get_column(self.table, column_name)

    def get_points(self, plot: ScatterPlot) -> Array:
        """Return each image's point in `plot`, shape (n_images, 2). A UMAP projection is computed on first use."""
        if isinstance(plot, ProjectionPlot):
            points = self.results.pool(self.pool.name, plot.model, plot.seed).coordinates
        else:
            points = np.column_stack([self.pool.compute_percentiles(label) for label in (plot.first, plot.second)])
        return points.astype(np.float32, copy=False)

    def compute_mask(self, selection: Selection) -> Array:
        """Return whether each image is in `selection`, or raise `InvalidInputError` for an unknown column or value."""
        return compute_selection_mask(self.table, selection, self.get_points)

    def summarize(self, mask: Array) -> SelectionSummary:
        """Return the counts, histogram, purity and curves of the images where `mask` is true."""
        return summarize_selection(self.table, mask)

    def reorder_images(self, summary: SelectionSummary, order: ImageOrder) -> Array:
        """Return the pool indices of the selection of `summary`, in the gallery's `order`."""
        return reorder_images(self.table, summary.ranking, order)

    def list_image_ids(self, mask: Array) -> list[str]:
        """Return the distinct verdict keys of the audit images where `mask` is true."""
        if self.pool.has_ood_labels:
            raise InvalidInputError(f'Verdicts apply to audit sets, but "{self.pool.name}" is an OOD set.')
        return list(dict.fromkeys(get_pool_identities(self.pool, np.flatnonzero(mask))))

    def build_export_table(self, mask: Array) -> pd.DataFrame:
        """Return one row per image where `mask` is true, by decreasing score, with the settings that scored it."""
        pool = self.pool
        table = self.table
        ranking = rank_selection(table, mask)
        scores = table.scores[ranking]
        results = pd.DataFrame({"score": scores, "above_threshold": scores > table.threshold}, ranking)
        if VERDICT_COLUMN in table.columns:
            target_verdicts = [self.verdicts.get(identity) for identity in get_pool_identities(pool, ranking)]
            verdicts = np.full(len(ranking), "", object)
            verdicts[pool.is_target[ranking]] = [verdict.verdict if verdict else "" for verdict in target_verdicts]
            results["verdict"] = verdicts
        results = results.assign(
            model=pool.run.name, seed=pool.run.seed, detector=table.detector.label, score_threshold=table.threshold
        )
        frames = [pool.images.take(ranking), get_pool_metadata(pool).take(ranking), results]
        return pd.concat(frames, axis=1).reset_index(drop=True)

    def find_image(self, set_name: str, row: int) -> int:
        """Return the index in the set `set_name` of the image whose `row` in the exports is given.

        Raises:
            InvalidInputError: If the study has no such set, or the set has no such row.
        """
        image_sets = self.pool.run.sets
        if set_name not in image_sets:
            raise InvalidInputError(f'The study has no set "{set_name}". {format_suggestion(set_name, image_sets)}')
        indices = np.flatnonzero(image_sets[set_name].source_rows == row)
        if not len(indices):
            raise InvalidInputError(
                f'Set "{set_name}" has no image {row}. It does not exist, is unreadable, or is not in the subset.'
            )
        return int(indices[0])

    def assess_image(self, subject: Subject) -> ImageAssessment:
        """Compare `subject` with the threshold.

        For an image outside the pool, the default detector replaces one that cannot score a single new image.
        """
        detector = self.table.detector
        if subject.position is None and (get_scores_file(detector) or detector.traits.uses_entire_pool):
            detector = self.pool.run.default_detector
        score = subject.score(detector)
        percentile = self.pool.convert_to_percentiles(np.array([score]), detector)[0]
        threshold = compute_threshold(self.pool, detector, self.table.true_negative_rate)
        return ImageAssessment(detector, float(percentile), score > threshold)
