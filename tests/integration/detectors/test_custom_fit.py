"""Custom detectors that define `fit`, and the contract that `check_detector` enforces."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from oodscope import Detector, Need, NeighborDetector, OodscopeError, Reference, check_detector, open_study, score
from oodscope.detectors.caching import copy_with_state
from oodscope.detectors.checks import make_blob_outputs
from support.factories import replace_in_study, write_outputs_study

# Each call of `fit` appends one character to fit_calls.txt.
DETECTOR_SOURCE = """
from dataclasses import dataclass
from pathlib import Path
import numpy as np
from oodscope import Detector

@dataclass(frozen=True)
class QuantileDistance(Detector):
    name = "quantile-distance"
    quantile: float = 0.9

    def fit(self, reference):
        with Path(__file__).with_name("fit_calls.txt").open("a") as file:
            file.write("x")
        return {"quantiles": np.quantile(reference.train.features, self.quantile, axis=0)}

    def score(self, reference, outputs):
        return np.abs(outputs.features - self.state["quantiles"]).sum(axis=1)
"""


def test_custom_fit_is_cached_across_sets_and_invalidated_by_parameters(tmp_path):
    (tmp_path / "quantile_distance.py").write_text(DETECTOR_SOURCE)
    detectors_toml = '[detectors]\nuse = [{ name = "quantile_distance:QuantileDistance", quantile = 0.9 }]'
    study_path = write_outputs_study(tmp_path, detectors_toml)
    open_study(study_path).scores()

    pool = open_study(replace_in_study(study_path, '"far.npz"', '{ path = "far.npz", limit = 9 }')).pool()
    for label, quantile, expected_fit_count in [
        ("quantile-distance", 0.9, 1),
        ("quantile-distance(group=1, quantile=0.5)", 0.5, 2),
    ]:
        quantiles = np.quantile(pool.reference.train.features, quantile, axis=0)
        assert_allclose(pool.scores(label), np.abs(pool.outputs.features - quantiles).sum(axis=1))
        assert len((tmp_path / "fit_calls.txt").read_text()) == expected_fit_count


def test_replaced_outputs_do_not_inherit_cached_results():
    train, id_outputs, _ = make_blob_outputs()
    original_scores = score("mahalanobis", train, id_outputs)
    scaled_train = replace(train, features=2 * train.features)
    assert_allclose(score("mahalanobis", scaled_train, 2 * id_outputs.features), original_scores, rtol=1e-4)
    shifted_outputs = replace(id_outputs, features=id_outputs.features + 1)
    assert not np.allclose(score("mahalanobis", train, shifted_outputs), original_scores)


@dataclass(frozen=True)
class NearestMean(Detector):
    """A detector that satisfies the contract."""

    name = "nearest-mean"

    def fit(self, reference):
        train = reference.train
        return {"means": [train.features[train.labels == label].mean(axis=0) for label in np.unique(train.labels)]}

    def score(self, reference, outputs):
        return np.linalg.norm(outputs.features[:, None] - self.state["means"], axis=2).min(axis=1)


def make_detector_class(transform_scores=lambda scores, _: scores, **attributes):
    """Return a subclass of NearestMean with `attributes`, whose scores pass through `transform_scores`."""

    def compute_scores(self, reference, outputs):
        return transform_scores(NearestMean.score(self, reference, outputs), reference)

    return type("ModifiedDetector", (NearestMean,), {"score": compute_scores, **attributes})


class HiddenStateDetector(NearestMean):
    def fit(self, reference):
        vars(self)["scale"] = 5
        return super().fit(reference)

    def score(self, reference, outputs):
        return vars(self).get("scale", 1) * super().score(reference, outputs)


class InconsistentSweepDetector(NeighborDetector):
    name = "inconsistent-sweep"

    def sweep(self, reference, outputs, ks):
        return reference.neighbors(outputs).distances[:, : len(ks)]


def subtract_mean(scores, _):
    return scores - scores.mean()


def add_unseeded_noise(scores, _):
    return scores + np.random.default_rng().random(len(scores))


def add_label_dependent_offset(scores, reference):
    return scores + (str(reference.train.labels[-1]) == "2")


@pytest.mark.parametrize(
    ("detector_class", "message"),
    [
        (make_detector_class(lambda scores, _: -scores), "OOD images must score higher"),
        (make_detector_class(add_unseeded_noise), "seed anything random"),
        (make_detector_class(lambda scores, _: np.sort(scores)), "order of the images"),
        (make_detector_class(subtract_mean), "must score alone"),
        (make_detector_class(add_label_dependent_offset), "names of the classes"),
        (make_detector_class(lambda scores, _: scores[:, None]), r"gave shape \(60, 1\)"),
        (make_detector_class(lambda scores, _: scores * np.inf), "NaN or infinity"),
        (
            make_detector_class(fit=lambda *_: {"means": object()}),
            '"means" in its state is not a numeric or string array',
        ),
        (make_detector_class(fit=lambda *_: (1, 2)), "must return arrays by name"),
        (HiddenStateDetector, "all that `fit` learns"),
        (InconsistentSweepDetector, "`sweep` must give"),
    ],
)
def test_check_detector_reports_violated_rule(detector_class, message):
    with pytest.raises(OodscopeError, match=message):
        check_detector(detector_class)


def test_check_detector_accepts_valid_detectors():
    check_detector(NearestMean)
    check_detector(make_detector_class(subtract_mean, needs=(Need.POOL,)))
    check_detector(NearestMean(), *make_blob_outputs(seed=3))


def test_fitted_detector_scores_without_training_set():
    train, id_outputs, ood_outputs = make_blob_outputs(seed=3)
    detector = NearestMean()
    fitted_detector = copy_with_state(detector, detector.fit(Reference(train)))
    assert_allclose(score(fitted_detector, ood_outputs, id_outputs), score(detector, train, id_outputs))
