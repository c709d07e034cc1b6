"""A zero-shot model, whose classifier weights are text embeddings of the class names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oodscope.cache.keys import FEATURES, METADATA, CacheKey, hash_json
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.outputs import Outputs, normalize_rows
from oodscope.data.text import read_text, resolve_user_path
from oodscope.experiment.providers.network import NetworkModel
from oodscope.models.inference.outputs import LinearClassifier
from oodscope.runtime.errors import ConfigError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import open_progress_bar

if TYPE_CHECKING:
    from oodscope.models.backbones.clip import TextTower

# Text embeddings are cached in shards, so that a long list resumes after an interruption.
_TEXT_SHARD_ROWS = 1024


@dataclass(eq=False)
class ZeroShotModel(NetworkModel):
    """An open_clip model with `fit = "zero-shot"`."""

    @locked_cached_property
    def prompt_class_names(self) -> list[str]:
        """The text that is inserted into the prompts for each class, in the order of the logits."""
        classes = self.classes
        configured_names = self.spec.class_names
        if len(classes) < 2:
            raise self._build_error(
                "it needs two classes or more. Put the ID images in one directory per class, or list `classes`."
            )
        if unknown_labels := [label for label in configured_names if label not in classes]:
            suggestion = format_suggestion(unknown_labels[0], classes)
            raise self._build_error(f'`class_names` has "{unknown_labels[0]}", which is not a class. {suggestion}')
        for label in classes:
            if label not in configured_names and re.fullmatch(r"n?\d+", label):
                raise self._build_error(
                    f'the class "{label}" is a number, which the text encoder cannot interpret. Name each class, as '
                    f'in class_names = {{ "{label}" = "cat" }}.'
                )
        return [configured_names.get(label, label.replace("_", " ")) for label in classes]

    @property
    def _negatives_path(self) -> Path | None:
        negatives = self.spec.negatives
        return resolve_user_path(negatives, self.study_directory) if isinstance(negatives, str) else None

    @locked_cached_property
    def _configured_negatives(self) -> list[str] | None:
        """The negative labels from `spec.negatives`, or None if that is not set."""
        if self.spec.negatives is None:
            return None
        path = self._negatives_path
        try:
            lines = read_text(path).splitlines() if path else self.spec.negatives
        except OSError as error:
            raise self._build_error(f"cannot read the `negatives` in {path}: {error.strerror}.") from error
        negatives = self._normalize_negatives(lines)
        if not negatives:
            raise self._build_error("`negatives` has no word but the class names. Give one negative label per line.")
        return negatives

    def _normalize_negatives(self, labels: Sequence[str]) -> list[str]:
        """Return `labels` in lowercase, sorted and deduplicated, without the class names."""
        normalized_labels = {" ".join(label.replace("_", " ").split()).lower() for label in labels}
        return sorted(normalized_labels - {"", *map(str.lower, self.prompt_class_names)})

    def _build_error(self, cause: str) -> ConfigError:
        return ConfigError(f'Model "{self.name}": {cause}')

    def list_input_files(self) -> list[Path]:
        """Return the user's weights file and negatives file, where they are set."""
        return [*super().list_input_files(), *filter(None, [self._negatives_path])]

    def validate(self) -> None:
        """Check the class names and negatives, and then the backbone."""
        self._get_trained_key(self.spec.seeds[0])  # building the key reads and checks both
        super().validate()

    @locked_cached_property
    def _classifier_key(self) -> CacheKey:
        parameters = self.spec.prompts, self.prompt_class_names, self._configured_negatives
        return CacheKey(FEATURES, parameters, self.embeddings_key)

    def _get_trained_key(self, seed: int) -> CacheKey:
        return self._classifier_key

    def get_provenance(self, seed: int) -> dict[str, Any]:
        """Return the network's provenance, with the prompts, class names and source of the negatives."""
        negatives = hash_json(self._configured_negatives) if self._configured_negatives else "imagenet-21k"
        return super().get_provenance(seed) | {
            "prompts": self.spec.prompts,
            "names": self.prompt_class_names,
            "negatives": negatives,
        }

    @locked_cached_property
    def _text_tower(self) -> TextTower:
        from oodscope.models.backbones.clip import TextTower

        self._check_weights_unchanged()
        return TextTower(self.spec, self._user_weights_path)

    def _embed_labels(self, prompt: str, labels: Sequence[str]) -> Array:
        """Return the cached embedding of `prompt` filled with each of `labels`, shape (n_labels, feature_dim)."""
        texts = [prompt.replace("{}", label) for label in labels]
        with open_progress_bar("Embedding prompts", len(texts), "prompts") as advance:

            def embed_shard(shard_texts: list[str]) -> Array:
                key = CacheKey(METADATA, ("texts", shard_texts), self._backbone_key)
                entry = self.store.get_or_compute(key, lambda: {"all": self._text_tower.embed(shard_texts, advance)})
                return entry["all"]

            blocks = split_into_blocks(len(texts), _TEXT_SHARD_ROWS)
            return np.concatenate([embed_shard(texts[block]) for block in blocks])

    def get_classifier(self, seed: int) -> LinearClassifier:
        """Return each class's mean prompt embedding, normalized and multiplied by the logit scale, and a zero bias."""

        def compute_weight() -> CacheEntry:
            embeddings = [self._embed_labels(prompt, self.prompt_class_names) for prompt in self.spec.prompts]
            class_embeddings = normalize_rows(np.mean(embeddings, axis=0))
            return {"weight": self._text_tower.logit_scale * class_embeddings}

        weight = self.store.get_or_compute(self._classifier_key, compute_weight)["weight"]
        return weight, np.zeros(len(weight), np.float32)

    def _embed_negatives(self) -> Array:
        from oodscope.models.backbones.clip import list_imagenet_class_names

        negatives = self._configured_negatives or self._normalize_negatives(list_imagenet_class_names())
        return self._embed_labels(self.spec.prompts[0], negatives)

    def get_outputs(self, seed: int, images: ImageSet, /, **output_fields: Any) -> Outputs:
        """Return the outputs of `images`, with on-demand access to the embeddings of the negative labels."""
        return super().get_outputs(seed, images, embed_negative_labels=self._embed_negatives, **output_fields)
