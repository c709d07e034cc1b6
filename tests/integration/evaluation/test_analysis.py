"""The functions of `oodscope.analysis` and the metrics tables, compared with independent computations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image
from scipy.spatial import Delaunay
from scipy.special import expit, logit
from scipy.stats import norm, spearmanr
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.support.coverage_simulation import estimate_independent_coverage, estimate_transductive_coverage
from oodscope import OodscopeError, Outputs, analysis, open_study, score
from oodscope.detectors.external.from_file import ScoreFileDetector
from oodscope.display.selection import find_points_in_polygon
from oodscope.evaluation.image_analysis import distort_image
from oodscope.evaluation.metrics_table import find_significant_best
from oodscope.evaluation.prevalence import _iter_subsamples
from oodscope_dashboard import figures
from support.factories import (
    append_to_study,
    make_blob_outputs,
    replace_in_study,
    save_outputs,
    write_outputs_study,
    write_seeds_study,
    write_study,
)
from support.reference_implementations import find_pool_neighbors

SET_SIZE = 120  # of both `id` and `far` in the `pool` fixture
OOD_INDEX = 130  # the pool index of an arbitrary OOD image
Z_CRITICAL_95 = norm.ppf(0.975)
SCORE_FILE_DETECTOR = '{ name = "external", scores = "external.csv" }'


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return open_study(write_outputs_study(tmp_path_factory.mktemp("analysis"), feature_dim=5))


@pytest.fixture
def pool(results):
    return results.pool("far")


def compare_score_pairs(pool, detector):
    """Return 1 where an OOD score exceeds an ID score and 0.5 where they are equal, shape (n_ood, n_id)."""
    id_scores, ood_scores = pool.split(pool.scores(detector))
    return (ood_scores[:, None] > id_scores) + 0.5 * (ood_scores[:, None] == id_scores)


@pytest.mark.parametrize(("auroc", "set_sizes"), [(0.75, (300, 300)), (0.95, (500, 100))])
def test_auroc_interval_coverage_is_between_93_and_97_percent(auroc, set_sizes):
    auroc_coverage, *_ = estimate_independent_coverage(auroc, set_sizes, trial_count=1000, resample=False)
    assert 0.93 <= auroc_coverage <= 0.97


@pytest.mark.slow
def test_bootstrap_interval_coverage_is_at_least_90_percent():
    _, *bootstrap_coverages = estimate_independent_coverage(0.85, (150, 150), trial_count=300)
    assert min(bootstrap_coverages) >= 0.9


@pytest.mark.slow
def test_jackknife_interval_covers_transductive_auroc_where_delong_does_not():
    jackknife_coverages, delong_coverage = estimate_transductive_coverage(
        "typicality-mean", (200, 200), trial_count=100
    )
    assert jackknife_coverages[0] >= 0.92
    assert delong_coverage < 0.85


def test_paired_auroc_test_matches_delong(pool):
    comparisons = np.array([compare_score_pairs(pool, detector) for detector in ("msp", "knn-plus")])
    covariance = (np.cov(comparisons.mean(axis=2)) + np.cov(comparisons.mean(axis=1))) / SET_SIZE
    contrast = np.array([1, -1])
    difference = contrast @ comparisons.mean(axis=(1, 2))
    standard_error = np.sqrt(contrast @ covariance @ contrast)

    row = analysis.paired_test(pool, "msp", "knn-plus").iloc[0]
    assert_allclose(row["difference"], difference)
    assert_allclose(row["high"], difference + Z_CRITICAL_95 * standard_error)
    assert_allclose(row["p_value"], 2 * norm.sf(abs(difference) / standard_error))


@pytest.mark.parametrize("detector", ["msp", "typicality"])
def test_paired_test_of_detector_with_itself_has_p_value_one(pool, detector):
    assert analysis.paired_test(pool, detector, detector)["p_value"].tolist() == [1] * 4


def test_intervals_tie_equivalent_detector_with_best_but_not_weak_detector(pool):
    detectors = ["scale", "knn-distance(k=1)", "knn-plus(k=1)"]
    intervals = analysis.intervals(pool, "auroc", detectors).set_index("detector")
    assert intervals["tied_with_best"].to_dict() == {"knn-distance(k=1)": True, "knn-plus(k=1)": True, "scale": False}
    assert intervals["value"].between(intervals["low"], intervals["high"], inclusive="neither").all()


def test_intervals_separate_weak_detector_from_best_among_thirty(pool):
    detectors = ["scale", *(f"knn-distance(k={k})" for k in range(1, 30))]
    intervals = analysis.intervals(pool, "aupr", detectors).set_index("detector")
    assert not intervals["tied_with_best"]["scale"]


def test_find_significant_best_requires_best_value_in_six_of_six_seeds():
    values = np.array([[0.9 + seed / 100, 0.8, 0.5] for seed in range(6)])  # shape (n_seeds, n_detectors)
    assert find_significant_best(values) == 0
    assert find_significant_best(values[:5]) is None
    assert find_significant_best(values[:, [0, 0, 1]]) is None
    values[0, 1] = 0.99
    assert find_significant_best(values) is None


def test_table_has_mean_std_and_significance_star_over_seeds(tmp_path):
    is_ood = np.repeat([0, 1], 30)
    aurocs = []
    for seed in range(6):
        train, id_outputs, ood_outputs = make_blob_outputs(seed=seed)
        for outputs in (train, id_outputs, ood_outputs):
            save_outputs(tmp_path / f"{outputs.name}{seed}.npz", outputs)
        scores = np.r_[score("scale", train, id_outputs), score("scale", train, ood_outputs)]
        aurocs.append(roc_auc_score(is_ood, scores))
    study_path = write_study(
        tmp_path,
        'train = "train0.npz"\nid = "id0.npz"\nood.ood = "ood0.npz"',
        '[detectors]\nuse = ["scale", "mahalanobis"]\n'
        '[models.six]\noutputs = "{set}{seed}.npz"\nseeds = [0, 1, 2, 3, 4, 5]\n'
        '[models.two]\noutputs = "{set}{seed}.npz"\nseeds = [0, 1]',
    )
    results = open_study(study_path)
    table = results.table().set_index(["model", "detector"])
    assert_allclose(table["auroc"]["six", "scale"], np.mean(aurocs))
    assert_allclose(table["auroc_sd"]["six", "scale"], np.std(aurocs, ddof=1))
    assert table.index[table["auroc_star"]].tolist() == [("six", "mahalanobis")]
    assert "two: No star: a Wilcoxon test needs 6 seeds" in results.formatted_table()


def test_table_interval_is_for_mean_over_seeds(tmp_path):
    results = open_study(write_seeds_study(tmp_path))
    table = results.table("m", with_intervals=True).set_index("detector")
    for metric in ("auroc", "aupr"):
        assert table[metric].between(table[f"{metric}_low"], table[f"{metric}_high"], inclusive="neither").all()

    pools = [results.pool("far", "m", seed) for seed in range(3)]
    comparisons = np.mean([compare_score_pairs(pool, "knn-distance") for pool in pools], axis=0)
    auroc = comparisons.mean()
    placement_variance = comparisons.mean(axis=0).var(ddof=1) + comparisons.mean(axis=1).var(ddof=1)
    standard_error = np.sqrt(placement_variance / len(comparisons))
    logit_margin = Z_CRITICAL_95 * standard_error / (auroc * (1 - auroc))
    expected = expit([logit(auroc) - logit_margin, logit(auroc) + logit_margin])
    assert_allclose(table.loc["knn-distance", ["auroc_low", "auroc_high"]].tolist(), expected)
    assert_allclose(results.intervals("far", "m")["value"], table["auroc"])


def compute_holm_p_values(p_values):
    scaled_p_values = np.array([p_value * (p_values >= p_value).sum() for p_value in p_values])
    return np.array([min(1, scaled_p_values[p_values <= p_value].max()) for p_value in p_values])


def test_comparison_with_best_uses_holm_correction_and_matches_ties(results, pool):
    intervals = results.intervals("far")
    assert intervals["value"].idxmax() == 0
    best, *others = intervals["detector"]
    raw_p_values = np.array([analysis.paired_test(pool, best, other)["p_value"][0] for other in others])
    expected = compute_holm_p_values(raw_p_values)
    assert_allclose([results.compare(other, best, "far")["p_corrected"][0] for other in others], expected)
    assert intervals["tied_with_best"][1:].tolist() == (expected >= 0.05).tolist()
    # The correction must change at least one conclusion for this test to detect its absence.
    assert ((raw_p_values < 0.05) & (expected >= 0.05)).any()


def test_single_score_file_belongs_to_no_model_or_seed(tmp_path):
    study_path = write_seeds_study(tmp_path)
    scores = open_study(study_path).scores().query("seed == 0")
    scores[["set", "row", "rmd"]].rename(columns={"rmd": "score"}).to_csv(tmp_path / "external.csv", index=False)
    results = open_study(replace_in_study(study_path, "use = [", f"use = [{SCORE_FILE_DETECTOR}, "))

    rows = results.table(with_intervals=True).query("detector == 'external'")
    assert rows[["model", "seeds"]].to_numpy().tolist() == [["external.csv", 1]]
    assert rows["auroc"].item() == pytest.approx(roc_auc_score(scores["set"] == "far", scores["rmd"]))
    (formatted_row,) = [line for line in results.formatted_table().splitlines() if "external" in line]
    assert "±" not in formatted_row
    assert results.scores().dropna(subset="external")["model"].tolist() == ["external.csv"] * len(scores)


def test_percentile_is_consistent_across_analyses(pool):
    scores = pool.scores("msp")
    expected = 100 * np.mean(scores[:SET_SIZE] < scores[OOD_INDEX])
    percentiles = analysis.Subject.in_pool(pool, OOD_INDEX).percentiles().set_index("detector")
    assert percentiles["percentile"]["msp"] == expected
    assert pool.compute_percentiles("msp")[OOD_INDEX] == expected
    assert analysis.disagreement(pool, "msp", "rmd")["first"][OOD_INDEX] == expected


def test_at_threshold_passes_exact_fraction_of_id_images(tmp_path):
    pool = open_study(write_outputs_study(tmp_path, query_count=1400)).pool()
    true_negative_counts = [analysis.at_threshold(pool, "rmd", percent / 100).passed for percent in range(101)]
    assert true_negative_counts == [14 * percent for percent in range(101)]


@pytest.mark.parametrize(("width", "height"), [(40, 40), (64, 30)])
def test_distort_image_rotates_without_blank_corners(width, height):
    image = Image.new("RGB", (width, height), (200, 150, 100))
    assert np.array_equal(distort_image(image, rotation=45), image)
    center_x, center_y = width // 2, height // 2
    image.paste("white", (center_x + 5, center_y - 3, center_x + 11, center_y + 3))
    assert distort_image(image, rotation=90).getpixel((center_x, center_y - 8)) == (255, 255, 255)


def test_purity_excludes_query_image(results, pool):
    _, neighbor_indices = NearestNeighbors(n_neighbors=7, metric="cosine").fit(pool.outputs.features).kneighbors()
    expected = (neighbor_indices >= SET_SIZE).mean(axis=1)
    assert_allclose(analysis.purity_by_image(pool, 7)["ood_share"], expected)
    row = analysis.purity(results).set_index("k").loc[7]
    assert_allclose(row["id_ood"], 100 * expected[:SET_SIZE].mean())
    assert_allclose(row["ood_ood"], 100 * expected[SET_SIZE:].mean())


def test_k_sensitivity_covers_every_detector_with_k(results, pool):
    aurocs = analysis.k_sensitivity(results, "far").set_index(["detector", "k"])["auroc"]
    assert aurocs.groupby("detector").size().tolist() == [100] * 7
    assert aurocs["typicality", 33] == pytest.approx(roc_auc_score(pool.is_target, pool.scores("typicality(k=33)")))


def test_rarity_recomputes_neighbors_in_each_subsample(pool):
    train = Outputs(pool.reference.train.features, labels=pool.reference.train.labels)
    recomputed_aurocs = []
    full_pool_aurocs = []
    for indices in _iter_subsamples(pool, 0.05):
        is_ood = pool.is_target[indices]
        assert is_ood.mean() == pytest.approx(0.05, abs=0.005)
        subsample_scores = score("typicality", train, pool.outputs.features[indices])
        recomputed_aurocs.append(roc_auc_score(is_ood, subsample_scores))
        full_pool_aurocs.append(roc_auc_score(is_ood, pool.scores("typicality")[indices]))
    assert analysis.rarity(pool, ["typicality"], [0.05])["auroc"].item() == pytest.approx(np.mean(recomputed_aurocs))
    assert np.mean(recomputed_aurocs) != pytest.approx(np.mean(full_pool_aurocs), abs=1e-3)


@pytest.mark.parametrize(("side", "label", "opposite_set"), [("ood", "8", "id"), ("id", "2", "far")])
def test_class_metrics_compare_one_class_with_opposite_set(pool, side, label, opposite_set):
    aurocs = analysis.class_metrics(pool, "msp").set_index(["side", "label"])["auroc"]
    is_included = (pool.images["label"] == label) | (pool.images["set"] == opposite_set)
    expected = roc_auc_score(pool.is_target[is_included], pool.scores("msp")[is_included])
    assert aurocs[side, label] == pytest.approx(expected)


def test_mistaken_for_counts_predicted_classes(pool):
    actual = analysis.mistaken_for(pool, "msp", "8").set_index("id_class")["images"]
    expected = pool.images.query("label == '8'")["prediction"].value_counts()
    assert actual.to_dict() == expected.to_dict()


def test_rank_correlations_match_spearman(pool):
    expected = spearmanr(pool.scores("msp"), pool.scores("rmd")).statistic
    assert analysis.rank_correlations(pool).loc["msp", "rmd"] == pytest.approx(expected)


def test_at_threshold_gives_confusion_matrix_and_precision_at_other_prevalence(pool):
    id_scores, ood_scores = pool.split(pool.scores("msp"))
    threshold = np.sort(id_scores)[107]
    true_positive_count = (ood_scores > threshold).sum()
    outcome = analysis.at_threshold(pool, "msp", 0.9)
    assert outcome.counts.to_numpy().tolist() == [[12, 108], [true_positive_count, SET_SIZE - true_positive_count]]
    assert outcome.false_alarms[0] == id_scores.argmax()
    assert outcome.misses[0] == SET_SIZE + ood_scores.argmin()
    expected_precision = 0.02 * true_positive_count / (0.02 * true_positive_count + 0.98 * 12)
    assert outcome.precision(0.02) == pytest.approx(expected_precision)


def test_deviations_sum_to_typicality_score(pool):
    terms = analysis.deviations(pool, OOD_INDEX)
    assert terms.members.tolist() == [OOD_INDEX, *find_pool_neighbors(pool.outputs.features, OOD_INDEX, 9)]
    assert terms.by_member["cost"].sum() == pytest.approx(pool.scores("typicality")[OOD_INDEX], rel=1e-4)
    means = analysis.deviations(pool, OOD_INDEX, "typicality-mean").by_direction["mean"]
    assert (means**2).sum() == pytest.approx(pool.scores("typicality-mean")[OOD_INDEX], rel=1e-4)


def test_external_image_is_scored_as_pool_member_without_writing_files(image_study):
    directory = image_study.parent
    pool = open_study(image_study).pool("novel")
    analysis.Subject.in_pool(pool, 0).percentiles()  # Caches the pool's scores.
    original_paths = sorted(directory.rglob("*"))
    subject = analysis.Subject.of_picture(pool, Image.open(directory / "incoming/4-001.png").rotate(30))
    actual = subject.percentiles().set_index("detector")["score"]["typicality"]
    extended_features = np.vstack([subject.outputs.features, pool.outputs.features])
    assert actual == pytest.approx(score("typicality", pool.reference.train, extended_features)[0], rel=1e-3)
    assert sorted(directory.rglob("*")) == original_paths


@given(st.integers(0, 10_000))
def test_find_points_in_polygon_matches_triangulation(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)
    vertices = rng.uniform(0.2, 2, (8, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    points = rng.normal(size=(300, 2))
    triangles = [Delaunay([[0, 0], vertices[index - 1], vertices[index]]) for index in range(8)]
    is_inside = np.any([triangle.find_simplex(points) >= 0 for triangle in triangles], axis=0)
    assert find_points_in_polygon(points, vertices).tolist() == np.flatnonzero(is_inside).tolist()


def test_five_image_study_has_projection_and_every_analysis(tmp_path):
    for set_name, count in (("train", 2), ("id", 2), ("ood", 1)):
        features = np.random.default_rng(count).normal(size=(count, 3)) + len(set_name)
        np.savez(tmp_path / f"{set_name}.npz", features=features)
    results = open_study(write_study(tmp_path, 'train = "train.npz"\nid = "id.npz"\nood.one = "ood.npz"'))
    results.run()
    assert len(np.unique(results.pool().coordinates, axis=0)) == 3
    assert analysis.k_sensitivity(results, "one").query("detector == 'knn-plus'")["k"].max() == 2


def test_projection_keeps_classes_together(results):
    pool = results.pool("incoming")
    _, neighbor_indices = NearestNeighbors(n_neighbors=1).fit(pool.coordinates[:SET_SIZE]).kneighbors()
    labels = pool.id_set.labels
    assert (labels[neighbor_indices[:, 0]] == labels).mean() > 0.9


def test_precision_recall_figure_shows_chance_level(tmp_path):
    study_path = write_outputs_study(tmp_path, query_count=100)
    _, _, ood_outputs = make_blob_outputs(query_count=260)
    save_outputs(tmp_path / "far.npz", ood_outputs)
    curves = analysis.curves(open_study(study_path).pool(), ["msp"])
    assert figures.precision_recall(curves).data[-1].name == "chance, 0.72"


def test_data_check_finds_duplicates_skipped_files_and_format_differences(cli, image_study):
    directory = image_study.parent
    Image.open(directory / "train/=1+1/2-005.png").save(directory / "id/=1+1/copy.bmp")
    enlarged_image = Image.open(directory / "id/=1+1/2-001.png").resize((48, 48), Image.Resampling.BICUBIC)
    enlarged_image.save(directory / "novel/cross/near.jpg", quality=95)
    (directory / "novel/noise/empty.png").touch()
    for path in (directory / "incoming").iterdir():
        Image.open(path).convert("L").resize((64, 64)).save(path)

    results = open_study(append_to_study(image_study, '[detectors]\nuse = ["msp"]'))
    data_check = analysis.data_check(results)
    pairs = {
        (results.sets[name].image_names[index], results.sets[reference_name].image_names[reference_index], is_exact)
        for name, index, reference_name, reference_index, is_exact in data_check.duplicates.itertuples(index=False)
    }
    assert {("=1+1/copy.bmp", "=1+1/2-005.png", True), ("cross/near.jpg", "=1+1/2-001.png", False)} <= pairs
    assert data_check.duplicates["exact"].sum() == 1
    assert data_check.skipped["image"].tolist() == ["noise/empty.png"]
    expected_finding = (
        '"incoming" differs from "train" in size (64 × 64 against 24 × 24), colour (greyscale against RGB)'
    )
    assert expected_finding in data_check.findings[-1]
    stderr = cli("run", image_study).stderr
    assert all(finding in stderr for finding in data_check.findings)


@pytest.mark.parametrize(
    "csv_options", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-16", "lineterminator": "\r\n"}]
)
def test_score_file_detector_matches_detector_that_produced_scores(outputs_study, csv_options):
    scores = open_study(outputs_study).scores().drop_duplicates(["set", "row"]).sample(frac=1, random_state=0)
    score_rows = scores[["set", "row", "rmd"]].rename(columns={"rmd": "Score"})
    score_path = outputs_study.with_name("external.csv")
    score_rows.to_csv(score_path, index=False, **csv_options)
    append_to_study(outputs_study, f"[detectors]\nuse = [{SCORE_FILE_DETECTOR}]")
    pool = open_study(outputs_study).pool()
    assert_allclose(pool.scores("external(group=4)"), pool.scores("rmd(group=4)"))
    pd.testing.assert_series_equal(analysis.rarity(pool, ["external"])["aupr"], analysis.rarity(pool, ["rmd"])["aupr"])

    score_rows.query("row != 7").to_csv(score_path, index=False, **csv_options)
    with pytest.raises(OodscopeError, match='no score for row 7 of set "id"'):
        open_study(outputs_study).table()


@pytest.mark.parametrize("cell", ["1,234", "n/a", "", "nan"])
def test_score_file_error_names_line_of_ambiguous_or_non_numeric_score(outputs_study, cell):
    outputs_study.with_name("external.csv").write_text(f"set;row;score\nid;0;7\nid;1;{cell}\n")
    append_to_study(outputs_study, f"[detectors]\nuse = [{SCORE_FILE_DETECTOR}]")
    with pytest.raises(OodscopeError, match=f'line 3: the score "{cell}"'):
        open_study(outputs_study).table()


@pytest.mark.parametrize(("first", "second"), [("1,260.5", "−0.25"), ("1.260,5", "-0,25"), ("1 260,5", "-2,5E-1")])
def test_score_file_accepts_unambiguous_number_separators(tmp_path, first, second):
    score_path = tmp_path / "external.csv"
    score_path.write_text(f"set;row;score\nid;0;{first}\nid;1;{second}\n")
    assert list(ScoreFileDetector("external", score_path).table.scores.values()) == [1260.5, -0.25]


def test_detector_label_cannot_import_code(pool):
    with pytest.raises(OodscopeError, match="Unknown detector"):
        pool.scores("os:getcwd")
