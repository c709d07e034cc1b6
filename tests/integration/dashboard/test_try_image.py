"""The Try an image page, without a browser."""

import pytest

from oodscope import open_study
from support.headless_dashboard import HeadlessSession, build_finished_manager
from support.headless_pages import click_button, get_html_text, get_tile_locations, get_traces, set_widget

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study_manager(trained_study):
    return build_finished_manager(open_study(trained_study))


def open_try_image(study_manager):
    return HeadlessSession(study_manager=study_manager).open_url("try-image")


def upload_file(session, content):
    return set_widget(session, "file_uploader", "upload", ("image.png", content, "image/png"))


def get_percentile(session, label):
    trace = get_traces(session, "percentiles")[0]
    return trace["x"][trace["y"].index(label)]


@pytest.mark.parametrize(("content", "reason"), [(b"", "it is empty"), (b"not an image", "That file cannot be used")])
def test_unreadable_upload_is_rejected(study_manager, content, reason):
    session = upload_file(open_try_image(study_manager), content)
    assert reason in session.get_notices("error")[0]
    assert "percentiles" not in session.component_data


def test_upload_is_scored_in_memory_and_only_in_its_session(study_manager, trained_study):
    session = open_try_image(study_manager)
    paths_before_upload = set(trained_study.parent.rglob("*"))
    upload_file(session, (trained_study.parent / "train/=1+1/2-007.png").read_bytes())
    assert get_tile_locations(session, "training-neighbors")[0] == ("train", 87)
    assert get_percentile(session, "knn-combined") < 90
    assert get_percentile(set_widget(session, "slider", "noise", 100), "knn-combined") > 95
    assert get_percentile(click_button(session, "Reset the sliders"), "knn-combined") < 90

    assert "An ID image." in get_html_text(open_try_image(study_manager))
    assert set(trained_study.parent.rglob("*")) == paths_before_upload
