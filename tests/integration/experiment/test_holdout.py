"""The hold-out split of `train`, for studies that have no `id` set."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from oodscope import OodscopeError, analysis, open_study
from oodscope.experiment import holdout
from support.factories import replace_in_study, write_shapes, write_study

MODEL_TOML = '[models.m]\nbackbone = "oodscope:small-cnn"\nimage_size = 16\nepochs = 8\nbatch_size = 32'


def write_clips(directory, clip_count, frame_count, seed, max_shift_pixels=1):
    """Write video clips in two classes. A clip's frames are noisy, randomly shifted crops of one smooth image."""
    rng = np.random.default_rng(seed)
    for clip_index in range(clip_count):
        class_index = clip_index % 2
        class_directory = directory / "ab"[class_index]
        class_directory.mkdir(parents=True, exist_ok=True)
        coarse_pixels = rng.integers(0, 200, (6, 6, 3)) + np.array([40 * class_index, 0, 0])
        coarse_image = Image.fromarray(coarse_pixels.astype(np.uint8))
        pixels = np.asarray(coarse_image.resize((80, 80), Image.Resampling.BICUBIC))
        for x, y in rng.integers(0, max_shift_pixels + 1, (frame_count, 2)):
            frame = (pixels[y : y + 64, x : x + 64] + rng.normal(0, 2, (64, 64, 3))).clip(0, 255)
            # With a random prefix, the frames of a clip are not adjacent in name order.
            frame_path = class_directory / f"{rng.integers(10**9)}-{clip_index}.png"
            Image.fromarray(frame.astype(np.uint8)).save(frame_path)


def get_clip_ids(image_set):
    return {name.rpartition("-")[2] for name in image_set.image_names}


def write_holdout_study(directory, model=MODEL_TOML):
    return write_study(directory, 'train = "train"\naudit.incoming = "incoming"', model)


@pytest.mark.parametrize(
    ("model", "max_shift_pixels", "max_leaked_clip_count"),
    # After a large shift, a frame can be no more similar to its own clip than to other clips.
    [pytest.param(MODEL_TOML, 1, 0, id="small"), pytest.param("", 6, 4, id="default")],
)
@pytest.mark.slow
def test_holdout_keeps_clips_together_and_controls_false_positive_rate(
    tmp_path, model, max_shift_pixels, max_leaked_clip_count
):
    write_clips(tmp_path / "train", clip_count=120, frame_count=5, seed=0, max_shift_pixels=max_shift_pixels)
    write_clips(tmp_path / "incoming", clip_count=100, frame_count=1, seed=1, max_shift_pixels=max_shift_pixels)
    results = open_study(write_holdout_study(tmp_path, model))
    # With 19 held-out clips, the flagged fraction follows Beta(1, 19), which exceeds 0.25 with probability 0.004.
    assert results.audit()["flagged"].mean() < 0.25
    train_set = results.sets["train"]
    id_set = results.sets["id"]
    assert len(train_set) + len(id_set) == 600
    assert len(get_clip_ids(train_set) & get_clip_ids(id_set)) <= max_leaked_clip_count
    assert len(get_clip_ids(id_set)) >= 19
    assert "whole groups are held out" in analysis.data_check(results).findings[0]


def test_grouped_holdout_persists_after_cache_deletion_and_regrouping(tmp_path, monkeypatch):
    write_clips(tmp_path / "train", clip_count=60, frame_count=4, seed=0)
    write_clips(tmp_path / "incoming", clip_count=2, frame_count=1, seed=1)
    study_path = write_holdout_study(tmp_path)
    expected = open_study(study_path).model_run().sets["id"].image_names.tolist()

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(holdout, "find_near_duplicate_groups", lambda vectors, _: np.arange(len(vectors)))
    assert open_study(study_path).model_run().sets["id"].image_names.tolist() == expected


def test_frames_of_few_clips_do_not_count_as_independent_images(cli, tmp_path):
    write_clips(tmp_path / "train", clip_count=12, frame_count=30, seed=0)
    write_clips(tmp_path / "incoming", clip_count=10, frame_count=1, seed=1)
    process = cli("audit", write_holdout_study(tmp_path))
    assert re.search('needs 19 images in "id", which has [1-6][.]', process.stderr)


def test_open_and_prune_do_not_compute_holdout(cli, tmp_path, monkeypatch):
    write_clips(tmp_path / "train", clip_count=20, frame_count=2, seed=0)
    write_clips(tmp_path / "incoming", clip_count=2, frame_count=1, seed=1)
    study_path = write_holdout_study(tmp_path)
    monkeypatch.setattr(holdout, "find_near_duplicate_groups", lambda *_: pytest.fail("the hold-out was computed"))
    with pytest.raises(OodscopeError, match="not held out"):
        len(open_study(study_path).sets["id"])
    assert cli("cache", study_path, "--prune").returncode == 0


def test_160_training_images_suffice_for_default_false_alarm_rate(tmp_path):
    write_shapes(tmp_path / "train", {"a": 0, "b": 1}, 80, 0)
    write_shapes(tmp_path / "incoming", {"": 5}, 3, 1)
    assert open_study(write_holdout_study(tmp_path)).audit()["flagged"].all()


def test_holdout_is_disjoint_tenth_and_unaffected_by_file_rename(tmp_path):
    write_clips(tmp_path / "train", clip_count=220, frame_count=1, seed=0)
    study_path = replace_in_study(write_holdout_study(tmp_path), 'audit.incoming = "incoming"', "")
    sets = open_study(study_path).model_run().sets
    train_identities = set(sets["train"].identities)
    id_identities = set(sets["id"].identities)
    assert len(train_identities) == 198
    assert len(id_identities) == 22
    assert train_identities.isdisjoint(id_identities)

    min(tmp_path.glob("train/a/*")).rename(tmp_path / "train/a/z.png")
    assert set(open_study(study_path).model_run().sets["id"].identities) == id_identities


@pytest.mark.parametrize(
    ("class_count", "class_size", "message"),
    [(40, 1, "each of its 40 classes has one image"), (2, 4, "only 8 of the 10 images")],
)
def test_empty_holdout_raises_with_cause(tmp_path, class_count, class_size, message):
    write_shapes(tmp_path / "train", {f"class {index}": 5 for index in range(class_count)}, class_size, 0)
    write_shapes(tmp_path / "incoming", {"": 0}, 1, 1)
    with pytest.raises(OodscopeError, match=message):
        open_study(write_holdout_study(tmp_path)).model_run()
