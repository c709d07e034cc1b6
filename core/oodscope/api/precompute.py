"""The jobs of `oodscope run`: every score, and everything that the dashboard shows for each model's first seed."""

import logging

from oodscope.audit.diagnosis import diagnose_pool
from oodscope.audit.explanations import compute_median_id_distance
from oodscope.cache.keys import METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.evaluation.disagreement import rank_correlations
from oodscope.evaluation.metrics_table import k_sensitivity
from oodscope.evaluation.per_class import class_metrics
from oodscope.evaluation.prevalence import compute_low_prevalence_metrics, purity_by_share, rarity
from oodscope.evaluation.purity import compute_purity_by_k
from oodscope.evaluation.statistics.intervals import intervals
from oodscope.experiment import Pool, Workspace
from oodscope.experiment.plan import Job
from oodscope.numerics import projection
from oodscope.quality.data_check import data_check

logger = logging.getLogger(__name__)


def build_all_jobs(workspace: Workspace, include_pages: bool, model: str | None = None) -> list[Job]:
    """Return the jobs that score the pools of `model` (default: all) and, if `include_pages`, precompute its pages."""
    jobs = []
    for run in workspace.list_runs(model):
        jobs += [*run.jobs, *workspace.build_scoring_jobs(run)]
    if include_pages:
        for model_name in [model] if model else workspace.models:
            first_run = workspace.list_runs(model_name)[0]
            for pool in workspace.list_run_pools(first_run):
                jobs += [pool.build_projection_job(), _build_pages_job(workspace, pool)]
    return jobs


def build_data_check_job(workspace: Workspace, include_pages: bool = False) -> Job:
    """Return a job that logs the problems in the data. Its `is_done` is always false, so it runs every time.

    With `include_pages`, it also starts UMAP's compilation, which then overlaps with any training.
    """

    def log_findings() -> None:
        for finding in data_check(workspace).findings:
            logger.warning(finding)
        if include_pages and not all(run.model.is_fitted(run.seed) for run in workspace.list_runs()):
            projection.warm_up_umap()

    return Job("Checking the data", log_findings, lambda: False, workspace.build_set_jobs())


def _build_pages_job(workspace: Workspace, pool: Pool) -> Job:
    """Return a job that fills the cache with the analyses that the dashboard shows for `pool`."""
    model_pools = workspace.list_pools(model=pool.run.name)
    seed_pools = [model_pool for model_pool in model_pools if model_pool.name == pool.name]

    def build_key() -> CacheKey:
        scores_keys = []
        for seed_pool in seed_pools:
            scores_keys += [seed_pool.cache.get_scores_key(detector) for detector in seed_pool.run.detectors.values()]
        return CacheKey(METRICS, ("pages", pool.target_set.role), pool.cache.neighbors_key, *scores_keys)

    def run_analyses() -> CacheEntry:
        rank_correlations(pool)
        compute_median_id_distance(pool)
        if pool.target_set.role == "audit":
            diagnose_pool(pool)
        if pool.has_ood_labels and pool.run.detectors:
            class_metrics(pool, pool.run.default_detector)
            rarity(pool)
            purity_by_share(pool)
            compute_purity_by_k(pool)
            k_sensitivity(workspace, pool.name, pool.run.name)
            intervals(seed_pools)
            compute_low_prevalence_metrics(seed_pools)
        return {"prepared": True}

    return Job(
        f"Preparing the pages of {pool.title}",
        run=lambda: pool.cache.store.get_or_compute(build_key(), run_analyses),
        is_done=lambda: pool.cache.store.find(build_key()),
        dependencies=[seed_pool.build_scoring_job() for seed_pool in seed_pools],
    )
