"""The Explorer's table: one row per image of a pool, with a score and binned columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.cache.keys import VIEWS
from oodscope.detectors import Detector
from oodscope.detectors.base import DEFAULT_K
from oodscope.evaluation.binning import BinnedColumn, bin_column
from oodscope.evaluation.image_columns import bin_pool_column, list_slice_columns
from oodscope.evaluation.purity import compute_ood_neighbor_fractions
from oodscope.evaluation.thresholds import compute_threshold, histogram
from oodscope.experiment import Pool
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property, memoize

# The names of derived columns start with "@", which distinguishes them from the pool's own columns.
OUTCOME_COLUMN = "@outcome"
PERCENTILE_COLUMN = "@percentile"
PURITY_COLUMN = "@purity"
AGREEMENT_COLUMN = "@agreement"
NEAREST_CLASS_COLUMN = "@nearest-class"
VERDICT_COLUMN = "verdict"

# An outcome's index is 2 × (the image is in the target set) + (its score is above the threshold).
OOD_OUTCOMES = ["true negative", "false positive", "false negative", "true positive"]
AUDIT_OUTCOMES = ["ID, below", "ID, above", "audit, below", "audit, above"]
_AGREEMENT_LABELS = ["neither", "only first", "only second", "both"]
_VERDICT_LABELS = {"": "not reviewed", "id": "ID", "ood": "OOD", "unsure": "unsure"}
_ID_SET_VERDICT_LABEL = "ID set"
_PERCENTILE_EDGES = (50, 80, 95, 99)
_PERCENTILE_LABELS = ["<50", "50 to <80", "80 to <95", "95 to <99", "≥99"]
_PURITY_EDGES = (0.25, 0.5, 0.75, 1)
_PURITY_LABELS = ["<25%", "25 to <50%", "50 to <75%", "75 to <100%", "100%"]


@dataclass(frozen=True, eq=False)
class ExplorerTable:
    """The images of a pool, under two detectors and one threshold. Every array is in pool order.

    Attributes:
        pool: The pool of an OOD set or an audit set.
        detector: The detector that gives the scores.
        second_detector: The detector to compare it with.
        true_negative_rate: The fraction of ID images at or below each detector's threshold.
        verdicts: "ood", "id" or "unsure" for each reviewed image, by identity.
    """

    pool: Pool
    detector: Detector
    second_detector: Detector
    true_negative_rate: float
    verdicts: Mapping[str, str]

    @locked_cached_property
    def scores(self) -> Array:
        """The scores of `detector`, shape (n_images,)."""
        return self.pool.scores(self.detector)

    @locked_cached_property
    def threshold(self) -> float:
        """The score above which `detector` flags an image."""
        return compute_threshold(self.pool, self.detector, self.true_negative_rate)

    @locked_cached_property
    def purities(self) -> Array:
        """The fraction of each image's `DEFAULT_K` nearest pool neighbours that are in its own set."""
        pool = self.pool

        def compute_purities() -> Array:
            target_fractions = compute_ood_neighbor_fractions(pool.find_neighbors(), pool.is_target, DEFAULT_K)
            return np.where(pool.is_target, target_fractions, 1 - target_fractions)

        return memoize(pool.run.memo, (pool, "purities"), compute_purities)

    @locked_cached_property
    def histogram_edges(self) -> Array:
        """The bin edges of `thresholds.histogram`, which are evenly spaced on a linear or a logarithmic scale."""

        def compute_edges() -> Array:
            bins = histogram(self.pool, self.detector)
            id_bins = bins[bins["set"] == "id"]
            return np.r_[id_bins["low"], id_bins["high"].iloc[-1]]

        cache = self.pool.cache
        scores_key = cache.get_scores_key(self.detector)
        return cache.get_or_compute_array("histogram edges", compute_edges, scores_key, stage=VIEWS)

    @locked_cached_property
    def columns(self) -> dict[str, BinnedColumn]:
        """Every column that can filter or colour the images, by name."""
        pool = self.pool
        columns = {name: bin_pool_column(pool, name) for name in list_slice_columns(pool)}
        columns |= _bin_predictions(pool)
        is_target = pool.is_target.view(np.uint8)
        columns["set"] = BinnedColumn(is_target, [pool.id_set.name, pool.name], is_ordered=False)

        is_flagged = (self.scores > self.threshold).view(np.uint8)
        outcome_labels = OOD_OUTCOMES if pool.has_ood_labels else AUDIT_OUTCOMES
        columns[OUTCOME_COLUMN] = BinnedColumn(2 * is_target + is_flagged, outcome_labels, is_ordered=False)
        second_threshold = compute_threshold(pool, self.second_detector, self.true_negative_rate)
        is_flagged_by_second = (pool.scores(self.second_detector) > second_threshold).view(np.uint8)
        agreement_codes = 2 * is_flagged_by_second + is_flagged
        columns[AGREEMENT_COLUMN] = BinnedColumn(agreement_codes, _AGREEMENT_LABELS, is_ordered=False)

        percentiles = pool.compute_percentiles(self.detector)
        columns[PERCENTILE_COLUMN] = _bin_at_edges(percentiles, _PERCENTILE_EDGES, _PERCENTILE_LABELS)
        columns[PURITY_COLUMN] = _bin_at_edges(self.purities, _PURITY_EDGES, _PURITY_LABELS)
        if not pool.has_ood_labels:
            columns[VERDICT_COLUMN] = _bin_verdicts(pool, self.verdicts)
        return columns


def _bin_at_edges(values: Array, edges: tuple[float, ...], labels: list[str]) -> BinnedColumn:
    """Bin `values` at a few `edges`, for which comparisons are faster than a binary search."""
    codes = np.zeros(len(values), np.uint8)
    for edge in edges:
        codes += values >= edge
    return BinnedColumn(codes, labels, is_ordered=True)


def _bin_predictions(pool: Pool) -> dict[str, BinnedColumn]:
    """Return the predicted class or, without a classifier, the class of the nearest training image, if it has one."""
    if pool.images["prediction"].iat[0]:
        return {"prediction": bin_pool_column(pool, "prediction")}
    if not pool.train_set.summary.classes:
        return {}

    def bin_nearest_classes() -> BinnedColumn:
        nearest_indices = pool.reference.neighbors(pool.outputs).indices[:, 0]
        return bin_column(pd.Series(pool.train_set.labels[nearest_indices]))

    return {NEAREST_CLASS_COLUMN: memoize(pool.run.memo, (pool, NEAREST_CLASS_COLUMN), bin_nearest_classes)}


def _bin_verdicts(pool: Pool, verdicts: Mapping[str, str]) -> BinnedColumn:
    """Return the verdict of each image of the audit set of `pool`. The ID images have a bin of their own."""

    def factorize_identities() -> tuple[Array, pd.Index]:
        # Identical images share one identity, and therefore one verdict.
        return pd.Index(pool.target_set.identities, dtype=object).factorize()

    labels = [*_VERDICT_LABELS.values(), _ID_SET_VERDICT_LABEL]
    codes = np.where(pool.is_target, 0, labels.index(_ID_SET_VERDICT_LABEL)).astype(np.uint8)
    if verdicts:
        identity_codes, identities = memoize(pool.run.memo, (pool, "identities"), factorize_identities)
        reviewed_indices = identities.get_indexer(list(verdicts))
        verdict_codes = pd.Index(list(_VERDICT_LABELS)).get_indexer(list(verdicts.values()))
        is_in_set = reviewed_indices >= 0
        codes_by_identity = np.zeros(len(identities), np.uint8)
        codes_by_identity[reviewed_indices[is_in_set]] = verdict_codes[is_in_set]
        codes[pool.id_count :] = codes_by_identity[identity_codes]
    return BinnedColumn(codes, labels, is_ordered=False)
