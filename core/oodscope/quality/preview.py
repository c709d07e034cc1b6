"""A preview of an image set that is not yet part of a study: its size, classes, thumbnails and problems."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from oodscope.cache.keys import hash_bytes, hash_json
from oodscope.cache.store import CacheStore
from oodscope.data import OutputsFile, Role, SetSpec, open_source
from oodscope.data.decoding.images import decode_image
from oodscope.data.source import UNLABELED, Source
from oodscope.display.thumbnails import encode_image, select_evenly_spaced_indices, to_data_url
from oodscope.experiment.holdout import HOLD_OUT_DIVISOR, MIN_CALIBRATION_IMAGE_COUNT
from oodscope.runtime.errors import DataError, OodscopeError
from oodscope.runtime.parallel import map_in_parallel

MAX_DECODED_IMAGE_COUNT = 200
MAX_THUMBNAIL_COUNT = 12
THUMBNAIL_SIDE_PIXELS = 160
MIN_CLASS_SIZE = 5
MAX_LISTED_CLASS_COUNT = 10


@dataclass(frozen=True)
class SetPreview:
    """A summary of an image set.

    Attributes:
        image_count: The number of images.
        class_counts: The number of images in each class.
        thumbnail_urls: Data URLs of a few thumbnails.
        warnings: A message for each problem that would not stop a study.
        fingerprint: A hash of the set's role, and of the paths, sizes and timestamps of its files.
    """

    image_count: int
    class_counts: dict[str, int]
    thumbnail_urls: list[str]
    warnings: list[str]
    fingerprint: str


def preview_set(path: str, role: Role, cache_directory: Path, previous: SetPreview | None = None) -> SetPreview:
    """Preview the set at `path`, relative to the working directory. Raise `OodscopeError` if a study would.

    The `previous` preview is returned, without decoding any image, if it has the same role and unchanged files.
    """
    source = open_source(SetSpec(path=path), Path.cwd(), CacheStore(cache_directory), role)
    fingerprint = hash_json(path, role, hash_bytes(source.file_stamps.tobytes()), list(source.skipped_files))
    if previous and previous.fingerprint == fingerprint:
        return previous
    contents = source.read_contents()
    image_names = contents.image_names
    if not len(image_names):
        raise DataError(f"{path} holds no images.")
    class_counts = Counter(map(str, contents.labels))
    unlabeled_count = class_counts.pop(UNLABELED, 0)
    if role == "train" and class_counts and unlabeled_count:
        raise DataError(
            f"{unlabeled_count:,} of its images lie outside the class directories. "
            "Move them into a class directory, or out of the set."
        )

    sampled_rows = []
    if not isinstance(source, OutputsFile):
        sampled_rows = select_evenly_spaced_indices(image_names, MAX_DECODED_IMAGE_COUNT).tolist()
    thumbnail_urls = []
    errors = []
    results = map_in_parallel(lambda row: _try_encode_thumbnail(source, row), sampled_rows)
    for row, result in zip(sampled_rows, results, strict=True):
        if isinstance(result, OodscopeError):
            errors.append(f"{image_names[row]} is {result}")
        else:
            thumbnail_urls.append(result)
    if errors and not thumbnail_urls:
        raise DataError(f"None of the images that were tried can be read. {errors[0]}.")

    warnings = []
    if errors:
        error_count = f"{len(errors):,} of {len(sampled_rows):,}"
        warnings.append(f"{error_count} images tried cannot be read, and are skipped. {errors[0]}.")
    if source.skipped_files:
        file_name, reason = source.skipped_files[0]
        warnings.append(f"Files that are not read: {len(source.skipped_files):,}. {file_name} is {reason}.")
    if role == "train":
        _check_hold_out_is_possible(len(image_names) - len(errors), class_counts)
        warnings += _list_size_warnings(len(image_names), class_counts)
    displayed_indices = select_evenly_spaced_indices(thumbnail_urls, MAX_THUMBNAIL_COUNT)
    displayed_urls = [thumbnail_urls[index] for index in displayed_indices]
    return SetPreview(len(image_names), dict(class_counts), displayed_urls, warnings, fingerprint)


def _check_hold_out_is_possible(readable_count: int, class_counts: Counter[str]) -> None:
    """Raise `DataError` if a training set is too small to supply the `id` set."""
    if readable_count < HOLD_OUT_DIVISOR:
        raise DataError(
            f"A study needs at least {HOLD_OUT_DIVISOR} readable training images, because it holds out a tenth for "
            f"calibration. This set has {readable_count}."
        )
    if class_counts and max(class_counts.values()) == 1:
        raise DataError(
            f"Each of the {len(class_counts):,} classes has one image, so none can be held out for calibration. "
            "If the subdirectories are not classes, put the images in one directory."
        )


def _list_size_warnings(image_count: int, class_counts: Counter[str]) -> list[str]:
    """Return warnings if a training set, or any of its classes, is too small."""
    warnings = []
    min_image_count = 2 * MIN_CALIBRATION_IMAGE_COUNT
    if image_count < min_image_count:
        warnings.append(f"With under {min_image_count} images, audit sets can be ranked but nothing can be flagged.")
    small_classes = [name for name, size in class_counts.items() if size < MIN_CLASS_SIZE]
    if small_classes:
        class_list = ", ".join(small_classes[:MAX_LISTED_CLASS_COUNT])
        warnings.append(f"Classes with fewer than {MIN_CLASS_SIZE} images: {class_list}.")
    return warnings


def _try_encode_thumbnail(source: Source, row: int) -> str | OodscopeError | None:
    """Return the data URL of a thumbnail of the image at `row`, or the error that prevents decoding it."""
    try:
        image = decode_image(source.open(row), THUMBNAIL_SIDE_PIXELS)
        return to_data_url(encode_image(image, THUMBNAIL_SIDE_PIXELS))
    except OodscopeError as error:
        return error
