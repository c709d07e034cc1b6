"""Validation that no OOD set contains a class of `train`, which would count ID images as OOD."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from oodscope.data.class_names import normalize_class_name
from oodscope.data.image_set import ImageSet
from oodscope.data.readers.file_names import IMAGE_DIRECTORY_NAMES
from oodscope.data.readers.splits import differ_only_in_split
from oodscope.runtime.errors import DataError

_CLASS_INDEX = re.compile(r"(?:class|label|c)?[ _-]?\d+(?:\.\d+)?", re.IGNORECASE)


def check_shared_classes(image_sets: Mapping[str, ImageSet]) -> None:
    """Raise if an OOD set in `image_sets` shares a class with `train`, unless it sets `allow_shared_classes`."""
    for image_set in image_sets.values():
        if image_set.role != "ood" or image_set.spec.allow_shared_classes:
            continue
        if shared_classes := _find_shared_classes(image_set, image_sets):
            raise DataError(_format_error(image_set, shared_classes))


def _find_shared_classes(ood_set: ImageSet, image_sets: Mapping[str, ImageSet]) -> list[str]:
    """Return the classes of `ood_set` that are also training classes, judging by class names and dataset paths."""
    train_class_keys = set(map(normalize_class_name, _infer_train_classes(image_sets["train"])))
    shared_classes = [name for name in ood_set.summary.classes if normalize_class_name(name) in train_class_keys]
    id_sets = [image_sets[name] for name in ("train", "id") if name in image_sets]
    is_same_dataset = any(_is_same_dataset(ood_set, id_set) for id_set in id_sets)
    has_novel_classes = len(shared_classes) < len(ood_set.summary.classes)
    holds_out_classes = is_same_dataset and (ood_set.spec.keep is not None or bool(ood_set.spec.drop))
    if not has_novel_classes and not holds_out_classes:
        return []  # a domain shift, such as sketches of the classes in photos
    return [name for name in shared_classes if is_same_dataset or not _is_dataset_specific(name)]


def _is_dataset_specific(class_name: str) -> bool:
    """Return whether unrelated datasets use `class_name` for different things, as with "3" or "images"."""
    return bool(_CLASS_INDEX.fullmatch(class_name)) or class_name.lower() in IMAGE_DIRECTORY_NAMES


def _infer_train_classes(train: ImageSet) -> list[str]:
    """Return the original classes of `train`, or the last component of its path if it has no labels."""
    if not train.summary.classes:
        # The path may name one class directory, as "tile/train/good" does.
        return [PurePosixPath(train.spec.path.replace("\\", "/")).name]
    return train.original_classes


def _is_same_dataset(first: ImageSet, second: ImageSet) -> bool:
    if first.spec.path == second.spec.path:
        return True
    # The names of feature files, such as train.npz and test.npz, do not identify a dataset.
    return first.has_pixels and differ_only_in_split(first.spec.path, second.spec.path)


def _format_error(ood_set: ImageSet, shared_classes: list[str]) -> str:
    class_list = json.dumps(shared_classes, ensure_ascii=False)
    return (
        f'Set "{ood_set.name}" is OOD, but shares the classes {class_list} with "train", so ID images would be counted '
        f'as OOD. Remove those classes from one of the two sets, as in {{ path = "...", drop = {class_list} }}. '
        "If these images are OOD despite their class names, give the set allow_shared_classes = true."
    )
