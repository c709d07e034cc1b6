"""Reloading and editing the study that owners and guests share, without a browser."""

import time
import tomllib
from contextlib import contextmanager

import pytest
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from oodscope_dashboard.server.study_manager import StudyManager
from support.factories import replace_in_study, write_outputs_study, write_shapes
from support.headless_dashboard import HeadlessSession
from support.headless_pages import JOB_TIMEOUT_SECONDS, click_button, get_button_labels, get_html_text, wait_for_job
from support.servers import send_get_request, serve_dashboard

pytestmark = pytest.mark.slow

LONG_TRAINING_SETTING = "epochs = 100000"


def wait_until_training(job):
    deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
    while not any("Training small" in bar.label for bar in list(job.progress.bars)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get_captions(session):
    return " ".join(caption.value for caption in session.app_test.caption)


@contextmanager
def open_websocket(server, token):
    cookie = send_get_request(server, f"/?token={token}").headers["set-cookie"].partition(";")[0]
    url = f"ws://127.0.0.1:{server.port}/_stcore/stream"
    with connect(url, additional_headers={"Cookie": cookie}, max_size=None, proxy=None) as connection:
        yield connection


def run_page(connection, message):
    """Send the rerun `message`, and return the IDs of the page's text inputs and buttons, by label."""
    connection.send(message.SerializeToString())
    widget_ids = {}
    while True:
        reply = ForwardMsg.FromString(connection.recv(JOB_TIMEOUT_SECONDS, decode=False))
        if reply.HasField("script_finished") and reply.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:
            return widget_ids
        for widget in (reply.delta.new_element.text_input, reply.delta.new_element.button):
            widget_ids[widget.label] = widget.id


@pytest.fixture
def study_manager(image_study):
    manager = StudyManager(image_study.with_name("cache"))
    manager.open_study(image_study)
    wait_for_job(manager)
    yield manager
    manager.close_study()


def test_pages_keep_previous_snapshot_until_owner_reload_succeeds(study_manager, image_study):
    write_shapes(image_study.with_name("incoming"), {"new": 5}, 2, 9)
    replace_in_study(image_study, "epochs = 12", LONG_TRAINING_SETTING)
    owner_session = HeadlessSession(study_manager=study_manager).open_url("audit")
    guest_session = HeadlessSession(study_manager=study_manager, is_owner=False).open_url("audit")
    for session in (owner_session, guest_session):
        assert 'Set "incoming" has changed' in session.get_notices("warning")[0]
    assert "Reload the study" not in get_button_labels(guest_session)

    click_button(owner_session, "Reload the study")
    wait_until_training(study_manager.background_job)
    assert "Training small" in get_html_text(owner_session.rerun())
    guest_session.open_url("try-image")  # This page builds a network while another is being trained.
    assert "percentiles" in guest_session.component_data
    assert "Cancel" not in get_button_labels(guest_session)
    click_button(owner_session, "Cancel")
    wait_for_job(study_manager)
    assert "The computation was cancelled" in get_html_text(owner_session.rerun())

    replace_in_study(image_study, LONG_TRAINING_SETTING, "epoch = 12")
    click_button(owner_session, "Reload the study")
    wait_for_job(study_manager)
    assert 'Did you mean "epochs"' in owner_session.rerun().get_notices("warning")[0]
    assert "of 33 images are flagged" in get_captions(owner_session)

    replace_in_study(image_study, "epoch = 12", "epochs = 12")
    click_button(owner_session, "Reload the study")
    wait_for_job(study_manager)
    assert "of 35 images are flagged" in get_captions(owner_session.rerun())
    assert "has changed" not in get_html_text(owner_session)


def test_message_that_adds_a_set_has_effect_only_on_owner_connection(tmp_path):
    study = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]')
    initial_toml = study.read_text()
    message = BackMsg()
    message.rerun_script.page_name = "data"
    widget_states = message.rerun_script.widget_states.widgets
    with serve_dashboard(study, "--host", "0.0.0.0") as server:
        owner_token, guest_token = server.tokens
        with open_websocket(server, owner_token) as owner, open_websocket(server, guest_token) as guest:
            while "Directory" not in (widget_ids := run_page(owner, message)):
                time.sleep(0.2)  # The study is being computed.
            assert "Directory" not in run_page(guest, message)
            widget_states.add(id=widget_ids["Directory"], string_value="far.npz")
            widget_states.add(id=run_page(owner, message)["Name"], string_value="added")
            widget_states.add(id=run_page(owner, message)["Add to the study"], trigger_value=True)

            run_page(guest, message)
            assert study.read_text() == initial_toml
            run_page(owner, message)
    assert tomllib.loads(study.read_text())["data"]["audit"] == {"incoming": "incoming.npz", "added": "far.npz"}
