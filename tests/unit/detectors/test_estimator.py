"""`OODDetector` against scikit-learn's checks, direct formulas and simulated false-alarm rates."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.special import logsumexp, softmax
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from oodscope import InvalidInputError, Need, OODDetector, Outputs, built_in, score
from oodscope.detectors.checks import make_blob_outputs

NEEDS_OF_STUDIES = {Need.POOL, Need.LIVE, Need.PIXELS, Need.PATCHES, Need.LAYERS, Need.WORDS}
ARRAY_DETECTORS = [name for name, detector in built_in().items() if NEEDS_OF_STUDIES.isdisjoint(detector.needs)]
TRAIN, ID, OOD = make_blob_outputs()
HEAD = TRAIN.head_weight, TRAIN.head_bias


@pytest.mark.filterwarnings("ignore:predict can flag nothing")
@pytest.mark.parametrize("detector", ["knn-distance", "mahalanobis"])
def test_estimator_passes_every_scikit_learn_check(detector, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without this, scikit-learn skips one check.
    outcomes = check_estimator(OODDetector(detector), on_fail=None)
    assert "check_outliers_train" in {outcome["check_name"] for outcome in outcomes}
    assert [outcome for outcome in outcomes if outcome["status"] != "passed"] == []
    check_dataframe_column_names_consistency("OODDetector", OODDetector(detector))


def test_scores_and_p_values_equal_scikit_learns_neighbors():
    estimator = OODDetector("knn-distance(k=5)").fit(TRAIN.features, X_calibration=ID.features)
    neighbors = NearestNeighbors(n_neighbors=5, metric="cosine").fit(TRAIN.features)
    id_distances = neighbors.kneighbors(ID.features)[0].mean(axis=1)
    ood_distances = neighbors.kneighbors(OOD.features)[0].mean(axis=1)
    expected_p_values = (1 + (id_distances >= ood_distances[:, None]).sum(axis=1)) / (1 + len(ID))
    np.testing.assert_allclose(estimator.score_samples(OOD.features), -ood_distances, atol=1e-6)
    np.testing.assert_allclose(estimator.predict_p_value(OOD.features), expected_p_values)


@pytest.mark.parametrize("name", ARRAY_DETECTORS)
def test_every_array_detector_equals_score_after_pickling(name):
    estimator = clone(OODDetector(built_in()[name](), head=HEAD))
    estimator.fit(TRAIN.features, TRAIN.labels, X_calibration=ID.features)
    restored = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_allclose(restored.score_samples(OOD.features), -score(name, TRAIN, OOD), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("copy_count", "trial_count"), [(1, 100), (3, 20)])
def test_false_alarm_rate_in_simulation(copy_count, trial_count):
    # With k = 1, calibration on fitted rows or on their copies would flag almost every new row.
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(trial_count):
        features = np.repeat(rng.normal(size=(495, 8)), copy_count, axis=0)
        estimator = OODDetector("knn-distance(k=1)", false_alarm_rate=0.1).fit(features)
        rates.append(np.mean(estimator.predict(rng.normal(size=(200, 8))) == -1))
    # One trial's variance comes from its 99 calibration rows and its 200 new rows.
    standard_error = np.sqrt(0.1 * 0.9 * (1 / 99 + 1 / 200) / trial_count)
    assert np.mean(rates) == pytest.approx(0.1, abs=3 * standard_error)


@pytest.mark.parametrize("rate", [0.01, 0.07, 0.29, 0.5, 0.999])
def test_predict_flags_exactly_the_p_values_up_to_the_rate(rate):
    logits = np.random.default_rng(0).normal(size=(600, 3)).round(1)  # Rounding makes ties.
    estimator = OODDetector("max-logit", false_alarm_rate=rate, input_type="logits")
    estimator.fit(logits[:10], X_calibration=logits[10:109])
    expected = np.where(estimator.predict_p_value(logits) <= rate, -1, 1)
    np.testing.assert_array_equal(estimator.predict(logits), expected)


def test_logits_come_from_a_linear_layer_or_from_x():
    import torch

    layer = torch.nn.Linear(TRAIN.feature_dim, len(TRAIN.head_bias))
    layer.load_state_dict({"weight": torch.tensor(TRAIN.head_weight), "bias": torch.tensor(TRAIN.head_bias)})
    from_head = OODDetector("energy", head=layer).fit(TRAIN.features)
    torch.nn.init.zeros_(layer.weight)
    from_logits = OODDetector("energy", input_type="logits").fit(TRAIN.logits)
    expected = logsumexp(OOD.logits, axis=1)
    np.testing.assert_allclose(from_head.score_samples(OOD.features), expected, atol=1e-4)
    np.testing.assert_allclose(from_logits.score_samples(OOD.logits), expected, atol=1e-4)
    logits_that_sum_to_one = np.eye(len(TRAIN.head_bias))[:1]
    assert from_logits.score_samples(logits_that_sum_to_one) == pytest.approx(logsumexp(logits_that_sum_to_one))


def test_probabilities_score_as_their_logits():
    estimator = OODDetector("msp", input_type="logits").fit(softmax(TRAIN.logits, axis=1))
    expected = -score("msp", TRAIN, OOD)
    np.testing.assert_allclose(estimator.score_samples(softmax(OOD.logits, axis=1)), expected, atol=1e-4)
    with pytest.raises(InvalidInputError, match="fit received probabilities"):
        estimator.predict(OOD.logits)


def test_pipeline_passes_labels_and_flags_ood_rows():
    labels = pd.Series(TRAIN.labels).map("class {}".format)
    pipeline = make_pipeline(StandardScaler(), OODDetector("rmd"))  # `rmd` fails without labels.
    assert pipeline.fit_predict(TRAIN.features, labels).shape == (len(TRAIN),)
    pipeline.set_params(ooddetector__detector="mahalanobis").fit(TRAIN.features, labels)
    assert np.mean(pipeline.predict(OOD.features) == -1) > 0.8
    assert np.mean(pipeline.predict(ID.features) == -1) < 0.2


def test_pipeline_transforms_the_calibration_rows():
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = OODDetector("knn-distance").set_fit_request(X_calibration=True)
        pipeline = Pipeline([("pca", PCA(4)), ("detector", estimator)], transform_input=["X_calibration"])
        pipeline.fit(TRAIN.features, X_calibration=ID.features)
    project = pipeline["pca"].transform
    expected = -score("knn-distance", Outputs(project(TRAIN.features)), project(ID.features))
    np.testing.assert_allclose(pipeline["detector"].calibration_scores_, expected, atol=1e-5)


def test_too_few_calibration_rows_warn_and_flag_nothing():
    with pytest.warns(UserWarning, match="from 4 calibration rows is 0.2"):
        estimator = OODDetector("knn-distance").fit(TRAIN.features[:20])
    assert (estimator.predict(OOD.features) == 1).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"detector": "typicality"}, "transductive"),
        ({"detector": "knn-distance(group=3)"}, "transductive"),
        ({"detector": built_in()["knn-distance"]().with_grid({"k": [1, 2]})}, "tuning sets"),
        ({"detector": "msp"}, r"head=\(weight, bias\)"),
        ({"detector": "rmd"}, "labels as y"),
        ({"detector": "odin", "head": HEAD}, "the model itself"),
        ({"detector": 5}, "must be a Detector"),
        ({"false_alarm_rate": 5}, "false_alarm_rate must be a fraction"),
        ({"calibration_fraction": 0.9999}, "none to fit on"),
        ({"input_type": "images"}, "input_type must be"),
        ({"input_type": "logits", "head": HEAD}, "Remove one"),
        ({"head": (TRAIN.head_weight.T, TRAIN.head_bias)}, "weight of shape"),
        ({"head": TRAIN.head_weight}, "pair"),
    ],
)
def test_invalid_parameters_name_the_cause(parameters, message):
    with pytest.raises(InvalidInputError, match=message):
        OODDetector(**parameters).fit(TRAIN.features)
