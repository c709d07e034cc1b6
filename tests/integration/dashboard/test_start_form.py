"""The start page and the editing of a study's sets, without a browser."""

import numpy as np
import pytest

from oodscope import create_study, open_study
from oodscope_dashboard import app
from oodscope_dashboard.server.study_manager import StudyManager
from support.factories import replace_in_study, write_outputs_study, write_shapes
from support.headless_dashboard import HeadlessSession
from support.headless_pages import click_button, find_button, get_button_labels, get_html_text, set_widget, wait_for_job


@pytest.fixture
def study_manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = StudyManager(tmp_path / "cache")
    yield manager
    manager.close_study()


@pytest.fixture
def session(study_manager):
    return HeadlessSession(study_manager=study_manager).open_url("overview")


def enter_train_directory(session, text):
    return set_widget(session, "text_input", "train-directory", text)


def test_start_page_describes_the_product_and_gives_guests_no_form(session, study_manager):
    guest_session = HeadlessSession(study_manager=study_manager, is_owner=False).open_url("overview")
    for start_session in (session, guest_session):
        assert "oodscope finds out-of-distribution (OOD) images" in get_html_text(start_session)
    assert "Only the owner" in get_html_text(guest_session)
    assert len(guest_session.app_test.text_input) == len(guest_session.app_test.button) == 0


def test_preview_follows_changes_to_the_directory(session, tmp_path):
    assert "trian does not exist" in enter_train_directory(session, "trian").get_notices("error")[0]
    assert find_button(session, "Start").disabled

    write_shapes(tmp_path / "train", {"round": 0, "square": 1}, 6, 0)
    (tmp_path / "train/round/broken.png").touch()
    text = get_html_text(enter_train_directory(session, '"train"'))
    for expected in ("13 images: round (7), square (6).", "round/broken.png is empty", "nothing can be flagged"):
        assert expected in text

    (tmp_path / "train/round/broken.png").unlink()
    text = get_html_text(click_button(session, "Scan again"))
    assert "12 images: round (6), square (6)." in text
    assert "broken.png" not in text


@pytest.mark.parametrize(
    ("class_count", "class_size", "expected"),
    [(2, 3, "at least 10 readable training images"), (12, 1, "Each of the 12 classes has one image")],
)
def test_training_set_without_a_possible_hold_out_is_rejected(session, tmp_path, class_count, class_size, expected):
    write_shapes(tmp_path / "train", {f"class-{index}": index % 5 for index in range(class_count)}, class_size, 0)
    assert expected in enter_train_directory(session, "train").get_notices("error")[0]
    assert find_button(session, "Start").disabled


def test_invalid_study_name_is_reported_above_the_previews(session, tmp_path):
    write_shapes(tmp_path / "train", {"round": 0}, 10, 0)
    enter_train_directory(session, "train")
    set_widget(session, "text_input", "name", "../outside")
    text = get_html_text(click_button(session, "Start"))
    assert text.index("../outside&quot; is invalid") < text.index("10 images: round")
    assert [*tmp_path.glob("*.toml"), *tmp_path.parent.glob("*.toml")] == []


def test_study_opens_on_training_set_check_after_last_audit_set_is_removed(study_manager, tmp_path):
    study = replace_in_study(write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]'), 'ood.far = "far.npz"', "")
    study_manager.open_study(study)
    wait_for_job(study_manager)
    session = HeadlessSession(study_manager=study_manager).open_url("data")
    assert "incoming: 130 images" in get_html_text(session)
    click_button(session, "Remove this set")
    wait_for_job(study_manager)

    assert (tmp_path / "incoming.npz").exists()
    assert app.build_menu(study_manager.get_results())[0].TITLE == "Data"
    session = HeadlessSession(study_manager=study_manager).open_url("data")
    assert f"mong {len(open_study(study).sets['train'])} images" in get_html_text(session)
    assert "Add one on the Data page" in session.open_url("review").get_notices("error")[0]


def test_owner_can_remove_audit_set_that_was_moved(study_manager, tmp_path):
    study = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]')
    replace_in_study(study, 'ood.far = "far.npz"', "")
    (tmp_path / "incoming.npz").rename(tmp_path / "moved.npz")
    study_manager.open_study(study)
    wait_for_job(study_manager)
    session = HeadlessSession(study_manager=study_manager).open_url("data")
    assert sum("incoming.npz" in warning for warning in session.get_notices("warning")) == 1
    click_button(session, "Remove this set")
    wait_for_job(study_manager)
    assert "incoming" not in study.read_text()
    assert "incoming" not in get_html_text(session.rerun())


def test_study_without_a_file_cannot_be_edited_or_replaced(tmp_path):
    features = np.random.default_rng(0).normal(size=(3, 60, 8))
    results = create_study(features[0], features[1], features[2], detectors=["knn-distance"], directory=tmp_path)
    session = HeadlessSession(results).open_url("data")
    assert session.get_notices("error") == []
    assert "create_study" in session.get_notices("info")[0]
    assert get_button_labels(session) == []


def test_guest_can_neither_edit_nor_replace_the_study(outputs_study):
    results = open_study(outputs_study)
    owner_buttons = get_button_labels(HeadlessSession(results).open_url("data"))
    assert {"Start another study", "Browse", "Remove this set"} <= set(owner_buttons)
    for path in ("data", "start"):
        assert get_button_labels(HeadlessSession(results, is_owner=False).open_url(path)) == []
