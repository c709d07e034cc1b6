"""Job plans, progress reporting and cancellation. Reading a property never starts a job."""

import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest

from oodscope import Cancelled, OodscopeError, Progress, open_study
from oodscope.models.training import loop
from oodscope.runtime.memoize import locked_cached_property
from support.factories import SMALL_MODEL_TOML, replace_in_study, write_head_model, write_image_study, write_shapes

DETECTORS_TOML = '[detectors]\nuse = ["msp", "knn-combined"]'


def list_job_labels(study_path, pages=False):
    return [job.label for job in open_study(study_path).plan(pages=pages).jobs]


def is_property(member):
    return isinstance(member, property | locked_cached_property)


def test_plan_lists_pending_jobs_in_order_without_running_them(tmp_path, operation_counts):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path, seeds=(0, 1)) + DETECTORS_TOML, count=10)
    replace_in_study(study_path, 'audit.incoming = "incoming"', "")
    assert list_job_labels(study_path) == [
        "Embedding train",
        "Training head, seed 0",
        "Running head, seed 0 on train",
        "Embedding id",
        "Running head, seed 0 on id",
        "Embedding novel",
        "Running head, seed 0 on novel",
        "Checking the classes of head, seed 0",
        "Scoring novel (head, seed 0)",
        "Training head, seed 1",
        "Running head, seed 1 on train",
        "Running head, seed 1 on id",
        "Running head, seed 1 on novel",
        "Checking the classes of head, seed 1",
        "Scoring novel (head, seed 1)",
    ]
    assert not operation_counts

    open_study(study_path).table()
    assert list_job_labels(study_path) == []

    write_shapes(tmp_path / "novel", {"added": 4}, 1, 9)
    assert list_job_labels(study_path) == [
        "Embedding novel",
        "Running head, seed 0 on novel",
        "Scoring novel (head, seed 0)",
        "Running head, seed 1 on novel",
        "Scoring novel (head, seed 1)",
    ]


def test_models_with_same_backbone_share_embedding_job(tmp_path):
    head_toml = write_head_model(tmp_path)
    probe_toml = head_toml.replace("models.head", "models.probe").replace('"head"', '"probe"')
    study_path = write_image_study(tmp_path, head_toml + probe_toml, count=2)
    assert list_job_labels(study_path, pages=True).count("Embedding train") == 1


@pytest.mark.parametrize("uses_holdout", [False, True])
def test_properties_do_not_train_or_embed(tmp_path, operation_counts, uses_holdout):
    if uses_holdout:
        study_path = replace_in_study(write_image_study(tmp_path, SMALL_MODEL_TOML, count=10), 'id = "id"\n', "")
    else:
        study_path = write_image_study(tmp_path, write_head_model(tmp_path), count=10)
    results = open_study(study_path)
    workspace = results.workspace
    instances = [
        results,
        workspace,
        *workspace.sets.values(),
        *workspace.models.values(),
        *workspace.list_runs(),
        *workspace.list_pools(),
    ]
    property_count = 0
    for instance in instances:
        for name, _ in inspect.getmembers(type(instance), is_property):
            with suppress(OodscopeError):
                getattr(instance, name)
            property_count += 1
    assert property_count > 80
    assert not operation_counts
    assert not study_path.with_suffix(".saved").exists()


def test_cancelled_run_reports_progress_and_resumes_to_same_scores(tmp_path, monkeypatch):
    baseline_path = write_image_study(tmp_path / "baseline", SMALL_MODEL_TOML + DETECTORS_TOML, count=10)
    cancelled_path = write_image_study(tmp_path / "cancelled", SMALL_MODEL_TOML + DETECTORS_TOML, count=10)
    expected = open_study(baseline_path).scores()
    progress = Progress()
    progress_snapshots = []

    def cancel_after_second_step():
        progress_snapshots.append([(bar.label, bar.completed_count) for bar in progress.bars])
        if len(progress_snapshots) == 2:
            progress.cancel()

    with monkeypatch.context() as patch:
        patch.setattr(loop, "yield_torch_lock", cancel_after_second_step)
        patch.setattr(loop, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
        with pytest.raises(Cancelled), progress:
            open_study(cancelled_path).scores()
    assert progress_snapshots[-1] == [("Step 1 of 8: Training small", 0), ("Training small", 2)]
    assert progress.bars == []
    finished_epochs = open_study(cancelled_path).models["small"].read_training_history(0)
    assert len(finished_epochs) == 2  # Each epoch has one step.
    pd.testing.assert_frame_equal(open_study(cancelled_path).scores(), expected)


def test_inference_runs_during_training_and_does_not_affect_it(trained_study, tmp_path, monkeypatch):
    baseline_path = write_image_study(tmp_path / "baseline", SMALL_MODEL_TOML + DETECTORS_TOML, count=10)
    concurrent_path = write_image_study(tmp_path / "concurrent", SMALL_MODEL_TOML + DETECTORS_TOML, count=10)
    expected = open_study(baseline_path).scores()
    pool = open_study(trained_study).pool()
    original_yield_lock = loop.yield_torch_lock
    training_started = threading.Event()
    inference_finished = threading.Event()

    def yield_lock_until_inference_finishes():
        training_started.set()
        deadline = time.monotonic() + 20
        while not inference_finished.wait(0.01):
            assert time.monotonic() < deadline
            original_yield_lock()

    monkeypatch.setattr(loop, "yield_torch_lock", yield_lock_until_inference_finishes)
    with ThreadPoolExecutor(1) as executor:
        scores_future = executor.submit(lambda: open_study(concurrent_path).scores())
        assert training_started.wait(60)
        assert len(pool.run.compute_image_outputs([pool.id_set.load_image(0)])) == 1
        inference_finished.set()
        pd.testing.assert_frame_equal(scores_future.result(), expected)
