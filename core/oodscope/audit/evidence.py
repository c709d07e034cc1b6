"""The statistical tests on an audit set's scores from which its diagnosis follows."""

from dataclasses import dataclass

import numpy as np

from oodscope.audit.added_classes import adjust_for_added_classes, estimate_added_class_mix
from oodscope.audit.calibration import build_calibration, group_near_duplicates, select_representatives
from oodscope.audit.covariate_shift import MIN_SHIFT_IMAGE_COUNT
from oodscope.audit.flags import DEFAULT_FALSE_ALARM_RATE, compute_ood_count_lower_bound, compute_weighted_lower_bound
from oodscope.audit.novel_clusters import MIN_CLUSTER_SIZE, find_novel_clusters, select_similar_outliers
from oodscope.audit.outliers import OUTLIER_Z_THRESHOLD, count_outliers, is_extreme
from oodscope.detectors.fused.fused import standardize_by_id_set
from oodscope.experiment import Pool
from oodscope.numerics.metrics import p_values
from oodscope.runtime.lazy_array import Array

# `has_many_ood` requires all three. The first two apply to the lower confidence bound.
MIN_OOD_FRACTION = 0.1
MIN_OOD_COUNT = 4
MIN_FLAGGED_FRACTION = 0.2
MIN_SHIFT_OOD_FRACTION = 0.75  # the lower confidence bound that `is_nearly_all_ood` requires


@dataclass(frozen=True)
class ScoreEvidence:
    """The test results for one audit set. Indices and counts include near duplicates, which the tests count once.

    Attributes:
        clusters: The indices of each novel cluster, the largest cluster first.
        ranking: All indices, in order of decreasing score.
        outlier_count: How many of the first images of `ranking` are outliers.
        has_enough_outliers: Whether the outliers are numerous enough to be a finding.
        min_ood_count: A lower confidence bound on the number of OOD images.
        has_many_ood: Whether that bound is a substantial fraction of the set.
        is_nearly_all_ood: Whether that bound is most of the set.
    """

    clusters: list[Array]
    ranking: Array
    outlier_count: int
    has_enough_outliers: bool
    min_ood_count: int
    has_many_ood: bool
    is_nearly_all_ood: bool


def collect_score_evidence(pool: Pool) -> ScoreEvidence:
    """Test the audit set of `pool` for novel clusters, outliers and an excess of small p-values."""
    inductive_scores = pool.scores(pool.run.default_detector)
    id_scores, scores = pool.split(inductive_scores)
    id_groups, groups = group_near_duplicates(pool)
    distinct_id_indices = select_representatives(id_groups, id_scores)
    distinct_indices = select_representatives(groups, scores)
    calibration = build_calibration(pool, distinct_id_indices, distinct_indices)

    standardized_scores = standardize_by_id_set(np.r_[inductive_scores, calibration.scores], pool.id_count)
    z_scores, calibration_z_scores = np.split(standardized_scores[pool.id_count :], [len(scores)])
    has_extreme_score = is_extreme(z_scores, calibration_z_scores)
    distinct_outlier_count = count_outliers(
        z_scores[distinct_indices], calibration_z_scores, calibration.max_class_ratio
    )
    outlier_indices = distinct_indices[::-1][:distinct_outlier_count]
    min_outlier_count = _get_min_outlier_count(len(distinct_indices))

    transductive_id_scores, transductive_scores = pool.split(pool.scores(pool.run.default_audit_detector))
    matched_p_values = p_values(transductive_scores, transductive_id_scores[calibration.id_indices])
    adjusted_p_values = adjust_for_added_classes(pool, pool.run.default_audit_detector, matched_p_values)
    # Many near duplicates with an extreme score, such as blank frames, are a cluster by themselves.
    is_in_large_group = np.bincount(groups)[groups] >= MIN_CLUSTER_SIZE
    candidate_indices = np.union1d(distinct_indices, np.flatnonzero(has_extreme_score & is_in_large_group))
    is_outlier = z_scores > OUTLIER_Z_THRESHOLD
    clusters = find_novel_clusters(pool, candidate_indices, adjusted_p_values, is_outlier, calibration.max_class_ratio)
    if not clusters:
        # So are several smaller near-duplicate groups that are similar to each other, such as views of one object.
        similar_indices = select_similar_outliers(pool, np.flatnonzero(has_extreme_score))
        extended_indices = np.union1d(candidate_indices, similar_indices)
        if len(extended_indices) > len(candidate_indices):
            clusters = find_novel_clusters(
                pool, extended_indices, adjusted_p_values, is_outlier, calibration.max_class_ratio
            )

    candidate_count = len(candidate_indices)
    ood_count = compute_ood_count_lower_bound(matched_p_values[candidate_indices], len(calibration.id_indices))
    if mix := estimate_added_class_mix(pool):
        pool_scores = transductive_id_scores, transductive_scores[candidate_indices]
        ood_count = min(ood_count, compute_weighted_lower_bound([mix], [pool_scores]))
    ood_fraction = ood_count / candidate_count
    flagged_fraction = float(np.mean(adjusted_p_values[candidate_indices] <= DEFAULT_FALSE_ALARM_RATE))
    is_bound_substantial = ood_fraction >= MIN_OOD_FRACTION and ood_count >= MIN_OOD_COUNT
    can_test_shift = MIN_SHIFT_OOD_FRACTION * candidate_count > MIN_SHIFT_IMAGE_COUNT
    return ScoreEvidence(
        clusters=[_add_near_duplicates(cluster, groups) for cluster in clusters],
        ranking=np.argsort(-scores, stable=True),
        outlier_count=len(_add_near_duplicates(outlier_indices, groups)),
        has_enough_outliers=max(len(outlier_indices), has_extreme_score.sum()) >= min_outlier_count,
        min_ood_count=round(ood_fraction * len(scores)),
        has_many_ood=is_bound_substantial and flagged_fraction >= MIN_FLAGGED_FRACTION,
        is_nearly_all_ood=can_test_shift and ood_fraction >= MIN_SHIFT_OOD_FRACTION,
    )


def _get_min_outlier_count(image_count: int) -> int:
    """Return the number of outliers from which an audit set of `image_count` distinct images is not normal."""
    if image_count >= 60:
        return 3
    return 2 if image_count >= 20 else 1


def _add_near_duplicates(indices: Array, groups: Array) -> Array:
    """Return `indices`, followed by the other members of their `groups`."""
    member_indices = np.flatnonzero(np.isin(groups, groups[indices]))
    return np.r_[indices, np.setdiff1d(member_indices, indices)]
