"""`create_study`, which makes a study from Python objects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from oodscope.api.results import Results, open_study
from oodscope.cache.files import get_process_directory
from oodscope.config.arguments import DetectorInput, ModelInput, StudyArguments, build_python_study
from oodscope.data.memory.capture import SetInput
from oodscope.detectors import Detector
from oodscope.experiment import resolve_cache_directory
from oodscope.runtime.errors import InvalidInputError


def create_study(
    train: SetInput = None,
    id: SetInput = None,
    ood: Mapping[str, SetInput] | SetInput = None,
    audit: Mapping[str, SetInput] | SetInput = None,
    *,
    model: ModelInput = None,
    detectors: Sequence[DetectorInput] | None = None,
    directory: str | Path | None = None,
    transform: Callable[[Any], Any] | None = None,
    models: Mapping[str, ModelInput] | None = None,
    shifted: Mapping[str, SetInput] | SetInput = None,
    tune: Mapping[str, SetInput] | None = None,
    preset: Literal["openood"] | None = None,
    search: Literal["auto", "exact"] = "auto",
    pixel_range: tuple[float, float] | None = None,
) -> Results:
    """Create a study from sets and a model in memory. They are copied, so later changes to them have no effect.

    A set is a path, a torch `Dataset` or `DataLoader`, a Hugging Face `Dataset`, a DataFrame of paths, a list of paths
    or images, an array, an `(images, labels)` tuple, or `Outputs`. To give it the options of a study file, wrap it in
    a dictionary, as in `{"data": dataset, "limit": 1000}`.

    Args:
        train: The training images, with their labels if they have any.
        id: Held-out in-distribution images. Default: a part of `train`, unless the model was trained on `train`.
        ood: The sets that are known to be OOD, by name, or one such set.
        audit: The sets that may contain OOD images, by name, or one such set.
        model: A `torch.nn.Module`, the name of a backbone, or a dictionary with the keys of a `[models.NAME]` table.
            A module receives floating-point tensors as they are. Default: the default backbone.
        detectors: Labels such as `"knn-distance(k=5)"`, entries as in a study file, or `Detector` objects. Default:
            the built-in detectors.
        directory: The directory for the cache, the trained weights and the verdicts. Default: a temporary one, which
            is deleted when the process exits.
        transform: The function from a Pillow image to the model's input tensor, for the sets that hold images or
            paths. Default for a module: the `transform` of the `id` or `train` dataset.
        models: Several models by name, in place of `model`.
        shifted: Covariate-shifted ID sets by name, for full-spectrum metrics.
        tune: The sets on which detector parameters are tuned, under the keys `"id"` and `"ood"`.
        preset: `"openood"` selects the detectors and settings of that benchmark.
        search: `"exact"` makes neighbour search exact for sets of any size.
        pixel_range: The values of black and white in images with more than 8 bits.

    Returns:
        The study's results, which are computed on demand.

    Raises:
        InvalidInputError: If an argument has an unsupported type.
        ConfigError: If the settings of a set, model or detector are invalid.
        DataError: If a set is unreadable or inconsistent with the others, or applies random augmentation.
        UserCodeError: If a dataset, the transform or the module raises an exception.
    """
    if model is not None and models is not None:
        raise InvalidInputError("Both model and models are given. Keep one.")
    if models is not None and not isinstance(models, Mapping):
        raise InvalidInputError(f"models must be a dictionary of models by name; got {type(models).__name__}.")
    if isinstance(detectors, str | Mapping | Detector):
        detectors = [detectors]
    arguments = StudyArguments(
        train=train,
        id=id,
        ood=ood,
        audit=audit,
        shifted=shifted,
        tune=tune,
        models=models or ({} if model is None else {"model": model}),
        transform=transform,
        detectors=detectors,
        preset=preset,
        search=search,
        pixel_range=pixel_range,
    )
    if directory is None:
        # Studies in one process share a cache, but only those with the same `train` share weights and verdicts.
        root = get_process_directory()
        study = replace(build_python_study(arguments, "study", root.joinpath), is_temporary=True)
    else:
        root = Path(directory).expanduser().resolve()
        study = build_python_study(arguments, root.name or "study", lambda _: root / "saved")
    return open_study(study, resolve_cache_directory(None, root))
