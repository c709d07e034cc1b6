"""A model with one checkpoint per seed, and the factory that selects the provider for a `ModelSpec`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from oodscope.cache.keys import CacheKey
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet
from oodscope.data.outputs import Outputs
from oodscope.experiment.providers.base import Model
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.providers.precomputed import PrecomputedModel
from oodscope.experiment.providers.zero_shot import ZeroShotModel
from oodscope.models.spec import ModelSpec


@dataclass(eq=False)
class PerSeedCheckpointModel(Model):
    """A model that delegates to a separate provider for each seed."""

    models_by_seed: Mapping[int, Model]

    def get_seed_model(self, seed: int) -> Model:
        """Return the provider that loads the checkpoint of `seed`."""
        return self.models_by_seed[seed]

    @property
    def has_network(self) -> bool:
        """Always True: this model can score new images."""
        return True

    def validate(self) -> None:
        """Validate the provider of every seed."""
        for model in self.models_by_seed.values():
            model.validate()

    def list_input_files(self) -> list[Path]:
        """Return the input files of every seed."""
        return [path for model in self.models_by_seed.values() for path in model.list_input_files()]

    def list_frozen_keys(self) -> list[CacheKey]:
        """Return the embedding keys of every seed."""
        return [key for model in self.models_by_seed.values() for key in model.list_frozen_keys()]

    def get_outputs_key(self, seed: int, images: ImageSet) -> CacheKey:
        """Return the cache key of the outputs of `images` for `seed`."""
        return self.models_by_seed[seed].get_outputs_key(seed, images)

    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        """Return the outputs of `images` for `seed`."""
        return self.models_by_seed[seed].get_outputs(seed, images, **output_fields)

    def compute_image_outputs(self, seed: int, images: Sequence[Image.Image]) -> Outputs:
        """Return the outputs of `images`, which belong to no set, for `seed`."""
        return self.models_by_seed[seed].compute_image_outputs(seed, images)

    def is_fitted(self, seed: int) -> bool:
        """Return whether `seed` needs no more training."""
        return self.models_by_seed[seed].is_fitted(seed)

    def read_training_history(self, seed: int) -> list[dict[str, float]]:
        """Return the metrics of each finished epoch for `seed`."""
        return self.models_by_seed[seed].read_training_history(seed)


def open_model(
    name: str,
    spec: ModelSpec,
    sets: Mapping[str, ImageSet],
    study_directory: Path,
    saved_directory: Path,
    store: CacheStore,
) -> Model:
    """Return the provider for `spec`, with the {seed} and {model} placeholders in `spec.weights` filled in."""
    common_arguments = sets, study_directory, saved_directory, store
    if spec.outputs:
        return PrecomputedModel(name, spec, *common_arguments)
    model_class = ZeroShotModel if spec.strategy.is_zero_shot else NetworkModel

    def open_seed_model(seed: int) -> Model:
        if not spec.weights:
            return model_class(name, spec, *common_arguments)
        weights = spec.weights.replace("{seed}", str(seed)).replace("{model}", name)
        return model_class(name, spec.model_copy(update={"weights": weights}), *common_arguments)

    if spec.has_per_seed_checkpoints:
        models_by_seed = {seed: open_seed_model(seed) for seed in spec.seeds}
        return PerSeedCheckpointModel(name, spec, *common_arguments, models_by_seed)
    return open_seed_model(spec.seeds[0])
