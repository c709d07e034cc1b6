"""The interface of a model provider."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oodscope.cache.keys import OUTPUTS, CacheKey
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet
from oodscope.data.class_names import apply_spellings
from oodscope.data.outputs import Outputs
from oodscope.experiment.plan import Job
from oodscope.models.spec import ModelSpec
from oodscope.runtime.errors import InvalidInputError


@dataclass(eq=False)
class Model(ABC):
    """The source of the `Outputs` of each set in `sets`, for each seed in `spec.seeds`."""

    name: str
    spec: ModelSpec
    sets: Mapping[str, ImageSet]
    study_directory: Path
    saved_directory: Path
    store: CacheStore

    @property
    def train_set(self) -> ImageSet:
        """The set named "train", without any held-out images."""
        return self.sets["train"]

    @property
    def full_train_set(self) -> ImageSet:
        """The training set before any hold-out, which has every class."""
        return self.train_set.full_set

    @property
    def classes(self) -> list[str]:
        """The training classes, in the order of the logits."""
        train_classes = self.full_train_set.summary.classes
        if not self.spec.classes:
            return train_classes
        return apply_spellings(np.array(self.spec.classes), train_classes).tolist()

    @abstractmethod
    def validate(self) -> None:
        """Raise `OodscopeError` for any problem that would stop this model, before long jobs start."""

    @abstractmethod
    def get_outputs_key(self, seed: int, images: ImageSet) -> CacheKey:
        """Return the cache key of the outputs of `images`. Raise `NotReadyError` if `seed` is not trained yet."""

    @abstractmethod
    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        """Return the outputs of `images` for `seed`. `output_fields` are passed on to `Outputs`."""

    @abstractmethod
    def list_input_files(self) -> list[Path]:
        """Return the paths of the user's files that this model reads."""

    def get_seed_model(self, seed: int) -> Model:
        """Return the provider of the outputs for `seed`."""
        return self

    def _build_outputs_key(self, seed: int, images: ImageSet, *parents: CacheKey) -> CacheKey:
        """Return an outputs key that includes the seed and the class order, since a detector can read both."""
        return CacheKey(OUTPUTS, (images.name, seed, self.spec.classes), *parents)

    def get_provenance(self, seed: int) -> dict[str, Any]:
        """Return the hashes and settings that identify the origin of the outputs for `seed`."""
        return {}

    def format_title(self, seed: int) -> str:
        """Return the model's name for display, with `seed` if the model has several seeds."""
        return f"{self.name}, seed {seed}" if len(self.spec.seeds) > 1 else self.name

    def build_jobs(self, seed: int, images: ImageSet) -> list[Job]:
        """Return the jobs that must finish before the outputs of `images` are available for `seed`."""
        return []

    def is_fitted(self, seed: int) -> bool:
        """Return whether `seed` needs no more training."""
        return True

    def read_training_history(self, seed: int) -> list[dict[str, float]]:
        """Return the loss, accuracy and duration of each finished epoch for `seed`."""
        return []

    def list_frozen_keys(self) -> list[CacheKey]:
        """Return the keys of the cache entries that do not depend on training."""
        return []

    def compute_image_outputs(self, seed: int, images: Sequence[Image.Image]) -> Outputs:
        """Return the outputs of `images`, which belong to no set. Nothing is written to disk."""
        raise self.build_no_network_error()

    def compute_set_image_outputs(self, seed: int, images: ImageSet, index: int) -> Outputs:
        """Return the outputs of the image at `index` of `images`, as if it belonged to no set."""
        return self.compute_image_outputs(seed, [images.load_image(index)])

    @property
    def has_network(self) -> bool:
        """Whether the model can score new images."""
        return False

    def build_no_network_error(self) -> InvalidInputError:
        """Return the error for a request that needs a network, which this model lacks."""
        return InvalidInputError(
            f'Model "{self.name}" has only precomputed outputs, so it cannot score new images. Pass their outputs.'
        )
