"""Two owners record verdicts for one image, and neither has read the other's verdict."""

import pytest

from oodscope.review.verdicts import Verdict, VerdictStore


@pytest.fixture
def store(tmp_path):
    return VerdictStore(tmp_path / "verdicts.sqlite")


@pytest.mark.parametrize("undo_order", [(0, 1), (1, 0)])
def test_equal_verdict_remains_until_both_actions_are_undone(store, undo_order):
    actions = [store.record(["image"], "ood", known_verdicts={}) for _ in range(2)]
    store.undo(actions[undo_order[0]])
    assert store.read_latest() == {"image": Verdict("ood", "")}
    store.undo(actions[undo_order[1]])
    assert store.read_latest() == {}


def test_unseen_note_and_label_remain_until_their_action_is_undone(store):
    first_action = store.record(["image"], "ood", "torn", known_verdicts={}, label="cat")
    store.record(["image"], "ood", known_verdicts={})
    assert store.read_latest() == {"image": Verdict("ood", "torn", "cat")}
    store.undo(first_action)
    assert store.read_latest() == {"image": Verdict("ood", "")}


@pytest.mark.parametrize("conflict", [{"verdict": "id"}, {"note": "folded"}, {"label": "dog"}])
def test_conflicting_decision_is_reported_as_not_saved(store, conflict):
    store.record(["decided"], "ood", "torn", label="cat")
    action = store.record(["decided", "undecided"], **{"verdict": "ood"} | conflict, known_verdicts={})
    assert store.get_action_images(action) == ["undecided"]
    assert store.read_latest()["decided"] == Verdict("ood", "torn", "cat")
