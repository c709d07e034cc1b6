"""Conformal flags, the lower bound on the OOD count, and the `audit` command."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom, false_discovery_control

from oodscope import Need, Outputs, Reference, built_in, open_study, p_values, score
from oodscope.audit.flags import FlagRule, compute_ood_count_lower_bound
from oodscope.review.summary import (
    add_verdict_columns,
    compute_detector_agreement,
    count_confirmed_flags,
    get_ranked_identities,
)
from support.factories import concatenate_outputs, make_blob_outputs, save_outputs, write_outputs_study

PRECOMPUTED_OUTPUT_DETECTORS = [
    name for name, detector_class in built_in().items() if {Need.LIVE, Need.WORDS}.isdisjoint(detector_class.needs)
]


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=50), st.floats(0.011, 0.49))
def test_benjamini_hochberg_flags_match_scipy(p_value_list, rate):
    actual = FlagRule(rate, discovery=True).compute_flags(np.array(p_value_list))
    expected = false_discovery_control(p_value_list) <= rate
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("detector_name", PRECOMPUTED_OUTPUT_DETECTORS)
def test_flags_control_false_positive_rate_and_detect_ood_images(detector_name):
    train, id_outputs, ood_outputs = make_blob_outputs(query_count=3000)
    scores = score(detector_name, Reference(train), concatenate_outputs(id_outputs, ood_outputs))
    is_flagged = FlagRule(0.05).compute_flags(p_values(scores[1500:], scores[:1500]))
    assert is_flagged[:1500].mean() == pytest.approx(0.05, abs=0.025)
    # Random scores also control the false positive rate, but flag only 5% ± 0.7% of the OOD images.
    min_true_positive_rate = 0.08 if detector_name == "scale" else 0.25
    assert is_flagged[1500:].mean() > min_true_positive_rate


@pytest.mark.parametrize("prevalence", [0.01, 0.05, 0.2])
def test_flags_control_false_discovery_rate_and_detect_most_ood_images(prevalence):
    rng = np.random.default_rng(0)
    is_ood = np.arange(1000) < 1000 * prevalence
    trial_count = 300
    false_discovery_fractions = []
    true_positive_rates = []
    for _ in range(trial_count):
        audit_p_values = p_values(rng.normal(4 * is_ood), rng.normal(size=5000))
        is_flagged = FlagRule(0.1, discovery=True).compute_flags(audit_p_values)
        false_discovery_fractions.append((is_flagged & ~is_ood).sum() / max(is_flagged.sum(), 1))
        true_positive_rates.append(is_flagged[is_ood].mean())
    standard_error = np.std(false_discovery_fractions) / np.sqrt(trial_count)
    assert np.mean(false_discovery_fractions) <= 0.1 + 2 * standard_error
    assert np.mean(true_positive_rates) > 0.7


@pytest.mark.parametrize("id_count", [1, 19, 100, 2000])
@pytest.mark.parametrize("audit_count", [1, 5, 130, 3000])
@pytest.mark.slow
def test_ood_count_lower_bound_has_95_percent_coverage(id_count, audit_count):
    rng = np.random.default_rng(audit_count + id_count)
    for prevalence, score_offset in ((0, 0), (0.2, 50), (0.8, 1)):
        is_ood = np.arange(audit_count) < prevalence * audit_count
        lower_bounds = np.empty(600)
        for trial_index in range(len(lower_bounds)):
            audit_p_values = p_values(rng.normal(score_offset * is_ood), rng.normal(size=id_count))
            lower_bounds[trial_index] = compute_ood_count_lower_bound(audit_p_values, id_count)
        assert np.mean(lower_bounds <= is_ood.sum()) >= 0.95
        if score_offset == 50 and min(audit_count, id_count) >= 100:
            assert np.median(lower_bounds) > 0.7 * is_ood.sum()


def test_ood_count_lower_bound_matches_beta_binomial_test():
    audit_p_values = np.r_[[1 / 20] * 12, [1.0] * 28]
    # With 19 ID images, the three tested levels correspond to the ID scores of rank 1, 4 and 10.
    expected = next(count for count in range(13) if betabinom.sf(11 - count, 40 - count, 1, 19) > 0.04 / 3)
    assert expected > 0
    assert compute_ood_count_lower_bound(audit_p_values, 19) == expected


@pytest.mark.parametrize(
    ("id_count", "ood_count", "expected_pattern"),
    [
        (120, 0, None),
        (1, 0, None),
        (0, 1, "at least 1 of the 1 is OOD"),
        (20, 80, r"at least [67]\d of the 100 \([67]\d%\) are OOD"),
    ],
)
def test_audit_summary_states_lower_bound_only_if_positive(cli, outputs_study, id_count, ood_count, expected_pattern):
    _, id_outputs, ood_outputs = make_blob_outputs(query_count=240)
    audit_outputs = Outputs.join((id_outputs, slice(120, 120 + id_count)), (ood_outputs, slice(ood_count)))
    save_outputs(outputs_study.with_name("incoming.npz"), audit_outputs)
    completed = cli("audit", outputs_study)
    assert completed.returncode == 0
    assert "±" not in completed.stderr
    if expected_pattern:
        assert re.search(expected_pattern, completed.stderr)
    else:
        assert "OOD" not in completed.stderr


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--false-alarm-rate", 'needs 999 images in "id", which has 120'),
        ("--false-discovery-rate", 'images in "id", which has 120'),
    ],
)
def test_audit_states_required_id_count_for_unattainable_rate(cli, outputs_study, option, message):
    completed = cli("audit", outputs_study, option, 0.001, "--format", "json")
    records = json.loads(completed.stdout)
    assert len(records) == 130
    assert not any(record["flagged"] for record in records)
    assert message in completed.stderr


def test_audit_ranks_outliers_first(cli, image_study):
    completed = cli("audit", image_study, "--format", "json")
    ranking = pd.DataFrame(json.loads(completed.stdout))
    assert list(ranking.columns[:6]) == ["set", "row", "image", "score", "p_value", "flagged"]
    assert ranking["score"].is_monotonic_decreasing
    is_outlier = ~ranking["image"].str.startswith("0-")
    assert is_outlier.is_monotonic_decreasing
    assert ranking["flagged"][is_outlier].all()
    # The inliers belong to one class, whose false positive rate can exceed the overall rate.
    assert ranking["flagged"][~is_outlier].mean() < 0.3
    assert open_study(image_study).flag().detector.name == "fused-pool"


def test_audit_scores_external_paths_without_training(cli, image_study, operation_counts, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    expected = open_study(image_study).audit(detector="fused").set_index("image")["score"]["5-001.png"]
    completed = cli(
        "audit", image_study, "incoming/5-001.png", "novel/cross", "--detector", "fused", "--format", "json"
    )
    records = json.loads(completed.stdout)
    (actual,) = [record["score"] for record in records if record["image"] == "incoming/5-001.png"]
    assert actual == pytest.approx(expected, rel=1e-4)
    assert len(records) == 41
    assert operation_counts["trained"] == 0


def test_audit_rejects_missing_path_and_out_of_range_rate(cli, image_study):
    assert "does not exist" in cli("audit", image_study, image_study.with_name("missing.png")).stderr
    assert "between 0 and 1" in cli("audit", image_study, "--false-alarm-rate", 5).stderr


def test_verdicts_determine_flag_precision_and_detector_agreement(outputs_study):
    results = open_study(outputs_study)
    audit = results.flag(detector="knn-distance")
    identities = get_ranked_identities(audit)
    for ranks, verdict in (([0, 1, 2], "ood"), ([3], "id"), ([4], "unsure"), ([100], "ood")):
        results.verdicts.record(identities[ranks], verdict)
    annotated_ranking = add_verdict_columns(audit, results.verdicts.read_latest())
    assert count_confirmed_flags(annotated_ranking) == (3, 4)
    agreement = compute_detector_agreement(audit, annotated_ranking).set_index("detector")
    assert agreement["auroc"]["knn-distance"] == 0.75


def test_audit_keeps_verdicts_of_single_files_and_of_set_named_images(image_study, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    shutil.copytree("novel/noise", "images")
    results = open_study(image_study)
    for path, verdict in (("images/5-000.png", "ood"), ("incoming/0-003.png", "id")):
        identity = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]
        results.verdicts.record([identity], verdict)
    reviewed = results.audit("images", "incoming/0-002.png", "incoming/0-003.png").query("verdict != ''")
    assert reviewed.set_index("image")["verdict"].to_dict() == {"5-000.png": "ood", "incoming/0-003.png": "id"}


@pytest.mark.parametrize("feature_dim", [12, 128, 512])
def test_false_positive_rate_is_independent_of_class_size(tmp_path, feature_dim):
    study_path = write_outputs_study(tmp_path, class_sizes=(30, 250, 5000), feature_dim=feature_dim, query_count=2400)
    results = open_study(study_path)
    labels = results.sets["incoming"].labels
    for detector in ("knn-distance", "knn-plus", "mahalanobis", "ssd-plus", "typicality(k=1)"):
        is_flagged = results.audit(detector=detector).sort_values("row")["flagged"]
        rates_by_class = [is_flagged[labels == label].mean() for label in "012"]
        assert rates_by_class == pytest.approx([0.05] * 3, abs=0.035), detector


def test_p_values_are_unstratified_if_id_set_is_small(tmp_path):
    results = open_study(write_outputs_study(tmp_path, class_sizes=(30, 250, 5000), query_count=150))
    id_scores = results.pool("incoming").scores()[:150]
    ranking = results.audit()
    expected = [(1 + (id_scores >= audit_score).sum()) / 151 for audit_score in ranking["score"]]
    assert ranking["p_value"].tolist() == expected
