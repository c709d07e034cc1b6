"""The summaries and plots of `Results`, against its exported scores and the image files."""

import base64
import html
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from scipy.stats import percentileofscore
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors

from oodscope import InvalidInputError, open_study
from support.factories import SPECIAL_CHARACTER_NAMES, replace_in_study, write_outputs_study

MARKUP_NAME = "<i>far & away"


@pytest.fixture(scope="module")
def results(trained_study):
    return open_study(trained_study)


@pytest.fixture(scope="module")
def scores(results):
    """Return the exported rows of the pool "novel"."""
    table = results.scores()
    return table[table["pool"] == "novel"].reset_index(drop=True)


def get_pool_indices(trace):
    return trace.customdata[:, 0]


def decode_gallery(figure):
    contents = [base64.b64decode(image.source.partition(",")[2]) for image in figure.layout.images]
    return [np.asarray(Image.open(io.BytesIO(content))) for content in contents]


def test_summary_computes_nothing_and_shows_aurocs_once_cached(tmp_path):
    study = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp", "knn-distance"]')
    results = open_study(replace_in_study(study, "ood.far", f'ood."{MARKUP_NAME}"'))
    job_count = len(results.plan().jobs)
    assert f"{MARKUP_NAME} (120 images)" in repr(results)
    assert "not computed yet" in results._repr_html_()
    assert len(results.plan().jobs) == job_count

    table = results.table()
    summary = BeautifulSoup(results._repr_html_(), "html.parser")
    rows = [[cell.text for cell in row.select("th, td")] for row in summary.select("tr")]
    assert summary.find("i") is None
    assert [MARKUP_NAME, "OOD", "120"] in rows
    ranked = table.sort_values("auroc", ascending=False)
    assert rows[-3:] == [["AUROC", MARKUP_NAME], *([row.detector, f"{row.auroc:.3f}"] for row in ranked.itertuples())]
    assert html.escape(MARKUP_NAME) in results.plot_roc().layout.title.text


def test_summary_does_not_hold_out_id(image_study, operation_counts):
    results = open_study(replace_in_study(image_study, 'id = "id"\n', ""))
    assert "held out from train" in results._repr_html_()
    assert "train (160 images)" in repr(results)
    assert not operation_counts


def test_curves_default_to_the_best_detectors_with_their_metrics(results, scores):
    is_ood = scores["set"] == "novel"
    aurocs = sorted((roc_auc_score(is_ood, scores[label]) for label in results.model_run().detectors), reverse=True)
    *traces, _ = results.plot_roc().data
    assert [np.trapezoid(trace.y, trace.x) for trace in traces] == pytest.approx(aurocs[:6], abs=0.005)
    assert [trace.name.rpartition(", ")[2] for trace in traces] == [f"{auroc:.3f}" for auroc in aurocs[:6]]
    trace, _ = results.plot_pr("novel", ["msp"]).data
    assert trace.name == f"msp, {average_precision_score(is_ood, scores['msp']):.3f}"


def test_k_sensitivity_and_purity_equal_scikit_learns_neighbors(results, scores):
    pool = results.pool()
    is_ood = (scores["set"] == "novel").to_numpy()
    distances, _ = NearestNeighbors(metric="cosine").fit(pool.reference.train.features).kneighbors(pool.outputs.unit, 3)
    (trace,) = results.plot_k_sensitivity(detectors=["msp", "knn-distance"]).data
    assert trace.y[2] == pytest.approx(roc_auc_score(is_ood, distances.mean(axis=1)), abs=0.002)
    _, neighbors = NearestNeighbors(metric="cosine").fit(pool.outputs.unit).kneighbors(n_neighbors=3)
    assert results.plot_purity().data[0].y[2] == pytest.approx(100 * is_ood[neighbors[is_ood]].mean(), abs=0.5)


def test_umap_colors_by_set_class_and_detector(results, scores):
    _, ood_trace = results.plot_umap().data
    assert get_pool_indices(ood_trace).tolist() == scores.index[scores["set"] == "novel"].tolist()
    class_traces = results.plot_umap(color="class").data
    assert {html.unescape(trace.name) for trace in class_traces} >= set(SPECIAL_CHARACTER_NAMES)
    assert not any("<b>" in text for trace in class_traces for text in trace.hovertext)
    (score_trace,) = results.plot_umap(color="msp").data
    expected = percentileofscore(scores["msp"][scores["set"] == "id"], scores["msp"], kind="mean")
    np.testing.assert_allclose(score_trace.marker.color, expected, atol=1e-3)


def test_umap_colors_by_metadata(image_study):
    paths = sorted(path.relative_to(image_study.parent) for path in image_study.with_name("novel").rglob("*.png"))
    metadata = pd.DataFrame(
        {"path": paths, "site": ["<b>north", "south"] * 40, "rack": list(map("r{}".format, range(80)))}
    )
    metadata.to_csv(image_study.with_name("novel.csv"), index=False)
    results = open_study(replace_in_study(image_study, '"novel"', '"novel.csv"'))
    indices_by_name = {trace.name: get_pool_indices(trace).tolist() for trace in results.plot_umap(color="site").data}
    assert indices_by_name == {
        "&lt;b&gt;north": list(range(120, 200, 2)),
        "south": list(range(121, 200, 2)),
        "(missing)": list(range(120)),
    }
    point_counts = {trace.name: len(trace.x) for trace in results.plot_umap(color="rack").data}
    assert (len(point_counts), point_counts["60 others"], sum(point_counts.values())) == (22, 60, 200)


def test_gallery_shows_the_worst_errors(results, scores, trained_study):
    figure = results.plot_gallery(detector="energy", count=5)
    false_positives = scores[scores["set"] == "id"].nlargest(2, "energy")
    false_negatives = scores[scores["set"] == "novel"].nsmallest(3, "energy")
    rows = pd.concat([false_positives, false_negatives]).itertuples()
    expected = [np.asarray(Image.open(trained_study.parent / row.set / row.image)) for row in rows]
    np.testing.assert_array_equal(decode_gallery(figure), expected)


def test_gallery_of_an_audit_set_shows_its_top_ranks(results, trained_study):
    names = results.audit()["image"].head(12)
    expected = [np.asarray(Image.open(trained_study.parent / "incoming" / name)) for name in names]
    np.testing.assert_array_equal(decode_gallery(results.plot_gallery("incoming")), expected)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("plot_roc", {"ood": "incoming"}, "is an audit set"),
        ("plot_pr", {"detectors": "msp"}, "must be a list"),
        ("plot_umap", {"color": "brigthness"}, 'Did you mean "brightness"'),
        ("plot_umap", {"color": [1, 2]}, "color must be"),
        ("plot_k_sensitivity", {"detectors": ["msp"]}, "parameter k"),
        ("plot_k_sensitivity", {"metric": "auc"}, 'Did you mean "auroc"'),
        ("plot_gallery", {"count": 0}, "count must be"),
        ("plot_gallery", {"name": "incoming", "kind": "errors"}, "needs an OOD set"),
        ("show", {"port": 70_000}, "port must be"),
        ("show", {"allowed_hosts": "hub.example.org"}, "must be a list"),
        ("show", {"base_path": "/a/../b"}, "must be a URL path"),
    ],
)
def test_invalid_arguments_name_the_cause(results, method, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        getattr(results, method)(**arguments)


def test_gallery_of_precomputed_outputs_is_refused(outputs_study):
    with pytest.raises(InvalidInputError, match="only precomputed outputs"):
        open_study(outputs_study).plot_gallery()


@pytest.mark.slow
def test_plots_do_not_import_streamlit(tmp_path):
    study = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]')
    code = (
        "import sys, oodscope\n"
        "results = oodscope.open_study(sys.argv[1])\n"
        "results.plot_roc(), results.plot_k_sensitivity(), results._repr_html_()\n"
        "assert 'streamlit' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, study], check=True)
