"""Measuring and pruning a study's cache. Neither validates the study, so both work even if it cannot run."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from oodscope.experiment import Workspace
from oodscope.experiment.cache_maintenance import compute_cache_sizes, prune_cache


@dataclass(frozen=True)
class CacheUsage:
    """The disk usage of a cache.

    Attributes:
        sizes: One row per stage, with its size.
        freed_bytes: The size of the entries that were pruned.
    """

    sizes: pd.DataFrame
    freed_bytes: int


def measure_cache(study_path: str | Path, cache: str | Path | None = None, *, prune: bool = False) -> CacheUsage:
    """Measure a study's cache, as `oodscope cache` does.

    Args:
        study_path: The study's TOML file.
        cache: The cache directory, as for `open_study`.
        prune: Whether to first remove the entries that no study sharing this cache uses.

    Returns:
        The disk usage after any pruning.

    Raises:
        OodscopeError: If a study cannot be read, or if `prune` is set while a dashboard is using the cache.
    """
    workspace = Workspace(study_path, cache)
    freed_bytes = prune_cache(workspace) if prune else 0
    return CacheUsage(compute_cache_sizes(workspace), freed_bytes)
