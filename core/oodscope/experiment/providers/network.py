"""A model that oodscope runs and trains. Torch is imported only on a cache miss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from oodscope.cache.files import acquire_file_lock
from oodscope.cache.keys import BACKBONES, EMBEDDINGS, FEATURES, METADATA, OUTPUTS, CacheKey, hash_json
from oodscope.cache.rows import CachedRows
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.class_names import apply_spellings
from oodscope.data.decoding.images import copy_image, decode_image
from oodscope.data.outputs import Outputs
from oodscope.data.scan import build_decoder_key, make_thumbnail
from oodscope.data.source import build_file_changed_error, get_file_digests
from oodscope.data.text import resolve_user_path
from oodscope.experiment.plan import Job
from oodscope.experiment.providers.base import Model
from oodscope.models.backbones.checkpoint_files import CheckpointFiles, locate_checkpoint
from oodscope.models.inference.outputs import (
    BatchReader,
    LayerOutputs,
    LinearClassifier,
    PixelSource,
    assemble_outputs,
    run_network_parts,
)
from oodscope.models.spec import LAST_LAYER, TrainingConfig
from oodscope.models.strategies import TrainingStrategy
from oodscope.models.training import checkpoints
from oodscope.runtime import memory, plugins
from oodscope.runtime.errors import ConfigError, DataError, NotReadyError, UserCodeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.progress import ProgressCallback

if TYPE_CHECKING:
    from oodscope.models.inference.encoder import Encoder
    from oodscope.models.inference.network import Network

_SAMPLE_IMAGE_COUNT = 64  # training images that are used to detect a backbone's settings
_EMBEDDING_SHARD_ROWS = 1024
_FEATURE_SHARD_ROWS = 4096
_FLOAT32_BYTES = 4


@dataclass(eq=False)
class NetworkModel(Model):
    """A model backed by a network. Its frozen part's outputs (embeddings) are cached per image and shared by seeds."""

    # Another model that has the same frozen part, which is then built only once.
    encoder_owner: NetworkModel | None = None
    _networks: dict[int, Network] = field(default_factory=dict, init=False)
    _trained_keys: dict[int, CacheKey] = field(default_factory=dict, init=False)

    def copy_frozen(self, sets: Mapping[str, ImageSet]) -> NetworkModel:
        """Return a model of `sets` that has this model's pretrained backbone, without any fine-tuning."""
        spec = self.spec.model_copy(update={"fit": "probe", "blocks": None})
        if self.spec.is_frozen:
            return replace(self, spec=spec, sets=sets, encoder_owner=self)
        return NetworkModel(self.name, spec, sets, self.study_directory, self.saved_directory, self.store)

    @property
    def has_network(self) -> bool:
        """Always True: this model can score new images."""
        return True

    @locked_cached_property
    def strategy(self) -> TrainingStrategy:
        """The configured training strategy, or its fallback if `train` has fewer than two classes."""
        if len(self.full_train_set.summary.classes) > 1:
            return self.spec.strategy
        fallback = self.spec.strategy.get_unlabeled_fallback()
        if fallback is None:
            raise ConfigError(
                f'Model "{self.name}": fit = "{self.spec.fit}" needs two classes or more in "train". '
                'Put its images in one directory per class, or use fit = "probe".'
            )
        return fallback

    # The backbone

    @locked_cached_property
    def backbone_factory(self) -> Callable[[], Any] | None:
        """The user's function that `spec.backbone` names, or None for a library backbone."""
        return plugins.load_plugin(self.spec.backbone, self.study_directory) if self.spec.has_custom_backbone else None

    @locked_cached_property
    def encoder(self) -> Encoder:
        """The frozen part of the model. The first access imports torch and may download weights."""
        return self.encoder_owner.encoder if self.encoder_owner else self._build_encoder()

    def _build_encoder(self) -> Encoder:
        from oodscope.models.backbones.factory import build_backbone
        from oodscope.models.inference.encoder import Encoder

        self._check_weights_unchanged()
        build = partial(
            build_backbone, self.spec, self.study_directory, self.backbone_factory, self._load_sample_images
        )
        return Encoder(self.spec, build)

    def _load_sample_images(self) -> list[Image.Image]:
        shuffled_indices = np.random.default_rng(0).permutation(len(self.full_train_set))
        return [self.full_train_set.load_image(index) for index in shuffled_indices[:_SAMPLE_IMAGE_COUNT]]

    @locked_cached_property
    def _checkpoint(self) -> CheckpointFiles | None:
        """The files of an `hf:` or `onnx:` backbone. The first access may download them."""
        if not self.spec.has_checkpoint_backbone:
            return None
        return locate_checkpoint(self.spec.backbone, self.study_directory, self.spec.strategy.is_pretrained)

    @property
    def classes(self) -> list[str]:
        """The classes in the order of the logits. A checkpoint's own classifier keeps its own names."""
        train_classes = self.full_train_set.summary.classes
        checkpoint = self._checkpoint if self.spec.strategy.keeps_classifier and not self.spec.classes else None
        if checkpoint and checkpoint.can_name_classes(train_classes):
            return apply_spellings(np.array(checkpoint.class_names), train_classes).tolist()
        return super().classes

    @property
    def _user_weights_path(self) -> Path | None:
        return resolve_user_path(self.spec.weights, self.study_directory) if self.spec.weights else None

    @locked_cached_property
    def _user_weights_digest(self) -> str | None:
        return self._hash_user_weights()

    def _hash_user_weights(self) -> str | None:
        if self._checkpoint:
            return hash_json([self._hash_file(path) for path in self._checkpoint.paths])
        path = self._user_weights_path
        if path is None:
            return None
        if path.is_dir():
            raise DataError(f'Model "{self.name}": {path} is a directory. Give a transformers directory as `backbone`.')
        if not path.is_file():
            raise DataError(f'Model "{self.name}": the weights file {path} does not exist.')
        return self._hash_file(path)

    def _hash_file(self, path: Path) -> str:
        return get_file_digests([path], self.store)[0].decode()

    def _check_weights_unchanged(self) -> None:
        if self._hash_user_weights() != self._user_weights_digest:
            raise build_file_changed_error(self.list_input_files()[0])

    def list_input_files(self) -> list[Path]:
        """Return the files of the checkpoint, or the user's weights file if there is one."""
        if self._checkpoint:
            return self._checkpoint.paths
        return [self._user_weights_path] if self._user_weights_path else []

    @locked_cached_property
    def _backbone_identity(self) -> dict[str, Any]:
        """Everything that determines the backbone's output. Its keys are hashed into the names of weights files."""
        identity = self.spec.get_architecture_settings()
        if self._user_weights_digest:
            identity["weights"] = self._user_weights_digest
        if self.backbone_factory:
            identity["code"] = plugins.compute_code_digest(self.backbone_factory)
            if self.spec.strategy.is_pretrained:  # the factory may load weights from anywhere
                identity["state"] = self.encoder.compute_weights_hash()
        return identity

    @property
    def _backbone_key(self) -> CacheKey:
        return CacheKey(BACKBONES, self._backbone_identity)

    @locked_cached_property
    def _detected_settings(self) -> CacheEntry:
        sample_keys = [self.full_train_set.key] if self.spec.is_inception_checkpoint else []
        key = CacheKey(METADATA, "findings", self._backbone_key, *sample_keys)
        return self.store.get_or_compute(key, lambda: self.encoder.backbone.detected_settings)

    @locked_cached_property
    def precision(self) -> str:
        """The precision of inference. "auto" is resolved once and cached, so that every set uses the same one."""
        if self.spec.precision != "auto":
            return self.spec.precision
        if self.spec.is_user_trained:  # the metrics must match those of the user's own evaluation
            return "float32"

        def select_fastest_precision() -> CacheEntry:
            from oodscope.models.inference.int8 import supports_int8
            from oodscope.runtime.device import select_precision

            precision = select_precision()
            if precision == "float32" and self.spec.supports_int8 and supports_int8():
                precision = "int8"
            return {"precision": precision}

        key = CacheKey(METADATA, ("precision", self.spec.supports_int8), self._backbone_key)
        return self.store.get_or_compute(key, select_fastest_precision)["precision"]

    def validate(self) -> None:
        """Check `classes`, and that the backbone builds and returns features."""
        if self.strategy.is_trainable and sorted(self.classes) != sorted(self.full_train_set.summary.classes):
            raise ConfigError(f'Model "{self.name}": `classes` must list each class of "train" once.')
        # The result is cached for these sets, so that a finished study opens without torch.
        source_keys = [images.source.key for images in self.sets.values()]
        key = CacheKey(METADATA, "output shape", self.embeddings_key, *source_keys)
        output = self.store.get_or_compute(key, self._inspect_backbone_output)
        class_count = len(self.classes)
        if self.spec.has_external_backbone and not output["has_classifier"] and output["width"] == class_count > 1:
            raise UserCodeError(
                f'Model "{self.name}": "{self.spec.backbone}" returns {class_count} values per image for '
                f"{class_count} classes, so they appear to be logits, and detectors need the features. Return the "
                "features, or the unchanged output of the nn.Linear classifier that takes them."
            )

    def _inspect_backbone_output(self) -> CacheEntry:
        backbone = self.encoder.backbone
        return {"width": backbone.feature_dim, "has_classifier": backbone.classifier is not None}

    def get_provenance(self, seed: int) -> dict[str, Any]:
        """Return the precision, and the hashes of the backbone's weights and code and of the trained weights."""
        trained_digest = self._hash_file(self.get_weights_path(seed)) if self.strategy.is_trainable else None
        weights_digest = self._user_weights_digest
        if self.strategy.is_pretrained and not weights_digest:
            key = CacheKey(METADATA, "fingerprint", self.embeddings_key)
            entry = self.store.get_or_compute(key, lambda: {"hash": self.encoder.compute_weights_hash()})
            weights_digest = entry["hash"]
        digests = {
            "weights": weights_digest,
            "code": self._backbone_identity.get("code"),
            "trained_weights": trained_digest,
        }
        return {"precision": self.precision, **{name: digest for name, digest in digests.items() if digest}}

    # Embeddings

    @locked_cached_property
    def embeddings_key(self) -> CacheKey:
        """The cache key of the frozen part's per-image outputs."""
        parameters = dict(self._detected_settings), self.precision, sorted(self.spec.layers)
        return CacheKey(EMBEDDINGS, parameters, self._backbone_key, build_decoder_key())

    def list_frozen_keys(self) -> list[CacheKey]:
        """Return the key of the embeddings, which do not depend on training."""
        return [self.embeddings_key]

    def _get_frozen_outputs_key(self, images: ImageSet) -> CacheKey:
        return CacheKey(OUTPUTS, None, self.embeddings_key, images.key)

    def embed(self, images: ImageSet, indices: Array, advance: ProgressCallback) -> LayerOutputs:
        """Run the frozen part on `images` at `indices`, without the cache."""
        if not self.spec.blocks:
            byte_count = _FLOAT32_BYTES * len(images) * self.encoder.backbone.feature_dim
            memory.require_memory(byte_count, f'Holding the features of "{images.name}"')
        return self.encoder.embed(self.precision, self.encoder.build_pixel_reader(images), indices, advance)

    def get_embeddings(
        self,
        images: ImageSet,
        embed: Callable[[Array, ProgressCallback], LayerOutputs] | None = None,
        shard_size: int = _EMBEDDING_SHARD_ROWS,
    ) -> CachedRows:
        """Return the cached embeddings of `images`. `embed` computes missing rows, `shard_size` at a time."""
        embed = embed or partial(self.embed, images)
        label = f"Embedding {images.name}"
        return self.store.get_or_compute_rows(self.embeddings_key, images.digests, embed, label, shard_size)

    def build_embedding_jobs(self, images: ImageSet) -> list[Job]:
        """Return the job that embeds `images.full_set`, or no job if the model has no frozen part."""
        if not images.has_pixels:
            raise ConfigError(f'Set "{images.name}" holds outputs, but model "{self.name}" needs images.')
        if self.spec.strategy.trains_on_pixels:
            return []
        full_set = images.full_set
        key = self.embeddings_key

        def is_done() -> bool:
            return not self.store.count_missing_rows(key, full_set.digests)

        embed_set = partial(self.get_embeddings, full_set)
        return [Job(f"Embedding {full_set.name}", embed_set, is_done, deduplication_key=(key.hash, full_set))]

    # Training

    @locked_cached_property
    def _training_config(self) -> TrainingConfig:
        return self.spec.build_training_config(len(self.train_set))

    def _build_weights_description(self, seed: int) -> dict[str, Any]:
        # Its hash names the weights file, so after adding or renaming a key no existing file would be found.
        return {
            **self._backbone_identity,
            **self._detected_settings,
            **self._training_config.to_description(),
            "fit": self.spec.fit,
            "precision": self.spec.precision,
            "train": self.train_set.content_hash,
            "classes": self.classes,
            "seed": seed,
        }

    def get_weights_path(self, seed: int) -> Path:
        """Return the path of the trained weights for `seed`. The file exists once training has finished."""
        directory = self.saved_directory / "weights"
        description = self._build_weights_description(seed)
        path = directory / f"{hash_json(description)}.safetensors"
        if self.backbone_factory and not path.exists():
            # Release 0.1 hashed the source text of the factory's module, including its comments.
            legacy_description = description | {"code": hash_json(plugins.get_module_source(self.backbone_factory))}
            legacy_path = directory / f"{hash_json(legacy_description)}.safetensors"
            if legacy_path.exists():
                return checkpoints.copy_weights(legacy_path, path)
        return path

    def is_fitted(self, seed: int) -> bool:
        """Return whether `seed` has trained weights, or needs none."""
        return not self.strategy.is_trainable or self.get_weights_path(seed).exists()

    def read_training_history(self, seed: int) -> list[dict[str, float]]:
        """Return the metrics of each finished epoch for `seed`, from its weights or its checkpoint."""
        if not self.strategy.is_trainable:
            return []
        weights_path = self.get_weights_path(seed)
        for path in (weights_path, checkpoints.get_checkpoint_path(weights_path)):
            if path.exists():
                return checkpoints.read_header(path).history
        return []

    def _get_trained_key(self, seed: int) -> CacheKey:
        """Return the key of the trained part. It hashes the weights, because retraining may give different ones."""
        if not self.strategy.is_trainable:
            return CacheKey(FEATURES, self.strategy.keeps_classifier, self.embeddings_key)
        if seed not in self._trained_keys:
            path = self.get_weights_path(seed)
            if not path.exists():
                raise NotReadyError(f'Model "{self.name}" is not trained yet. `results.run()` trains it.')
            checkpoints.read_header(path)  # raises if the file is corrupt or has a newer format
            self._trained_keys[seed] = CacheKey(FEATURES, self._hash_file(path), self.embeddings_key)
        return self._trained_keys[seed]

    def build_jobs(self, seed: int, images: ImageSet) -> list[Job]:
        """Return the jobs that train `seed` and embed `images`."""
        title = f"Training {self.format_title(seed)}"
        dependencies = self.build_embedding_jobs(self.train_set)
        training_job = Job(title, partial(self._train, seed, title), partial(self.is_fitted, seed), dependencies)
        return [training_job, *self.build_embedding_jobs(images)]

    def _build_input_reader(self, images: ImageSet) -> BatchReader:
        """Return a reader of the trained part's inputs: pixels, or the frozen part's cached outputs."""
        if self.strategy.trains_on_pixels:
            return self.encoder.build_pixel_reader(images)
        return partial(self.get_embeddings(images).read, LAST_LAYER)

    def _train(self, seed: int, title: str) -> None:
        import torch

        from oodscope.models.inference.network import build_trainable_module
        from oodscope.models.training import loop
        from oodscope.runtime.device import use_training_context

        path = self.get_weights_path(seed)
        order = self.train_set.content_order
        config = self._training_config
        with acquire_file_lock(path):
            if path.exists():
                return
            read_inputs = self._build_input_reader(self.train_set)
            class_indices = {name: index for index, name in enumerate(self.classes)}
            labels = np.array([class_indices[label] for label in self.train_set.labels[order].tolist()])
            if self.strategy.trains_on_features:
                feature_dim = read_inputs(order[:1]).shape[1]
            else:
                feature_dim = self.encoder.backbone.feature_dim
            description = self._build_weights_description(seed)
            header = checkpoints.WeightsHeader(self.precision, [], description, has_resolved_preprocessing=True)
            # The caller may have disabled gradients, as evaluation code does.
            with use_training_context(seed), torch.inference_mode(False), torch.enable_grad():
                module = build_trainable_module(
                    self.strategy, lambda: self.encoder, feature_dim, len(class_indices), config.projection
                )
                load_batch = loop.build_batch_loader(
                    self.strategy, lambda indices: read_inputs(order[indices]), len(order), config, module
                )
                loop.train_module(module, load_batch, labels, config, seed, path, header, title)

    # Outputs

    def get_network(self, seed: int) -> Network:
        """Return the runnable network for `seed`. Raise `NotReadyError` if it is not trained yet."""
        from safetensors.torch import load_file

        from oodscope.models.inference.network import Network, load_trainable_module

        if seed not in self._networks:
            module = None
            if self.strategy.is_trainable:
                self._get_trained_key(seed)  # raises if the weights are missing or corrupt
                state = load_file(self.get_weights_path(seed))
                module = load_trainable_module(self.strategy, lambda: self.encoder, state)
            self._networks[seed] = Network(self.strategy, lambda: self.encoder, module, self.precision)
        return self._networks[seed]

    def get_classifier(self, seed: int) -> LinearClassifier | None:
        """Return the cached weight and bias that map features to logits, or None if there is no classifier."""

        def extract_classifier() -> CacheEntry:
            classifier = self.get_network(seed).get_classifier()
            return {} if classifier is None else {"weight": classifier[0], "bias": classifier[1]}

        entry = self.store.get_or_compute(self._get_trained_key(seed), extract_classifier)
        return (entry["weight"], entry["bias"]) if entry else None

    def get_outputs_key(self, seed: int, images: ImageSet) -> CacheKey:
        """Return the cache key of the outputs of `images`. Raise `NotReadyError` if `seed` is not trained yet."""
        return self._build_outputs_key(seed, images, self._get_trained_key(seed), self._get_frozen_outputs_key(images))

    def _read_frozen_layers(self, images: ImageSet) -> LayerOutputs:
        rows = self.get_embeddings(images)
        # The activations at a split between blocks are large, and only the trained part needs them.
        return {name: rows.read(name) for name in rows.list_fields() if name != LAST_LAYER or not self.spec.blocks}

    def _read_trained_layers(self, seed: int, images: ImageSet) -> LayerOutputs:
        get_input_reader = cache(partial(self._build_input_reader, images))

        def compute_rows(indices: Array, advance: ProgressCallback) -> LayerOutputs:
            return self.get_network(seed).compute_features(get_input_reader(), indices, advance)

        key = self._get_trained_key(seed)
        label = f"Running {self.name} on {images.name}"
        rows = self.store.get_or_compute_rows(key, images.digests, compute_rows, label, _FEATURE_SHARD_ROWS)
        return {name: rows.read(name) for name in rows.list_fields()}

    def _build_pixel_source(self, images: ImageSet) -> PixelSource:
        """Return access to the pixels of `images`. The encoder is not built until they are read."""

        def read_batch(indices: Array) -> Array:
            return self.encoder.build_pixel_reader(images)(indices)

        def read_for_patches(index: int) -> Array:
            resize = self.encoder.resize
            return resize.resize_for_patches(images.load_image(index, resize.short_side))

        return PixelSource(read_batch, read_for_patches, f"Reading {images.name}")

    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        """Return the outputs of `images` for `seed`, computing only the rows that are not cached."""
        classifier = self.get_classifier(seed)
        frozen_layers, trained_layers = run_network_parts(
            self.strategy,
            lambda: self._read_frozen_layers(images),
            lambda _: self._read_trained_layers(seed, images),
        )
        shared_layers = output_fields.pop("layers") | frozen_layers
        # These layers are the same for every seed, so results derived from them are cached under one key.
        layer_keys = dict.fromkeys(shared_layers.keys() - {LAST_LAYER}, self._get_frozen_outputs_key(images))
        get_network = partial(self.get_network, seed)
        pixel_source = self._build_pixel_source(images)
        layer_outputs = shared_layers | trained_layers
        is_differentiable = not self.spec.has_onnx_backbone
        outputs = assemble_outputs(
            layer_outputs, classifier, get_network, pixel_source, is_differentiable=is_differentiable, **output_fields
        )
        return outputs.attach_cache(self.store, self.get_outputs_key(seed, images), layer_keys)

    def compute_image_outputs(self, seed: int, images: Sequence[Image.Image]) -> Outputs:
        """Return the outputs of `images`, which belong to no set. Nothing is written to disk."""
        decoded_images = [decode_image(copy_image(image), pixel_range=self.train_set.pixel_range) for image in images]
        resize = self.encoder.resize
        pixels = np.stack([resize(image) for image in decoded_images])
        thumbnails = np.stack([make_thumbnail(image) for image in decoded_images])
        patch_pixels = np.stack([resize.resize_for_patches(image) for image in decoded_images])
        return self.get_network(seed).compute_outputs(pixels, thumbnails, self.get_classifier(seed), patch_pixels)
