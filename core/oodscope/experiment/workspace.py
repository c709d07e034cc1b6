"""An opened study: its sets, models, runs and pools, and the jobs that they need."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from oodscope.cache.keys import CacheKey
from oodscope.cache.store import CacheStore
from oodscope.config.arguments import format_set_description
from oodscope.config.schema import Study, read_study
from oodscope.data import ImageSet, Role, SetSpec, open_source
from oodscope.data.decoding.images import is_image_file
from oodscope.data.memory.capture import SetInput, capture_set, is_path, name_set_in_errors
from oodscope.data.memory.samples import is_single_image
from oodscope.data.memory.snapshots import SetSnapshot, SourceContext
from oodscope.data.memory.transform import TransformedSource
from oodscope.data.readers.locate import expand_path_pattern, is_missing_path
from oodscope.data.shared_classes import check_shared_classes
from oodscope.data.source import FileSource, Source, SourceContents, compute_file_stamps, get_file_digests
from oodscope.data.text import resolve_user_path
from oodscope.detectors import Detector
from oodscope.detectors.external.from_file import get_path_placeholders, get_scores_file, resolve_path_placeholders
from oodscope.detectors.grid import has_preset_grid, list_candidates
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.requirements import validate_detector
from oodscope.experiment.changes import describe_set_changes
from oodscope.experiment.holdout import HoldOut
from oodscope.experiment.plan import Job, Plan
from oodscope.experiment.pool import Pool
from oodscope.experiment.preprocessing import resolve_preprocessing
from oodscope.experiment.providers.base import Model
from oodscope.experiment.providers.module import ModuleModel
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.providers.per_seed import open_model
from oodscope.experiment.providers.precomputed import PrecomputedModel
from oodscope.experiment.run import Run, RunMemoryCache, has_score_files
from oodscope.experiment.training_additions import TrainingAdditions
from oodscope.models.inference.pixels import buffer_inputs_during_scan
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import (
    ConfigError,
    DataError,
    InvalidInputError,
    NotReadyError,
    format_suggestion,
)

logger = logging.getLogger(__name__)

# Limits on the outputs that stay in memory: the number of runs, and the number of images summed over those runs.
MAX_RUNS_IN_MEMORY = 4
MAX_IMAGES_IN_MEMORY = 10**6


class Workspace:
    """An opened study. Creating its runs and pools computes nothing; the `prepare_` methods run their jobs.

    Attributes:
        input_sets: The sets as the study file defines them.
        sets: The same sets, with `train` split into `train` and `id` if the study names no `id` set.
        hold_out: That split, or None if the study names an `id` set.
        missing_sets: The error message of each audit set whose path does not exist. `sets` omits them.
    """

    def __init__(
        self, study: str | Path | Study, cache: str | Path | None = None, detectors: Sequence[Detector] = ()
    ) -> None:
        if not isinstance(study, Study):
            study = read_study(Path(study))
        self.study = study = _set_missing_sets_aside(study.copy_with_detectors(detectors))
        self.missing_sets = {
            name: f'Set "{name}": {resolve_user_path(spec.path, study.directory)} does not exist.'
            for name, spec in study.missing_audit_sets.items()
        }
        self.store = CacheStore(resolve_cache_directory(cache, study.directory))
        self.additions = TrainingAdditions.read(study.saved_directory)
        self.input_sets: dict[str, ImageSet] = {}
        for name, (role, spec) in study.sets.items():
            self.input_sets[name] = self._open_set(name, role, spec, study.directory, study.memory.sets.get(name))

        # The models share this dictionary. It is filled afterwards, because the hold-out needs a model.
        self.sets: dict[str, ImageSet] = {}
        self.models = self._open_models()
        buffer_inputs_during_scan(self.get_model().spec, self.store)
        self.hold_out: HoldOut | None = None
        if "id" not in self.input_sets:
            self.hold_out = HoldOut(self.input_sets["train"], self.build_frozen_model(), study.saved_directory)
            self.sets.update(self.hold_out.build_subsets())
        for name, image_set in self.input_sets.items():
            self.sets.setdefault(name, image_set)

        self._auxiliary_file_stamps = {path: compute_file_stamps([path])[0] for path in self._list_auxiliary_files()}
        memory_cache = RunMemoryCache(self._compute_max_runs_in_memory)
        self._runs = {name: self._build_runs(model, memory_cache) for name, model in self.models.items()}
        self._pools = {
            run: {name: Pool(run, self.sets[name]) for name in self.list_pool_names()} for run in self.list_runs()
        }
        shifted_sets = [self.sets[name] for name in study.shifted_set_names]
        self._full_spectrum_pools = {
            pool: Pool(pool.run, pool.target_set, shifted_sets) for pool in self.list_pools("ood") if shifted_sets
        }

    def _compute_max_runs_in_memory(self) -> int:
        image_count = sum(map(len, self.input_sets.values()))
        return max(1, min(MAX_RUNS_IN_MEMORY, MAX_IMAGES_IN_MEMORY // image_count))

    def _build_runs(self, model: Model, memory_cache: RunMemoryCache) -> dict[str, Run]:
        """Return the runs of `model`, by seed as a string."""
        return {
            str(seed): Run(model.get_seed_model(seed), seed, self.study, self.build_set_jobs(), memory_cache)
            for seed in model.spec.seeds
        }

    def _open_source(
        self, name: str, role: Role, spec: SetSpec, base_directory: Path, snapshot: SetSnapshot | None
    ) -> Source:
        """Return the reader of `snapshot`, or of the path in `spec` if that is None."""
        if snapshot is None:
            return open_source(spec, base_directory, self.store, role)
        memory = self.study.memory
        context = SourceContext(
            name, role, spec, self.store, memory.tensor_scale, bool(memory.modules), memory.train_class_names
        )
        return snapshot.open_source(context)

    def _open_set(
        self, name: str, role: Role, spec: SetSpec, base_directory: Path, snapshot: SetSnapshot | None = None
    ) -> ImageSet:
        with name_set_in_errors(name):
            source = self._open_source(name, role, spec, base_directory, snapshot)
        if snapshot is None and not source.files and not source.is_builtin:
            first_skipped = "".join(f"{file} is {reason}. " for file, reason in source.skipped_files[:1])
            raise DataError(f'Set "{name}": "{spec.path}" holds no images. {first_skipped}Check the path.')
        if role == "train" and "id" not in self.study.sets:
            # `HoldOut` draws `id` from all of these images.
            source = self.additions.extend_source(source, self.study.saved_directory, "train", "id")
        elif name == role and role in ("train", "id"):
            source = self.additions.extend_source(source, self.study.saved_directory, name)
        return self._build_image_set(name, role, source, spec)

    def _build_image_set(self, name: str, role: Role, source: Source, spec: SetSpec) -> ImageSet:
        """Return the set of `source`, whose images go through the study's transform if it has one."""
        memory = self.study.memory
        train_set = self.input_sets.get("train")
        image_set = ImageSet(name, role, source, spec, train_set, self.study.pixel_range)
        if memory.transform is None or source.has_tensors or not image_set.has_pixels:
            return image_set
        assert memory.tensor_scale is not None
        transformed_source = TransformedSource(
            source, memory.transform, memory.tensor_scale, self.study.pixel_range, image_set.bands
        )
        return replace(image_set, source=transformed_source)

    def open_inputs(self, inputs: Sequence[SetInput]) -> list[ImageSet]:
        """Open `inputs` as audit sets: one for all image files, one for all single images, and one for each other."""
        paths = dict.fromkeys(Path(data) for data in inputs if is_path(data))
        image_paths = dict.fromkeys(filter(is_image_file, paths))
        audit_sets = [
            self._open_set(path.as_posix(), "audit", SetSpec(path=str(path)), Path.cwd())
            for path in paths
            if path not in image_paths
        ]
        if image_paths:
            is_name_taken = any(audit_set.name == "images" for audit_set in audit_sets)
            audit_sets.append(self._open_image_files("single images" if is_name_taken else "images", list(image_paths)))

        datasets = [data for data in inputs if not is_path(data) and not is_single_image(data)]
        if single_images := list(filter(is_single_image, inputs)):
            datasets.append(single_images)
        for number, data in enumerate(datasets, start=1):
            name = "images" if len(datasets) == 1 and not audit_sets else f"images {number}"
            snapshot = capture_set(data, name)
            spec = SetSpec(path=format_set_description(data, snapshot))
            audit_sets.append(self._open_set(name, "audit", spec, Path.cwd(), snapshot))
        sets_by_name = dict(self.sets)
        return [_register_under_unique_name(audit_set, sets_by_name) for audit_set in audit_sets]

    def _open_image_files(self, set_name: str, paths: list[Path]) -> ImageSet:
        image_names = [path.as_posix() for path in paths]
        contents = SourceContents(image_names, [""] * len(image_names), [])
        source = FileSource([path.absolute() for path in paths], contents, self.store)
        return self._build_image_set(set_name, "audit", source, SetSpec(path=image_names[0]))

    def _list_auxiliary_files(self) -> list[Path]:
        """Return the input files that belong to no set: the study file, `added.json`, scores, weights and outputs."""
        paths = [self.study.path] if self.study.path else []
        paths.append(TrainingAdditions.get_record_path(self.study.saved_directory))
        paths += filter(None, map(get_scores_file, self._iter_expanded_detectors()))
        for model in self.models.values():
            paths += model.list_input_files()
        return paths

    def _iter_expanded_detectors(self) -> Iterator[Detector]:
        """Yield the study's detectors, with one copy per run of each whose score file path has placeholders."""
        for detector in self.study.detectors:
            if get_path_placeholders(detector):
                yield from self._expand_placeholders(detector)
            else:
                yield detector

    def _expand_placeholders(self, detector: Detector) -> list[Detector]:
        models = [model for name, model in self.models.items() if has_score_files(name, detector, self.study)]
        is_required = {
            "model": len(self.study.models) > 1,
            "seed": any(len(model.spec.seeds) > 1 for model in models),
        }
        for placeholder in ("model", "seed"):
            if is_required[placeholder] and placeholder not in get_path_placeholders(detector):
                raise ConfigError(
                    f'Detector "{detector.name}": with several {placeholder}s, its `scores` needs {{{placeholder}}}.'
                )
        if not models:
            raise ConfigError(f'Detector "{detector.name}": {get_scores_file(detector)} does not exist for any model.')
        return [resolve_path_placeholders(detector, model.name, seed) for model in models for seed in model.spec.seeds]

    def describe_changes(self) -> list[str]:
        """Return one sentence for each set or input file that has changed on disk since the study was opened."""
        set_changes = (
            describe_set_changes(image_set, partial(self._reopen_source, image_set))
            for image_set in self.input_sets.values()
        )
        sentences = [sentence for sentence in set_changes if sentence]
        for name, spec in self.study.missing_audit_sets.items():
            if not is_missing_path(spec.path, self.study.directory):
                sentences.append(f'Set "{name}" exists again.')
        for path, original_stamp in self._auxiliary_file_stamps.items():
            if compute_file_stamps([path])[0] != original_stamp:
                sentences.append(f"{path.name} has changed.")
        return sentences

    def _reopen_source(self, image_set: ImageSet) -> Source:
        snapshot = self.study.memory.sets.get(image_set.name)
        return self._open_source(image_set.name, image_set.role, image_set.spec, self.study.directory, snapshot)

    def check_no_missing_sets(self) -> None:
        """Raise `DataError` if the path of one of the study's audit sets does not exist."""
        for message in self.missing_sets.values():
            raise DataError(f"{message} Correct its path, or remove the set from the study.")

    def iter_input_files(self) -> Iterator[Path]:
        """Yield every path that the study reads, so that no export overwrites one."""
        for image_set in self.sets.values():
            yield from image_set.source.files
            if metadata_file := image_set.source.base_source.metadata_file:
                yield metadata_file
            yield from self._expand_set_path(image_set)
        yield from self._auxiliary_file_stamps

    def iter_set_directories(self) -> Iterator[tuple[str, Path]]:
        """Yield (set name, directory) for each directory that a set's `path` matches."""
        for name, image_set in self.input_sets.items():
            for path in self._expand_set_path(image_set):
                if path.is_dir():
                    yield name, path

    def _expand_set_path(self, image_set: ImageSet) -> list[Path]:
        if image_set.source.is_builtin or image_set.full_set.name in self.study.memory.sets:
            return []
        return expand_path_pattern(image_set.spec.path, self.study.directory)

    def build_frozen_model(self) -> NetworkModel | None:
        """Return the study's first pretrained backbone without any fine-tuning, or None if there is none."""
        for model in self.models.values():
            if isinstance(model, NetworkModel) and model.spec.strategy.is_pretrained:
                return model.copy_frozen(self.input_sets)
        return None

    def _open_models(self) -> dict[str, Model]:
        study = self.study
        model_arguments = (self.sets, study.directory, study.saved_directory, self.store)
        precomputed_set_names = [name for name, image_set in self.input_sets.items() if not image_set.has_pixels]
        models: dict[str, Model] = {}
        if len(precomputed_set_names) == len(self.input_sets) and not self._has_model_for_input_files():
            models["given"] = PrecomputedModel("given", ModelSpec.model_construct(), *model_arguments)
        specs = study.models
        if not specs and not models:
            specs = {"default": ModelSpec.model_validate({})}
        for name, spec in specs.items():
            if spec.outputs is None and precomputed_set_names:
                raise ConfigError(
                    f'Set "{precomputed_set_names[0]}" holds outputs, but model "{name}" needs images. '
                    "Give every set as images, or every set as outputs."
                )
            if name in study.memory.modules:
                memory = study.memory
                models[name] = ModuleModel(
                    name,
                    spec,
                    *model_arguments,
                    snapshot=memory.modules[name],
                    transform=memory.transform,
                    tensor_scale=memory.tensor_scale,
                )
                continue
            resolved_spec = resolve_preprocessing(name, spec, study.preset, study.saved_directory, self.store)
            models[name] = open_model(name, resolved_spec, *model_arguments)
        for name, model in models.items():
            if "id" not in study.sets and (model.spec.is_user_trained or not model.has_network):
                raise ConfigError(
                    f'The study needs an "id" set. Model "{name}" was trained on all of "train", so thresholds '
                    "calibrated on a part of it would flag too many images. Add held-out images as `id`."
                )
        return models

    def _has_model_for_input_files(self) -> bool:
        """Return whether the outputs files under [data] are one seed of a model under [models]."""
        input_digests = []
        for image_set in self.input_sets.values():
            input_digests += image_set.source.file_digests.tolist()
        for name, spec in self.study.models.items():
            if spec.outputs is None:
                continue
            model = PrecomputedModel(
                name, spec, self.input_sets, self.study.directory, self.study.saved_directory, self.store
            )
            # [data] may name the files of a seed that `seeds` omits.
            numbers_in_path = re.findall(r"\d+", self.input_sets["train"].spec.path)
            for seed in {*spec.seeds, *map(int, numbers_in_path)}:
                seed_model = replace(model, spec=spec.model_copy(update={"seeds": (seed,)}))
                if get_file_digests(seed_model.list_input_files(), self.store).tolist() == input_digests:
                    return True
        return False

    def validate(self) -> None:
        """Check the models, labels and detectors, so that errors are raised before any long computation starts."""
        for message in self.missing_sets.values():
            logger.warning(f"{message} The study is opened without it.")
        for model in self.models.values():
            model.validate()
        set_sizes = {name: len(image_set) for name, image_set in self.input_sets.items()}
        self.input_sets["train"].check_labels()
        check_shared_classes(self.input_sets)
        # The size of a hold-out is not known yet, so its upper bound is used.
        id_size = set_sizes.get("id", set_sizes["train"] // 2)
        min_pool_size = id_size + min((set_sizes[name] for name in self.list_pool_names()), default=0)
        for detector in self._iter_expanded_detectors():
            # Unsuitable settings are an error in a user's grid, and are skipped in a preset's.
            has_user_grid = detector.attachments.grid and not has_preset_grid(detector)
            candidates = list_candidates(detector) if has_user_grid else [detector]
            for candidate in candidates:
                validate_detector(candidate, set_sizes["train"], min_pool_size)

    def build_set_jobs(self) -> list[Job]:
        """Return the jobs that must run before `sets` can be read."""
        return [self.hold_out.build_job()] if self.hold_out else []

    def iter_cache_keys(self) -> Iterator[CacheKey]:
        """Yield the keys of the sets and outputs that are known so far. Every cached result derives from these."""
        for image_set in self.input_sets.values():
            yield image_set.key
        for model in self.models.values():
            yield from model.list_frozen_keys()
        if self.hold_out and self.hold_out.frozen_model:
            yield self.hold_out.frozen_model.embeddings_key
        for image_set in self.sets.values():
            with suppress(NotReadyError):
                yield image_set.key
            for run in self.list_runs():
                with suppress(NotReadyError):
                    yield run.get_outputs_key(image_set)

    def find_set_by_key(self, key_hash: str) -> ImageSet | None:
        """Return the set whose cache key has `key_hash`, or None."""
        for image_set in (*self.sets.values(), self.input_sets["train"]):
            with suppress(NotReadyError):  # The hold-out job has not run yet.
                if image_set.key.hash == key_hash:
                    return image_set
        return None

    def list_pool_names(self, *roles: Role) -> list[str]:
        """Return the names of the sets with one of `roles` (default: OOD and audit) that are scored against `id`."""
        return self.study.list_pool_names(*roles)

    def get_model(self, name: str | None = None) -> Model:
        """Return the model called `name` (default: the first)."""
        return _select_by_name("model", self.models, name)

    def list_runs(self, model: str | None = None) -> list[Run]:
        """Return one run per seed of `model` (default: of every model), without running their jobs."""
        if model:
            return list(_select_by_name("model", self._runs, model).values())
        return [run for runs_by_seed in self._runs.values() for run in runs_by_seed.values()]

    def list_pools(self, *roles: Role, model: str | None = None) -> list[Pool]:
        """Return the pools with one of `roles` for every run of `model`, without running their jobs."""
        return [pool for run in self.list_runs(model) for pool in self.list_run_pools(run, *roles)]

    def list_run_pools(self, run: Run, *roles: Role) -> list[Pool]:
        """Return the pools of `run` whose target set has one of `roles` (default: OOD and audit)."""
        return [self._pools[run][name] for name in self.list_pool_names(*roles)]

    def get_full_spectrum_pool(self, pool: Pool) -> Pool:
        """Return the pool with the same OOD set as `pool`, in which the covariate-shifted sets also count as ID."""
        if pool not in self._full_spectrum_pools:
            raise InvalidInputError("Full-spectrum metrics need an OOD set, and ID images under [data.shifted].")
        return self._full_spectrum_pools[pool]

    def build_scoring_jobs(self, run: Run, *roles: Role) -> list[Job]:
        """Return the jobs that score the pools of `run` with one of `roles`, and their full-spectrum versions."""
        jobs = []
        for pool in self.list_run_pools(run, *roles):
            jobs.append(pool.build_scoring_job())
            if pool in self._full_spectrum_pools:
                jobs.append(self._full_spectrum_pools[pool].build_scoring_job())
        return jobs

    def prepare_run(
        self, model: str | None = None, seed: int | None = None, extra_sets: Sequence[ImageSet] = ()
    ) -> Run:
        """Return the run of `model` and `seed` (default: the first), with outputs for its sets and `extra_sets`."""
        runs_by_seed = _select_by_name("model", self._runs, model)
        run = _select_by_name("seed", runs_by_seed, None if seed is None else str(seed))
        Plan([*run.jobs, *map(run.build_outputs_job, extra_sets)]).run()
        return run

    def prepare_pool(self, name: str | None = None, model: str | None = None, seed: int | None = None) -> Pool:
        """Return the pool of the set `name` (default: the first), after computing the outputs of its run."""
        pool_names = self.list_pool_names()
        if not pool_names:
            raise InvalidInputError("The study has no OOD or audit set. Add one under [data.ood] or [data.audit].")
        target_set = _select_by_name("pool", {pool_name: self.sets[pool_name] for pool_name in pool_names}, name)
        return self._pools[self.prepare_run(model, seed)][target_set.name]

    def prepare_seed_pools(self, name: str, model: str | None = None) -> list[Pool]:
        """Return one pool of the set `name` for each seed of `model`, after computing their outputs."""
        runs = self.list_runs(self.get_model(model).name)
        Plan(job for run in runs for job in run.jobs).run()
        return [self.prepare_pool(name, model, run.seed) for run in runs]

    def get_shared_score_file_name(self, detector: Detector) -> str | None:
        """Return the name of the score file of `detector` if it gives the same scores in several runs, or else None."""
        run_count = sum(len(model.spec.seeds) for model in self.models.values())
        depends_on_run = is_transductive(detector) or get_path_placeholders(detector)
        scores_file = get_scores_file(detector)
        return scores_file.name if run_count > 1 and scores_file and not depends_on_run else None


def _set_missing_sets_aside(study: Study) -> Study:
    """Return `study` with the audit sets whose paths do not exist in `missing_audit_sets`, and all others in `sets`."""
    sets = dict(study.sets)
    for name, spec in study.missing_audit_sets.items():
        sets[name] = ("audit", spec)
    missing_sets = {
        name: spec
        for name, (role, spec) in sets.items()
        if role == "audit" and name not in study.memory.sets and is_missing_path(spec.path, study.directory)
    }
    present_sets = {name: entry for name, entry in sets.items() if name not in missing_sets}
    return replace(study, sets=present_sets, missing_audit_sets=missing_sets)


def resolve_cache_directory(requested_directory: str | Path | None, study_directory: Path) -> Path:
    """Return `requested_directory`, or else `OODSCOPE_CACHE`, or else `cache/` in `study_directory`."""
    directory = requested_directory or os.environ.get("OODSCOPE_CACHE") or study_directory / "cache"
    return Path(directory).expanduser().absolute()


def _register_under_unique_name(audit_set: ImageSet, sets_by_name: dict[str, ImageSet]) -> ImageSet:
    """Add `audit_set` to `sets_by_name`, prefixing its name with "./" while a different set has that name.

    Tables and score files identify a set by its name.
    """
    while True:
        registered_set = sets_by_name.setdefault(audit_set.name, audit_set)
        if registered_set is audit_set or _is_same_target_set(audit_set, registered_set):
            return audit_set
        audit_set = replace(audit_set, name=f"./{audit_set.name}")


def _is_same_target_set(audit_set: ImageSet, registered_set: ImageSet) -> bool:
    return registered_set.role in ("ood", "audit") and audit_set.source.key.hash == registered_set.source.key.hash


def _select_by_name[Value](kind: str, values_by_name: Mapping[str, Value], name: str | None) -> Value:
    """Return the value called `name`, or the first for None. `kind` names the values in the error message."""
    if name is None:
        return next(iter(values_by_name.values()))
    if name not in values_by_name:
        raise InvalidInputError(f'The study has no {kind} "{name}". {format_suggestion(name, values_by_name)}')
    return values_by_name[name]
