"""The image and text towers of an open_clip model, named as `open_clip:ARCHITECTURE/WEIGHTS`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodscope.models.backbones.hub import configure_hub_client, find_cached_file
from oodscope.models.backbones.weights import load_weights, read_weights
from oodscope.models.spec import ModelSpec
from oodscope.runtime.device import get_device, seed_torch, use_device
from oodscope.runtime.errors import ConfigError, ResourceError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import ProgressCallback

_TEXT_BATCH_SIZE = 128
_MAX_ERROR_WORDS = 30


def _import_open_clip(spec: ModelSpec) -> Any:
    try:
        import open_clip
    except ImportError as error:
        raise ResourceError(f'"{spec.backbone}" needs an extra: pip install ".[clip]"') from error
    return open_clip


def _parse_backbone_name(spec: ModelSpec) -> tuple[str, str]:
    """Return the architecture and the weights tag in `spec.backbone`."""
    architecture, _, tag = spec.backbone.removeprefix("open_clip:").partition("/")
    return architecture, tag


def get_declared_interpolation(spec: ModelSpec) -> str:
    """Return the interpolation in the config of the pretrained weights that `spec.backbone` names."""
    config = _import_open_clip(spec).get_pretrained_cfg(*_parse_backbone_name(spec))
    return config.get("interpolation", "bicubic")


def load_clip(spec: ModelSpec, weights_path: Path | None, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """Return the open_clip model that `spec.backbone` names, and its preprocessing config."""
    open_clip = _import_open_clip(spec)
    configure_hub_client()
    architecture, tag = _parse_backbone_name(spec)
    architectures = open_clip.list_models()
    if architecture not in architectures:
        raise ConfigError(f'open_clip has no model "{architecture}". {format_suggestion(architecture, architectures)}')
    config = open_clip.get_pretrained_cfg(architecture, tag)
    if not config and (tag or pretrained):
        suggestion = format_suggestion(tag, open_clip.list_pretrained_tags_by_model(architecture))
        raise ConfigError(f'"{spec.backbone}" must end in / and the name of its weights. {suggestion}')
    pretrained_source = (_find_cached_weights(config) or tag) if pretrained else None
    try:
        model = open_clip.create_model(
            architecture,
            pretrained_source,
            force_quick_gelu=config.get("quick_gelu", False),
            force_image_size=spec.image_size,
            pretrained_text=False,
        )
    except Exception as error:  # the Hub client raises the exception types of its HTTP library
        cause = " ".join(str(error).split()[:_MAX_ERROR_WORDS])
        raise ResourceError(
            f'open_clip cannot build or download "{spec.backbone}" ({cause}). '
            "Connect and run again, or give a `weights` file."
        ) from error
    if weights_path:
        load_weights(model, read_weights(weights_path), weights_path)
    return model.eval(), {**open_clip.get_model_preprocess_cfg(model), **config}


def _find_cached_weights(config: dict[str, Any]) -> str | None:
    repository_id, _, filename = config.get("hf_hub", "").rpartition("/")
    return find_cached_file(repository_id, filename or "open_clip_model.safetensors")


class ImageTower(nn.Module):
    """The image encoder of a CLIP model. The attribute name `visual` is part of the keys in users' weights files."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.visual = clip.visual
        trunk = getattr(self.visual, "trunk", None)
        self.num_prefix_tokens = getattr(trunk, "num_prefix_tokens", int(hasattr(self.visual, "class_embedding")))

    def forward(self, images: Tensor) -> Tensor:
        """Return L2-normalized features, whose dot product with a text embedding is the cosine similarity."""
        return functional.normalize(self.visual(images).float(), dim=1)


class TextTower:
    """The text encoder of a CLIP model. `logit_scale` converts a cosine similarity to a logit."""

    def __init__(self, spec: ModelSpec, weights_path: Path | None) -> None:
        with seed_torch(0):
            self._clip, _ = load_clip(spec, weights_path, pretrained=not weights_path)
        open_clip = _import_open_clip(spec)
        architecture, _ = _parse_backbone_name(spec)
        try:
            self._tokenize = open_clip.get_tokenizer(architecture)
        except ImportError as error:
            raise ResourceError(f'"{spec.backbone}" needs a tokenizer that is not installed: {error}') from error
        self._clip.visual = None
        self._is_causal = type(self._clip) is open_clip.CLIP and self._clip.attn_mask is not None
        self.logit_scale = float(self._clip.logit_scale.detach().exp())

    @use_device()
    @torch.no_grad()
    def embed(self, texts: Sequence[str], advance: ProgressCallback) -> Array:
        """Return the L2-normalized float32 embeddings of `texts`, shape (n_texts, feature_dim)."""
        self._clip.to(get_device())
        batch_embeddings = []
        for block in split_into_blocks(len(texts), _TEXT_BATCH_SIZE):
            tokens = self._tokenize(list(texts[block])).to(get_device())
            embeddings = functional.normalize(self._encode_tokens(tokens), dim=1)
            batch_embeddings.append(embeddings.cpu().numpy())
            advance(len(embeddings))
        return np.concatenate(batch_embeddings)

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        clip = self._clip
        if not (self._is_causal and clip.text_pool_type == "argmax"):
            return clip.encode_text(tokens)
        # With causal attention, the padding after the longest text has no effect, and it is most of the work.
        length = int(tokens.argmax(dim=1).max()) + 1
        full_embedding = clip.positional_embedding
        full_mask = clip.attn_mask
        clip.positional_embedding = nn.Parameter(full_embedding[:length])
        clip.attn_mask = full_mask[:length, :length]
        try:
            return clip.encode_text(tokens[:, :length])
        finally:
            clip.positional_embedding = full_embedding
            clip.attn_mask = full_mask


def list_imagenet_class_names() -> list[str]:
    """Return the first synonym of each ImageNet-21k class."""
    from timm.data import ImageNetInfo

    return [synonyms.partition(",")[0] for synonyms in ImageNetInfo("imagenet-21k").label_descriptions()]
