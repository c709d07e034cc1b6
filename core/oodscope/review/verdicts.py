"""Reviewers' verdicts on images, stored as an append-only SQLite log in which the latest decision applies."""

import json
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from oodscope.runtime.errors import InvalidInputError, StorageError

VERDICT_VALUES = ("ood", "id", "unsure")
VERDICT_TITLES = {"ood": "OOD", "id": "ID", "unsure": "unsure"}
LOCK_TIMEOUT_SECONDS = 30
# The statements at index N migrate a database from format version N to N + 1.
_MIGRATIONS = (
    [
        """CREATE TABLE decisions (
            number INTEGER PRIMARY KEY,
            action TEXT NOT NULL,
            image TEXT NOT NULL,
            verdict TEXT NOT NULL CHECK (verdict IN ('ood', 'id', 'unsure')),
            note TEXT NOT NULL,
            made TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
            undone INTEGER NOT NULL DEFAULT 0
        )"""
    ],
    [
        "ALTER TABLE decisions ADD COLUMN label TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX by_image ON decisions (image)",
        "CREATE INDEX by_action ON decisions (action)",
    ],
    ["ALTER TABLE decisions ADD COLUMN clears_note INTEGER NOT NULL DEFAULT 0"],
)
FORMAT_VERSION = len(_MIGRATIONS)
FIRST_VERSION_WITH_LABELS = 2
FIRST_VERSION_WITH_NOTE_CLEARING = 3


@dataclass(frozen=True, slots=True)
class Verdict:
    """A reviewer's decision on one image.

    Attributes:
        verdict: "ood", "id" or "unsure".
        note: Free text, or "".
        label: The training class or novel class that the reviewer named, or "".
    """

    verdict: str
    note: str
    label: str = ""

    @property
    def title(self) -> str:
        """The display text, such as "OOD: metal"."""
        return ": ".join(filter(None, (VERDICT_TITLES.get(self.verdict), self.label)))


class VerdictStore:
    """The verdicts in the SQLite database at `path`, keyed by image identity, which is a hash of the content."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_latest(self, images: Sequence[str] | None = None) -> dict[str, Verdict]:
        """Return the current verdicts.

        Args:
            images: The identities to read (default: all).

        Returns:
            The verdict of each reviewed image by identity, in the order of the images' first decisions.

        Raises:
            StorageError: If the database is unreadable or has a newer format.
        """
        if not self.path.exists():
            return {}
        with self._open_transaction(is_write=False) as database:
            return _query_latest(database, images) if _get_format_version(database) else {}

    def list_labels(self) -> list[str]:
        """Return the sorted class names of all decisions that were not undone."""
        if not self.path.exists():
            return []
        with self._open_transaction(is_write=False) as database:
            if _get_format_version(database) < FIRST_VERSION_WITH_LABELS:
                return []
            query = "SELECT DISTINCT label FROM decisions WHERE label != '' AND NOT undone ORDER BY label"
            return [label for (label,) in database.execute(query)]

    def record(
        self,
        images: Iterable[str],
        verdict: str,
        note: str = "",
        known_verdicts: Mapping[str, Verdict] | None = None,
        label: str = "",
        clears_note: bool = False,
    ) -> str:
        """Store one verdict for several images, as one action.

        Args:
            images: The identities of the images.
            verdict: "ood", "id" or "unsure".
            note: Free text. By default, each image keeps its note.
            known_verdicts: The verdicts that the reviewer saw, by identity (default: no conflict check). If an image's
                stored verdict has changed since, the image is skipped unless that verdict agrees with this one. Both
                are then stored, so that undoing either action preserves the other.
            label: A class name. By default, each image keeps its class unless its verdict changes.
            clears_note: Whether an empty `note` removes each image's note.

        Returns:
            The ID of the action, for `undo`.

        Raises:
            InvalidInputError: If `verdict` is invalid, or is "unsure" with a `label`.
            StorageError: If the database cannot be written or has a newer format.
        """
        if verdict not in VERDICT_VALUES:
            raise InvalidInputError(f'A verdict is one of {", ".join(VERDICT_VALUES)}, not "{verdict}".')
        if label and verdict == "unsure":
            raise InvalidInputError('Only a verdict of "ood" or "id" can name a class.')
        action = uuid.uuid4().hex
        identities = list(dict.fromkeys(images))
        requested = Verdict(verdict, note, label)
        rows = []
        with self._open_transaction(is_write=True) as database:
            stored_verdicts = _query_latest(database, identities)
            for identity in identities:
                previous = stored_verdicts.get(identity)
                merged = _merge_verdicts(previous, requested, clears_note)
                if previous is None or known_verdicts is None or previous == known_verdicts.get(identity):
                    rows.append((action, identity, verdict, merged.note, merged.label, clears_note))
                elif merged == previous:
                    # The unseen note and label are not copied, so that undoing their action removes them.
                    rows.append((action, identity, verdict, note, label, False))
            statement = "INSERT INTO decisions (action, image, verdict, note, label, clears_note)"
            database.executemany(f"{statement} VALUES (?, ?, ?, ?, ?, ?)", rows)
        return action

    def get_action_images(self, action: str) -> list[str]:
        """Return the identities of the images for which `action` stored a decision."""
        with self._open_transaction(is_write=False) as database:
            rows = database.execute("SELECT image FROM decisions WHERE action = ?", (action,))
            return [identity for (identity,) in rows]

    def undo(self, action: str) -> int:
        """Revert `action`, which restores the previous verdicts of its images, and return the number of images."""
        with self._open_transaction(is_write=True) as database:
            return database.execute("UPDATE decisions SET undone = 1 WHERE action = ?", (action,)).rowcount

    @contextmanager
    def _open_transaction(self, is_write: bool) -> Iterator[sqlite3.Connection]:
        """Yield a connection inside a transaction. Only a write transaction migrates an older database."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)) as database, database:
                database.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
                version = _get_format_version(database)
                if version > FORMAT_VERSION:
                    raise StorageError(f"{self.path} was written by a newer oodscope. Upgrade to open it.")
                if is_write and version < FORMAT_VERSION:
                    _migrate_database(database, version)
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"Cannot use the verdicts in {self.path}: {error}. Nothing was changed.") from error


def _merge_verdicts(previous: Verdict | None, requested: Verdict, clears_note: bool) -> Verdict:
    """Fill the empty fields of `requested` from `previous`.

    The note is inherited unless `clears_note` is set, and the label only if both have the same verdict.
    """
    if previous is None:
        return requested
    inherited_label = previous.label if previous.verdict == requested.verdict else ""
    inherited_note = "" if clears_note else previous.note
    return Verdict(requested.verdict, requested.note or inherited_note, requested.label or inherited_label)


def _get_format_version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _migrate_database(database: sqlite3.Connection, current_version: int) -> None:
    for migration in _MIGRATIONS[current_version:]:
        for statement in migration:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _query_latest(database: sqlite3.Connection, identities: Sequence[str] | None) -> dict[str, Verdict]:
    """Replay the decisions on `identities` (None: all images), and return the resulting verdict of each."""
    version = _get_format_version(database)
    label_column = "label" if version >= FIRST_VERSION_WITH_LABELS else "''"
    clears_note_column = "clears_note" if version >= FIRST_VERSION_WITH_NOTE_CLEARING else "0"
    query = f"SELECT image, {clears_note_column}, verdict, note, {label_column} FROM decisions WHERE NOT undone"
    parameters = []
    if identities is not None:
        query += " AND image IN (SELECT value FROM json_each(?))"
        parameters.append(json.dumps(list(identities)))
    # Most rows have one of a few values, and constructing a Verdict costs more than reading its row.
    interned_verdicts: dict[tuple[str, ...], Verdict] = {}
    verdicts: dict[str, Verdict] = {}
    for row in database.execute(f"{query} ORDER BY number", parameters):
        identity, clears_note = row[:2]
        values = row[2:]
        decision = interned_verdicts.get(values)
        if decision is None:
            decision = interned_verdicts[values] = Verdict(*values)
        verdicts[identity] = _merge_verdicts(verdicts.get(identity), decision, clears_note)
    return verdicts
