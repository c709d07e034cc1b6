"""The Explorer's aggregates, against pandas and scikit-learn on the export."""

import base64

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from oodscope import InvalidInputError, open_study
from oodscope.api import Explorer, Selection
from oodscope_dashboard.server.explorer import colors, requests
from support.explorer_study import (
    BAD_CAMERA,
    DETECTOR,
    ID_COUNT,
    SECOND_DETECTOR,
    flag_rows,
    read_export,
    write_explorer_study,
)

SETTINGS = {"snapshot_id": 0, "model": "a", "seed": 0, "pool": "far", "detector": DETECTOR, "second": "msp"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return open_study(write_explorer_study(tmp_path_factory.mktemp("explorer")))


@pytest.fixture(scope="module")
def export(results, tmp_path_factory):
    return read_export(results, tmp_path_factory.mktemp("export") / "scores.parquet")


def open_explorer(results, pool_name="far", true_negative_rate=0.95):
    return Explorer(results, results.pool(pool_name), DETECTOR, SECOND_DETECTOR, true_negative_rate)


@pytest.mark.parametrize("seed", range(3))
def test_curves_histogram_and_bars_of_random_rows_match_references(results, export, seed):
    explorer = open_explorer(results)
    mask = np.random.default_rng(seed).random(len(export)) < 0.6
    rows = export[mask]
    summary = explorer.summarize(mask)

    detection = summary.detection
    assert detection.metrics["auroc"] == pytest.approx(roc_auc_score(rows["is_ood"], rows[DETECTOR]))
    assert detection.metrics["aupr"] == pytest.approx(average_precision_score(rows["is_ood"], rows[DETECTOR]))
    fprs, tprs, _ = roc_curve(rows["is_ood"], rows[DETECTOR], drop_intermediate=False)
    precisions, recalls, _ = precision_recall_curve(rows["is_ood"], rows[DETECTOR])
    assert cdist(detection.points[:, :2], np.c_[fprs, tprs]).min(axis=1).max() < 1e-9
    assert cdist(detection.points[:, 1:], np.c_[recalls, precisions]).min(axis=1).max() < 1e-9
    assert detection.points[-1, :2].tolist() == [1, 1]
    flag_rates = rows.groupby("is_ood")["is_flagged"].mean()
    precision = rows.loc[rows["is_flagged"], "is_ood"].mean()
    assert detection.operating_point == pytest.approx((*flag_rates, precision))

    edges = explorer.table.histogram_edges
    for counts, (_, scores) in zip(summary.histogram_counts, rows.groupby("is_ood")[DETECTOR], strict=True):
        assert counts.tolist() == np.histogram(scores.astype(float).clip(edges[0], edges[-1]), edges)[0].tolist()
    expected_counts = pd.crosstab(rows["camera"], [rows["is_ood"], rows["is_flagged"]], dropna=False)
    camera_labels = explorer.get_column("camera").labels
    assert summary.counts_by_column["camera"].tolist() == expected_counts.loc[camera_labels].to_numpy().tolist()


@pytest.mark.parametrize(("set_name", "completed_with"), [("far", "ID"), ("id", "OOD")])
def test_selection_within_one_set_is_compared_with_entire_other_set(results, export, set_name, completed_with):
    explorer = open_explorer(results)
    mask = explorer.compute_mask(Selection({"set": [set_name], "camera": [BAD_CAMERA]}))
    detection = explorer.summarize(mask).detection
    rows = export[(export["set"] != set_name) | (export["camera"] == BAD_CAMERA)]
    assert detection.completed_with == completed_with
    assert detection.metrics["auroc"] == pytest.approx(roc_auc_score(rows["is_ood"], rows[DETECTOR]))


def test_purity_matches_brute_force_neighbors(results, export):
    features = np.concatenate(
        [np.load(results.study.path.with_name(f"a-{name}.npz"))["features"] for name in ("id", "far")]
    )
    distances = cdist(features, features, "cosine")
    np.fill_diagonal(distances, np.inf)
    is_ood = export["is_ood"].to_numpy()
    purities = (is_ood[distances.argsort(axis=1)[:, :10]] == is_ood[:, None]).mean(axis=1)
    explorer = open_explorer(results)
    mask = explorer.compute_mask(Selection({"@purity": ["<25%", "25 to <50%"]}))
    assert mask.tolist() == (purities < 0.5).tolist()
    assert explorer.summarize(mask).purity == pytest.approx(purities[mask].mean())


def test_disagreement_uses_each_detectors_own_threshold(results, export):
    explorer = open_explorer(results, true_negative_rate=0.8)
    mask = explorer.compute_mask(Selection({"@agreement": ["only second"]}))
    expected_mask = flag_rows(export, SECOND_DETECTOR, 0.8) & ~flag_rows(export, DETECTOR, 0.8)
    assert expected_mask.any()
    assert mask.tolist() == expected_mask.tolist()


def test_empty_selection_has_no_metrics_and_an_empty_export(results):
    explorer = open_explorer(results)
    mask = explorer.compute_mask(Selection(scores=(1, 0)))
    summary = explorer.summarize(mask)
    assert (summary.purity, summary.detection, summary.histogram_counts.sum()) == (None, None, 0)
    assert explorer.build_export_table(mask).empty


def test_audit_pool_has_verdicts_but_no_metrics(results):
    identities = results.sets["incoming"].identities
    results.verdicts.record([identities[2], "0" * 32], "ood")
    explorer = open_explorer(results, "incoming")
    mask = explorer.compute_mask(Selection({"verdict": ["OOD"]}))
    # The tenth image from the end, and each after it, is a copy of one of the first ten.
    assert (np.flatnonzero(mask) - ID_COUNT).tolist() == [2, len(identities) - 8]
    assert explorer.list_image_ids(mask) == [identities[2]]
    assert explorer.build_export_table(mask)["verdict"].tolist() == ["ood", "ood"]
    assert explorer.summarize(np.ones_like(mask)).detection is None


def test_values_beyond_the_color_limit_share_one_legend_entry(results, export, monkeypatch):
    monkeypatch.setattr(colors, "MAX_COLOR_COUNT", 2)
    request = requests.ColorsRequest(**SETTINGS, passing=95, column="camera")
    response = colors.assign_colors(open_explorer(results), request)
    labels = [response["legend"][code]["label"] for code in base64.b64decode(response["codes"])]
    frequent_cameras = export["camera"].value_counts().index[:2]
    assert labels == [camera if camera in frequent_cameras else None for camera in export["camera"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"camra": ["camera 1"]}, 'no column "camra".*camera'), ({"camera": ["camera 9"]}, 'no value "camera 9"')],
)
def test_unknown_column_or_value_is_named(results, values, message):
    with pytest.raises(InvalidInputError, match=message):
        open_explorer(results).compute_mask(Selection(values))


def test_misspelled_selection_field_is_refused():
    with pytest.raises(ValidationError, match="score"):
        requests.SelectionRequest(**SETTINGS, passing=95, selection={"score": [0, 1]})
