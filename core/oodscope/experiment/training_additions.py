"""Reviewed images added to `train` or `id`. The study stores copies, because an audit set may be deleted."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from oodscope.cache.files import open_atomic
from oodscope.data.readers.joined import ConcatenatedSource
from oodscope.data.source import FileSource, Source, SourceContents
from oodscope.runtime.errors import StorageError

FORMAT_VERSION = 2
AdditionRole = Literal["train", "id"]


class AddedImage(BaseModel):
    """One entry of `added.json`. The field names are stored keys.

    Attributes:
        file: The file name of the copy, which is in the same directory as `added.json`.
        name: The image's name in its new set.
        label: The image's class.
        role: "id" marks a calibration image, on which no model is fitted. Format 1 has training images only.
    """

    file: str = Field(pattern=r"^[0-9a-f]{32}(\.\w+)?$")
    name: str
    label: str
    role: AdditionRole = "train"


class TrainingAdditions(BaseModel):
    """The contents of `added.json`. The field names are stored keys.

    Attributes:
        format: The file's format version.
        images: The added images, by the content hash under which their verdicts are stored.
        before: A summary of the study just before the latest refit, for comparison with the results after it.
    """

    format: int = FORMAT_VERSION
    images: dict[str, AddedImage] = {}
    before: dict[str, Any] = {}

    @staticmethod
    def get_record_path(saved_directory: Path) -> Path:
        """Return the path of `added.json` in `saved_directory`."""
        return saved_directory / "added" / "added.json"

    @classmethod
    def read(cls, saved_directory: Path) -> TrainingAdditions:
        """Read the additions in `saved_directory`. They are empty if the study has had no refit."""
        path = cls.get_record_path(saved_directory)
        try:
            additions = cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except (OSError, ValidationError) as error:
            raise StorageError(f"{path} is corrupt. Restore it, or delete its directory to undo the refit.") from error
        if additions.format > FORMAT_VERSION:
            raise StorageError(f"{path} was written by a newer oodscope. Upgrade to open it.")
        return additions

    def write(self, saved_directory: Path) -> None:
        """Replace `added.json` in `saved_directory` atomically."""
        with open_atomic(self.get_record_path(saved_directory), durable=True) as file:
            file.write(self.model_dump_json(indent=1).encode())

    def extend_source(self, source: Source, saved_directory: Path, *roles: str) -> Source:
        """Return `source` followed by the images whose role is in `roles`."""
        images = [image for image in self.images.values() if image.role in roles]
        if not images:
            return source
        files = [self.get_record_path(saved_directory).with_name(image.file) for image in images]
        contents = SourceContents([image.name for image in images], [image.label for image in images], [])
        return ConcatenatedSource(source, FileSource(files, contents, source.store))
