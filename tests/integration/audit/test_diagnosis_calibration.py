"""Diagnoses on features whose ID scores have a long tail and differ between classes."""

import numpy as np
import pytest

from oodscope import open_study
from support.factories import write_study

FEATURE_DIM = 24
CLASS_MEANS = np.random.default_rng(0).normal(0, 1, (8, FEATURE_DIM))
CLASS_STDS = np.array([0.4] * 7 + [0.65])
HIGHEST_VARIANCE_CLASS = 7


def sample_id_features(rng, labels):
    stds = CLASS_STDS[labels] * rng.lognormal(0, 0.15, len(labels))
    return CLASS_MEANS[labels] + stds[:, None] * rng.normal(size=(len(labels), FEATURE_DIM))


def sample_mixed_features(rng, count):
    return sample_id_features(rng, rng.integers(0, len(CLASS_MEANS), count))


def create_study(directory, id_count):
    rng = np.random.default_rng(1)
    for name, count in (("train", 1200), ("id", id_count)):
        labels = np.arange(count) % len(CLASS_MEANS)
        np.savez(directory / name, features=sample_id_features(rng, labels), labels=labels)
    return open_study(write_study(directory, 'train = "train.npz"\nid = "id.npz"'))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return create_study(tmp_path_factory.mktemp("calibration"), id_count=240)


def flag_features(results, features):
    path = results.study.directory / "audit.npz"
    np.savez(path, features=features)
    return results.flag(path)


def diagnose_features(results, features):
    (diagnosis,) = results.diagnose(flag_features(results, features))
    return diagnosis


def select_marginal_outliers(results, count):
    """Return the `count` of 2,000 noisy feature vectors that score just above every `id` image."""
    rng = np.random.default_rng(2)
    features = sample_mixed_features(rng, 2000) + rng.normal(0, 0.6, (2000, FEATURE_DIM))
    (pool,) = flag_features(results, features).pools.values()
    id_scores, scores = pool.split(pool.scores("fused"))
    order = np.argsort(scores)
    return features[order[scores[order] > id_scores.max()][:count]]


@pytest.mark.parametrize("outlier_count", [5, 6])
def test_images_above_every_id_score_are_outliers(tmp_path, outlier_count):
    results = create_study(tmp_path, id_count=128)
    inliers = sample_mixed_features(np.random.default_rng(3), 90)
    diagnosis = diagnose_features(results, np.r_[select_marginal_outliers(results, outlier_count), inliers])
    assert diagnosis.finding == "strangers"
    assert set(range(outlier_count)) <= set(diagnosis.examples)


@pytest.mark.parametrize("count", [120, 1000])
def test_images_of_one_id_class_are_normal(results, count):
    features = sample_id_features(np.random.default_rng(4), np.full(count, HIGHEST_VARIANCE_CLASS))
    assert diagnose_features(results, features).finding == "normal"


@pytest.mark.parametrize("noise_std", [0, 0.02])
@pytest.mark.parametrize("copy_count", [3, 12])
def test_near_duplicates_of_id_images_are_normal(results, copy_count, noise_std):
    rng = np.random.default_rng(5)
    features = np.repeat(sample_mixed_features(rng, 150), copy_count, axis=0)
    assert diagnose_features(results, features + rng.normal(0, noise_std, features.shape)).finding == "normal"


def test_near_duplicates_are_counted_in_a_novel_cluster(results):
    rng = np.random.default_rng(6)
    novel_features = rng.normal(0, 1, FEATURE_DIM) + rng.normal(0, 0.4, (25, FEATURE_DIM))
    features = np.r_[novel_features, sample_mixed_features(rng, 100)]
    diagnosis = diagnose_features(results, np.repeat(features, 3, axis=0))
    assert diagnosis.finding == "new kind"
    assert int(diagnosis.sentence.split()[0]) == pytest.approx(75, abs=9)
