"""The open study: the snapshot that pages read, and the background job that computes the next snapshot."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oodscope import Cancelled, InvalidInputError, OodscopeError, Progress, Results, open_study
from oodscope.api import Study, check_cancelled, iter_partial_results, open_estimated_results, warm_up
from oodscope_dashboard.server.file_monitor import FileChangeMonitor
from oodscope_dashboard.server.first_page import FirstPageMonitor

logger = logging.getLogger(__name__)

# The warm-up imports torch, which would compete for the interpreter lock with the first page.
WARM_UP_DELAY_SECONDS = 5


class PendingModelError(OodscopeError):
    """A page needs the model `model_name`, which the background job has not scored yet."""

    def __init__(self, model_name: str) -> None:
        super().__init__(f'The model "{model_name}" is not computed yet.')
        self.model_name = model_name


def _create_snapshot_id() -> int:
    # A timestamp is unique across server restarts, so a stale browser tab cannot apply its ranks to a new snapshot.
    return time.time_ns() // 1000


@dataclass(frozen=True)
class StudySnapshot:
    """One version of a study, with its scores computed. Pages compute any other result on demand.

    The first snapshot is published once the first model is scored. The background job then removes each other model
    from `pending_models` when it is scored too.
    """

    snapshot_id: int
    results: Results
    file_monitor: FileChangeMonitor
    is_partial: bool = False
    pending_models: list[str] = field(default_factory=list)
    # What stands for the OOD images, if this snapshot is a result of `get_estimate`.
    estimate_warning: str = ""
    estimates_by_model: dict[str, StudySnapshot] = field(default_factory=dict)

    @classmethod
    def from_results(
        cls, results: Results, partial_warning: str = "", pending_models: Sequence[str] = ()
    ) -> StudySnapshot:
        """Create a snapshot with a new ID. It is partial if it has a `partial_warning`."""
        file_monitor = FileChangeMonitor(results, partial_warning)
        return cls(_create_snapshot_id(), results, file_monitor, bool(partial_warning), list(pending_models))

    def get_estimate(self, model_name: str) -> StudySnapshot:
        """Return a snapshot of `model_name` whose OOD set is derived from the study's own images."""
        if model_name not in self.estimates_by_model:
            estimate = open_estimated_results(self.results, model_name)
            snapshot = StudySnapshot(
                _create_snapshot_id(), estimate.results, self.file_monitor, estimate_warning=estimate.warning
            )
            self.estimates_by_model.setdefault(model_name, snapshot)  # Of concurrent sessions, the first wins.
        return self.estimates_by_model[model_name]

    def require_models(self, model_names: Iterable[str]) -> None:
        """Raise `PendingModelError` if any of `model_names` is pending, so that no page trains or embeds."""
        for model_name in model_names:
            if model_name in self.pending_models:
                raise PendingModelError(model_name)


class BackgroundJob:
    """A thread that opens a study, computes its scores, publishes it, and then precomputes its pages.

    Attributes:
        progress: The job's progress bars, and the means to cancel it.
        results: The study, once it is open.
        partial_snapshots: Rankings of growing subsamples, for use until the first full snapshot exists.
        finished: Set once the study is published, or once the job has stopped without publishing it.
        stop_reason: Why the job stopped before every model was scored, or None.
    """

    def __init__(
        self,
        open_results: Callable[[], Results],
        publish: Callable[[StudySnapshot], None],
        is_first_version: bool,
        first_page: FirstPageMonitor,
    ) -> None:
        self.progress = Progress()
        self.results: Results | None = None
        self.partial_snapshots: list[StudySnapshot] = []
        self.finished = threading.Event()
        self.stop_reason: str | None = None
        self._open_results = open_results
        self._publish = publish
        self._is_first_version = is_first_version
        self._first_page = first_page
        self._is_scored = False

    def start(self) -> None:
        """Start the thread."""
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            self._compute_study()
        except Cancelled:
            self._stop("The computation was cancelled. Finished steps stay in the cache.")
        except OodscopeError as error:
            logger.error(f"Error: {error}")
            self._stop(str(error))
        except Exception:
            logger.exception("The computation failed.")
            self._stop("The computation failed. The terminal has the details.")

    def _compute_study(self) -> None:
        with self.progress:
            self.results = results = self._open_results()
            snapshot = self._compute_snapshot(results)
            self._publish(snapshot)
            self.finished.set()
            if not self._first_page.is_rendered and results.plan().jobs:
                self._first_page.wait_until_drawn()
            for model_name in list(snapshot.pending_models):
                results.plan(pages=False, model=model_name).run()
                snapshot.pending_models.remove(model_name)
            self._is_scored = True
            results.plan().run()
        logger.info("Everything is computed.")
        time.sleep(WARM_UP_DELAY_SECONDS)
        with self.progress:
            warm_up(results)

    def _compute_snapshot(self, results: Results) -> StudySnapshot:
        """Score the first model if the pages have nothing to show yet, and otherwise every model."""
        if not self._is_first_version:
            results.run(pages=False)
            return StudySnapshot.from_results(results)
        for partial in iter_partial_results(results):
            self.partial_snapshots.append(StudySnapshot.from_results(partial.results, partial.warning))
        first_model, *other_models = results.models
        results.run(pages=False, model=first_model)
        pending_models = [name for name in other_models if results.plan(pages=False, model=name).jobs]
        return StudySnapshot.from_results(results, pending_models=pending_models)

    def _stop(self, reason: str) -> None:
        if not self._is_scored:
            self.stop_reason = reason
            self.finished.set()


class StudyManager:
    """The study that all browser sessions share. Until `open_study` is called, they show the start page."""

    def __init__(self, cache_directory: Path) -> None:
        self.cache_directory = cache_directory
        self._study_source: Path | Study | None = None
        self.current_snapshot: StudySnapshot | None = None
        self.background_job: BackgroundJob | None = None
        # Held while the study's files are changed, so that concurrent sessions change them one at a time.
        self.lock = threading.RLock()
        self.first_page = FirstPageMonitor()

    @property
    def study_path(self) -> Path | None:
        """The open study's file, or None if no study is open or it has no file."""
        return self._study_source if isinstance(self._study_source, Path) else None

    def open_study(self, source: Path | Study, results: Results | None = None) -> None:
        """Cancel any running job, and compute the study `source`, or `results` if it is already open.

        Pages read the current snapshot until the new one is ready.
        """
        with self.lock:
            previous_job = self.background_job
            if previous_job:
                previous_job.progress.cancel()
            if self.current_snapshot is None:
                self.first_page = FirstPageMonitor()
            self._study_source = source
            self.background_job = BackgroundJob(
                open_results=lambda: results or open_study(source, self.cache_directory),
                publish=self._publish_snapshot,
                is_first_version=self.current_snapshot is None,
                first_page=self.first_page,
            )
            self.background_job.results = results
            self.background_job.start()

    def reload(self) -> None:
        """Open the current study again from disk, unless it is already being computed."""
        with self.lock:
            job = self.background_job
            if self._study_source and job and job.finished.is_set():
                self.open_study(self._study_source)

    def close_study(self) -> None:
        """Cancel any running job, and return every session to the start page."""
        with self.lock:
            if self.background_job:
                self.background_job.progress.cancel()
            self._study_source = None
            self.background_job = None
            self.current_snapshot = None

    def _publish_snapshot(self, snapshot: StudySnapshot) -> None:
        with self.lock:
            check_cancelled()  # A job that a newer one has replaced must not publish.
            self.current_snapshot = snapshot

    @property
    def partial_snapshots(self) -> list[StudySnapshot]:
        """The current job's partial snapshots, smallest first."""
        return self.background_job.partial_snapshots if self.background_job else []

    def _list_secondary_snapshots(self) -> list[StudySnapshot]:
        """Return the partial snapshots, and the estimates of the current snapshot."""
        snapshot = self.current_snapshot
        return [*self.partial_snapshots, *(snapshot.estimates_by_model.values() if snapshot else ())]

    def get_snapshot(self, snapshot_id: int) -> StudySnapshot:
        """Return the open snapshot with `snapshot_id`. Raise `InvalidInputError` if it is stale."""
        for snapshot in (self.current_snapshot, *self._list_secondary_snapshots()):
            if snapshot and snapshot.snapshot_id == snapshot_id:
                return snapshot
        raise InvalidInputError("The study has been loaded again since this page was rendered. Reload the page.")

    def get_results(self) -> Results:
        """Return the open study, whose scores may not be computed yet. That is enough for reading verdicts."""
        results = self._find_results()
        if results is None:
            raise InvalidInputError("No study is open yet.")
        return results

    def _find_results(self) -> Results | None:
        snapshot = self.current_snapshot
        if snapshot:
            return snapshot.results
        job = self.background_job
        return job.results if job else None

    def list_open_results(self) -> list[Results]:
        """Return the full, partial and derived studies whose images a page may request."""
        candidates = [self._find_results(), *(snapshot.results for snapshot in self._list_secondary_snapshots())]
        return [results for results in candidates if results is not None]
