"""Pydantic models of the TOML tables in a study file, and the messages for their validation errors."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError, field_validator

from oodscope.data import SetSpec
from oodscope.models.spec import Augmentation, ModelSpec
from oodscope.runtime.errors import format_suggestion

FORMAT_VERSION = 1

# `name = "some/path"` is shorthand for `name = { path = "some/path" }`.
_PATH_SHORTHAND = BeforeValidator(lambda entry: {"path": entry} if isinstance(entry, str) else entry)
_SetEntry = Annotated[SetSpec, _PATH_SHORTHAND]


class OodSetSpec(SetSpec):
    """An entry of [data.ood], which may name a group such as near-OOD or far-OOD."""

    group: str | None = Field(default=None, min_length=1)


class TuneTable(BaseModel):
    """The [data.tune] table: the sets on which detector parameters are tuned."""

    model_config = ConfigDict(extra="forbid")

    id: _SetEntry
    ood: _SetEntry


class DataTable(BaseModel):
    """The [data] table: the study's sets, by role."""

    model_config = ConfigDict(extra="forbid")

    train: _SetEntry | None = None
    id: _SetEntry | None = None
    ood: dict[str, Annotated[OodSetSpec, _PATH_SHORTHAND]] = {}
    shifted: dict[str, _SetEntry] = {}
    tune: TuneTable | None = None
    audit: dict[str, _SetEntry] = {}
    pixel_range: tuple[FiniteFloat, FiniteFloat] | None = None

    @field_validator("pixel_range")
    @classmethod
    def _validate_pixel_range(cls, pixel_range: tuple[float, float]) -> tuple[float, float]:
        black_level, white_level = pixel_range
        if black_level >= white_level:
            raise ValueError(
                "give the black level and then a higher white level, as in [0, 4095]; "
                f"got [{black_level:g}, {white_level:g}]"
            )
        return pixel_range


class DetectorsTable(BaseModel):
    """The [detectors] table: a preset, a list of detectors, or both."""

    model_config = ConfigDict(extra="forbid")

    preset: Literal["openood"] | None = None
    use: list[str | dict[str, Any]] | None = Field(default=None, min_length=1)


class StudyFile(BaseModel):
    """The top level of a study file."""

    model_config = ConfigDict(extra="forbid")

    format: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    search: Literal["auto", "exact"] = "auto"
    data: DataTable
    models: dict[str, ModelSpec] = {}
    detectors: DetectorsTable = DetectorsTable()


def format_validation_error(error: ValidationError) -> str:
    """Return a message that names the key of the first problem in `error`, preferring an unknown key."""
    # A misspelt key is also reported as a missing key, but the misspelling is the cause.
    problem: Mapping[str, Any] = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
    key_path = [str(part) for part in problem["loc"]]
    dotted_key = ".".join(key_path)
    if problem["type"] == "extra_forbidden":
        valid_keys = _get_parent_model(key_path).model_fields
        return f'unknown key "{dotted_key}". {format_suggestion(key_path[-1], valid_keys)}'
    if problem["type"] == "missing":
        return f'"{dotted_key}" is missing.'
    if problem["type"] == "value_error":
        return f"[{dotted_key}]: {problem['ctx']['error']}."
    if key_path == ["format"]:
        return "it was written for a newer oodscope. Upgrade to open it."
    if problem["type"] in ("dict_type", "model_type"):
        return f'"{dotted_key}" must be a TOML table of keys and values, such as a [{dotted_key}] section.'
    requirement = problem["msg"].replace("Input", "it")
    return f'"{dotted_key}" is {problem["input"]!r}, but {requirement}.'


def _get_parent_model(key_path: list[str]) -> type[BaseModel]:
    """Return the model of the table that contains the last key of `key_path`."""
    match key_path[:-1]:
        case ["data"]:
            return DataTable
        case ["data", "tune"]:
            return TuneTable
        case ["data", "ood", _]:
            return OodSetSpec
        case ["data", _] | ["data", _, _]:
            return SetSpec
        case ["models", _]:
            return ModelSpec
        case ["models", _, _]:
            return Augmentation
        case ["detectors"]:
            return DetectorsTable
        case _:
            return StudyFile
