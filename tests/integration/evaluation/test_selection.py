"""The benchmark without an OOD set: `select`, and the recall that an audit expects."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from oodscope import InvalidInputError, open_study
from oodscope.api import FlagRule, open_estimated_results
from oodscope.data.synthetic import CORRUPTIONS, MARKS, build_altered_set
from oodscope.detectors import scoring
from oodscope.evaluation.selection.recall import estimate_recall
from oodscope.evaluation.selection.trials import Trial, Trials
from oodscope.experiment.class_folds import get_class_folds
from support.factories import write_study
from support.selection_studies import (
    CLASS_AXES,
    FEATURE_DIM,
    sample_features,
    write_features_study,
    write_shapes_study,
)

DISTINCT_AXES = {f"class-{axis}": axis for axis in range(4)}
KNN_TOML = '[detectors]\nuse = ["knn-distance"]'


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_features_study(tmp_path_factory.mktemp("features"))


def test_folds_hold_out_each_class_once_and_share_no_image(study):
    run = open_study(study).model_run()
    labels = run.sets["train"].labels
    held_out_classes = []
    for fold in get_class_folds(run):
        assert sorted(np.r_[fold.fit_indices, fold.id_indices, fold.ood_indices]) == list(range(len(labels)))
        assert set(labels[fold.id_indices]) == set(labels[fold.fit_indices])
        assert set(labels[fold.ood_indices]).isdisjoint(labels[fold.fit_indices])
        held_out_classes += set(labels[fold.ood_indices])
    assert sorted(held_out_classes) == sorted(CLASS_AXES)


def test_folds_keep_near_duplicates_on_one_side(tmp_path):
    study = write_features_study(tmp_path)
    rng = np.random.default_rng(0)
    originals = sample_features(DISTINCT_AXES, 15, rng)
    features = np.repeat(originals["features"], 3, axis=0) + rng.normal(size=(180, FEATURE_DIM)) / 100
    np.savez(tmp_path / "train.npz", features=features, labels=np.repeat(originals["labels"], 3))
    for fold in get_class_folds(open_study(study).model_run()):
        assert set(fold.fit_indices // 3).isdisjoint(fold.id_indices // 3)


def test_dominant_class_is_not_held_out(tmp_path):
    study = write_features_study(tmp_path, extra=KNN_TOML)
    arrays = sample_features({"rare": 0, "common": 1}, 100, np.random.default_rng(0))
    np.savez(tmp_path / "train.npz", **{name: rows[94:] for name, rows in arrays.items()})
    results = open_study(study)
    (fold,) = get_class_folds(results.model_run())
    assert set(results.sets["train"].labels[fold.ood_indices]) == {"rare"}
    assert results.select().drop(columns="corruption_auroc").notna().all(axis=None)


def test_select_auroc_matches_scikit_learn_on_the_folds(study, cli):
    completed = cli("select", study, "--format", "csv")
    table = pd.read_csv(io.StringIO(completed.stdout))
    assert list(table)[:7] == ["model", "detector", "auroc", "recall", "recall_low", "recall_high", "recommended"]
    assert table["auroc"].is_monotonic_decreasing
    assert table["recommended"].sum() == 1
    assert "msp. It needs a classifier's logits" in completed.stderr

    features = np.load(study.parent / "train.npz")["features"]
    aurocs = []
    for fold in get_class_folds(open_study(study).model_run()):
        search = NearestNeighbors(n_neighbors=10, metric="cosine").fit(features[fold.fit_indices])
        indices = np.r_[fold.id_indices, fold.ood_indices]
        scores = search.kneighbors(features[indices])[0].mean(axis=1)
        aurocs.append(roc_auc_score(np.isin(indices, fold.ood_indices), scores))
    row = table.set_index("detector").loc["knn-distance"]
    assert row["auroc"] == pytest.approx(np.mean(aurocs), abs=1e-3)
    assert row["auroc_low"] < 0.75 < row["auroc_high"]  # Two classes are at chance, and two are separable.


def test_audit_logs_the_expectation_of_select_and_caches_it(study, cli, monkeypatch):
    completed = cli("audit", study, "--format", "csv")
    assert "At a false-alarm rate of 5%, expect to catch about" in completed.stderr
    assert "expect" not in completed.stdout

    results = open_study(study)
    audit = results.flag()
    with monkeypatch.context() as patch:
        patch.delattr(scoring, "compute_scores")
        expectation = results.estimate_recall(audit)
    row = results.select().set_index("detector").loc["fused-pool"]
    assert (expectation.recall, expectation.recall_low) == (row["recall"], row["recall_low"])


@pytest.mark.parametrize(("separation", "is_poor"), [(2, True), (12, False)])
def test_expectation_covers_the_recall_on_an_unseen_class(tmp_path, separation, is_poor):
    results = open_study(write_features_study(tmp_path, DISTINCT_AXES, separation, KNN_TOML))
    np.savez(tmp_path / "unseen.npz", **sample_features({"unseen": 7}, 300, np.random.default_rng(1), separation))
    audit = results.flag(tmp_path / "unseen.npz", detector="knn-distance")
    expectation = results.estimate_recall(audit)
    assert expectation.recall_low <= audit.ranking["flagged"].mean() <= expectation.recall_high
    assert expectation.recall_high - expectation.recall_low < 0.6
    assert ("with half of them" in expectation.advice) == is_poor


@pytest.mark.parametrize("false_alarm_rate", [0.01, 0.2])
def test_recall_matches_the_binormal_model(false_alarm_rate):
    scores = norm.ppf((np.arange(4000) + 0.5) / 4000)
    trials = Trials([Trial(scores, scores + 1.5, np.full(len(scores), label)) for label in "abc"])
    estimate = estimate_recall(trials, false_alarm_rate, id_count=9999)
    assert estimate.recall == pytest.approx(norm.sf(norm.isf(false_alarm_rate) - 1.5), abs=0.01)


def test_estimated_results_hold_out_a_class_of_typical_difficulty(tmp_path):
    # Each of three indistinguishable classes is nearer to the mean AUROC than the separable one is.
    results = open_study(write_features_study(tmp_path, {"a": 0, "b": 0, "c": 1, "d": 0}, extra=KNN_TOML))
    first_fold = get_class_folds(results.model_run())[0]
    assert set(results.sets["train"].labels[first_fold.ood_indices]) == {"c"}
    assert "c" not in open_estimated_results(results).results.pool().target_set.labels


def test_expectation_under_fdr_uses_the_threshold_of_the_flags(study, tmp_path):
    np.savez(tmp_path / "unseen.npz", **sample_features({"twin-a": 0, "unseen": 7}, 30, np.random.default_rng(1)))
    results = open_study(study)
    audit = results.flag(tmp_path / "unseen.npz", detector="knn-distance", rule=FlagRule(0.1, discovery=True))
    rate = results.estimate_recall(audit).false_alarm_rate
    assert 0.04 < rate < 0.07  # Half of the images are flagged.
    assert audit.ranking["flagged"].equals(audit.ranking["p_value"] <= rate)


def test_expectation_is_absent_if_nothing_can_be_flagged(study):
    results = open_study(study)
    expectation = results.estimate_recall(results.flag(rule=FlagRule(0.001)))
    assert expectation.recall is None
    assert "too few images" in expectation.sentence


def test_features_of_a_trained_classifier_give_no_estimate(outputs_study, cli):
    results = open_study(outputs_study)
    expectation = results.estimate_recall(results.flag())
    assert expectation.recall is None
    assert "were trained on every class" in expectation.sentence
    with pytest.raises(InvalidInputError, match="were trained on every class"):
        results.select()


def test_select_ignores_the_order_of_the_training_rows(study, tmp_path):
    shutil.copytree(study.parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache"))
    np.savez(tmp_path / "train.npz", **{name: rows[::-1] for name, rows in np.load(tmp_path / "train.npz").items()})
    reordered_study = write_study(tmp_path, 'train = "train.npz"\nid = "id.npz"', KNN_TOML)
    expected = open_study(study).select().set_index("detector").loc["knn-distance", "auroc"]
    assert open_study(reordered_study).select()["auroc"].item() == pytest.approx(expected)


@pytest.mark.slow
def test_select_refits_the_head_without_the_held_out_class(tmp_path, operation_counts, monkeypatch):
    from oodscope.models.inference.encoder import Encoder

    results = open_study(write_shapes_study(tmp_path, {"disc": 0, "square": 1, "line": 2}, count=22))
    results.model_run()
    embedded_counts = []
    embed = Encoder.embed

    def record_embedding(encoder, precision, read_pixels, indices, advance):
        embedded_counts.append(len(indices))
        return embed(encoder, precision, read_pixels, indices, advance)

    monkeypatch.setattr(Encoder, "embed", record_embedding)
    operation_counts.clear()
    assert "oodscope select" in str(results.estimate_recall(results.flag(tmp_path / "id", detector="msp")))
    assert operation_counts["trained"] == 0

    table = results.select()
    assert set(table["detector"]) == {"fused-pool", "knn-distance", "msp"}
    assert operation_counts["trained"] == 3
    assert sum(embedded_counts) == 48  # only the corrupted images
    assert table.set_index("detector").loc["fused-pool", "corruption_auroc"] > 0.7
    assert len(list(results.study.saved_directory.glob("weights/*.safetensors"))) == 1

    pool = open_estimated_results(results).results.pool()
    assert set(pool.run.classes) == {"disc", "square", "line"} - set(pool.target_set.labels)
    assert pool.outputs.logits.shape[1] == 2


@pytest.mark.slow
def test_select_pastes_marks_if_there_are_no_classes(tmp_path):
    results = open_study(write_shapes_study(tmp_path, {"": 0}, count=60))
    selection = results.build_selection()
    assert "pasted marks" in selection.notes[0]
    pool = open_estimated_results(results).results.pool()
    expected = roc_auc_score(pool.is_target, pool.scores("knn-distance"))
    assert selection.table.set_index("detector").loc["knn-distance", "auroc"] == pytest.approx(expected)

    id_set = results.sets["id"]
    originals = {name: np.asarray(id_set.load_image(index)) for index, name in enumerate(id_set.image_names)}
    for alterations, (min_fraction, max_fraction) in ((MARKS, (0.001, 0.1)), (CORRUPTIONS, (0.1, 1))):
        altered_set = build_altered_set("altered", id_set, alterations)
        for index, name in enumerate(altered_set.image_names):
            is_changed = np.asarray(altered_set.load_image(index)) != originals[name.partition("/")[2]]
            assert min_fraction < is_changed.mean() <= max_fraction, name
