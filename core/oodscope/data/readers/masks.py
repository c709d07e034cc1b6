"""Detection of segmentation masks among a directory's images.

A name alone is not evidence: `mask/` is also a class of face photos. A file is a mask only if its name marks it, the
set has the corresponding images, and a sample of the files with the same marker has few distinct pixel values.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PurePath

import numpy as np

from oodscope.data.decoding.images import decode_image, open_image
from oodscope.data.readers.archives import FilePath
from oodscope.data.readers.file_names import IMAGE_DIRECTORY_NAMES
from oodscope.runtime.errors import OodscopeError

_MARKER = r"masks?|seg|segmentations?|gt|ground[ _-]?truth|labels?|annotations?|trimaps?"
_MASK_STEM = re.compile(rf"(?P<image>.+?)[ ._-](?P<marker>{_MARKER})(?:[_-]?\d+)?", re.IGNORECASE)
_PREFIXED_MASK_STEM = re.compile(rf"(?P<marker>{_MARKER})[ ._-](?P<image>.+)", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(rf"(?:.+[ _-])?(?:{_MARKER})|segmentation(?:class|object)", re.IGNORECASE)
_SAMPLE_FILE_COUNT = 9
_SAMPLE_PIXEL_COUNT = 10_000
# A mask's most frequent colours cover nearly all of it. The remainder allows for antialiasing and JPEG noise.
_DOMINANT_COLOR_COUNT = 16
_MIN_DOMINANT_FRACTION = 0.9


def find_masks(images: Sequence[FilePath], root: FilePath) -> set[FilePath]:
    """Return the files in `images`, all below `root`, that are segmentation masks of the others."""
    return _find_masks_by_stem(images) | _find_masks_by_directory(images, root)


def _match_mask_stem(stem: str) -> re.Match[str] | None:
    return _MASK_STEM.fullmatch(stem) or _PREFIXED_MASK_STEM.fullmatch(stem)


def _find_masks_by_stem(images: Sequence[FilePath]) -> set[FilePath]:
    """Find masks named like `X_mask.png`, where `images` also has an `X`."""
    image_names = {name for image in images for name in (image.stem, image.name)}
    candidates_by_marker = defaultdict(list)
    for image in images:
        match = _match_mask_stem(image.stem)
        if match and match["image"] in image_names:
            candidates_by_marker[match["marker"]].append(image)
    masks: set[FilePath] = set()
    for candidates in candidates_by_marker.values():
        if _have_few_colors(candidates):
            masks.update(candidates)
    return masks


def _find_masks_by_directory(images: Sequence[FilePath], root: FilePath) -> set[FilePath]:
    """Find masks in a directory such as `masks/` or `ground_truth/`."""
    root_depth = len(root.parts)
    unmarked_images = []
    candidates_by_directory = defaultdict(list)
    for image in images:
        directory_name = next(filter(_MASK_DIRECTORY.fullmatch, image.parts[root_depth:-1]), None)
        if directory_name:
            candidates_by_directory[directory_name].append(image)
        else:
            unmarked_images.append(image)
    masks: set[FilePath] = set()
    for candidates in candidates_by_directory.values():
        if _are_annotated(unmarked_images, candidates, root_depth) and _have_few_colors(candidates):
            masks.update(candidates)
    return masks


def _are_annotated(images: Sequence[FilePath], candidates: Sequence[FilePath], root_depth: int) -> bool:
    """Return whether the layout or the file names pair `candidates` with `images`."""
    directory_names = {name.lower() for image in images for name in image.parts[root_depth:-1]}
    if any(re.split(r"[ _-]", name)[-1] in IMAGE_DIRECTORY_NAMES for name in directory_names):
        return True
    images_by_stem = {image.stem: image for image in images}
    paired_images = [images_by_stem[stem] for stem in map(_get_image_stem, candidates) if stem in images_by_stem]
    # Classes of line drawings also have few colours, and may each number their files from 0.
    return 2 * len(paired_images) > len(candidates) and not _have_few_colors(paired_images)


def _get_image_stem(mask: PurePath) -> str:
    match = _match_mask_stem(mask.stem)
    return match["image"] if match else mask.stem


def _have_few_colors(files: Sequence[FilePath]) -> bool:
    """Return whether a few colours dominate most images in an evenly spaced sample of `files`."""
    step = max(1, len(files) // _SAMPLE_FILE_COUNT)
    fractions = [_compute_dominant_fraction(file) for file in files[::step][:_SAMPLE_FILE_COUNT]]
    return bool(np.median(fractions) >= _MIN_DOMINANT_FRACTION)


def _compute_dominant_fraction(file: FilePath) -> float:
    """Return the fraction of pixels that have one of the most frequent colours, or 0 for an unreadable `file`."""
    try:
        path_or_stream = file if isinstance(file, Path) else BytesIO(file.read_bytes())
        image = decode_image(open_image(path_or_stream))
    except OodscopeError:
        return 0.0
    pixels = np.asarray(image).reshape(image.width * image.height, -1)
    sampled_pixels = np.random.default_rng(0).choice(pixels, _SAMPLE_PIXEL_COUNT)
    _, color_counts = np.unique(sampled_pixels, axis=0, return_counts=True)
    return float(np.sort(color_counts)[-_DOMINANT_COLOR_COUNT:].sum() / _SAMPLE_PIXEL_COUNT)
