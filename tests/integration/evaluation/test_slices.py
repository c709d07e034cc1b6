"""Metrics by column, the worst slices and the risk–coverage curve, against literal computations on the export."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from oodscope import InvalidInputError, analysis, open_study
from oodscope_dashboard import figures
from support.factories import write_seeds_study, write_study
from support.manual import read_code_blocks

IMAGE_COUNT = 400


def write_features(path, rng, is_ood):
    """Write logits that are less confident for OOD images, except from camera 3, and for ID images from site "=b"."""
    cameras = rng.integers(1, 7, IMAGE_COUNT)
    sites = rng.choice(["a", "=b", "c", "d"], IMAGE_COUNT)
    labels = rng.integers(2, size=IMAGE_COUNT)
    mean_margins = np.where(cameras == 3, 3, 0) if is_ood else np.where(sites == "=b", 1.5, 4)
    margins = rng.normal(mean_margins).round(1)  # The rounding gives tied scores.
    logits = np.eye(2)[labels] * margins[:, None]
    columns = {
        "features": list(rng.normal(size=(IMAGE_COUNT, 4))),
        "logits": list(logits),
        "label": labels + 2 * is_ood,
        "camera": cameras,
        "site": sites,
        "exposure": rng.random(IMAGE_COUNT),
    }
    if is_ood:
        columns["source"] = rng.choice(["web", "scan"], IMAGE_COUNT)
    elif path.stem == "id":
        columns["label"] = np.where(np.arange(IMAGE_COUNT) < 10, -1, labels)
    pd.DataFrame(columns).to_parquet(path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slices")
    rng = np.random.default_rng(0)
    for name in ("train", "id", "far", "near", "incoming"):
        write_features(directory / f"{name}.parquet", rng, is_ood=name not in ("train", "id"))
    sets = "\n".join(
        f'{key} = "{key.split(".")[-1]}.parquet"' for key in ("train", "id", "ood.far", "ood.near", "audit.incoming")
    )
    return write_study(directory, sets, '[detectors]\nuse = ["msp", "energy"]')


@pytest.fixture(scope="module")
def results(study):
    return open_study(study)


@pytest.fixture(scope="module")
def images(results):
    """Return the export's rows of the pool "far", with each image's error under `msp` at a false-alarm rate of 5%."""
    rows = results.scores().query("pool == 'far'")
    is_ood = rows["set"] == "far"
    threshold = np.quantile(rows["msp"][~is_ood], 0.95, method="inverted_cdf")
    return rows.assign(is_ood=is_ood, is_error=(rows["msp"] > threshold) != is_ood)


def test_table_by_column_matches_scikit_learn(results, images):
    table = results.table(by="camera").query("ood == 'far' and detector == 'msp'")
    assert table["camera"].tolist() == list("123456")
    for row, (_, group) in zip(table.itertuples(), images.groupby("camera"), strict=True):
        ood_errors = group["is_error"][group["is_ood"]]
        assert (row.id_images, row.ood_images) == (len(group) - len(ood_errors), len(ood_errors))
        assert_allclose(row.auroc, roc_auc_score(group["is_ood"], group["msp"]))
        assert_allclose(row.aupr, average_precision_score(group["is_ood"], group["msp"]))
        assert_allclose(row.false_alarm_rate, group["is_error"][~group["is_ood"]].mean())
        interval = stats.binomtest(ood_errors.sum(), len(ood_errors)).proportion_ci(method="wilson")
        assert_allclose([row.miss_rate, row.miss_rate_low, row.miss_rate_high], [ood_errors.mean(), *interval], 1e-5)
        assert row.auroc_low < row.auroc < row.auroc_high


def test_value_without_id_images_is_compared_with_all_id_images(results, images):
    table = results.table(by="source").query("ood == 'far' and detector == 'msp'").set_index("source")
    assert table["compared_with"].to_dict() == {"scan": "all ID", "web": "all ID", "(missing)": "all OOD"}
    assert table.loc["web", "id_images"] == 0
    assert np.isnan(table.loc["web", "false_alarm_rate"])
    rows = images[images["source"] != "scan"]
    assert_allclose(table.loc["web", "auroc"], roc_auc_score(rows["is_ood"], rows["msp"]))


def test_table_by_column_averages_over_seeds(tmp_path):
    results = open_study(write_seeds_study(tmp_path))
    table = results.table(by="label").set_index(["detector", "label"])
    rows = results.scores().query("label == '1'")
    aurocs = [roc_auc_score(group["set"] == "far", group["rmd"]) for _, group in rows.groupby("seed")]
    assert_allclose(table.loc[("rmd", "1"), "auroc"], np.mean(aurocs))


def test_table_command_bins_numbers_and_escapes_values(cli, study):
    completed = cli("table", study, "--by", "exposure", "--intervals", "--format", "csv")
    table = pd.read_csv(io.StringIO(completed.stdout)).query("ood == 'far' and detector == 'msp'")
    assert len(table) == 5
    assert table[["id_images", "ood_images"]].sum().tolist() == [IMAGE_COUNT, IMAGE_COUNT]
    assert (table["aupr_low"] < table["aupr"]).all()
    assert ",'=b," in cli("table", study, "--by", "site", "--format", "csv").stdout
    assert "Miss rate" in cli("table", study, "--by", "site").stdout
    assert 'Did you mean "camera"?' in cli("table", study, "--by", "Camera").stderr


def test_worst_slices_match_fishers_test(results, images):
    slices = results.find_worst_slices("msp", "far")
    assert slices[["error", "column", "value"]].to_numpy().tolist() == [
        ["miss", "camera", "3"],
        ["false alarm", "site", "=b"],
    ]
    ood_images = images[images["is_ood"]]
    is_inside = ood_images["camera"] == 3
    inside = ood_images["is_error"][is_inside]
    outside = ood_images["is_error"][~is_inside]
    counts = [[inside.sum(), (~inside).sum()], [outside.sum(), (~outside).sum()]]
    worst = slices.iloc[0]
    assert_allclose(worst["p_value"], stats.fisher_exact(counts, "greater").pvalue)
    # Cameras, sites and exposure bins on both sides, 2 OOD labels and 2 sources, and 3 ID labels with "(missing)".
    assert_allclose(worst["p_corrected"] / worst["p_value"], 2 * (6 + 4 + 5) + 2 + 2 + 3)
    assert worst["sentence"] == (
        f"msp misses {inside.mean():.0%} of OOD images with camera 3, against {outside.mean():.0%} elsewhere."
    )
    mask = analysis.bin_pool_column(results.pool("far"), worst["column"]).get_mask(worst["value"])
    assert mask.tolist() == (images["camera"] == 3).tolist()


def test_worst_slices_cover_every_ood_set_and_name_false_alarms_once(results):
    slices = results.find_worst_slices("msp")
    assert sorted(slices.query("error == 'miss'")["ood"]) == ["far", "near"]
    assert slices.query("error == 'false alarm'")["value"].tolist() == ["=b"]
    assert results.find_worst_slices("msp", columns=["exposure"]).empty


def compute_literal_curve(results, ood_weight=1):
    pool = results.pool("far")
    images = pool.images.assign(score=pool.scores("msp")).query("label != ''")
    is_ood = images["set"] == "far"
    is_error = is_ood | (images["label"] != images["prediction"])
    weights = np.where(is_ood, ood_weight, 1)
    points = []
    for threshold in sorted(set(images["score"])):
        is_accepted = images["score"] <= threshold
        risk = np.average(is_error[is_accepted], weights=weights[is_accepted])
        points.append((threshold, weights[is_accepted].sum() / weights.sum(), risk))
    return pd.DataFrame(points, columns=["threshold", "coverage", "risk"])


@pytest.mark.parametrize(("ood_rate", "ood_weight"), [(None, 1), (0.2, 390 / 4 / IMAGE_COUNT)])
def test_risk_coverage_matches_literal_formula(results, ood_rate, ood_weight):
    expected = compute_literal_curve(results, ood_weight)
    curve = results.compute_risk_coverage("msp", ood_rate=ood_rate)
    assert_allclose(curve[expected.columns], expected, atol=1e-12)
    assert_allclose(figures.plot_risk_coverage(curve).data[0].y, expected["risk"], atol=1e-12)


def test_accuracy_threshold_has_the_largest_coverage_that_reaches_the_target(results):
    expected = compute_literal_curve(results).query("risk <= 0.15").iloc[-1]
    point = results.find_accuracy_threshold("msp", 0.85)
    assert_allclose([point.threshold, point.coverage, 1 - point.accuracy], expected)
    curve = results.compute_risk_coverage("msp")
    assert analysis.find_accuracy_threshold(curve[curve["risk"] > 0], 1) is None


def test_risk_coverage_needs_a_classifier(tmp_path):
    with pytest.raises(InvalidInputError, match="needs a classifier"):
        open_study(write_seeds_study(tmp_path)).compute_risk_coverage("rmd")


@pytest.mark.parametrize(
    ("method_name", "arguments", "expected_message"),
    [
        ("table", {"by": ["camera"]}, "by must be of type str"),
        ("table", {"by": "brightness"}, 'no column "brightness"'),
        ("formatted_table", {"by": "camera", "layout": "paper"}, 'requires layout="long"'),
        ("find_worst_slices", {"ood": "incoming"}, "is an audit set"),
        ("find_worst_slices", {"columns": "camera"}, "list of names"),
        ("find_worst_slices", {"columns": ["camra"]}, 'Did you mean "camera"'),
        ("find_worst_slices", {"false_alarm_rate": 5}, "false_alarm_rate must be"),
        ("compute_risk_coverage", {"detector": "msp", "ood_rate": 1}, "ood_rate must be below 1"),
        ("find_accuracy_threshold", {"detector": "msp", "target_accuracy": 95}, "target_accuracy must be"),
    ],
)
def test_invalid_argument_is_named(results, method_name, arguments, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        getattr(results, method_name)(**arguments)


def test_slices_guide_runs(study, monkeypatch, capsys):
    monkeypatch.chdir(study.parent)
    exec("".join(code for language, code in read_code_blocks("docs/guides/slices.md") if language == "python"), {})
    output = capsys.readouterr().out
    assert "of OOD images with camera 3" in output
    assert "Accept scores up to" in output
