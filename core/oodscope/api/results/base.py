"""The state of `Results`, and the methods that read the study and run its jobs."""

import logging
from collections.abc import Mapping
from pathlib import Path

from oodscope.api.precompute import build_all_jobs, build_data_check_job
from oodscope.api.validation import check_choice
from oodscope.config.schema import Study
from oodscope.data import ImageSet, Role
from oodscope.evaluation.reporting.provenance import list_result_warnings
from oodscope.experiment import Model, Pool, Run, Workspace
from oodscope.experiment.leakage import describe_leaks
from oodscope.experiment.plan import Plan
from oodscope.experiment.ray_cluster import precompute_on_cluster
from oodscope.review.verdicts import VerdictStore
from oodscope.runtime.memoize import Memo, memoize

logger = logging.getLogger(__name__)


class ResultsBase:
    """The members of `Results` that its other base classes use."""

    def __init__(self, workspace: Workspace, *, verdicts: VerdictStore | None = None, print_leaks: bool = True) -> None:
        # Internal: only `oodscope.api` and `oodscope.analysis` read this attribute.
        self.workspace = workspace
        self._verdicts = verdicts or VerdictStore(workspace.study.saved_directory / "verdicts.sqlite")
        self._is_leak_report_pending = print_leaks
        self._memo: Memo = {}

    @property
    def study(self) -> Study:
        """The parsed study file."""
        return self.workspace.study

    @property
    def sets(self) -> Mapping[str, ImageSet]:
        """The datasets by name. If the study file has no `id`, it is held out from `train`."""
        return self.workspace.sets

    @property
    def models(self) -> Mapping[str, Model]:
        """The models by name."""
        return self.workspace.models

    @property
    def verdicts(self) -> VerdictStore:
        """The reviewers' verdicts on the audit images."""
        return self._verdicts

    @property
    def cache_directory(self) -> Path:
        """The directory that holds the cached features, scores and metrics."""
        return self.workspace.store.root

    def list_warnings(self) -> list[str]:
        """List the warnings that qualify the results. The first call holds out `id`, if necessary, and finds leaks.

        Returns:
            One sentence for each overlap between sets that must be disjoint, and one if the tuning sets are missing.
        """
        return memoize(self._memo, "warnings", lambda: list_result_warnings(self.workspace))

    def list_pool_names(self, *roles: Role) -> list[str]:
        """List the names that `pool` accepts.

        Args:
            *roles: `"ood"`, `"audit"` or both. Default: both.

        Returns:
            The names of the sets with those roles, in the study's order.

        Raises:
            InvalidInputError: If a role is neither `"ood"` nor `"audit"`.
        """
        for role in roles:
            check_choice(role, ("ood", "audit"), "roles")
        return self.workspace.list_pool_names(*roles)

    def list_seeds(self, model: str | None = None) -> list[int]:
        """List a model's seeds.

        Args:
            model: The model's name. Default: the first model.

        Returns:
            The seeds, in the study's order.

        Raises:
            InvalidInputError: If the study has no such model.
        """
        return list(self.workspace.get_model(model).spec.seeds)

    def changes(self) -> list[str]:
        """Check whether the study's input files have changed since it was opened.

        Returns:
            One sentence for each dataset or file that has changed.
        """
        return self.workspace.describe_changes()

    def _report_leaks(self) -> None:
        """Log the data leakage between the study's sets, once. Every method that returns results calls this."""
        if self._is_leak_report_pending:
            for warning in describe_leaks(self.workspace):
                logger.warning(warning)
            self._is_leak_report_pending = False

    def model_run(self, model: str | None = None, seed: int | None = None) -> Run:
        """Train one model with one seed, if necessary, and compute its outputs on every set.

        Args:
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            The run, which has the model's outputs and the detectors that support it.

        Raises:
            InvalidInputError: If the study has no such model or seed.
        """
        return self.workspace.prepare_run(model, seed)

    def pool(self, name: str | None = None, model: str | None = None, seed: int | None = None) -> Pool:
        """Return a pool: the `id` set followed by one OOD or audit set, under one model and seed.

        Args:
            name: The name of the OOD or audit set. Default: the first.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            The pool, which most functions in `oodscope.analysis` take.

        Raises:
            InvalidInputError: If the study has no such set, model or seed.
        """
        pool = self.workspace.prepare_pool(name, model, seed)
        self._report_leaks()
        return pool

    def plan(self, pages: bool = True, model: str | None = None) -> Plan:
        """List the jobs that `run` still has to do, without running any.

        Args:
            pages: Whether to include the analyses that the dashboard shows.
            model: The name of the only model to include. Default: every model.

        Returns:
            A plan whose `jobs` are in execution order, each with a `label`.
        """
        return Plan(build_all_jobs(self.workspace, pages, model))

    def run(self, ray: str | None = None, *, pages: bool = True, model: str | None = None) -> None:
        """Compute and cache every score, as `oodscope run` does.

        Args:
            ray: The address of a Ray cluster to embed and train on. Default: compute locally.
            pages: Whether to compute also the analyses that the dashboard shows for each model's first seed.
            model: The name of the only model to score. Default: every model.

        Raises:
            ResourceError: If memory, a download or the Ray cluster is unavailable.
            Cancelled: If the enclosing `Progress` is cancelled. Finished jobs stay in the cache.
        """
        if ray:
            precompute_on_cluster(ray, self.workspace)
        Plan([build_data_check_job(self.workspace, pages), *build_all_jobs(self.workspace, pages, model)]).run()
        self._is_leak_report_pending = False  # The data check has logged the leaks.
        for model_name in [model] if model else self.models:
            for label, reason in self.model_run(model_name).unsupported_detectors.items():
                logger.info(f'Model "{model_name}" does not support {label}. {reason}')
