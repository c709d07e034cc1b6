"""The schema of one set's entry in a study file."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Role = Literal["train", "id", "ood", "audit"]


class SetSpec(BaseModel):
    """A set's path, and the options that select and label its images. Field names are TOML keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    path: str = Field(min_length=1)
    limit: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0)
    keep: tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    keep_masks: bool = False
    allow_shared_classes: bool = False
    labels: str | None = None
    root: str | None = None
    bands: tuple[int, ...] | None = None

    @field_validator("bands")
    @classmethod
    def _validate_bands(cls, bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if bands and (len(bands) not in (1, 3) or min(bands) < 1):
            raise ValueError("give one band, or three for red, green and blue, counted from 1, as in [4, 3, 2]")
        return bands
