"""The order in which the server computes a study: the first model, the first page, and then the rest."""

import time

from oodscope import open_study
from oodscope_dashboard.server import first_page
from oodscope_dashboard.server.study_manager import StudyManager
from support.factories import append_to_study

TIMEOUT_SECONDS = 120
SECOND_MODEL_TOML = '[models.second]\nbackbone = "oodscope:small-cnn"\nimage_size = 16\nepochs = {epochs}\n'


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_study(study_path, second_model_epochs, monkeypatch):
    """Return a manager that has published the first snapshot of `study_path`, with a second, untrained model."""
    monkeypatch.setattr(first_page, "REQUEST_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(first_page, "BROWSER_DRAWING_SECONDS", 0)
    results = open_study(append_to_study(study_path, SECOND_MODEL_TOML.format(epochs=second_model_epochs)))
    study_manager = StudyManager(results.cache_directory)
    study_manager.open_study(study_path, results)
    assert study_manager.background_job.finished.wait(TIMEOUT_SECONDS)
    return study_manager


def test_second_model_waits_for_first_page(image_study, operation_counts, monkeypatch):
    study_manager = start_study(image_study, 1, monkeypatch)
    snapshot = study_manager.current_snapshot
    with study_manager.first_page.track_script_run():
        time.sleep(0.5)
        assert (snapshot.pending_models, operation_counts["trained"]) == (["second"], 0)
    wait_until(lambda: not snapshot.pending_models)
    study_manager.close_study()
    assert snapshot.results.plan(pages=False).jobs == []


def test_cancelled_second_model_stays_pending_and_gives_a_reason(image_study, operation_counts, monkeypatch):
    study_manager = start_study(image_study, 100_000, monkeypatch)
    job = study_manager.background_job
    with study_manager.first_page.track_script_run():
        pass
    wait_until(lambda: operation_counts["trained"])
    job.progress.cancel()
    wait_until(lambda: job.stop_reason)
    assert "cancelled" in job.stop_reason
    assert study_manager.current_snapshot.pending_models == ["second"]
