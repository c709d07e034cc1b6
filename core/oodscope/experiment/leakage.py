"""Data leakage: images of one set that have a duplicate in another."""

from dataclasses import dataclass

import numpy as np

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.duplicate_finder import FINDER_VERSION, DuplicatePair, find_duplicate_pairs
from oodscope.experiment.plan import Plan
from oodscope.experiment.workspace import Workspace


@dataclass(frozen=True)
class Overlap:
    """The images of `query_set` that have a duplicate in `reference_set`."""

    query_set: ImageSet
    reference_set: ImageSet
    pairs: list[DuplicatePair]


def find_overlaps(workspace: Workspace, *, include_audit_sets: bool = False) -> list[Overlap]:
    """Return the non-empty overlaps between sets that must be disjoint, and optionally those of the audit sets."""
    Plan(workspace.build_set_jobs()).run()
    overlaps = (
        _find_overlap(workspace.sets[query_name], workspace.sets[reference_name])
        for query_name, reference_name in _list_set_pairs(workspace, include_audit_sets)
    )
    return [overlap for overlap in overlaps if overlap.pairs]


def describe_leaks(workspace: Workspace) -> list[str]:
    """Return one warning for each pair of sets whose overlap biases the metrics or the flags."""
    return [describe_overlap(overlap) for overlap in find_overlaps(workspace)]


def describe_overlap(overlap: Overlap) -> str:
    """Return a sentence with the numbers of exact and near duplicates in `overlap`."""
    query_set = overlap.query_set
    duplicate_count = len(overlap.pairs)
    exact_count = sum(pair.is_exact for pair in overlap.pairs)
    prefix = "Duplicates" if query_set.role == "audit" else "Leak"
    near_count = duplicate_count - exact_count
    return (
        f'{prefix}: {duplicate_count:,} of the {len(query_set):,} images of "{query_set.name}" are in '
        f'"{overlap.reference_set.name}" too ({exact_count:,} exact and {near_count:,} near duplicates).'
    )


def _list_set_pairs(workspace: Workspace, include_audit_sets: bool) -> list[tuple[str, str]]:
    """Return (query, reference) set names. Shifted sets are often derived from `id`, so that pair is not listed."""
    study = workspace.study
    pool_names = study.list_pool_names() if include_audit_sets else study.list_pool_names("ood")
    test_names = ["id", *study.shifted_set_names, *study.list_pool_names("ood")]
    # Without a training set, "train" is an alias of "id".
    checked_against_train = (
        ["id", *study.shifted_set_names, *pool_names, *study.tuning_set_names] if study.has_train else []
    )
    return [
        *((name, "train") for name in checked_against_train),
        *((name, "id") for name in pool_names),
        *((tuning_name, test_name) for tuning_name in study.tuning_set_names for test_name in test_names),
    ]


def _find_overlap(query_set: ImageSet, reference_set: ImageSet) -> Overlap:
    def compute_pairs() -> CacheEntry:
        pairs = find_duplicate_pairs(query_set, np.arange(len(query_set)), reference_set, np.arange(len(reference_set)))
        return {"pairs": [(pair.query_index, pair.reference_index, pair.similarity) for pair in pairs]}

    key = CacheKey(METADATA, ("overlap", FINDER_VERSION), query_set.key, reference_set.key)
    rows = query_set.store.get_or_compute(key, compute_pairs)["pairs"]
    return Overlap(query_set, reference_set, [DuplicatePair(*row) for row in rows])
