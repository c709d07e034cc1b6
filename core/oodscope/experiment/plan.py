"""Jobs for long computations, and plans that order the jobs which are not yet done."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from oodscope.runtime.errors import NotReadyError
from oodscope.runtime.progress import check_cancelled, open_progress_bar


@dataclass(frozen=True)
class Job:
    """One long computation whose result is cached.

    Attributes:
        label: The description that the progress bar shows.
        run: Computes and caches the result.
        is_done: Returns a truthy value if the result is cached, without computing anything. It may raise
            `NotReadyError` if the result's cache key depends on a job that has not run.
        dependencies: The jobs that must run first.
        deduplication_key: Jobs with equal keys run once, as when two models share a backbone. Default: `label`.
    """

    label: str
    run: Callable[[], object]
    is_done: Callable[[], object]
    dependencies: Sequence[Job] = ()
    deduplication_key: Hashable = None

    def is_needed(self) -> bool:
        """Return whether the job still has to run."""
        try:
            return not self.is_done()
        except NotReadyError:
            return True


class Plan:
    """The unfinished jobs among `requested_jobs` and their dependencies. Creating a plan computes nothing.

    Attributes:
        jobs: The jobs to run, each after its dependencies.
    """

    def __init__(self, requested_jobs: Iterable[Job]) -> None:
        self.jobs: list[Job] = []
        self._visited_keys: set[Hashable] = set()
        self._add_jobs(requested_jobs)

    def _add_jobs(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            key = job.deduplication_key or job.label
            if key in self._visited_keys:
                continue
            self._visited_keys.add(key)
            if job.is_needed():
                self._add_jobs(job.dependencies)
                self.jobs.append(job)

    def run(self) -> None:
        """Run the jobs in order, with a progress bar."""
        with open_progress_bar("", len(self.jobs), unit=None) as bar:
            for step_number, job in enumerate(self.jobs, start=1):
                bar.label = f"Step {step_number} of {len(self.jobs)}: {job.label}"
                check_cancelled()
                job.run()
                bar.completed_count = step_number
