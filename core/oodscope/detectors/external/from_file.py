"""A detector that reads precomputed scores from a CSV file."""

import math
import re
import unicodedata
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.data.source import compute_file_digest
from oodscope.data.text import normalize_nfc, read_table, resolve_user_path
from oodscope.detectors.base import Detector, copy_with_label_of
from oodscope.detectors.caching import get_cache_identity
from oodscope.detectors.parameters import NOT_A_PARAMETER
from oodscope.detectors.reference import Reference
from oodscope.runtime.errors import DataError, InvalidInputError
from oodscope.runtime.memoize import Memo, memoize

_COLUMN_ALIASES = {
    "set": ("set", "dataset", "split"),
    "row": ("row",),
    "image": ("image", "path", "file", "filename"),
    "score": ("score", "scores", "oodscore"),
}
_MAX_LISTED_SET_COUNT = 20


@dataclass(frozen=True)
class ScoreTable:
    """The contents of a score file."""

    id_column: str  # the column that identifies an image: "row" or "image"
    scores: dict[tuple[str, str], float]  # by lowercase set name and value of `id_column`
    digest: str


@dataclass(frozen=True)
class ScoreFileDetector(Detector):
    """Scores computed elsewhere and read from a file."""

    reads_train = False

    name: str = field(metadata=NOT_A_PARAMETER)  # type: ignore[misc]
    file: Path = field(metadata=NOT_A_PARAMETER)
    # The path as written in the study file, which may contain {model} and {seed}, and the directory it is relative to.
    path_pattern: str = field(default="", metadata=NOT_A_PARAMETER)
    directory: Path = field(default=Path(), metadata=NOT_A_PARAMETER)
    # Copies of the detector share this memo, so that each file is read once.
    tables_by_path: Memo = field(default_factory=dict, compare=False, repr=False, metadata=NOT_A_PARAMETER)

    @property
    def table(self) -> ScoreTable:
        """The parsed contents of `file`."""
        return memoize(self.tables_by_path, self.file, lambda: _read_score_table(self.file, self.name))

    def validate_file(self) -> None:
        """Raise `DataError` if `file` is missing, malformed or empty."""
        if not self.table.scores:
            raise DataError(f"{self.file} has a header, but no scores under it.")

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Look up the score of each image of `outputs`."""
        table = self.table
        image_ids = outputs.source_rows if table.id_column == "row" else outputs.image_names
        if image_ids is None:
            raise InvalidInputError(f"{self.file} holds scores only for the study's own images.")
        set_key = _normalize_set_name(outputs.name)
        try:
            return np.array([table.scores[set_key, str(image_id)] for image_id in image_ids])
        except KeyError as error:
            _, missing_id = error.args[0]
            raise DataError(f"{self.file} {_describe_missing_score(table, outputs.name, missing_id)}") from error


@get_cache_identity.register(ScoreFileDetector)
def _get_score_file_identity(detector: ScoreFileDetector) -> list[Any]:
    return [detector.name, detector.version, detector.table.digest]


def get_scores_file(detector: Detector) -> Path | None:
    """Return the file from which `detector` reads its scores, or None if it computes them."""
    return detector.file if isinstance(detector, ScoreFileDetector) else None


def get_path_placeholders(detector: Detector) -> set[str]:
    """Return which of "model" and "seed" are placeholders in the score file path of `detector`."""
    if not isinstance(detector, ScoreFileDetector):
        return set()
    return {name for name in ("model", "seed") if f"{{{name}}}" in detector.path_pattern}


def resolve_path_placeholders[DetectorT: Detector](detector: DetectorT, model_name: str, seed: int) -> DetectorT:
    """Return `detector` with `model_name` and `seed` substituted in its score file path, if it has placeholders."""
    if not isinstance(detector, ScoreFileDetector) or not get_path_placeholders(detector):
        return detector
    path = detector.path_pattern.replace("{seed}", str(seed)).replace("{model}", model_name)
    resolved_detector = replace(detector, file=resolve_user_path(path, detector.directory))
    return copy_with_label_of(resolved_detector, detector)


def _read_score_table(path: Path, detector_name: str) -> ScoreTable:
    if not path.is_file():
        raise DataError(f'Detector "{detector_name}": {path} does not exist.')
    digest = compute_file_digest(path)
    table = read_table(path, _COLUMN_ALIASES, required_column="score")
    id_column = "row" if "row" in table.columns else "image"
    if not {"set", id_column} <= table.columns.keys():
        raise DataError(f'{path} needs the columns "set", "score", and "row" or "image".')
    values = _parse_scores(path, table.line_numbers, table.columns["score"])
    scores: dict[tuple[str, str], float] = {}
    rows = zip(table.line_numbers, table.columns["set"], table.columns[id_column], values, strict=True)
    for line_number, set_name, image_id, value in rows:
        key = _normalize_set_name(set_name), _normalize_image_id(image_id, id_column)
        if scores.setdefault(key, value) != value:
            raise DataError(
                f'{path}, line {line_number}: a second score for {id_column} {image_id} of set "{set_name}".'
            )
    return ScoreTable(id_column, scores, digest)


def _normalize_set_name(set_name: str) -> str:
    return normalize_nfc(set_name).lower()


def _normalize_image_id(image_id: str, id_column: str) -> str:
    if id_column == "row":
        # Spreadsheets add zero decimals and thousands separators, as in "1,234.0".
        return re.sub(r"[.,]0{1,2}$|[\s,.']", "", image_id)
    return normalize_nfc(image_id).replace("\\", "/")


def _parse_scores(path: Path, line_numbers: list[int], cells: list[str]) -> list[float]:
    """Parse `cells` with the decimal separator that fits all of them. An ambiguous "1,234" is an error."""
    normalized_cells = [re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-") for cell in cells]
    point_values = [_parse_number(cell, decimal=".", thousands=",") for cell in normalized_cells]
    comma_values = [_parse_number(cell, decimal=",", thousands=".") for cell in normalized_cells]
    values = point_values if point_values.count(None) <= comma_values.count(None) else comma_values
    fits_both_separators = None not in point_values + comma_values
    for line_number, cell, value, comma_value in zip(line_numbers, cells, values, comma_values, strict=True):
        is_ambiguous = fits_both_separators and "," in cell and value != comma_value
        if value is None or not math.isfinite(value) or is_ambiguous:
            raise DataError(
                f'{path}, line {line_number}: the score "{cell}" is not one plain, finite number. '
                "Write it like 1234.5, with no thousands separator."
            )
    return [value or 0.0 for value in values]


def _parse_number(text: str, decimal: str, thousands: str) -> float | None:
    """Parse `text` with the separators `decimal` and `thousands`, or return None if it does not fit them."""
    integer_pattern = rf"(\d*|[1-9]\d{{0,2}}(\{thousands}\d{{3}})+)"
    if not re.fullmatch(rf"[-+]?(?=\{decimal}?\d){integer_pattern}(\{decimal}\d*)?([eE][-+]?\d+)?", text):
        return None
    return float(text.replace(thousands, "").replace(decimal, "."))


def _describe_missing_score(table: ScoreTable, set_name: str, missing_id: str) -> str:
    """Return the rest of a sentence that starts with the file's path, for a score that `table` lacks."""
    ids_by_set: dict[str, set[str]] = {}
    for table_set, image_id in table.scores:
        ids_by_set.setdefault(table_set, set()).add(image_id)
    set_key = _normalize_set_name(set_name)
    present_ids = ids_by_set.get(set_key, set())
    # A name is a possible misspelling of `set_name` if its rows include `missing_id` and none of `present_ids`.
    candidate_sets = [name for name, ids in ids_by_set.items() if missing_id in ids and ids.isdisjoint(present_ids)]
    close_matches = get_close_matches(set_key, candidate_sets, n=1)
    suggestion = f' Is "{close_matches[0]}" a misspelling of it?' if close_matches else ""
    if not present_ids:
        listed_sets = ", ".join(f'"{name}"' for name in list(ids_by_set)[:_MAX_LISTED_SET_COUNT])
        return f'has no set "{set_name}", only {listed_sets}.{suggestion} Name the sets as the study does.'
    remedy = suggestion or " It needs one for every image of every set but train and tune; rows count from 0."
    return f'has no score for {table.id_column} {missing_id} of set "{set_name}".{remedy}'
