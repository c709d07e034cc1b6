"""The diagnosis of an audit set: one finding (normal, outliers, novel class or covariate shift) and one sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from oodscope.audit.covariate_shift import CovariateShift, detect_covariate_shift
from oodscope.audit.evidence import collect_score_evidence
from oodscope.audit.flags import AuditResult
from oodscope.audit.novel_clusters import compute_variance_ratio
from oodscope.cache.keys import METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.display.formats import format_count
from oodscope.experiment import Pool
from oodscope.experiment.label_hints import suggest_class_names
from oodscope.runtime.lazy_array import Array

# Scheduled jobs compare against these values. "strangers" means outliers, and "new kind" means a novel class.
Finding = Literal["normal", "strangers", "new kind", "shift"]
DIAGNOSIS_VERSION = 7  # part of the cache key
MIN_VARIANCE_RATIO = 0.7  # a lower `compute_variance_ratio` means that an audit set has no training class
MAX_EXAMPLE_COUNT = 12
MAX_SHIFT_DESCRIPTION_COUNT = 3
SUMMARY_COLUMNS = ["set", "images", "unreadable", "flagged", "finding", "sentence"]


@dataclass(frozen=True)
class Diagnosis:
    """The diagnosis of one audit set.

    Attributes:
        set: The name of the audit set.
        images: The number of readable images.
        unreadable: The number of unreadable files.
        flagged: The number of flagged images.
        finding: "normal", "strangers" (outliers), "new kind" (a novel class) or "shift" (covariate shift).
        sentence: A description of the finding.
        examples: Indices in the audit set of up to 12 images that illustrate the finding.
        appearance_differences: The difference from `train` in each appearance statistic, significant or not.
    """

    set: str
    images: int
    unreadable: int
    flagged: int
    finding: Finding
    sentence: str
    examples: Array
    appearance_differences: dict[str, float]

    @property
    def flagged_fraction(self) -> float:
        """The fraction of the set's files that are flagged or unreadable."""
        return (self.flagged + self.unreadable) / (self.images + self.unreadable)


def diagnose_audit(audit: AuditResult) -> list[Diagnosis]:
    """Return a diagnosis for each set in `audit`. The audit's detector and rule affect only the `flagged` count."""
    flagged_counts = audit.ranking.groupby("set")["flagged"].sum()
    diagnoses = []
    for name, pool in audit.pools.items():
        entry = diagnose_pool(pool)
        finding = entry["finding"]
        sentence = entry["sentence"]
        image_count = len(pool.target_set)
        unreadable_count = len(pool.target_set.skipped_files)
        unreadable_sentence = f"{unreadable_count:,} of its {image_count + unreadable_count:,} files cannot be read."
        if unreadable_count > image_count:
            file_name, reason = pool.target_set.skipped_files[0]
            finding = "shift"
            sentence = f"{unreadable_sentence} The first, {file_name} is {reason}."
        elif unreadable_count:
            sentence += f" {unreadable_sentence}"
        diagnosis = Diagnosis(
            set=name,
            images=image_count,
            unreadable=unreadable_count,
            flagged=int(flagged_counts[name]),
            finding=finding,
            sentence=sentence,
            examples=entry["example_indices"],
            appearance_differences=entry["appearance_differences"],
        )
        diagnoses.append(diagnosis)
    return diagnoses


def build_summary_table(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame:
    """Return a table with the `SUMMARY_COLUMNS` and one row for each of the `diagnoses`."""
    return pd.DataFrame([{column: getattr(diagnosis, column) for column in SUMMARY_COLUMNS} for diagnosis in diagnoses])


def diagnose_pool(pool: Pool) -> CacheEntry:
    """Return the cached diagnosis of the audit images.

    It has `finding`, `sentence`, `example_indices`, `appearance_differences`, and `novel_indices`, which are the
    images that the sentence attributes to a novel class.
    """
    key = CacheKey(
        METRICS, ("diagnosis", DIAGNOSIS_VERSION), pool.cache.get_scores_key(pool.run.default_audit_detector)
    )
    return pool.cache.store.get_or_compute(key, lambda: _compute_diagnosis(pool))


def _compute_diagnosis(pool: Pool) -> CacheEntry:
    evidence = collect_score_evidence(pool)
    # If the audit set contains only a novel class, a different appearance is no evidence of covariate shift.
    is_all_novel = bool(evidence.clusters) and compute_variance_ratio(pool) < MIN_VARIANCE_RATIO
    clustered_indices = np.concatenate([np.empty(0, int), *evidence.clusters])
    shift = detect_covariate_shift(pool, clustered_indices)
    outlier_indices = evidence.ranking[: evidence.outlier_count]
    outliers = format_count(evidence.outlier_count, "outlier")
    sample_indices = pool.target_set.sample_indices(MAX_EXAMPLE_COUNT)

    finding: Finding
    if shift.descriptions and not is_all_novel:
        finding = "shift"
        sentence = f"The images are {_describe_shift(shift)}."
        example_indices = sample_indices
    elif evidence.is_nearly_all_ood and not is_all_novel:
        finding = "shift"
        sentence = "Nearly all the images differ from the training set, but not in lighting, colour, sharpness or size."
        example_indices = sample_indices
    elif evidence.clusters:
        finding = "new kind"
        sentence = _describe_clusters(pool, evidence.clusters, shift)
        example_indices = evidence.clusters[0]
    elif evidence.has_enough_outliers:
        finding = "strangers"
        sentence = f"The set contains {outliers}, and no novel class."
        example_indices = outlier_indices
    elif evidence.has_many_ood:
        finding = "strangers"
        sentence = f"At least {evidence.min_ood_count:,} images are outliers, and they form no novel class."
        example_indices = evidence.ranking[: evidence.min_ood_count]
    else:
        finding = "normal"
        exception = f", except for {outliers}" if evidence.outlier_count else ""
        sentence = f"The images are consistent with the training set{exception}."
        example_indices = np.r_[outlier_indices, sample_indices[~np.isin(sample_indices, outlier_indices)]]
    return {
        "finding": finding,
        "sentence": sentence,
        "example_indices": example_indices[:MAX_EXAMPLE_COUNT],
        "appearance_differences": shift.differences,
        "novel_indices": clustered_indices if finding == "new kind" else clustered_indices[:0],
    }


def _describe_shift(shift: CovariateShift) -> str:
    """Return a phrase such as "28% darker and bluer than the training set"."""
    *first_descriptions, last_description = shift.descriptions[:MAX_SHIFT_DESCRIPTION_COUNT]
    prefix = f"{', '.join(first_descriptions)} and " if first_descriptions else ""
    return f"{prefix}{last_description} than the training set"


def _describe_clusters(pool: Pool, clusters: list[Array], shift: CovariateShift) -> str:
    """Return a sentence with the size of the novel `clusters`, suggested class names, and any covariate `shift`."""
    largest_cluster, *other_clusters = clusters
    sentence = f"{len(largest_cluster):,} similar images form a novel class"
    if class_names := suggest_class_names(pool.run, pool.target_set, largest_cluster):
        sentence += f" (perhaps: {', '.join(class_names)})"
    if other_clusters:
        other_image_count = sum(map(len, other_clusters))
        sentence += f", and {other_image_count:,} more form {format_count(len(other_clusters), 'other cluster')}"
    if shift.descriptions:
        sentence += f"; the set is also {_describe_shift(shift)}"
    return f"{sentence}."
