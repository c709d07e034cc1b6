"""Saving a run's network and fitted detector as a guard, and loading a guard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from oodscope.audit.flags import FlagRule
from oodscope.audit.strata import ClassSizeStrata
from oodscope.cache.files import create_directory_atomically
from oodscope.data.memory.transform import TransformedSource
from oodscope.data.outputs import Outputs
from oodscope.deploy.file_format import (
    CODE_DIRECTORY_NAME,
    NETWORK_FILE_NAME,
    GuardMetadata,
    read_array_groups,
    read_verified_metadata,
    write_guard_files,
)
from oodscope.deploy.guard import Guard
from oodscope.detectors import Detector, NeighborDetector, build_detector, scoring
from oodscope.detectors.caching import copy_with_state
from oodscope.detectors.external.from_file import get_scores_file
from oodscope.detectors.external.pytorch_ood import PytorchOodDetector
from oodscope.detectors.introspection import is_builtin, is_transductive, uses_neighbor_search
from oodscope.detectors.parameters import list_parameters
from oodscope.detectors.reference import Reference
from oodscope.experiment import Model, Run
from oodscope.experiment.providers.module import ModuleModel
from oodscope.experiment.providers.network import NetworkModel
from oodscope.models.spec import ModelSpec
from oodscope.runtime import plugins
from oodscope.runtime.errors import InvalidInputError, StorageError
from oodscope.runtime.shared_arrays import make_read_only


def validate_guard_request(output_directory: Path, model: Model, detector: Detector | None) -> None:
    """Raise `InvalidInputError` if the arguments cannot produce a guard. Call this before any long computation."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InvalidInputError(
            f"{output_directory} already exists, and was not overwritten. Choose another path, or remove it."
        )
    if not model.has_network:
        raise InvalidInputError(
            f'Model "{model.name}" has only precomputed outputs, but a guard needs a network to run on new images.'
        )
    if isinstance(model, ModuleModel) or any(
        isinstance(images.source, TransformedSource) for images in model.sets.values()
    ):
        raise InvalidInputError(
            f'Model "{model.name}" uses a module or a transform from this process, whose code a guard cannot store. '
            "Score new images with `results.audit(images)`, or give the model as a backbone and its weights, as in "
            'model={"backbone": "my_module:build", "weights": "model.pt", "image_size": ..., "mean": ..., "std": ...}.'
        )
    if detector is None:
        return
    if is_transductive(detector) or get_scores_file(detector):
        cause = "is transductive" if is_transductive(detector) else "has scores only for the study's own images"
        raise InvalidInputError(
            f'Detector "{detector.label}" {cause}, but a guard scores each new image independently. '
            'Choose another detector, such as "fused".'
        )
    if isinstance(detector, PytorchOodDetector):
        raise InvalidInputError(
            f'A guard cannot hold "{detector.label}", whose fitted state is not plain arrays. Choose another detector.'
        )
    if not is_builtin(detector) and plugins.get_source_files(type(detector)) is None:
        raise InvalidInputError(
            f'Put detector "{detector.label}" in a module and name it in the study, so that its code can be saved.'
        )


def save_guard(run: Run, detector: Detector, rule: FlagRule, output_directory: Path) -> Guard:
    """Save the network of `run`, `detector` and `rule` as a guard, and return the guard as loaded from its files.

    `output_directory` is created only if the guard loads successfully.
    """
    from oodscope.models.serialization import compute_probe_features, serialize_checkpoint, serialize_network

    model = run.model
    assert isinstance(model, NetworkModel)
    reference = run.reference
    id_outputs = run.get_outputs(run.sets["id"])
    min_p_value = 1 / (1 + len(id_outputs))
    if not rule.compute_flags(np.array([min_p_value])).any():
        explanation = rule.explain_no_flags(np.ones(1), len(id_outputs))
        raise InvalidInputError(f"{explanation} Add images, or raise the rate.")

    detector = scoring.fit_detector(detector, reference)
    network = model.get_network(run.seed)
    array_groups = _collect_array_groups(detector, reference, id_outputs)
    array_groups["probe"] = {"features": compute_probe_features(network)}
    metadata = _build_metadata(run, model, detector, rule)
    file_contents = {NETWORK_FILE_NAME: serialize_network(network), **serialize_checkpoint(network)}
    for plugin in (model.backbone_factory, type(detector)):
        source_files = plugins.get_source_files(plugin) or {}
        file_contents |= {f"{CODE_DIRECTORY_NAME}/{name}": source for name, source in source_files.items()}
    with create_directory_atomically(output_directory) as staging_directory:
        write_guard_files(staging_directory, metadata, file_contents, array_groups)
        return load_guard(staging_directory, trust_code=True)


def _collect_array_groups(
    detector: Detector, reference: Reference, id_outputs: Outputs
) -> dict[str, Mapping[str, Any]]:
    """Return the training outputs, the state of the fitted `detector` and the calibration data, by stored key."""
    train = reference.train
    strata = ClassSizeStrata.fit(train)
    # Without a neighbour search, a detector needs only the classifier and the array shapes, which one row provides.
    rows = slice(None if uses_neighbor_search(detector) else 1)
    id_scores = scoring.compute_scores(detector, reference, id_outputs)
    return {
        "train": {"features": train.features[rows], "labels": None if train.labels is None else train.labels[rows]},
        "layers": {name: values[rows] for name, values in train.layers.items()},
        "classifier": {"weight": train.head_weight, "bias": train.head_bias},
        "state": detector.state,
        "bands": strata.to_state(),
        "id": {"scores": id_scores, "bands": strata.assign_strata(id_outputs)},
    }


def _build_metadata(run: Run, model: NetworkModel, detector: Detector, rule: FlagRule) -> GuardMetadata:
    model_settings = model.spec.model_dump(exclude_unset=True, exclude={"seeds"})
    model_settings["fit"] = model.spec.fit
    if not model.spec.has_checkpoint_backbone:  # An explicit size would replace a checkpoint's image processor.
        model_settings["image_size"] = model.encoder.resize.size
    if model.spec.weights:  # The original path is not valid on another machine.
        model_settings["weights"] = NETWORK_FILE_NAME
    detector_class = type(detector)
    detector_name = detector.name if is_builtin(detector) else f"{detector_class.__module__}:{detector_class.__name__}"
    parameters = {parameter.name: to_jsonable_python(parameter.value) for parameter in list_parameters(detector)}
    max_k = detector.k if is_builtin(detector) and isinstance(detector, NeighborDetector) else run.reference.max_k
    train_set = run.sets["train"]
    return GuardMetadata(
        model=model_settings,
        precision=model.precision,
        transform_input=getattr(model.encoder.backbone.network[1], "transform_input", None),
        pixel_range=train_set.pixel_range,
        tiff_bands=tuple(train_set.bands),
        bit_depth=train_set.bit_depth,
        classes=run.classes,
        detector={"name": detector_name, **parameters},
        detector_version=detector.version,
        depth=max_k,
        seed=run.seed,
        false_alarm_rate=rule.rate,
    )


def load_guard(folder: str | Path, trust_code: bool = False) -> Guard:
    """Load a guard that `oodscope guard` or `Results.save_guard` saved.

    Args:
        folder: The guard's directory.
        trust_code: Whether to run the Python code of a guard with a custom backbone or detector. Default: False.

    Returns:
        The guard. Call its `check` method to score images.

    Raises:
        InvalidInputError: If `folder` is not a guard, or if the guard contains code and `trust_code` is False.
        StorageError: If a file is missing, corrupt or in a newer format, or if the installed version of the detector
            computes different scores.
        UserCodeError: If the guard's code cannot be imported.
    """
    from oodscope.models.serialization import load_network

    directory = Path(folder).expanduser().absolute()
    code_directory = directory / CODE_DIRECTORY_NAME
    metadata, spec = read_verified_metadata(directory)
    plugin_names = _list_plugin_names(metadata, spec)
    if plugin_names and not trust_code:
        raise InvalidInputError(
            f'Loading the guard in {directory} would run its Python code, "{plugin_names[0]}". '
            "If you trust whoever saved it, pass trust_code=True."
        )
    detector = build_detector(metadata.detector, code_directory)
    if detector.version != metadata.detector_version:
        raise StorageError(
            f'Detector "{detector.name}" has version {detector.version}, but the guard in {directory} was calibrated '
            f"with version {metadata.detector_version}. Save the guard again."
        )

    arrays = read_array_groups(directory)
    backbone_factory = plugins.load_plugin(spec.backbone, code_directory) if spec.has_custom_backbone else None
    network = load_network(
        spec,
        backbone_factory,
        directory / NETWORK_FILE_NAME,
        metadata.precision,
        metadata.transform_input,
        arrays["probe"]["features"],
    )
    classifier = (arrays["classifier"]["weight"], arrays["classifier"]["bias"]) if arrays["classifier"] else None
    train = Outputs.from_classifier(
        arrays["train"]["features"],
        classifier,
        labels=arrays["train"].get("labels"),
        layers=arrays["layers"],
        classes=metadata.classes,
        name="train",
    )
    state = {name: make_read_only(values) for name, values in arrays["state"].items()}
    return Guard(
        network=network,
        classifier=classifier,
        classes=metadata.classes,
        pixel_range=metadata.pixel_range,
        detector=copy_with_state(detector, state),
        reference=Reference(train, max_k=metadata.depth, exact=True, seed=metadata.seed),
        rule=FlagRule(metadata.false_alarm_rate),
        strata=ClassSizeStrata.from_state(arrays["bands"]),
        id_scores=arrays["id"]["scores"],
        id_strata=arrays["id"]["bands"],
        has_user_code=bool(plugin_names),
        tiff_bands=metadata.tiff_bands,
        bit_depth=metadata.bit_depth,
    )


def _list_plugin_names(metadata: GuardMetadata, spec: ModelSpec) -> list[str]:
    """Return the "module:attribute" names of the guard's custom backbone and custom detector, if it has them."""
    names = [spec.backbone] if spec.has_custom_backbone else []
    names.append(metadata.detector.get("name", ""))
    return [str(name) for name in names if ":" in str(name)]
