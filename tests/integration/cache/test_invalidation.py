"""Cache invalidation after a study's inputs change, and recovery from corrupt files and write errors."""

import errno
import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from oodscope import OodscopeError, open_study
from oodscope.cache.keys import FILES, CacheKey
from oodscope.cache.store import CacheStore
from oodscope.experiment.cache_maintenance import prune_cache
from oodscope.runtime import device
from support.factories import (
    append_to_study,
    draw_shape,
    replace_in_study,
    write_head_model,
    write_image_study,
    write_outputs_study,
    write_seeds_study,
)

# Together, these detectors use logits, a fitted state, shared measurements and both kinds of neighbour search.
DETECTORS_TOML = '[detectors]\nuse = ["msp", "mahalanobis", "knn-distance", "typicality"]'


@pytest.fixture
def small_study(image_study):
    """A finished image study that uses only the detectors in DETECTORS_TOML."""
    return append_to_study(image_study, DETECTORS_TOML)


def get_cache_mtimes(study_path):
    """Return each cache file's modification time, except for the "files" stage, which depends on absolute paths."""
    paths = CacheStore(study_path.parent / "cache").list_files()
    return {path: path.stat().st_mtime_ns for path in paths if "files" not in path.parts}


def list_stage_files(study_path, stage):
    paths = sorted((study_path.parent / "cache" / stage).rglob("*.np[yz]"))
    assert paths, f"stage {stage!r} has no cache files"
    return paths


def compute_ood_scores_by_image(study_path):
    return open_study(study_path).scores().query("set == 'novel'").set_index("image")["knn-distance"]


def test_copied_study_recomputes_nothing(image_study, operation_counts, monkeypatch):
    initial_mtimes = get_cache_mtimes(image_study)
    monkeypatch.setattr(device, "select_precision", lambda: pytest.fail("the precision was not read from the cache"))
    open_study(image_study).run()
    assert not operation_counts
    assert get_cache_mtimes(image_study) == initial_mtimes


def test_changing_k_reuses_embeddings_and_neighbors(image_study, operation_counts):
    names = ("typicality", "typicality-mean", "knn-plus", "knn-distpred", "nnguide")
    entries = ", ".join(f'{{ name = "{name}", k = 20 }}' for name in names)
    results = open_study(append_to_study(image_study, f"[detectors]\nuse = [{entries}]"))
    results.run()
    assert set(results.table()["detector"]) == {f"{name}(k=20)" for name in names}
    assert not operation_counts


def test_only_added_and_replaced_images_are_embedded(small_study, operation_counts):
    old_scores = compute_ood_scores_by_image(small_study)
    rng = np.random.default_rng(9)
    draw_shape(0, rng).save(small_study.parent / "novel/cross/4-000.png")
    draw_shape(5, rng).save(small_study.parent / "novel/cross/added.png")
    (small_study.parent / "novel/noise/5-003.png").unlink()

    new_scores = compute_ood_scores_by_image(small_study)
    assert operation_counts["embedded"] == 2
    assert operation_counts["trained"] == 0
    is_changed = (new_scores - old_scores).abs().fillna(1) > 1e-5
    assert is_changed.index[is_changed].tolist() == ["cross/4-000.png", "cross/added.png", "noise/5-003.png"]


def test_image_modified_after_open_is_not_cached_under_stale_hash(image_study):
    image_path = image_study.parent / "novel/cross/added.png"
    draw_shape(5, np.random.default_rng(9)).save(image_path)
    results = open_study(image_study)
    draw_shape(0, np.random.default_rng(9)).save(image_path)
    with pytest.raises(OodscopeError, match=r"added\.png was changed"):
        results.table()
    assert len(open_study(image_study).sets["novel"]) == 81


def test_weights_are_reused_after_cache_deletion_and_training_image_rename(small_study, operation_counts):
    expected = open_study(small_study).table().set_index("detector").loc["msp", "auroc"]
    shutil.rmtree(small_study.parent / "cache")
    class_directory = small_study.parent / "train/=1+1"
    (class_directory / "2-000.png").rename(class_directory / "z.png")

    actual = open_study(small_study).table().set_index("detector").loc["msp", "auroc"]
    assert operation_counts["trained"] == 0
    assert actual == pytest.approx(expected, abs=1e-3)


def test_changing_image_size_retrains_and_keeps_previous_weights(small_study, operation_counts):
    open_study(replace_in_study(small_study, "image_size = 16", "image_size = 12")).table()
    open_study(replace_in_study(small_study, "image_size = 12", "image_size = 16")).table()
    assert operation_counts["trained"] == 1


@pytest.mark.parametrize(
    "stage",
    [
        "files",
        "sources",
        "sets",
        "scans",
        "metadata",
        "features",
        "outputs",
        "neighbors",
        "fits",
        "measurements",
        "scores",
    ],
)
@pytest.mark.slow
def test_truncated_cache_files_are_recomputed(small_study, stage):
    expected = open_study(small_study).scores()
    # Intact scores and metrics would make it unnecessary to read the earlier stage.
    for truncated_stage in {stage, "scores", "metrics"}:
        for file_index, path in enumerate(list_stage_files(small_study, truncated_stage)):
            content = path.read_bytes()
            truncated_size = (0, 20, len(content) - 9)[file_index % 3]
            path.write_bytes(content[:truncated_size])
    pd.testing.assert_frame_equal(open_study(small_study).scores(), expected)


def test_truncated_embeddings_and_projections_are_recomputed(tmp_path):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path) + 'precision = "float32"', count=10)
    pool = open_study(study_path).pool()
    expected_features = pool.outputs.features
    expected_coordinates = pool.coordinates
    for stage in ("embeddings", "features", "projections"):
        for path in list_stage_files(study_path, stage):
            path.write_bytes(path.read_bytes()[:-9])

    recomputed_pool = open_study(study_path).pool()
    assert np.array_equal(recomputed_pool.outputs.features, expected_features)
    assert np.array_equal(recomputed_pool.coordinates, expected_coordinates)


def test_corrupt_weights_file_raises_and_is_not_overwritten(image_study):
    (weights_path,) = image_study.with_suffix(".saved").glob("weights/*.safetensors")
    truncated_content = weights_path.read_bytes()[:-10]
    weights_path.write_bytes(truncated_content)
    with pytest.raises(OodscopeError, match=f"{weights_path.name} is corrupt"):
        open_study(image_study).table()
    assert weights_path.read_bytes() == truncated_content


@pytest.fixture(scope="module")
def expected_outputs_scores(tmp_path_factory):
    return open_study(write_outputs_study(tmp_path_factory.mktemp("expected"), DETECTORS_TOML)).scores()


@pytest.mark.parametrize("successful_write_count", [0, 4, 15, 40])
def test_full_disk_raises_and_next_run_recovers(tmp_path, expected_outputs_scores, monkeypatch, successful_write_count):
    study_path = write_outputs_study(tmp_path, DETECTORS_TOML)
    original_savez = np.savez
    write_indices = itertools.count()

    def save_until_disk_is_full(file, **arrays):
        if next(write_indices) >= successful_write_count:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        original_savez(file, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", save_until_disk_is_full)
        with pytest.raises(OodscopeError, match="No space left"):
            open_study(study_path).scores()
    assert not list(tmp_path.rglob("*.partial"))
    pd.testing.assert_frame_equal(open_study(study_path).scores(), expected_outputs_scores)


def test_insufficient_disk_space_raises_at_first_shard(image_study, monkeypatch):
    open_study(image_study)
    shutil.rmtree(image_study.parent / "cache/features")
    shutil.rmtree(image_study.parent / "cache/outputs")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(OodscopeError, match=r"Running small on .* MB free"):
        open_study(image_study).scores()


def test_unwritable_cache_directory_raises(outputs_study):
    with pytest.raises(OodscopeError, match=r"Cannot write .*train\.npz"):
        open_study(outputs_study, outputs_study.with_name("train.npz"))


def test_open_study_recomputes_rows_after_cache_deletion(image_study):
    results = open_study(image_study)
    expected = results.sets["incoming"].scan.read("size")
    shutil.rmtree(image_study.parent / "cache")
    assert np.array_equal(results.sets["incoming"].scan.read("size"), expected)


def test_outputs_file_modified_after_open_is_not_cached_under_stale_hash(tmp_path):
    results = open_study(write_seeds_study(tmp_path))
    assert results.plan().jobs
    shutil.copy(tmp_path / "far2.npz", tmp_path / "far1.npz")
    with pytest.raises(OodscopeError, match=r"far1\.npz was changed"):
        results.pool(model="m", seed=1).scores()


def test_prune_keeps_entries_of_every_study_and_foreign_files(cli, image_study, operation_counts):
    other_study = image_study.with_name("other.toml")
    other_study.write_text(image_study.read_text().replace("epochs = 12", "epochs = 1") + DETECTORS_TOML)
    foreign_path = image_study.parent / f"cache/scores/{'a' * 32}.npz"
    foreign_path.write_text("user data")
    open_study(other_study).table()
    operation_counts.clear()
    initial_mtimes = get_cache_mtimes(image_study)

    assert cli("cache", image_study, "--prune").returncode == 0
    assert get_cache_mtimes(image_study) == initial_mtimes

    other_study.unlink()
    assert prune_cache(open_study(image_study).workspace) > 0
    open_study(image_study).run()
    assert not operation_counts
    assert foreign_path.read_text() == "user data"
    assert get_cache_mtimes(image_study).items() < initial_mtimes.items()


def test_small_shards_are_merged_without_invalidating_readers(tmp_path):
    store = CacheStore(tmp_path)
    key = CacheKey(FILES, None)
    computed_numbers = []

    def get_squares(numbers):
        def compute_squares(indices, advance):
            computed_numbers.extend(numbers[indices])
            return {"square": numbers[indices] ** 2}

        digests = np.array([f"{number:032}" for number in numbers], "S32")
        return store.get_or_compute_rows(key, digests, compute_squares, "")

    first_rows = get_squares(np.array([0]))
    for number in range(1, 60):
        get_squares(np.array([number]))
    assert len(store.list_files()) <= 10
    assert first_rows.list_fields() == ["square"]
    assert first_rows.read("square").tolist() == [0]
    assert get_squares(np.arange(60)).read("square").tolist() == [number**2 for number in range(60)]
    assert computed_numbers == list(range(60))

    store.prune([], np.empty(0, "S32"))
    assert list(tmp_path.glob("*/*")) == []
