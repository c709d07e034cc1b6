"""Detection of covariate shift: a change in the appearance of a whole audit set, as from a new camera or lighting."""

from dataclasses import dataclass

import numpy as np

from oodscope.audit.added_classes import estimate_added_class_mix
from oodscope.audit.appearance import TRAIN_SAMPLE_SIZE, AppearanceSample, measure_appearance, sample_appearance
from oodscope.audit.similarity import compute_similarity_vectors
from oodscope.data import ImageSet
from oodscope.experiment import Pool
from oodscope.numerics.metrics import compute_percentile_ranks
from oodscope.numerics.neighbors import find_nearest_neighbors
from oodscope.runtime.lazy_array import Array

AUDIT_SAMPLE_SIZE = 200
MIN_SHIFT_IMAGE_COUNT = 10  # a set must contain more images than this to be tested
TRAIN_NEIGHBOR_COUNT = 10
RANK_SUM_Z_THRESHOLD = 3.5
MIN_RANK_EFFECT = 0.15  # the smallest |P(audit value > training value) - 0.5| that is reported
MIN_ADDED_CLASS_FRACTION = 0.5  # an audit set with this fraction of added classes is compared with them


@dataclass(frozen=True)
class ShiftStatistic:
    """How a shift in one statistic is reported.

    Attributes:
        decrease_template: Format string that describes a decrease.
        increase_template: Format string that describes an increase, or "" if increases are not reported.
        min_difference: The smallest difference that is reported.
    """

    decrease_template: str
    increase_template: str
    min_difference: float


# Brightness, contrast, colour and size are logarithms, so their differences convert to percentages.
SHIFT_STATISTICS = {
    "brightness": ShiftStatistic("{:.0%} darker", "{:.0%} brighter", 0.1),
    "contrast": ShiftStatistic("{:.0%} flatter in contrast", "{:.0%} higher in contrast", 0.2),
    "colour": ShiftStatistic("greyer", "more colourful", 0.35),
    "warmth": ShiftStatistic("bluer", "more orange", 0.08),
    "tint": ShiftStatistic("more purple", "greener", 0.06),
    "sharpness": ShiftStatistic("more blurred", "sharper or grainier", 0.2),
    "size": ShiftStatistic("{:.0%} smaller on each side", "{:.0%} larger on each side", 0.2),
    "quality": ShiftStatistic("more compressed", "", 16),
}


@dataclass(frozen=True)
class CovariateShift:
    """The appearance of an audit set relative to training images with similar content.

    Attributes:
        differences: The difference in each of the `SHIFT_STATISTICS`, significant or not.
        descriptions: A phrase for each significant and visible difference, the largest first.
    """

    differences: dict[str, float]
    descriptions: list[str]


def detect_covariate_shift(pool: Pool, excluded_indices: Array) -> CovariateShift:
    """Compare the appearance of the audit set of `pool` with that of the training set.

    A difference must also hold relative to each image's nearest training neighbours, so that label shift is not
    reported. The audit images at `excluded_indices` are ignored if enough other images remain.
    """
    has_pixels = pool.target_set.has_pixels and pool.train_set.has_pixels
    if not has_pixels or min(len(pool.target_set), len(pool.train_set)) <= MIN_SHIFT_IMAGE_COUNT:
        return CovariateShift({}, [])
    train_sample = sample_appearance(pool.train_set, TRAIN_SAMPLE_SIZE)
    audit_sample = sample_appearance(pool.target_set, AUDIT_SAMPLE_SIZE)
    train_values = _compute_shift_statistics(pool.train_set, train_sample)
    audit_values = _compute_shift_statistics(pool.target_set, audit_sample)
    train_vectors = np.asarray(compute_similarity_vectors(pool.run, pool.train_set, train_sample.indices))
    audit_vectors = np.asarray(compute_similarity_vectors(pool.run, pool.target_set, audit_sample.indices))
    is_included = ~np.isin(audit_sample.indices, excluded_indices)
    if is_included.sum() > 2 * MIN_SHIFT_IMAGE_COUNT:
        audit_values = audit_values[is_included]
        audit_vectors = audit_vectors[is_included]

    self_indices = np.arange(len(train_vectors))
    train_neighbors = find_nearest_neighbors(train_vectors, train_vectors, TRAIN_NEIGHBOR_COUNT, self_indices)
    audit_neighbors = find_nearest_neighbors(audit_vectors, train_vectors, TRAIN_NEIGHBOR_COUNT)
    train_residuals = train_values - np.median(train_values[train_neighbors.indices], axis=1)
    audit_residuals = audit_values - np.median(train_values[audit_neighbors.indices], axis=1)
    min_rank_effect = _compute_min_rank_effect(len(train_values), len(audit_values))

    reference_values = _measure_added_classes(pool)
    if reference_values is None:
        reference_values = train_values

    differences = {}
    significant_shifts = []
    for column, (name, statistic) in enumerate(SHIFT_STATISTICS.items()):
        difference = _estimate_location_shift(audit_residuals[:, column], train_residuals[:, column])
        differences[name] = difference
        raw_difference = _estimate_location_shift(audit_values[:, column], reference_values[:, column])
        is_visible = min(abs(difference), np.sign(difference) * raw_difference) >= statistic.min_difference
        percentile_ranks = compute_percentile_ranks(audit_residuals[:, column], train_residuals[:, column])
        is_significant = abs(percentile_ranks.mean() - 0.5) >= min_rank_effect
        template = statistic.increase_template if difference > 0 else statistic.decrease_template
        if template and is_significant and is_visible:
            description = template.format(abs(np.expm1(difference)))
            significant_shifts.append((abs(difference) / statistic.min_difference, description))
    return CovariateShift(differences, [description for _, description in sorted(significant_shifts, reverse=True)])


def _measure_added_classes(pool: Pool) -> Array | None:
    """Return the `SHIFT_STATISTICS` of the added classes' training images if they dominate the audit set, or None.

    Those images are too few to be each other's nearest neighbours, so the residuals retain the classes' appearance.
    """
    mix = estimate_added_class_mix(pool)
    if mix is None or mix.audit_fraction < MIN_ADDED_CLASS_FRACTION:
        return None
    indices = np.flatnonzero(np.isin(pool.train_set.labels, mix.classes))[:TRAIN_SAMPLE_SIZE]
    return _compute_shift_statistics(pool.train_set, measure_appearance(pool.train_set, indices))


def _compute_shift_statistics(images: ImageSet, sample: AppearanceSample) -> Array:
    """Return the `SHIFT_STATISTICS` of a `sample` of `images`, shape (n_sampled, 8)."""
    brightness, contrast, saturation, warmth, tint, sharpness = sample.statistics.T
    log_brightness = np.log(brightness + 0.01)
    log_saturation = np.log(saturation + 0.02)
    log_size = np.log(images.scan.read("size", sample.indices)).mean(axis=1)
    columns = [log_brightness, contrast, log_saturation, warmth, tint, sharpness, log_size, sample.jpeg_quality]
    return np.column_stack(columns)


def _compute_min_rank_effect(train_count: int, audit_count: int) -> float:
    """Return the smallest |P(audit value > training value) - 0.5| that passes a Wilcoxon rank-sum test."""
    standard_error = np.sqrt((train_count + audit_count + 1) / (12 * train_count * audit_count))
    return max(MIN_RANK_EFFECT, RANK_SUM_Z_THRESHOLD * standard_error)


def _estimate_location_shift(values: Array, reference_values: Array) -> float:
    """Return the Hodges-Lehmann estimate, the median pairwise difference, which is robust to a minority of outliers."""
    return float(np.median(values[:, None] - reference_values))
