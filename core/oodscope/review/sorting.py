"""Export of reviewed images into one directory for each verdict and class."""

import io
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pandas as pd

from oodscope.cache.files import create_directory_atomically, translate_write_errors
from oodscope.data import ImageSet, OutputsFile
from oodscope.display.formats import format_count, to_csv
from oodscope.experiment import Workspace
from oodscope.review.sort_paths import (
    assign_directories,
    generate_names,
    make_path_key,
    reserve_path,
    sanitize_file_name,
)
from oodscope.review.verdicts import Verdict
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.progress import track_progress

logger = logging.getLogger(__name__)

MANIFEST_FILE_NAME = "sorted.csv"
UNMATCHED_FILE_NAME = "unmatched.csv"
MANIFEST_COLUMNS = ["set", "image", "verdict", "class", "note", "source", "copy"]


@dataclass(frozen=True)
class ReviewedImage:
    """The image at `index` of `image_set`, and its `verdict`."""

    image_set: ImageSet
    index: int
    verdict: Verdict

    @property
    def name(self) -> str:
        """The image's name in its set."""
        return str(self.image_set.image_names[self.index])

    @property
    def identity(self) -> str:
        """The content hash that keys the image's verdict."""
        return str(self.image_set.identities[self.index])

    @property
    def source_row(self) -> int:
        """The image's row in the set's source."""
        return int(self.image_set.source_rows[self.index])

    @property
    def has_image(self) -> bool:
        """Whether pixels are available, which a row of precomputed outputs may lack."""
        source = self.image_set.source
        return not isinstance(source, OutputsFile) or source.find_image_file(self.source_row) is not None

    def read_content(self) -> tuple[bytes, str]:
        """Return the original file's bytes and suffix, or a PNG encoding for an image that is stored in an array."""
        original_bytes = self.image_set.source.read_original_bytes(self.source_row)
        if original_bytes is not None:
            suffix = PurePosixPath(self.name).suffix
            is_valid_suffix = re.fullmatch(r"\.\w{1,8}", suffix)
            return original_bytes, suffix if is_valid_suffix else ""
        buffer = io.BytesIO()
        self.image_set.load_image(self.index).save(buffer, "png")
        return buffer.getvalue(), ".png"


def iter_reviewed_images(workspace: Workspace, verdicts: Mapping[str, Verdict]) -> Iterator[ReviewedImage]:
    """Yield each image of the audit sets that has one of the `verdicts`."""
    for set_name in workspace.list_pool_names("audit"):
        image_set = workspace.sets[set_name]
        for index, identity in enumerate(image_set.identities.tolist()):
            if identity in verdicts:
                yield ReviewedImage(image_set, index, verdicts[identity])


def find_sortable_images(workspace: Workspace, verdicts: Mapping[str, Verdict]) -> list[ReviewedImage]:
    """Return the reviewed audit images, then the stored copies of added images that are no longer in an audit set."""
    images = list(iter_reviewed_images(workspace, verdicts))
    missing_identities = (workspace.additions.images.keys() & verdicts.keys()) - {image.identity for image in images}
    for image_set in workspace.input_sets.values():
        if not image_set.source.added_count:
            continue
        for index, identity in enumerate(image_set.identities.tolist()):
            if identity in missing_identities:
                missing_identities.remove(identity)
                images.append(ReviewedImage(image_set, index, verdicts[identity]))
    return images


def sort_reviewed_images(workspace: Workspace, verdicts: Mapping[str, Verdict], output_directory: Path) -> pd.DataFrame:
    """Copy the reviewed images into `output_directory`, which is created atomically, and return the manifest."""
    output_directory = output_directory.expanduser().resolve()
    images = find_sortable_images(workspace, verdicts)
    unmatched = _tabulate_unmatched_verdicts(verdicts, images)
    warning = (
        f"No audit image matches {format_count(len(unmatched), 'verdict')}: the files were moved, edited or deleted, "
        "or belong to no set under [data.audit]."
    )
    if not images:
        cause = warning if verdicts else "No audit image has a verdict yet."
        raise InvalidInputError(f"There is nothing to sort. {cause}")
    subdirectories = assign_directories(workspace, [image.verdict for image in images])
    used_paths = {make_path_key(path) for path in subdirectories.values()}
    with translate_write_errors(output_directory):
        _check_output_directory(workspace, output_directory)
    with create_directory_atomically(output_directory) as staging_directory:
        rows = []
        for image in track_progress(images, "Copying", "images"):
            verdict = image.verdict
            copy_path = ""
            if image.has_image:
                relative_path = _copy_image(image, staging_directory, subdirectories[verdict], used_paths)
                copy_path = _format_path(output_directory / relative_path)
            source = image.image_set.source
            source_path = _format_path(source.get_path(image.source_row)) if source.files else ""
            set_name = image.image_set.name
            rows.append((set_name, image.name, verdict.verdict, verdict.label, verdict.note, source_path, copy_path))
        manifest = pd.DataFrame(rows, columns=MANIFEST_COLUMNS)
        (staging_directory / MANIFEST_FILE_NAME).write_text(to_csv(manifest), "utf-8")
        if len(unmatched):
            (staging_directory / UNMATCHED_FILE_NAME).write_text(to_csv(unmatched), "utf-8")
    if len(unmatched):
        logger.warning(warning)
    return manifest


def find_unused_directory(preferred_path: Path) -> Path:
    """Return `preferred_path` or, if it exists, the first numbered variant that does not."""
    candidates = (preferred_path.with_name(name) for name in generate_names(preferred_path.name))
    return next(path for path in candidates if not path.exists())


def describe_sort_result(manifest: pd.DataFrame, output_directory: Path) -> str:
    """Return sentences that summarise the `manifest` of the images that were sorted into `output_directory`."""
    output_directory = output_directory.expanduser().resolve()
    copied_count = int((manifest["copy"] != "").sum())
    message = f"Copied {format_count(copied_count, 'image')} to {_format_path(output_directory)}."
    message += f" {MANIFEST_FILE_NAME} there lists them"
    if copied_count < len(manifest):
        message += f", with {len(manifest) - copied_count:,} that have no image file"
    message += "."
    if (output_directory / UNMATCHED_FILE_NAME).exists():
        message += f" {UNMATCHED_FILE_NAME} lists the verdicts that were left out"
        message += " because their files are in no audit set."
    return message


def _tabulate_unmatched_verdicts(verdicts: Mapping[str, Verdict], images: Sequence[ReviewedImage]) -> pd.DataFrame:
    matched_identities = {image.identity for image in images}
    rows = [
        (identity, verdict.verdict, verdict.label, verdict.note)
        for identity, verdict in verdicts.items()
        if identity not in matched_identities
    ]
    return pd.DataFrame(rows, columns=["hash", "verdict", "class", "note"])


def _format_path(path: Path) -> str:
    """Return the absolute path, with symbolic links unresolved and bytes that are invalid in UTF-8 escaped."""
    absolute_path = os.path.abspath(path)  # noqa: PTH100
    return os.fsencode(absolute_path).decode(errors="backslashreplace")


def _check_output_directory(workspace: Workspace, directory: Path) -> None:
    """Raise `InvalidInputError` if `directory` is a file, is not empty, or is inside one of the study's sets."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InvalidInputError(f"{directory} already exists, and was not modified. Choose a new directory.")
    for set_name, set_directory in workspace.iter_set_directories():
        if directory.is_relative_to(set_directory.resolve()):
            raise InvalidInputError(
                f'{directory} is inside the set "{set_name}", so the copies would become part of it. '
                "Choose another directory."
            )


def _copy_image(image: ReviewedImage, root: Path, subdirectory: Path, used_paths: set[str]) -> Path:
    """Write `image` to an unused path in `root / subdirectory`, and return that path relative to `root`."""
    content, suffix = image.read_content()
    stem = sanitize_file_name(PurePosixPath(image.name).name.removesuffix(suffix))
    relative_path = reserve_path(subdirectory, stem, suffix, used_paths)
    (root / subdirectory).mkdir(parents=True, exist_ok=True)
    with (root / relative_path).open("xb") as file:
        file.write(content)
    return relative_path
