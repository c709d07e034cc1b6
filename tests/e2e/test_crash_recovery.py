"""A run that is killed during its writes resumes to the results of an uninterrupted run."""

import os
import shutil
import signal
from pathlib import Path

import pandas as pd

from oodscope import analysis, open_study
from support.factories import write_head_model, write_image_study
from support.processes import ForkedProcess


def run_until_killed(study, kill_write_index, completes_write):
    """Run `study`, and kill the process during or just after write `kill_write_index`, counted over all runs."""
    os.setsid()
    log_path, original_replace = study.with_name("writes.txt"), Path.replace
    log_path.touch()

    def replace_or_kill(temporary_path, path):
        is_last_write = len(log_path.read_text().split()) == kill_write_index
        if is_last_write and not completes_write:
            os.truncate(temporary_path, temporary_path.stat().st_size // 2)
        else:
            original_replace(temporary_path, path)
            with log_path.open("a") as file:
                print(path.relative_to(study.parent).parts[1], file=file)
        if is_last_write:
            os.killpg(0, signal.SIGKILL)

    Path.replace = replace_or_kill
    open_study(study).run()
    os.killpg(0, signal.SIGTERM)


def collect_result_frames(study):
    results = open_study(study)
    frames = [results.scores()]
    for pool in results.workspace.list_pools("ood"):
        frames += [analysis.intervals(pool), analysis.rarity(pool), pd.DataFrame(pool.coordinates)]
    return frames


def test_run_killed_at_thirty_writes_resumes_to_identical_results(tmp_path):
    def run_and_get_signal(study, kill_write_index=None, completes_write=True):
        return -ForkedProcess(run_until_killed, study, kill_write_index, completes_write).wait()

    clean_study, killed_study = (
        write_image_study(tmp_path / name, write_head_model(tmp_path), count=20) for name in ("clean", "killed")
    )
    for study in (clean_study, killed_study):
        shutil.copy(tmp_path / "frozen.safetensors", study.parent)
    assert run_and_get_signal(clean_study) == signal.SIGTERM
    stages = pd.Series(clean_study.with_name("writes.txt").read_text().split())
    assert {"scans", "embeddings", "weights", "outputs", "neighbors", "scores", "metrics", "projections"} < set(stages)
    # Select one write from every stage, then a second from every stage, and so on.
    shuffled_stages = stages.sample(frac=1, random_state=0)
    kill_write_indices = sorted(
        shuffled_stages.groupby(shuffled_stages).cumcount().sort_values(kind="stable").index[:30]
    )
    for attempt_index, kill_write_index in enumerate(kill_write_indices):
        assert run_and_get_signal(killed_study, kill_write_index, completes_write=attempt_index % 2) == signal.SIGKILL
    for actual, expected in zip(collect_result_frames(killed_study), collect_result_frames(clean_study), strict=True):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
