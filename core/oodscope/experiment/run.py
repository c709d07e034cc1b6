"""A run: one model with one seed."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from PIL import Image

from oodscope.cache.keys import METADATA, METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.config.schema import Study
from oodscope.data import ImageSet
from oodscope.data.outputs import PIXELS_LAYER, Outputs
from oodscope.detectors import Detector, Need, NeighborDetector
from oodscope.detectors.external.from_file import get_path_placeholders, get_scores_file, resolve_path_placeholders
from oodscope.detectors.fused.fused import Fused
from oodscope.detectors.fused.fused_pool import FusedPool
from oodscope.detectors.introspection import needs_tuning_sets
from oodscope.detectors.logit.predictions import predict_class_names
from oodscope.detectors.reference import DEFAULT_MAX_K, Reference
from oodscope.detectors.requirements import (
    compute_satisfied_needs,
    get_capabilities,
    get_unsupported_reason,
    validate_detector,
)
from oodscope.detectors.vision_language.mcm import Mcm
from oodscope.experiment.classification import (
    check_logit_order,
    compute_accuracy,
    compute_classification_errors,
    get_logit_class_names,
)
from oodscope.experiment.plan import Job
from oodscope.experiment.providers.base import Model
from oodscope.experiment.tuning import Tuner, find_max_grid_k
from oodscope.runtime.errors import ConfigError, InvalidInputError, NotReadyError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import Memo, locked_cached_property, memoize


class RunMemoryCache:
    """A least-recently-used cache of one memo per run, so that memory does not grow with the number of seeds."""

    def __init__(self, get_max_run_count: Callable[[], int]) -> None:
        self._get_max_run_count = get_max_run_count
        self._lock = threading.Lock()
        self._entries_by_run: dict[Run, dict[Hashable, Any]] = {}

    def get_entries(self, run: Run) -> dict[Hashable, Any]:
        """Return the memo of `run`, and evict the least recently used memo if there are too many."""
        with self._lock:
            entries = self._entries_by_run.pop(run, {})
            self._entries_by_run[run] = entries
            if len(self._entries_by_run) > self._get_max_run_count():
                least_recent_run = next(iter(self._entries_by_run))
                del self._entries_by_run[least_recent_run]
        return entries


class Run:
    """One model with one seed: its outputs for each set, and the detectors that those outputs support.

    `Workspace.prepare_run` completes `jobs` before it returns a run, so that the other members only read the cache.

    Attributes:
        default_detector: The default for scoring single images. It works with any model.
        default_audit_detector: The default for audits, which is transductive.
        max_k: The number of neighbours that each search finds. Every smaller K is a slice of that result.
    """

    default_detector: Detector = Fused()
    default_audit_detector: Detector = FusedPool()

    def __init__(
        self, model: Model, seed: int, study: Study, set_jobs: Sequence[Job], memory_cache: RunMemoryCache
    ) -> None:
        self.model = model
        self.seed = seed
        self.name = model.name
        self.title = model.format_title(seed)
        self.spec = model.spec
        self.sets = model.sets
        self.store = model.store
        self.has_network = model.has_network
        self.use_exact_search = study.use_exact_search
        self.pool_names = study.list_pool_names()
        neighbor_counts = [detector.k for detector in study.detectors if isinstance(detector, NeighborDetector)]
        group_sizes = [detector.group for detector in study.detectors]
        self.max_k = max(DEFAULT_MAX_K, *neighbor_counts, *group_sizes)
        self._study = study
        self._set_jobs = set_jobs
        self._memory_cache = memory_cache
        self._outputs_keys: dict[ImageSet, CacheKey] = {}
        self._tuned_detectors: dict[Hashable, Any] = {}
        if not study.has_train:
            self.default_detector = self.default_audit_detector = Mcm()

    @property
    def memo(self) -> Memo:
        """The memo for large values. It is discarded once this run is no longer among those most recently used."""
        return self._memory_cache.get_entries(self)

    def build_outputs_job(self, image_set: ImageSet) -> Job:
        """Return the job that computes the outputs of `image_set`."""
        return Job(
            f"Running {self.title} on {image_set.name}",
            run=lambda: get_capabilities(self.get_outputs(image_set)),
            is_done=lambda: self.store.find(self.get_outputs_key(image_set)),
            dependencies=[*self._set_jobs, *self.model.build_jobs(self.seed, image_set)],
            deduplication_key=(self, image_set),
        )

    @locked_cached_property
    def jobs(self) -> list[Job]:
        """The jobs that compute every set's outputs, check the class order, and tune the detectors."""
        outputs_jobs = [self.build_outputs_job(image_set) for image_set in self.sets.values()]
        classification_job = Job(
            f"Checking the classes of {self.title}",
            run=self._get_classification_summary,
            is_done=lambda: self.store.find(self._classification_key),
            dependencies=outputs_jobs,
        )
        jobs = [*outputs_jobs, classification_job]
        if any(needs_tuning_sets(detector) for detector in self._study.detectors):
            jobs.append(Job(f"Tuning {self.title}", self._tune_detectors, self._is_tuned, outputs_jobs))
        return jobs

    @locked_cached_property
    def tuner(self) -> Tuner:
        """The tuner of this run's detectors, which sees only `train` and the tuning sets."""
        if not self._study.tuning_set_names:
            raise ConfigError("The study has no sets to tune on. Give an `id` and an `ood` under [data.tune].")
        id_name, ood_name = self._study.tuning_set_names
        return Tuner(
            train_set=self.sets["train"],
            id_set=self.sets[id_name],
            ood_set=self.sets[ood_name],
            get_outputs_key=self.get_outputs_key,
            get_outputs=self.get_outputs,
            get_reference=lambda: self.reference,
            use_exact_search=self.use_exact_search,
            max_k=max(self.max_k, find_max_grid_k(self._study.detectors)),
        )

    def _list_detectors_to_tune(self) -> list[Detector]:
        return [
            resolve_path_placeholders(detector, self.name, self.seed)
            for detector in self._study.detectors
            if needs_tuning_sets(detector) and not self.get_unsupported_reason(detector)
        ]

    def _tune_detectors(self) -> None:
        for detector in self._list_detectors_to_tune():
            self.tuner.evaluate_candidates(detector)

    def _is_tuned(self) -> bool:
        return all(self.tuner.is_done(detector) for detector in self._list_detectors_to_tune())

    def resolve_detector[DetectorType: Detector](self, detector: DetectorType) -> DetectorType:
        """Return `detector` with this run's score file, or with the parameters that were tuned for this run."""
        detector = resolve_path_placeholders(detector, self.name, self.seed)
        if not needs_tuning_sets(detector):
            return detector
        memo_key = type(detector), detector.label, detector.attachments.title, repr(detector.attachments.grid)
        return memoize(self._tuned_detectors, memo_key, lambda: self.tuner.select_best_candidate(detector))

    def get_outputs_key(self, image_set: ImageSet) -> CacheKey:
        """Return the cache key of the outputs of `image_set`."""
        return memoize(self._outputs_keys, image_set, lambda: self.model.get_outputs_key(self.seed, image_set))

    def get_outputs(self, image_set: ImageSet) -> Outputs:
        """Return the features, logits and layers of `image_set`, which stay in memory while this run is in use."""

        def load_outputs() -> Outputs:
            outputs = self.model.get_outputs(
                self.seed,
                image_set,
                labels=image_set.labels if image_set.summary.classes else None,
                layers={PIXELS_LAYER: image_set.scan.read("statistics")} if image_set.has_pixels else {},
                classes=self.model.classes,
                name=image_set.name,
                source_rows=image_set.source_rows,
                image_names=image_set.image_names,
            )
            if image_set.role != "train":
                self.reference.validate_outputs(outputs)
            return outputs

        return memoize(self.memo, image_set, load_outputs)

    def compute_image_outputs(self, images: Sequence[Image.Image]) -> Outputs:
        """Run the network on `images` that belong to no set, without writing to disk."""
        return self.model.compute_image_outputs(self.seed, images)

    def compute_set_image_outputs(self, image_set: ImageSet, index: int) -> Outputs:
        """Run the network on the image at `index` of `image_set`, as if it belonged to no set."""
        return self.model.compute_set_image_outputs(self.seed, image_set, index)

    @property
    def reference(self) -> Reference:
        """The training outputs and neighbour search that detectors score against."""
        train_outputs = self.get_outputs(self.sets["train"])
        return Reference(train_outputs, max_k=self.max_k, exact=self.use_exact_search, seed=self.seed)

    @locked_cached_property
    def satisfied_needs(self) -> set[Need]:
        """The detector requirements that the outputs of every set satisfy."""
        capabilities_by_set = []
        for image_set in self.sets.values():
            entry = self.store.find(self.get_outputs_key(image_set))
            if not entry:
                raise NotReadyError(f'Model "{self.name}" has no outputs yet. `results.run()` computes them.')
            capabilities_by_set.append(entry["capabilities"])
        return compute_satisfied_needs(*capabilities_by_set)

    @property
    def classes(self) -> list[str]:
        """The class name of each logit column."""
        return self._get_classification_summary()["classes"]

    @property
    def accuracy(self) -> float | None:
        """The classifier's accuracy on `id`, or None without labels or a classifier."""
        return self._get_classification_summary()["accuracy"]

    def get_classification_errors(self, image_set: ImageSet) -> Array:
        """Return 1 for each misclassified image of `image_set`, 0 for each correct one, and NaN where unknown."""

        def compute_errors() -> CacheEntry:
            return {"errors": compute_classification_errors(self.get_outputs(image_set), self.classes)}

        key = CacheKey(METRICS, ("classification errors", self.classes), self.get_outputs_key(image_set))
        return self.store.get_or_compute(key, compute_errors)["errors"]

    def _get_classification_summary(self) -> CacheEntry:
        """Return the cached `classes` and `accuracy`, checking the order of the logits on a cache miss."""

        def compute_summary() -> CacheEntry:
            train_outputs = self.reference.train
            class_names = get_logit_class_names(self.model, train_outputs)
            check_logit_order(self.model, train_outputs, class_names)
            id_errors = compute_classification_errors(self.get_outputs(self.sets["id"]), class_names)
            return {"classes": class_names, "accuracy": compute_accuracy(id_errors)}

        return self.store.get_or_compute(self._classification_key, compute_summary)

    @locked_cached_property
    def _classification_key(self) -> CacheKey:
        parameters = ("classification", self.model.classes, self.spec.classes)
        train_key = self.get_outputs_key(self.sets["train"])
        id_key = self.get_outputs_key(self.sets["id"])
        return CacheKey(METADATA, parameters, train_key, id_key)

    def predict_class_names(self, outputs: Outputs) -> Array:
        """Return the predicted class of each image in `outputs`, or empty strings without a classifier."""
        return predict_class_names(outputs, self.classes)

    def get_unsupported_reason(self, detector: Detector) -> str | None:
        """Return a sentence on why `detector` cannot run on this model, or None if it can."""
        if detector.reads_train and not self._study.has_train:
            return "It needs a `train` set."
        if get_path_placeholders(detector) and not has_score_files(self.name, detector, self._study):
            return "It has no file of scores for this model."
        return get_unsupported_reason(detector, self.satisfied_needs)

    @locked_cached_property
    def detectors(self) -> dict[str, Detector]:
        """The study's detectors that this model supports, by label, with their tuned parameters."""
        if not self._is_tuned():
            raise NotReadyError(f'The detectors of "{self.name}" are not tuned yet. `results.run()` tunes them.')
        return {
            detector.label: self.resolve_detector(detector)
            for detector in self._study.detectors
            if not self.get_unsupported_reason(detector)
        }

    @property
    def unsupported_detectors(self) -> dict[str, str]:
        """The reason why each of the study's other detectors cannot run, by label."""
        reasons = {detector.label: self.get_unsupported_reason(detector) for detector in self._study.detectors}
        return {label: reason for label, reason in reasons.items() if reason}

    def get_detector(self, detector: str | Detector | None) -> Detector:
        """Return `detector` resolved and validated for this run. It need not be one of the study's.

        A string is parsed as a label, and None selects `default_detector`.
        """
        if detector is None:
            return self.default_detector
        if isinstance(detector, str):
            detector = self._study.parse_detector_label(detector)
        if reason := self.get_unsupported_reason(detector):
            raise InvalidInputError(f'Detector "{detector.label}" cannot run on model "{self.name}". {reason}')
        detector = self.resolve_detector(detector)
        min_target_size = min((len(self.sets[name]) for name in self.pool_names), default=0)
        validate_detector(detector, len(self.sets["train"]), len(self.sets["id"]) + min_target_size)
        return detector

    def select_detectors(self, detectors: Sequence[str | Detector] | None) -> list[Detector]:
        """Return `get_detector` of each of `detectors`, or all supported detectors of the study for None."""
        if detectors is None:
            return list(self.detectors.values())
        return [self.get_detector(detector) for detector in detectors]


def has_score_files(model_name: str, detector: Detector, study: Study) -> bool:
    """Return whether `detector`, whose score file path has placeholders, applies to the model `model_name`."""
    if "model" not in get_path_placeholders(detector):
        return model_name in study.models or not study.models
    seeds = study.models[model_name].seeds if model_name in study.models else (0,)
    paths = (get_scores_file(resolve_path_placeholders(detector, model_name, seed)) for seed in seeds)
    return any(path and path.is_file() for path in paths)
