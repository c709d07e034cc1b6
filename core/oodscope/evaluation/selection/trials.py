"""The scores of one detector on ID images and on stand-ins for OOD images, and their metrics by class."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs
from oodscope.detectors import Detector, scoring
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.reference import Reference
from oodscope.numerics.metrics import compute_percentile_ranks
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import check_cancelled

# A transductive detector scores pools with this fraction of OOD images, since a balanced pool would flatter it.
OOD_PREVALENCE = 0.1
_MAX_POOL_COUNT = 12


@dataclass(frozen=True, eq=False)
class Trial:
    """The scores in one pool. `ood_labels` has the class of each of `ood_scores`."""

    id_scores: Array
    ood_scores: Array
    ood_labels: Array


def iter_trials(
    detector: Detector, reference: Reference, id_outputs: Outputs, ood_outputs: Outputs, ood_labels: Array
) -> Iterator[Trial]:
    """Yield one trial or, for a transductive `detector`, several that share out the shuffled rows of `ood_outputs`."""
    id_count = len(id_outputs)
    rows = np.random.default_rng(0).permutation(len(ood_outputs))
    chunk_size = len(rows)
    if is_transductive(detector):
        chunk_size = max(1, round(id_count * OOD_PREVALENCE / (1 - OOD_PREVALENCE)))
    for start in range(0, len(rows), chunk_size)[:_MAX_POOL_COUNT]:
        check_cancelled()
        ood_rows = rows[start : start + chunk_size]
        pool = Outputs.join((id_outputs, slice(None)), (ood_outputs, ood_rows))
        scores = scoring.compute_scores(detector, reference, pool)
        yield Trial(scores[:id_count], scores[id_count:], ood_labels[ood_rows])


@dataclass(frozen=True, eq=False)
class Trials:
    """The trials of one detector. Each metric has one value per OOD class, in the order of `class_names`."""

    trials: list[Trial]

    @classmethod
    def from_entry(cls, entry: CacheEntry) -> Trials:
        """Rebuild the trials from the result of `to_entry`."""
        id_scores = np.split(entry["id_scores"], entry["id_ends"][:-1])
        ood_scores = np.split(entry["ood_scores"], entry["ood_ends"][:-1])
        ood_labels = np.split(entry["ood_labels"], entry["ood_ends"][:-1])
        return cls(list(map(Trial, id_scores, ood_scores, ood_labels, strict=True)))

    def to_entry(self) -> CacheEntry:
        """Return the trials as arrays that the cache can store."""
        return {
            "id_scores": np.concatenate([trial.id_scores for trial in self.trials]),
            "ood_scores": np.concatenate([trial.ood_scores for trial in self.trials]),
            "ood_labels": self._ood_labels,
            "id_ends": np.cumsum([len(trial.id_scores) for trial in self.trials]),
            "ood_ends": np.cumsum([len(trial.ood_scores) for trial in self.trials]),
        }

    @property
    def _ood_labels(self) -> Array:
        return np.concatenate([trial.ood_labels for trial in self.trials])

    @property
    def class_names(self) -> Array:
        """The sorted OOD classes."""
        return np.unique(self._ood_labels)

    @property
    def class_sizes(self) -> Array:
        """The number of scored images of each OOD class."""
        return np.unique(self._ood_labels, return_counts=True)[1]

    def compute_aurocs(self) -> Array:
        """Return the AUROC of each class against the ID images of its trials."""
        ranks = (compute_percentile_ranks(trial.ood_scores, trial.id_scores) for trial in self.trials)
        return self._average_by_class(ranks)

    def compute_recalls(self, false_alarm_rates: Array) -> Array:
        """Return the fraction of each class above the threshold of each rate, shape (n_rates, n_classes)."""
        # With Weibull's plotting positions, a new ID image exceeds the threshold with the stated probability.
        is_flagged = np.hstack(
            [
                trial.ood_scores > np.quantile(trial.id_scores, 1 - false_alarm_rates, method="weibull")[:, None]
                for trial in self.trials
            ]
        )
        return np.array([self._average_by_class([row]) for row in is_flagged])

    def _average_by_class(self, values_by_trial: Iterable[Array]) -> Array:
        class_indices = np.unique(self._ood_labels, return_inverse=True)[1]
        return np.bincount(class_indices, np.concatenate(list(values_by_trial))) / np.bincount(class_indices)
