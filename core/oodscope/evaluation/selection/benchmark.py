"""The cached trials of a detector on held-out training classes, and on altered copies of the ID images."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from oodscope.cache.keys import METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.synthetic import Alteration, build_altered_set
from oodscope.detectors import Detector
from oodscope.detectors.caching import build_scores_key
from oodscope.detectors.reference import build_search_key
from oodscope.detectors.requirements import validate_detector
from oodscope.evaluation.selection.trials import Trial, Trials, iter_trials
from oodscope.experiment import Pool, Run, Workspace
from oodscope.experiment.class_folds import ClassFold, get_class_folds, select_frozen_outputs
from oodscope.experiment.derived import build_fold_workspace, reads_trained_head
from oodscope.experiment.plan import Plan
from oodscope.runtime.memoize import memoize

# Increase this when a change to the folds or to the trials alters their scores.
_VERSION = 1
_HALF_SIZE_FOLD_COUNT = 2


def _build_key(run: Run, detector: Detector, name: str, *other_sets: ImageSet) -> CacheKey:
    train_key = run.get_outputs_key(run.sets["train"])
    scores_key = build_scores_key(detector, train_key, train_key, build_search_key(0, use_exact_search=True))
    parameters = ("trials", _VERSION, name, detector.group)
    return CacheKey(METRICS, parameters, scores_key, *map(run.get_outputs_key, other_sets))


def _get_or_compute_trials(run: Run, key: CacheKey, compute: Callable[[], Iterable[Trial]]) -> Trials:
    def compute_entry() -> CacheEntry:
        return Trials(list(compute())).to_entry()

    return Trials.from_entry(run.store.get_or_compute(key, compute_entry))


def has_class_trials(run: Run, detector: Detector) -> bool:
    """Return whether the result of `get_class_trials` is cached."""
    return run.store.find(_build_key(run, detector, "classes")) is not None


def get_class_trials(workspace: Workspace, run: Run, detector: Detector) -> Trials:
    """Return the trials of `detector` on each held-out class. A head that it reads is refitted for each fold."""

    def iter_class_trials() -> Iterator[Trial]:
        if not reads_trained_head(run, detector):
            yield from _iter_frozen_trials(run, detector, get_class_folds(run))
            return
        for pool in _get_refitted_pools(workspace, run):
            yield from _iter_pool_trials(pool, pool.run.get_detector(detector))

    return _get_or_compute_trials(run, _build_key(run, detector, "classes"), iter_class_trials)


def select_typical_fold(workspace: Workspace, run: Run) -> ClassFold:
    """Return the fold in which the default audit detector's AUROC is nearest to its mean over all classes."""
    trials = get_class_trials(workspace, run, run.default_audit_detector)
    aurocs = trials.compute_aurocs()
    labels = run.sets["train"].labels

    def compute_deviation(fold: ClassFold) -> float:
        is_in_fold = np.isin(trials.class_names, labels[fold.ood_indices])
        return abs(aurocs[is_in_fold].mean() - aurocs.mean())

    return min(get_class_folds(run), key=compute_deviation)


def get_half_size_trials(run: Run, detector: Detector) -> Trials:
    """Return the first folds' trials with half of the images to fit on. `detector` must not read a trained head."""

    def iter_half_size_trials() -> Iterator[Trial]:
        folds = get_class_folds(run)[:_HALF_SIZE_FOLD_COUNT]
        return _iter_frozen_trials(run, detector, [replace(fold, fit_indices=fold.fit_indices[::2]) for fold in folds])

    return _get_or_compute_trials(run, _build_key(run, detector, "classes at half size"), iter_half_size_trials)


def _iter_frozen_trials(run: Run, detector: Detector, folds: Iterable[ClassFold]) -> Iterator[Trial]:
    """Yield trials on cached frozen features. The folds' fits stay in memory, since they are large and used once."""
    train = run.reference.train
    labels = run.sets["train"].labels
    for fold in folds:
        validate_detector(detector, len(fold.fit_indices), len(fold.id_indices) + 1)
        reference = replace(run.reference, train=select_frozen_outputs(train, fold.fit_indices))
        id_outputs = select_frozen_outputs(train, fold.id_indices)
        ood_outputs = select_frozen_outputs(train, fold.ood_indices)
        yield from iter_trials(detector, reference, id_outputs, ood_outputs, labels[fold.ood_indices])


def _get_refitted_pools(workspace: Workspace, run: Run) -> list[Pool]:
    def refit_heads() -> list[Pool]:
        return [build_fold_workspace(workspace, run, fold).prepare_pool() for fold in get_class_folds(run)]

    return memoize(run.memo, "refitted folds", refit_heads)


def _iter_pool_trials(pool: Pool, detector: Detector) -> Iterator[Trial]:
    id_outputs, ood_outputs = map(pool.run.get_outputs, pool.sets)
    return iter_trials(detector, pool.reference, id_outputs, ood_outputs, pool.target_set.labels)


def get_altered_image_trials(run: Run, detector: Detector, name: str, alterations: Mapping[str, Alteration]) -> Trials:
    """Return the trials of `detector` on the set `name` of ID images with `alterations`, which are embedded once."""
    id_set = run.sets["id"]
    altered_set = memoize(run.memo, ("altered set", name), lambda: build_altered_set(name, id_set, alterations))
    Plan([run.build_outputs_job(altered_set)]).run()
    key = _build_key(run, detector, name, id_set, altered_set)
    return _get_or_compute_trials(run, key, lambda: _iter_pool_trials(Pool(run, altered_set), detector))
