"""Adapters for pytorch-ood's detectors, which are named as in `pytorch-ood:SHE`.

Only the classes listed here can be named, and only their scalar parameters can be set, so a study file cannot reach
other code. A fitted pytorch-ood detector is an object rather than arrays, so only its scores are cached on disk.
"""

import inspect
import threading
from dataclasses import field, make_dataclass
from functools import cache
from importlib.metadata import version
from typing import Any, ClassVar, Literal
from weakref import WeakKeyDictionary

import numpy as np

from oodscope.data.outputs import FROZEN_LAYER, INNER_LAYER_DEPTHS, PIXELS_LAYER, Outputs, Scores
from oodscope.data.source import UNLABELED
from oodscope.detectors.activation.vim import Vim
from oodscope.detectors.base import Detector, Need, Paper, Traits
from oodscope.detectors.caching import get_cache_identity
from oodscope.detectors.parameters import list_parameters
from oodscope.detectors.reference import Reference
from oodscope.detectors.scoring import fit_detector
from oodscope.runtime.errors import ConfigError, ResourceError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import track_progress

PYTORCH_OOD_PREFIX = "pytorch-ood:"
# The input of a pytorch-ood detector. "head" means features, with the linear classifier as the model to differentiate.
InputType = Literal["logits", "features", "maps", "layers", "head", "pixels"]
_CLASS_NAMES_BY_INPUT_TYPE: dict[InputType, str] = {
    "logits": "EnergyBased Entropy GEN KLMatching MaxLogit MaxSoftmax OpenMax TemperatureScaling",
    "features": "DICE fDBD GMM KNN LTS Mahalanobis MCM NCI NNGuide PNML RMD SHE ViM",
    "maps": "ASH ReAct SCALE VRA",
    "layers": "MultiMahalanobis",
    "head": "GradNorm GradUncertainty",
    "pixels": "MahalanobisODIN ODIN",
}
INPUT_TYPES = {name: input_type for input_type, names in _CLASS_NAMES_BY_INPUT_TYPE.items() for name in names.split()}
_CLASSES_THAT_NEED_LABELS = (
    "GMM",
    "KLMatching",
    "Mahalanobis",
    "MahalanobisODIN",
    "MultiMahalanobis",
    "OpenMax",
    "RMD",
    "SHE",
    "TemperatureScaling",
)
# These fit one distribution for each label, whether or not the model has a logit for it.
_CLASSES_THAT_GROUP_BY_LABEL = ("GMM", "Mahalanobis", "MahalanobisODIN", "MultiMahalanobis", "RMD")
# These use each label as the index of a logit.
_CLASSES_THAT_INDEX_LOGITS = ("OpenMax", "SHE", "TemperatureScaling")
_CLASSES_THAT_USE_ONLY_SOFTMAX = ("Entropy", "GEN", "KLMatching", "MaxSoftmax")
# What each unsupported class needs that oodscope cannot supply.
_UNSUPPORTED_REQUIREMENTS = {
    "Gram": "the network cut into stages",
    "RankFeat": "the network cut into stages",
    "NACUE": "a choice of the network's modules",
    "MCD": "the dropout that the network was trained with",
    "WeightedEBO": "weights that are learnt in training",
}
# The suffix of pytorch-ood's `fit_…` and `predict_…` methods for each input type.
_METHOD_SUFFIXES = {"logits": "logits", "features": "features", "maps": "feature_maps", "layers": "structured"}
# Defaults for parameters that have none in pytorch-ood. As in the built-in `vim`, 0 selects the dimension.
_ADDED_DEFAULTS: dict[str, dict[str, Any]] = {"DICE": {"p": 0.9}, "ViM": {"d": 0}}
_BATCH_SIZE = 256

_library_lock = threading.Lock()
# For each training set in memory: the cache identity of the last detector fitted on it, and that library object.
_last_fit_by_train: WeakKeyDictionary[Outputs, tuple[Any, Any]] = WeakKeyDictionary()


class PytorchOodDetector(Detector):
    """Base class of the adapters that `get_adapter_class` generates."""

    version = 2
    traits = Traits(wraps_library=True)
    library_class: ClassVar[Any]
    input_type: ClassVar[InputType]

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Score `outputs` with the pytorch-ood detector, fitting it first if necessary."""
        with _library_lock:
            identity = get_cache_identity(self)
            fitted_identity, library_detector = _last_fit_by_train.get(reference.train, (None, None))
            if fitted_identity != identity:
                library_detector = self._fit_library_detector(reference, outputs)
                _last_fit_by_train[reference.train] = identity, library_detector
            suffix = _METHOD_SUFFIXES.get(self.input_type)
            predict = getattr(library_detector, f"predict_{suffix}" if suffix else "predict")
            if self.input_type == "pixels":
                batches = outputs.batches()
            else:
                blocks = track_progress(split_into_blocks(len(outputs), _BATCH_SIZE), self.name, "batches")
                batches = (self._build_inputs(outputs, block) for block in blocks)
            return np.concatenate([predict(batch).detach().cpu().numpy().ravel() for batch in batches])

    def _fit_library_detector(self, reference: Reference, outputs: Outputs) -> Any:
        from oodscope.runtime.device import get_device, seed_torch

        with seed_torch(reference.seed):
            library_detector = self.library_class(**self._build_constructor_arguments(reference, outputs))
            if library_detector.requires_fit:
                rows, targets = self._select_training_targets(reference.train)
                inputs = self._build_inputs(reference.train, rows)
                if self.input_type == "pixels":
                    inputs = inputs.to(get_device())
                suffix = _METHOD_SUFFIXES.get(self.input_type, "features")
                getattr(library_detector, f"fit_{suffix}")(inputs, _to_tensor(targets, np.int64))
        return library_detector

    def _select_training_targets(self, train: Outputs) -> tuple[Array | slice, Array]:
        """Return the rows of `train` to fit on, and their targets. The library needs targets from 0 without a gap."""
        class_name = self.library_class.__name__
        if class_name in _CLASSES_THAT_GROUP_BY_LABEL:
            assert train.labels is not None
            rows = np.flatnonzero(~np.isin(train.labels.astype(str), (UNLABELED, "-1")))
            return rows, np.unique(train.labels[rows], return_inverse=True)[1]
        if class_name not in _CLASSES_THAT_INDEX_LOGITS:
            return slice(None), np.maximum(train.codes, 0)
        rows = np.flatnonzero(train.codes >= 0)
        if not len(rows):
            raise ConfigError(f'"{self.name}" needs the classes of "train" to be classes of the model\'s logits.')
        if class_name == "SHE":  # its classifier has only the rows of these classes
            return rows, np.unique(train.codes[rows], return_inverse=True)[1]
        return rows, train.codes[rows]

    def _build_inputs(self, outputs: Outputs, rows: Array | slice) -> Any:
        if self.input_type == "layers":
            return [_to_tensor(outputs.layers[name][rows]) for name in _list_inner_layers(outputs)]
        values = outputs.logits_float64 if self.input_type == "logits" else outputs.features
        inputs = _to_tensor(values[rows])
        return inputs[:, :, None, None] if self.input_type == "maps" else inputs

    def _build_constructor_arguments(self, reference: Reference, outputs: Outputs) -> dict[str, Any]:
        from torch import nn

        # The classes use different parameter names, so all names are collected and then filtered by the signature.
        model_arguments: dict[str, Any] = dict.fromkeys(("model", "encoder", "backbone"))
        if Need.HEAD in self.needs:
            weight, bias = map(_to_tensor, reference.head())
            if self.library_class.__name__ == "SHE":  # it has no pattern for a class without training images
                codes = np.unique(reference.train.codes)
                weight, bias = weight[codes[codes >= 0]], bias[codes[codes >= 0]]
            class_count, feature_dim = weight.shape
            head = nn.Linear(feature_dim, class_count)
            head.load_state_dict({"weight": weight, "bias": bias})
            model_arguments |= {"w": weight, "b": bias, "text_embeddings": weight, "model": head}
            model_arguments["head"] = nn.Sequential(nn.Flatten(), head) if self.input_type == "maps" else head
        if self.input_type == "layers":
            model_arguments["model"] = [nn.Identity() for _ in _list_inner_layers(outputs)]
        if self.input_type == "pixels":
            network = outputs.network()
            model_arguments |= {"model": network, "encoder": network.features}
        settings = _get_settings(self)
        if self.library_class.__name__ == "ViM":  # The built-in fit selects or validates the dimension.
            residual_basis = fit_detector(Vim(dim=settings["d"]), reference).state["minor"]
            settings["d"] = outputs.feature_dim - residual_basis.shape[1]
        accepted_names = inspect.signature(self.library_class).parameters
        return {name: value for name, value in model_arguments.items() if name in accepted_names} | settings


@get_cache_identity.register(PytorchOodDetector)
def _get_adapter_identity(detector: PytorchOodDetector) -> list[Any]:
    return [detector.name, detector.version, version("pytorch-ood"), repr(_get_settings(detector))]


def get_adapter_class(name: str) -> type[Detector]:
    """Return the adapter for pytorch-ood's class `name`, which is case-insensitive."""
    names_by_lowercase = {class_name.lower(): class_name for class_name in (*INPUT_TYPES, *_UNSUPPORTED_REQUIREMENTS)}
    class_name = names_by_lowercase.get(name.strip().lower())
    if class_name is None:
        suggestion = format_suggestion(name, map(str.lower, INPUT_TYPES))
        raise ConfigError(f'Unknown detector "{PYTORCH_OOD_PREFIX}{name}". {suggestion}')
    if class_name in _UNSUPPORTED_REQUIREMENTS:
        raise ConfigError(
            f'"{PYTORCH_OOD_PREFIX}{class_name}" needs {_UNSUPPORTED_REQUIREMENTS[class_name]}. '
            "Call it from a detector of your own, on `outputs.network()`."
        )
    return _build_adapter_class(class_name)


@cache
def _build_adapter_class(class_name: str) -> type[Detector]:
    try:
        import pytorch_ood.detector
    except ImportError as error:
        raise ResourceError(
            f'"{PYTORCH_OOD_PREFIX}{class_name}" needs an extra: pip install ".[pytorch-ood]"'
        ) from error
    library_class = getattr(pytorch_ood.detector, class_name)
    signature = inspect.signature(library_class)
    paper = library_class.info.paper
    namespace = {
        "__doc__": f"{class_name}, as pytorch-ood computes it.",
        "name": PYTORCH_OOD_PREFIX + class_name,
        "library_class": library_class,
        "input_type": INPUT_TYPES[class_name],
        "needs": _infer_needs(class_name, signature),
        "reads_train": library_class.requires_fit,
        "paper": paper and Paper(paper.title, "", paper.year, paper.venue, paper.url),
    }
    fields = _build_parameter_fields(class_name, signature)
    return make_dataclass(
        class_name, fields, bases=(PytorchOodDetector,), namespace=namespace, frozen=True, module=__name__
    )


def _build_parameter_fields(class_name: str, signature: inspect.Signature) -> list[Any]:
    """Return `make_dataclass` fields for the parameters in `signature` that have scalar defaults."""
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    defaults |= _ADDED_DEFAULTS.get(class_name, {})
    fields: list[Any] = [
        (name, type(default), field(default=default))
        for name, default in defaults.items()
        if isinstance(default, bool | int | float | str)
    ]
    if class_name == "GEN":
        fields.append(("M", int | None, field(default=None)))
    return fields


def _infer_needs(class_name: str, signature: inspect.Signature) -> tuple[Need, ...]:
    input_type = INPUT_TYPES[class_name]
    is_required_by_need = {
        Need.LOGITS: input_type == "logits" and class_name not in _CLASSES_THAT_USE_ONLY_SOFTMAX,
        Need.PROBABILITIES: class_name in _CLASSES_THAT_USE_ONLY_SOFTMAX,
        Need.CLASSES: class_name in _CLASSES_THAT_NEED_LABELS,
        Need.HEAD: input_type == "head" or bool(signature.parameters.keys() & {"head", "w", "text_embeddings"}),
        Need.LAYERS: input_type == "layers",
        Need.LIVE: input_type == "pixels",
    }
    return tuple(need for need, is_required in is_required_by_need.items() if is_required)


def _get_settings(detector: PytorchOodDetector) -> dict[str, Any]:
    """Return the parameters that are passed to the pytorch-ood class."""
    return {parameter.name: parameter.value for parameter in list_parameters(detector) if parameter.name != "group"}


def _to_tensor(values: Array, dtype: Any = np.float32) -> Any:
    """Copy `values` into a tensor, so that the library cannot modify a shared array."""
    import torch

    return torch.from_numpy(np.array(values, dtype))


def _list_inner_layers(outputs: Outputs) -> list[str]:
    """Return the layers that the user named, or else the default inner layers."""
    user_layers = sorted(outputs.layers.keys() - {PIXELS_LAYER, FROZEN_LAYER, *INNER_LAYER_DEPTHS})
    return user_layers or [name for name in INNER_LAYER_DEPTHS if name in outputs.layers]
