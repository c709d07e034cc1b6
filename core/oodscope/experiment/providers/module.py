"""A model that is a user's `nn.Module`, which takes the tensors of the user's own transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np
from PIL import Image

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.decoding.images import copy_image, decode_image
from oodscope.data.memory.scale import TensorScale
from oodscope.data.memory.transform import ImageTransform
from oodscope.data.outputs import Outputs
from oodscope.data.scan import make_thumbnail
from oodscope.experiment.plan import Job
from oodscope.experiment.providers.network import NetworkModel
from oodscope.models.inference.outputs import LayerOutputs, PixelSource
from oodscope.models.module_snapshot import ModuleSnapshot
from oodscope.runtime.errors import ConfigError, InvalidInputError, UserCodeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.progress import ProgressCallback

if TYPE_CHECKING:
    from oodscope.models.inference.module_encoder import ModuleEncoder

_PROBE_TOLERANCE = 1e-3  # the relative error, which allows for another device
_TRANSFORM_HINT = "Pass `transform` to create_study: the function that turns a Pillow image into the model's input."


@dataclass(eq=False)
class ModuleModel(NetworkModel):
    """A network model that runs `snapshot`. Images that are not tensors yet go through `transform`."""

    snapshot: ModuleSnapshot = field(kw_only=True)
    transform: ImageTransform | None = field(kw_only=True)
    tensor_scale: TensorScale | None = field(kw_only=True)

    @locked_cached_property
    @override
    def backbone_factory(self) -> None:
        return None

    @override
    def _build_encoder(self) -> ModuleEncoder:
        from oodscope.models.inference.module_encoder import ModuleEncoder

        train_set = self.full_train_set
        return ModuleEncoder(self.spec, self.snapshot, train_set.source.read_tensor(int(train_set.source_rows[0])))

    @locked_cached_property
    @override
    def _backbone_identity(self) -> dict[str, Any]:
        return {"backbone": self.spec.backbone, "code": self.snapshot.fingerprint}

    @property
    @override
    def classes(self) -> list[str]:
        # A subset of a dataset may lack some of the classes that the model was trained on.
        indexed_names = list(self.full_train_set.source.base_source.indexed_class_names)
        present_names = super().classes
        if self.spec.classes or self.spec.strategy.is_trainable or not set(present_names) < set(indexed_names):
            return present_names
        classifier = self.get_classifier(self.spec.seeds[0])
        return indexed_names if classifier and len(classifier[0]) == len(indexed_names) else present_names

    def _run_probes(self) -> CacheEntry:
        """Return the results of the module and of the transform for fixed inputs."""
        encoder = cast("ModuleEncoder", self.encoder)
        probes = {"features": encoder.compute_probe_features()}
        if self.transform:
            probes["tensor"] = self.transform.compute_probe_tensor()
        return probes

    def _get_recorded_probes(self) -> CacheEntry:
        parameters = "probes", self.transform and self.transform.digest
        key = CacheKey(METADATA, parameters, self._backbone_key, self.full_train_set.source.key)
        return self.store.get_or_compute(key, self._run_probes)

    def _check_behavior_unchanged(self) -> None:
        """Raise `UserCodeError` if new outputs would be inconsistent with those that are cached under the same key."""
        recorded_probes = self._get_recorded_probes()
        for name, actual in self._run_probes().items():
            expected = recorded_probes[name]
            max_error = _PROBE_TOLERANCE * np.linalg.norm(expected)
            if actual.shape != expected.shape or np.linalg.norm(actual - expected) > max_error:
                raise UserCodeError(
                    f'Model "{self.name}" or its transform gives different results for the same input. Either it is '
                    "random in evaluation mode, or a class or global variable that it uses has changed since "
                    "create_study. Remove the randomness, or call create_study again."
                )

    def _check_has_tensors(self, images: ImageSet) -> None:
        if images.has_pixels and not images.source.has_tensors:
            raise ConfigError(
                f'Set "{images.name}" holds images, but model "{self.name}" is an nn.Module, which takes '
                f"floating-point tensors. {_TRANSFORM_HINT}"
            )

    @override
    def validate(self) -> None:
        for images in self.sets.values():
            self._check_has_tensors(images)
        super().validate()
        self._get_recorded_probes()

    @override
    def build_embedding_jobs(self, images: ImageSet) -> list[Job]:
        self._check_has_tensors(images)
        return super().build_embedding_jobs(images)

    @override
    def embed(self, images: ImageSet, indices: Array, advance: ProgressCallback) -> LayerOutputs:
        self._check_behavior_unchanged()
        # A batch needs tensors of one shape.
        _, size_groups = np.unique(images.scan.read("size", indices), axis=0, return_inverse=True)
        group_outputs = []
        for group in range(size_groups.max() + 1):
            group_indices = indices[size_groups == group]
            try:
                group_outputs.append(super().embed(images, group_indices, advance))
            except (RuntimeError, ValueError, AssertionError) as error:
                shape = images.source.read_tensor(int(images.source_rows[group_indices[0]])).shape
                raise UserCodeError(
                    f'Model "{self.name}" fails on the tensors of shape {shape} in set "{images.name}": {error}'
                ) from error
        inverse_order = np.argsort(np.argsort(size_groups, stable=True))
        return {
            name: np.concatenate([outputs[name] for outputs in group_outputs])[inverse_order]
            for name in group_outputs[0]
        }

    @override
    def _build_pixel_source(self, images: ImageSet) -> PixelSource:
        # Patches need an image at twice the input size, which a tensor does not provide.
        return PixelSource(super()._build_pixel_source(images).read_batch, None, f"Reading {images.name}")

    @override
    def compute_image_outputs(self, seed: int, images: Sequence[Image.Image]) -> Outputs:
        if self.transform is None:
            raise InvalidInputError(
                f'Model "{self.name}" takes tensors, so it cannot score an image. {_TRANSFORM_HINT}'
            )
        decoded_images = [decode_image(copy_image(image), pixel_range=self.train_set.pixel_range) for image in images]
        return self._compute_tensor_outputs(seed, [self.transform(image) for image in decoded_images])

    @override
    def compute_set_image_outputs(self, seed: int, images: ImageSet, index: int) -> Outputs:
        return self._compute_tensor_outputs(seed, [images.source.read_tensor(int(images.source_rows[index]))])

    def _compute_tensor_outputs(self, seed: int, tensors: list[Array]) -> Outputs:
        assert self.tensor_scale is not None
        self._check_behavior_unchanged()
        thumbnails = [make_thumbnail(decode_image(self.tensor_scale.to_image(tensor))) for tensor in tensors]
        return self.get_network(seed).compute_outputs(
            np.stack(tensors), np.stack(thumbnails), self.get_classifier(seed)
        )
