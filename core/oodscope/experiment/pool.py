"""A pool: the `id` set followed by one OOD or audit set, under one model and seed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from oodscope.cache.keys import PROJECTIONS, VIEWS
from oodscope.data import ImageSet
from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors import Detector, NeighborDetector, scoring
from oodscope.detectors.introspection import is_builtin
from oodscope.detectors.reference import DEFAULT_MAX_K, Reference, uses_index
from oodscope.experiment.classification import compute_accuracy
from oodscope.experiment.plan import Job
from oodscope.experiment.pool_cache import CachedArray, PoolCache
from oodscope.experiment.run import Run
from oodscope.numerics import projection
from oodscope.numerics.metrics import FAILURE_METRIC_NAMES, DetectionCurve, compute_aurc, compute_percentile_ranks
from oodscope.numerics.neighbors import index
from oodscope.numerics.validation import check_integer, validate_scores
from oodscope.runtime import memory
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property, memoize
from oodscope.runtime.parallel import map_in_parallel
from oodscope.runtime.progress import track_progress

if TYPE_CHECKING:
    import pandas as pd


class Pool:
    """The `id` set followed by one OOD or audit set (the target set), under one model and seed.

    Get one from `Results.pool`. An image's position is its index in the pool, where the ID images come first. In a
    full-spectrum pool, the covariate-shifted sets follow `id` and count as ID.

    Attributes:
        name: The name of the target set.
        sets: The pool's sets, in order of position.
    """

    def __init__(self, run: Run, target_set: ImageSet, shifted_sets: Sequence[ImageSet] = ()) -> None:
        self.run = run
        self.train_set = run.sets["train"]
        self.id_set = run.sets["id"]
        self.target_set = target_set
        self.name = target_set.name
        self.title = f"{self.name} ({run.title}{', full spectrum' if shifted_sets else ''})"
        self._id_sets = (self.id_set, *shifted_sets)
        self.sets = (*self._id_sets, target_set)
        self.cache = PoolCache(run, self.sets)  # Internal: not part of the public API.

    def __len__(self) -> int:
        return self.id_count + len(self.target_set)

    @property
    def id_count(self) -> int:
        """The number of ID images, which is also the position of the target set's first image."""
        return sum(map(len, self._id_sets))

    @property
    def has_ood_labels(self) -> bool:
        """Whether the target set is known to be OOD. An audit set is an unlabelled mix of ID and OOD images."""
        return self.target_set.role == "ood"

    def check_ood_labels(self) -> None:
        """Raise `InvalidInputError` for an audit set. Call this before treating `is_target` as ground truth."""
        if not self.has_ood_labels:
            raise InvalidInputError(
                f'Metrics need a set that is known to be OOD, but "{self.name}" is an audit set, whose images may be '
                "ID or OOD. Use a set under [data.ood], or flag this set's images with `results.audit()`."
            )

    @property
    def reference(self) -> Reference:
        """The training outputs and neighbour search that detectors score against."""
        return self.run.reference

    @property
    def outputs(self) -> Outputs:
        """The model's features and logits for every image in the pool."""

        def concatenate_outputs() -> Outputs:
            parts = [(self.run.get_outputs(image_set), slice(None)) for image_set in self.sets]
            return Outputs.join(*parts, name=self.name).attach_cache(self.cache.store, self.cache.key)

        return memoize(self.run.memo, (self, "outputs"), concatenate_outputs)

    @locked_cached_property
    def is_target(self) -> Array:
        """A boolean mask of the target set's images, shape (n_images,)."""
        return np.arange(len(self)) >= self.id_count

    @property
    def images(self) -> pd.DataFrame:
        """One row per image, indexed by position, with the columns `set`, `row`, `image`, `label` and `prediction`."""
        return memoize(self.run.memo, (self, "images"), self._build_image_table)

    def _build_image_table(self) -> pd.DataFrame:
        import pandas as pd

        frames = []
        for image_set in self.sets:
            columns = {
                "set": image_set.name,
                "row": image_set.source_rows,
                "image": image_set.image_names,
                "label": image_set.labels,
                "prediction": self.run.predict_class_names(self.run.get_outputs(image_set)),
            }
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def locate(self, position: int) -> tuple[ImageSet, int]:
        """Return the set that contains the image at `position`, and the image's index in that set."""
        check_integer(position, "position", 0, len(self) - 1)
        remaining_index = position
        for image_set in self._id_sets:
            if remaining_index < len(image_set):
                return image_set, remaining_index
            remaining_index -= len(image_set)
        return self.target_set, remaining_index

    def _get_or_compute_for_detector(
        self, name: str, detector: str | Detector | None, compute: Callable[[Detector], Array]
    ) -> Array:
        """Return `compute(detector)`, cached in memory under `name` and the key of the detector's scores."""
        resolved_detector = self.run.get_detector(detector)
        scores_key = self.cache.get_scores_key(resolved_detector)
        return self.cache.get_or_compute_array(name, lambda: compute(resolved_detector), scores_key, stage=VIEWS)

    def scores(self, detector: str | Detector | None = None) -> Scores:
        """Return the OOD score of every image in the pool.

        Args:
            detector: A label such as `"knn-distance(k=5)"`, or a detector. Default: `fused`, or `mcm` in a study
                without a `train` set.

        Returns:
            A read-only array of shape (n_images,). Higher means more likely OOD.

        Raises:
            OodscopeError: If `detector` is unknown or cannot run on this model.
        """

        def compute_scores(resolved_detector: Detector) -> Array:
            return scoring.compute_scores(resolved_detector, self.reference, self.outputs)

        return self._get_or_compute_for_detector("scores", detector, compute_scores)

    def rank_images(self, detector: str | Detector | None = None, candidate_indices: Array | None = None) -> Array:
        """Return the positions of all images, or of those in `candidate_indices`, by descending score."""

        def sort_by_score(resolved_detector: Detector) -> Array:
            return np.argsort(-self.scores(resolved_detector), stable=True).astype(np.int32)

        ranking = self._get_or_compute_for_detector("ranking", detector, sort_by_score)
        if candidate_indices is None:
            return ranking
        return ranking[np.isin(ranking, candidate_indices, kind="table")]

    def compute_percentiles(self, detector: str | Detector | None = None) -> Array:
        """Return, for each image, the percentage of ID images that `detector` scores lower."""

        def convert_pool_scores(resolved_detector: Detector) -> Array:
            return self.convert_to_percentiles(self.scores(resolved_detector), resolved_detector)

        return self._get_or_compute_for_detector("percentiles", detector, convert_pool_scores)

    def convert_to_percentiles(self, scores: Scores, detector: str | Detector | None = None) -> Array:
        """Return, for each of `scores`, the percentage of ID images that `detector` scores lower."""
        id_scores, _ = self.split(self.scores(detector))
        return 100 * compute_percentile_ranks(validate_scores(scores, "scores"), id_scores)

    def split(self, values: Array) -> tuple[Array, Array]:
        """Split `values`, which has one row per image, into the rows of the ID images and of the target set."""
        return values[: self.id_count], values[self.id_count :]

    def compute_curve(self, detector: str | Detector) -> DetectionCurve:
        """Return the true and false positive counts of `detector` at every threshold."""
        self.check_ood_labels()
        return DetectionCurve.from_scores(*self.split(self.scores(detector)))

    def compute_metrics(self, detector: str | Detector) -> Array:
        """Return the metrics of `detector`, in the order of `METRIC_NAMES`."""
        self.check_ood_labels()
        if isinstance(detector, str):
            detector = self.run.get_detector(detector)
        return self._define_metrics(detector).get()

    def _define_metrics(self, detector: Detector) -> CachedArray:
        scores_key = self.cache.get_scores_key(detector)
        return self.cache.define_array("metrics", lambda: self.compute_curve(detector).compute_metrics(), scores_key)

    @property
    def id_classification_errors(self) -> Array:
        """For each ID image, 1 if it is misclassified, 0 if not, and NaN without a label or a classifier."""
        return np.concatenate([self.run.get_classification_errors(image_set) for image_set in self._id_sets])

    @property
    def accuracy(self) -> float | None:
        """The classifier's accuracy on the ID images, or None without labels or a classifier."""
        return compute_accuracy(self.id_classification_errors)

    def compute_failure_metrics(self, detector: Detector) -> Array:
        """Return the AURC of `detector` on the ID images and on all images, or NaNs without labels or a classifier."""
        self.check_ood_labels()
        return self._define_failure_metrics(detector).get()

    def _define_failure_metrics(self, detector: Detector) -> CachedArray:
        def compute_aurcs() -> Array:
            # Every OOD image counts as a classification error.
            errors = np.r_[self.id_classification_errors, np.ones(len(self.target_set))]
            scores = self.scores(detector)
            has_outcome = ~np.isnan(errors)
            is_labeled_id = has_outcome & ~self.is_target
            if not is_labeled_id.any():
                return np.full(len(FAILURE_METRIC_NAMES), np.nan)
            return np.array([compute_aurc(scores[mask], errors[mask]) for mask in (is_labeled_id, has_outcome)])

        return self.cache.define_array("failures", compute_aurcs, self.cache.get_scores_key(detector))

    def _define_score_range(self, detector: Detector) -> CachedArray:
        scores_key = self.cache.get_scores_key(detector)
        return self.cache.define_array("score range", lambda: np.quantile(self.scores(detector), [0, 1]), scores_key)

    def _list_summaries(self, detector: Detector) -> list[CachedArray]:
        """Return the arrays that the scoring job caches for `detector`. An audit set has no metrics."""
        if self.has_ood_labels:
            return [self._define_metrics(detector), self._define_failure_metrics(detector)]
        return [self._define_score_range(detector)]

    def build_scoring_job(self) -> Job:
        """Return the job that scores the pool with each of the run's detectors."""

        def score_with_all_detectors() -> None:
            for detector in track_progress(list(self.run.detectors.values()), f"Scoring {self.name}", "detectors"):
                for summary in self._list_summaries(detector):
                    summary.get()

        def is_done() -> bool:
            detectors = self.run.detectors.values()
            return all(summary.is_cached() for detector in detectors for summary in self._list_summaries(detector))

        return Job(f"Scoring {self.title}", score_with_all_detectors, is_done, self.run.jobs)

    def compute_metrics_by_k(self, detector: NeighborDetector) -> Array:
        """Return the metrics of `detector` at K = 1, 2, ..., shape (max_k, n_metrics)."""
        self.check_ood_labels()
        detector = self.run.resolve_detector(detector)
        max_k = min(max(DEFAULT_MAX_K, detector.k), detector.get_max_k(len(self.train_set), len(self)))

        def evaluate_scores(scores: Array) -> Array:
            return DetectionCurve.from_scores(*self.split(scores)).compute_metrics()

        def evaluate_all_k() -> Array:
            required_bytes = 16 * len(self) * max_k  # two float64 arrays
            memory.require_memory(required_bytes, f"Scoring {len(self):,} images at every K up to {max_k:,}")
            scores_by_k = scoring.compute_k_sweep(detector, self.reference, self.outputs, max_k).T
            return np.array(list(map_in_parallel(evaluate_scores, scores_by_k)))

        # A built-in detector's sweep is the same for every `k`. The fit of a user's detector may depend on `k`.
        key_detector = replace(detector, k=1) if is_builtin(detector) else detector
        scores_key = self.cache.get_scores_key(key_detector)
        return self.cache.get_or_compute_array(("sweep", max_k), evaluate_all_k, scores_key)

    def find_neighbors(self) -> Array:
        """Return the positions of each image's nearest neighbours in the pool, excluding itself, nearest first."""
        return self.reference.find_pool_neighbors(self.outputs)

    @property
    def min_recall(self) -> float | None:
        """The recall at K = 10 that an approximate index must reach, or None if every search is exact."""
        searched_count = max(len(self), len(self.train_set))
        return index.TARGET_RECALL if uses_index(searched_count, self.run.use_exact_search) else None

    @property
    def coordinates(self) -> Array:
        """The UMAP projection of the pool's features, shape (n_images, 2). It is computed on first use."""
        return self._define_projection().get().copy()

    def _define_projection(self) -> CachedArray:
        def compute_projection() -> Array:
            projection.warm_up_umap()
            return projection.compute_umap_projection(self.outputs.unit, self.find_neighbors)

        return self.cache.define_array(None, compute_projection, self.cache.neighbors_key, stage=PROJECTIONS)

    def build_projection_job(self) -> Job:
        """Return the job that computes `coordinates`."""
        return Job(
            f"Computing the UMAP projection of {self.title}",
            run=lambda: self.coordinates,
            is_done=lambda: self._define_projection().is_cached(),
            dependencies=self.run.jobs,
        )
