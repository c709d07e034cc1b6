"""Workspaces whose OOD set is derived from a study's own images, so that every analysis of an OOD set applies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, override

import numpy as np

from oodscope.cache.keys import CacheKey
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, Role
from oodscope.data.image_set import ImageSubset
from oodscope.data.outputs import Outputs
from oodscope.data.synthetic import MARKS, build_altered_set
from oodscope.detectors import Detector, Need
from oodscope.detectors.external.from_file import get_scores_file
from oodscope.detectors.fused.fused import Fused
from oodscope.detectors.introspection import needs_tuning_sets
from oodscope.detectors.requirements import get_needs
from oodscope.experiment.class_folds import ClassFold, select_frozen_outputs
from oodscope.experiment.pool import Pool
from oodscope.experiment.providers.base import Model
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.run import Run, RunMemoryCache
from oodscope.experiment.workspace import Workspace
from oodscope.runtime.lazy_array import Array

HELD_OUT_SET_NAME = "held-out classes"
MARKED_SET_NAME = "pasted marks"
_CLASSIFIER_NEEDS = {Need.LOGITS, Need.PROBABILITIES, Need.HEAD}


class DerivedWorkspace(Workspace):
    """One `model` and some `detectors` of `parent`, on other `sets`: `train`, `id` and one OOD set."""

    def __init__(
        self, parent: Workspace, model: Model, sets: dict[str, ImageSet], detectors: Sequence[Detector]
    ) -> None:
        self.study = replace(
            parent.study,
            sets={name: (image_set.role, image_set.spec) for name, image_set in sets.items()},
            models={model.name: model.spec},
            detectors=list(detectors),
            groups={},
            shifted_set_names=(),
            tuning_set_names=(),
            preset=None,
            missing_audit_sets={},
        )
        self.missing_sets = {}
        # The same directory, with another memory cache: tables are cached in memory under keys that omit the study.
        self.store = CacheStore(parent.store.root)
        self.additions = parent.additions
        self.sets = self.input_sets = sets
        self.models = {model.name: model}
        self.hold_out = None
        self._auxiliary_file_stamps = {}
        self._runs = {model.name: self._build_runs(model, RunMemoryCache(self._compute_max_runs_in_memory))}
        self._pools = {}
        self._full_spectrum_pools = {}
        for run in self.list_runs():
            run.sets = sets
            self._pools[run] = {name: Pool(run, sets[name]) for name in self.list_pool_names()}


@dataclass(frozen=True, eq=False)
class _FoldSet(ImageSubset):
    """A subset of `train` that is complete in itself, so that a classifier has no logit for a held-out class."""

    @property
    @override
    def full_set(self) -> ImageSet:
        return self


@dataclass(eq=False)
class _FrozenFoldModel(Model):
    """The frozen features that `parent_run` has for subsets of its training set."""

    parent_run: Run = field(kw_only=True)

    @override
    def validate(self) -> None:
        """Do nothing, because the parent's model has been validated."""

    @override
    def list_input_files(self) -> list[Path]:
        return []

    @override
    def get_outputs_key(self, seed: int, images: ImageSet) -> CacheKey:
        train_key = self.parent_run.get_outputs_key(self.parent_run.sets["train"])
        return self._build_outputs_key(seed, images, train_key, images.key)

    @override
    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        assert isinstance(images, _FoldSet)
        frozen = select_frozen_outputs(self.parent_run.reference.train, images.get_indices())
        output_fields["layers"] = frozen.layers
        outputs = Outputs(frozen.features, **output_fields)
        return outputs.attach_cache(self.store, self.get_outputs_key(seed, images))


def _can_refit_head(run: Run) -> bool:
    """Return whether oodscope trains the head of `run`, and a fold leaves at least two classes to train it on."""
    model = run.model
    return isinstance(model, NetworkModel) and model.strategy.is_trainable and len(model.classes) > 2


def reads_trained_head(run: Run, detector: Detector) -> bool:
    """Return whether `detector` reads the logits of `run`, or features that were trained on `train`."""
    if isinstance(detector, Fused):  # It reads the frozen backbone's layers.
        return False
    has_trained_features = isinstance(run.model, NetworkModel) and run.model.strategy.changes_features
    return has_trained_features or not _CLASSIFIER_NEEDS.isdisjoint(get_needs(detector))


def get_exclusion_reason(run: Run, detector: Detector, *, holds_out_classes: bool) -> str | None:
    """Return a sentence on why `detector` cannot be evaluated on a derived OOD set under `run`, or None if it can."""
    if get_scores_file(detector):
        return "Its scores come from a file."
    if needs_tuning_sets(detector):
        return "It is tuned on the sets under [data.tune]."
    if reason := run.get_unsupported_reason(detector):
        return reason
    if not holds_out_classes:
        return None
    if not {Need.LIVE, Need.PATCHES}.isdisjoint(get_needs(detector)):
        return "It would run the network again for each fold."
    if reads_trained_head(run, detector) and not _can_refit_head(run):
        return "It reads a classifier that cannot be refitted without the held-out classes."
    return None


def _list_detectors(parent: Workspace, run: Run, *, holds_out_classes: bool) -> list[Detector]:
    detectors = [
        detector
        for detector in parent.study.detectors
        if not get_exclusion_reason(run, detector, holds_out_classes=holds_out_classes)
    ]
    return detectors or [run.default_detector]


def build_fold_workspace(parent: Workspace, run: Run, fold: ClassFold) -> Workspace:
    """Return the workspace of `fold`. Its head, if `run` has one that can be refitted, is trained on the fold alone."""
    train_set = run.sets["train"]

    def build_set(name: str, role: Role, indices: Array) -> ImageSet:
        sorted_indices = np.sort(indices)
        return _FoldSet(
            name, role, train_set.source, train_set.spec, train_set=train_set, get_indices=lambda: sorted_indices
        )

    sets = {
        "train": build_set("train", "train", fold.fit_indices),
        "id": build_set("id", "id", fold.id_indices),
        HELD_OUT_SET_NAME: build_set(HELD_OUT_SET_NAME, "ood", fold.ood_indices),
    }
    spec = run.spec.model_copy(update={"seeds": (run.seed,), "classes": None})
    weights_directory = parent.store.root / "folds"
    model: Model
    if isinstance(run.model, NetworkModel) and _can_refit_head(run):
        model = replace(run.model, spec=spec, sets=sets, saved_directory=weights_directory)
    else:
        model = _FrozenFoldModel(
            run.name, spec, sets, parent.study.directory, weights_directory, parent.store, parent_run=run
        )
    return DerivedWorkspace(parent, model, sets, _list_detectors(parent, run, holds_out_classes=True))


def can_alter_images(run: Run) -> bool:
    """Return whether `run` can score altered copies of its ID images. That excludes tensors and precomputed outputs."""
    return run.has_network and not run.sets["id"].source.has_tensors


def build_marks_workspace(parent: Workspace, run: Run) -> Workspace:
    """Return a workspace with the model of `run`, whose OOD set has copies of the ID images with pasted marks."""
    sets = {name: run.sets[name] for name in ("train", "id")}
    sets[MARKED_SET_NAME] = build_altered_set(MARKED_SET_NAME, sets["id"], MARKS)
    detectors = _list_detectors(parent, run, holds_out_classes=False)
    return DerivedWorkspace(parent, parent.get_model(run.name), sets, detectors)
