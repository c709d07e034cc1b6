"""The parts of a study that are Python objects, and that a study file therefore cannot describe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oodscope.data.memory.features import OutputsSnapshot
from oodscope.data.memory.scale import TensorScale, select_display_channels
from oodscope.data.memory.snapshots import ImageSnapshot, SetSnapshot
from oodscope.data.memory.transform import ImageTransform
from oodscope.models.module_snapshot import ModuleSnapshot


@dataclass(frozen=True)
class MemoryInputs:
    """Copies of the sets and models that were passed to `create_study`.

    Attributes:
        sets: The sets that are no paths, by name.
        modules: The models that are `nn.Module` objects, by name.
        transform: The function that converts the images of the other sets to tensors, if there is one.
        tensor_scale: The values of black and white in the study's tensors, if it has any.
    """

    sets: Mapping[str, SetSnapshot] = field(default_factory=dict)
    modules: Mapping[str, ModuleSnapshot] = field(default_factory=dict)
    transform: ImageTransform | None = None
    tensor_scale: TensorScale | None = None

    @property
    def train_class_names(self) -> Sequence[str]:
        """The names that the integer labels of `train` index, or none."""
        train = self.sets.get("train")
        if isinstance(train, ImageSnapshot) and len(train.class_names) == 1:
            return next(iter(train.class_names.values()))
        return train.classes if isinstance(train, OutputsSnapshot) else ()


def build_memory_inputs(
    sets: Mapping[str, SetSnapshot], modules: Mapping[str, ModuleSnapshot], function: Callable[[Any], Any] | None
) -> MemoryInputs:
    """Combine `sets` and `modules` with the transform `function`, or else with that of the `train` or `id` dataset."""
    tensor_sets = {name: data for name, data in sets.items() if isinstance(data, ImageSnapshot) and data.has_tensors}
    # Another set's transform may be the corruption that makes its images OOD.
    id_sets = [tensor_sets[name] for name in ("id", "train") if name in tensor_sets]
    transform = None
    if function is not None:
        transform = ImageTransform(function, "L" if _count_input_channels(id_sets, modules) == 1 else "RGB")
        transform.check_deterministic()
    elif modules:
        transform = next((data.transform for data in id_sets if data.transform), None)

    scale = next((data.measured_scale for data in reversed(id_sets) if data.measured_scale), None)
    if scale is None and transform:
        scale = transform.measure_scale()
    if scale is None and tensor_sets:
        scale = next(iter(tensor_sets.values())).scale
    if scale is None and transform:
        scale = transform.estimate_scale()
    return MemoryInputs(sets, modules, transform, scale)


def _count_input_channels(id_sets: Sequence[ImageSnapshot], modules: Mapping[str, ModuleSnapshot]) -> int | None:
    if id_sets:
        return len(select_display_channels(id_sets[0].spool.read_image(id_sets[0].images[0])))
    return next((module.input_channel_count for module in modules.values()), None)
