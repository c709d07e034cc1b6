"""VerdictStore: history, undo, class labels and file format versions."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from oodscope import OodscopeError
from oodscope.review.summary import resolve_class_verdict
from oodscope.review.verdicts import Verdict, VerdictStore

RELEASED_DATABASE_PATH = Path(__file__).parents[2] / "released/written/fits-saved/verdicts.sqlite"


def test_undo_restores_earlier_verdict_and_keeps_later_verdict(tmp_path):
    store = VerdictStore(tmp_path / "v.sqlite")
    store.record(["a"], "id", "'); DROP TABLE decisions; --")
    action = store.record(["a", "b", "c"], "ood")
    store.record(["c"], "unsure")
    store.undo(action)
    assert store.read_latest() == {"a": Verdict("id", "'); DROP TABLE decisions; --"), "c": Verdict("unsure", "")}


def test_record_without_note_keeps_existing_note(tmp_path):
    store = VerdictStore(tmp_path / "v.sqlite")
    store.record(["a", "b"], "ood", "torn")
    store.record(["a", "c"], "id")
    store.record(["b"], "id", "folded")
    assert store.read_latest() == {"a": Verdict("id", "torn"), "b": Verdict("id", "folded"), "c": Verdict("id", "")}


def test_cleared_note_stays_empty_until_undone(tmp_path):
    store = VerdictStore(tmp_path / "v.sqlite")
    store.record(["a"], "ood", "torn", label="cans")
    clearing_action = store.record(["a"], "ood", clears_note=True)
    later_action = store.record(["a"], "ood")
    assert store.read_latest() == {"a": Verdict("ood", "", "cans")}
    store.undo(later_action)
    store.undo(clearing_action)
    assert store.read_latest() == {"a": Verdict("ood", "torn", "cans")}


def test_record_skips_images_whose_verdict_differs_from_known_verdicts(tmp_path):
    store = VerdictStore(tmp_path / "v.sqlite")
    store.record(["seen", "unseen", "noted since"], "ood", "torn")
    known_verdicts = {"seen": Verdict("ood", "torn"), "noted since": Verdict("ood", "")}
    action = store.record(["seen", "unseen", "noted since", "new"], "id", known_verdicts=known_verdicts)
    assert [image for image, latest in store.read_latest().items() if latest.verdict == "id"] == ["seen", "new"]
    assert store.undo(action) == 2


def test_concurrent_writers_lose_no_verdict(tmp_path):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda image: VerdictStore(tmp_path / "v.sqlite").record([str(image)], "ood"), range(40)))
    assert len(VerdictStore(tmp_path / "v.sqlite").read_latest()) == 40


def test_class_label_persists_until_verdict_changes(tmp_path):
    store = VerdictStore(tmp_path / "v.sqlite")
    store.record(["a", "b"], "ood", label="cans")
    store.record(["a"], "ood", "dented")
    action = store.record(["b"], "id")
    assert store.read_latest() == {"a": Verdict("ood", "dented", "cans"), "b": Verdict("id", "")}
    store.undo(action)
    assert store.read_latest()["b"].label == "cans"
    assert store.list_labels() == ["cans"]
    with pytest.raises(OodscopeError, match="can name a class"):
        store.record(["a"], "unsure", label="cans")


def test_resolve_class_verdict_normalizes_spelling_and_maps_training_classes_to_id():
    resolved = [
        resolve_class_verdict(name, ["glass", "Paper cups"], ["cans"]) for name in (" paper  CUPS", "Cans", "tins")
    ]
    assert resolved == [("id", "Paper cups"), ("ood", "cans"), ("ood", "tins")]
    for name in (" ", "a\x1b[0m", "x" * 81):
        with pytest.raises(OodscopeError, match="printable"):
            resolve_class_verdict(name, [], [])


def read_history(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT number, action, image, verdict, note, made, undone FROM decisions").fetchall()


def test_format_1_is_unmodified_by_reads_and_keeps_history_on_migration(tmp_path):
    store = VerdictStore(Path(shutil.copy(RELEASED_DATABASE_PATH, tmp_path)))
    original_verdicts = store.read_latest()
    assert len(original_verdicts) == 4
    assert store.list_labels() == []
    assert store.path.read_bytes() == RELEASED_DATABASE_PATH.read_bytes()
    store.record(["new"], "ood", label="cans")
    assert store.read_latest() == original_verdicts | {"new": Verdict("ood", "", "cans")}
    assert read_history(store.path)[:-1] == read_history(RELEASED_DATABASE_PATH)
    first_action = read_history(RELEASED_DATABASE_PATH)[0][1]
    assert store.undo(first_action) > 0


def test_failed_write_leaves_format_1_unmodified(tmp_path):
    store = VerdictStore(Path(shutil.copy(RELEASED_DATABASE_PATH, tmp_path)))
    with pytest.raises(OodscopeError, match="Nothing was changed"):
        store.record(["new"], "ood", note=["no text"])
    assert store.path.read_bytes() == RELEASED_DATABASE_PATH.read_bytes()


def test_record_rejects_newer_format(tmp_path):
    with closing(sqlite3.connect(tmp_path / "v.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(OodscopeError, match="newer oodscope"):
        VerdictStore(tmp_path / "v.sqlite").record(["abc"], "id")
