"""Checks of a study's sets: leakage, unreadable files, and differences that a detector could use as a shortcut."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.decoding.resize import get_image_shape
from oodscope.data.outputs import normalize_rows
from oodscope.experiment import Workspace
from oodscope.experiment.leakage import describe_overlap, find_overlaps
from oodscope.experiment.plan import Plan
from oodscope.models.spec import DEFAULT_IMAGE_SIZE
from oodscope.runtime.lazy_array import Array

MAX_LISTED_ITEM_COUNT = 10
# Two sets differ in size if the ratio of their median image areas is outside this range.
MIN_AREA_RATIO = 0.8
MAX_AREA_RATIO = 1.25
# A model's input distorts the training images if their aspect ratios differ by this factor or more.
MIN_DISTORTION_FACTOR = 3
_INPUT_SIDE_MULTIPLE = 32  # the total stride of most backbones
_COLOR_MODE_TITLES = {
    "L": "greyscale",
    "1": "1-bit",
    "P": "palette",
    "I;16": "16-bit greyscale",
    "RGB;16": "16-bit RGB",
}
_DUPLICATE_DTYPES = {"set": str, "position": int, "twin_set": str, "twin_position": int, "exact": bool}


@dataclass(frozen=True)
class DataCheck:
    """The result of `data_check`.

    Attributes:
        sets: One row for each set: `set`, `role`, `images`, `classes`, `skipped`, the median `size`, and the most
            frequent `colour` mode and file `format`.
        duplicates: One row for each duplicate between two sets: the image's `set` and index (`position`), its
            duplicate's `twin_set` and `twin_position`, and whether the two are `exact` copies.
        skipped: One row for each unreadable file: `set`, `image` and `reason`.
        findings: A message for each problem.
    """

    sets: pd.DataFrame
    duplicates: pd.DataFrame
    skipped: pd.DataFrame
    findings: list[str]


def data_check(workspace: Workspace) -> DataCheck:
    """Check every set of `workspace` for read problems, leakage and possible shortcuts."""
    Plan(workspace.build_set_jobs()).run()
    findings = []
    for images in workspace.input_sets.values():
        findings += describe_read_issues(images)
    findings += _describe_grouped_hold_out(workspace)
    if added_count := len(workspace.additions.images):
        directory_name = workspace.study.saved_directory.name
        findings.append(f"The study includes {added_count:,} reviewed images, from {directory_name}/added.")
    overlaps = find_overlaps(workspace, include_audit_sets=True)
    findings += map(describe_overlap, overlaps)
    findings += _describe_shortcuts(workspace)
    findings += _describe_extreme_shapes(workspace)

    duplicate_rows = [
        (overlap.query_set.name, pair.query_index, overlap.reference_set.name, pair.reference_index, pair.is_exact)
        for overlap in overlaps
        for pair in overlap.pairs
    ]
    skipped_rows = [
        (set_name, file_name, reason)
        for set_name, images in workspace.sets.items()
        for file_name, reason in images.skipped_files
    ]
    return DataCheck(
        sets=describe_sets(workspace),
        duplicates=pd.DataFrame(duplicate_rows, columns=list(_DUPLICATE_DTYPES)).astype(_DUPLICATE_DTYPES),
        skipped=pd.DataFrame(skipped_rows, columns=["set", "image", "reason"]),
        findings=findings,
    )


def describe_sets(workspace: Workspace) -> pd.DataFrame:
    """Return the `DataCheck.sets` table of `workspace`."""
    rows = [
        {
            "set": name,
            "role": images.role,
            "images": len(images),
            "classes": len(images.summary.classes),
            "skipped": len(images.skipped_files),
            **_get_typical_properties(images),
        }
        for name, images in workspace.sets.items()
    ]
    return pd.DataFrame(rows).drop(columns=["width", "height"], errors="ignore")


def describe_read_issues(images: ImageSet) -> list[str]:
    """Return messages about the ignored input, skipped files, merged classes and rescaled pixels of `images`."""
    findings = list(images.notes)
    summary = images.summary
    if skipped_files := images.skipped_files:
        file_list = "; ".join(f"{name} ({reason})" for name, reason in skipped_files[:MAX_LISTED_ITEM_COUNT])
        ending = "; ..." if len(skipped_files) > MAX_LISTED_ITEM_COUNT else "."
        findings.append(f'Skipped {len(skipped_files)} unreadable in "{images.name}": {file_list}{ending}')
    if summary.merged_spellings:
        spellings = list(summary.merged_spellings.items())[:MAX_LISTED_ITEM_COUNT]
        spelling_list = ", ".join(f"{original!r} as {canonical!r}" for original, canonical in spellings)
        findings.append(f'Classes in "{images.name}" that differ only in case or spaces are merged: {spelling_list}.')
    if summary.extent and images.pixel_range:
        min_value, max_value = summary.extent
        black_level, white_level = images.pixel_range
        findings.append(
            f'Pixels in "{images.name}" run from {min_value:g} to {max_value:g}, and are read with {black_level:g} as '
            f"black and {white_level:g} as white. `pixel_range` under [data] sets those."
        )
    return findings


def compute_signatures(images: ImageSet) -> Array:
    """Return 16 × 16 grayscale thumbnails, shape (n_images, 256), normalised so that dot products are correlations."""
    thumbnails = images.scan.read("signature").astype(np.float32)
    return normalize_rows(thumbnails - thumbnails.mean(axis=1, keepdims=True))


def _get_typical_properties(images: ImageSet) -> CacheEntry:
    """Return the median `size`, `width` and `height` and the most frequent `colour` and `format`, or {}."""
    if not images.has_pixels:
        return {}

    def compute_properties() -> CacheEntry:
        median_size = np.median(images.scan.read("size"), axis=0)
        width, height = median_size.round().astype(int).tolist()
        color_mode = _find_most_frequent(images.scan.read("mode"))
        return {
            "size": f"{width} × {height}",
            "colour": _COLOR_MODE_TITLES.get(color_mode, color_mode),
            "format": _find_most_frequent(images.scan.read("format")),
            "width": width,
            "height": height,
        }

    return images.store.get_or_compute(CacheKey(METADATA, "typical image properties", images.key), compute_properties)


def _find_most_frequent(values: Array) -> str:
    unique_values, counts = np.unique(values.astype(str), return_counts=True)
    return str(unique_values[counts.argmax()])


def _describe_grouped_hold_out(workspace: Workspace) -> list[str]:
    """Return a message if `id` was held out of `train` by near-duplicate group, and otherwise none."""
    if not workspace.hold_out or not workspace.hold_out.record_path.exists():
        return []
    message = '"train" contains groups of near duplicates, such as video frames, so whole groups are held out as "id".'
    unused_count = len(workspace.input_sets["train"]) - len(workspace.sets["train"]) - len(workspace.sets["id"])
    if unused_count:
        message += f" There are so few groups that one image represents each, and {unused_count:,} are not used."
    return [message]


def _describe_shortcuts(workspace: Workspace) -> list[str]:
    """Return a message for each set whose typical size, colour mode or file format differs from that of `train`."""
    findings = []
    for name in list(workspace.sets)[1:]:
        train_properties = _get_typical_properties(workspace.sets["train"])
        set_properties = _get_typical_properties(workspace.sets[name])
        if not train_properties or not set_properties:
            continue
        differing_keys = [key for key in ("colour", "format") if train_properties[key] != set_properties[key]]
        train_area = train_properties["width"] * train_properties["height"]
        set_area = set_properties["width"] * set_properties["height"]
        if not MIN_AREA_RATIO < train_area / set_area < MAX_AREA_RATIO:
            differing_keys.insert(0, "size")
        differences = [f"{key} ({set_properties[key]} against {train_properties[key]})" for key in differing_keys]
        if differences:
            findings.append(f'Possible shortcut: "{name}" differs from "train" in {", ".join(differences)}.')
    return findings


def _describe_extreme_shapes(workspace: Workspace) -> list[str]:
    """Return a message for each model whose input has a very different aspect ratio from the training images."""
    set_name, images = next(iter(workspace.sets.items()))  # "train", or "id" in a zero-shot study
    properties = _get_typical_properties(images)
    if not properties:
        return []
    aspect_ratio = properties["width"] / properties["height"]
    findings = []
    for model_name, model in workspace.models.items():
        input_height, input_width = get_image_shape(model.spec.image_size or DEFAULT_IMAGE_SIZE)
        distortion = aspect_ratio * input_height / input_width
        distortion_factor = max(distortion, 1 / distortion)
        if not model.has_network or distortion_factor < MIN_DISTORTION_FACTOR:
            continue
        # The suggested size has about as many pixels as the current one.
        height = math.sqrt(input_height * input_width / aspect_ratio)
        suggested_size = [_round_input_side(height), _round_input_side(height * aspect_ratio)]
        findings.append(
            f'Extreme shape: the images in "{set_name}" are {properties["width"]} px wide and {properties["height"]} '
            f'px high, so model "{model_name}" squeezes or crops them by a factor of {distortion_factor:.0f}. Set '
            f"image_size = {suggested_size}, which is [height, width]."
        )
    return findings


def _round_input_side(side: float) -> int:
    return _INPUT_SIDE_MULTIPLE * max(1, round(side / _INPUT_SIDE_MULTIPLE))
