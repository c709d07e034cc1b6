"""Incrementing a cache stage's version invalidates that stage and its dependents, and no other stage."""

import shutil
from collections import Counter

import pandas as pd
import pytest

from oodscope import open_study
from oodscope.cache.keys import STAGES
from oodscope.cache.store import CacheStore
from oodscope.detectors import scoring
from oodscope.detectors.distance.mahalanobis import Mahalanobis
from oodscope.experiment.cache_maintenance import prune_cache
from oodscope.numerics.neighbors import index
from support.factories import replace_in_study, write_head_model, write_image_study, write_outputs_study

DETECTORS_TOML = '[detectors]\nuse = ["msp", "react", "mahalanobis", "knn-distance", "typicality"]'
OUTPUTS_AND_DEPENDENTS = "outputs metadata fits measurements neighbors scores metrics projections"
# For each incremented stage, the stages that write new files. "decoding", "backbones" and "pools" have no files.
EXPECTED_WRITTEN_STAGES = {
    "files": f"files sources sets {OUTPUTS_AND_DEPENDENTS}",
    "sources": f"sources sets {OUTPUTS_AND_DEPENDENTS}",
    "decoding": f"scans sets embeddings features {OUTPUTS_AND_DEPENDENTS}",
    "scans": f"scans sets {OUTPUTS_AND_DEPENDENTS}",
    "sets": f"sets {OUTPUTS_AND_DEPENDENTS}",
    "backbones": f"embeddings features {OUTPUTS_AND_DEPENDENTS}",
    "embeddings": f"embeddings features {OUTPUTS_AND_DEPENDENTS}",
    "features": f"features {OUTPUTS_AND_DEPENDENTS}",
    "outputs": OUTPUTS_AND_DEPENDENTS,
    "metadata": "metadata",
    "pools": "neighbors scores metrics projections",
    "fits": "fits measurements neighbors scores metrics",
    "measurements": "measurements scores metrics",
    "indexes": "",
    "neighbors": "neighbors scores metrics projections",
    "scores": "scores metrics",
    "metrics": "metrics",
    "projections": "projections",
    "views": "",
}
# For the stages that invalidate only some detectors' scores, those detectors. The dashboard's jobs add `fused`.
EXPECTED_RESCORED_DETECTORS = {
    "pools": {"typicality"},
    "fits": {"react", "mahalanobis", "typicality", "fused"},
    "measurements": {"mahalanobis", "typicality", "fused"},
    "metrics": {"typicality"},  # The scores of its jackknife subsamples are not cached.
    "neighbors": {"knn-distance", "typicality", "fused"},
}


def get_cache_mtimes(study_path):
    """Return each cache file's modification time, by its path relative to the cache directory."""
    root = study_path.parent / "cache"
    return {path.relative_to(root): path.stat().st_mtime_ns for path in CacheStore(root).list_files()}


def find_written_stages(study_path, initial_mtimes):
    return {path.parts[0] for path, _ in get_cache_mtimes(study_path).items() - initial_mtimes.items()}


def count_files_by_stage(relative_paths):
    return Counter(path.parts[0] for path in relative_paths if path.parts[0] != "files")


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    study_path = write_image_study(directory, write_head_model(directory) + DETECTORS_TOML, count=8)
    replace_in_study(study_path, 'audit.incoming = "incoming"', "")
    open_study(study_path).run()
    return study_path


@pytest.fixture(scope="module")
def expected_scores(finished_study):
    return open_study(finished_study).scores()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_stage_version_invalidates_dependents_and_prune_removes_stale_entries(
    finished_study, expected_scores, stage, tmp_path, operation_counts, monkeypatch
):
    study_path = shutil.copytree(finished_study.parent, tmp_path / "copy") / finished_study.name
    open_study(study_path).model_run()  # Cache the hashes of the copied files, whose paths are new.
    initial_mtimes = get_cache_mtimes(study_path)
    rescored_detectors = set()
    original_compute_scores = scoring._compute_validated_scores

    def record_detector(detector, *arguments):
        rescored_detectors.add(detector.name)
        return original_compute_scores(detector, *arguments)

    monkeypatch.setattr(scoring, "_compute_validated_scores", record_detector)
    monkeypatch.setattr(STAGES[stage], "version", STAGES[stage].version + 1)
    results = open_study(study_path)
    results.run()

    expected_stages = set(EXPECTED_WRITTEN_STAGES[stage].split())
    assert find_written_stages(study_path, initial_mtimes) == expected_stages
    default_detectors = {*results.model_run().detectors, "fused"} if "scores" in expected_stages else set()
    assert rescored_detectors == EXPECTED_RESCORED_DETECTORS.get(stage, default_detectors)
    assert operation_counts["trained"] == 0
    assert (operation_counts["embedded"] > 0) == ("features" in expected_stages)
    pd.testing.assert_frame_equal(results.scores(), expected_scores)

    prune_cache(results.workspace)
    assert count_files_by_stage(get_cache_mtimes(study_path)) == count_files_by_stage(initial_mtimes)
    assert not open_study(study_path).plan().jobs


def test_index_version_invalidates_approximate_search(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_EXACT_REFERENCE_COUNT", 100)
    monkeypatch.setattr(index, "RECALL_SAMPLE_SIZE", 20)
    study_path = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp", "knn-distance"]')
    open_study(study_path).table()
    initial_mtimes = get_cache_mtimes(study_path)

    monkeypatch.setattr(STAGES["indexes"], "version", STAGES["indexes"].version + 1)
    open_study(study_path).table()
    assert find_written_stages(study_path, initial_mtimes) == {"indexes", "neighbors", "scores", "metrics"}


def test_detector_version_invalidates_shared_fit(tmp_path, monkeypatch):
    study_path = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp", "mahalanobis", "rmd"]')
    open_study(study_path).table()
    initial_mtimes = get_cache_mtimes(study_path)

    monkeypatch.setattr(Mahalanobis, "version", Mahalanobis.version + 1)
    open_study(study_path).table()
    new_paths = get_cache_mtimes(study_path).keys() - initial_mtimes.keys()
    # Both detectors share one fit, and its distances on each of the two sets.
    assert count_files_by_stage(new_paths) == {"fits": 1, "measurements": 2, "scores": 4, "metrics": 4}


def test_prune_removes_entries_of_changed_set_and_legacy_layout(tmp_path):
    full_set = '"far.npz"'
    limited_set = '{ path = "far.npz", limit = 50 }'
    study_path = write_outputs_study(tmp_path, '[detectors]\nuse = ["knn-distance"]')
    open_study(study_path).table()
    prune_cache(open_study(study_path).workspace)
    initial_mtimes = get_cache_mtimes(study_path)

    legacy_path = tmp_path / f"cache/scores/{'a' * 32}/{'b' * 32}.npz"
    legacy_path.parent.mkdir()
    legacy_path.write_bytes(b"PK")
    open_study(replace_in_study(study_path, full_set, limited_set)).table()
    replace_in_study(study_path, limited_set, full_set)
    prune_cache(open_study(study_path).workspace)
    assert get_cache_mtimes(study_path) == initial_mtimes
