"""The evaluation protocol: tuning, OOD groups, shifted sets, failure detection and per-seed score files."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score

from oodscope import Detector, OodscopeError, Outputs, analysis, open_study, score
from oodscope.detectors.checks import make_blob_outputs
from oodscope.detectors.grid import list_candidates
from oodscope.experiment.run import Run
from oodscope.numerics.metrics import compute_aurc
from support.factories import append_to_study, replace_in_study, write_protocol_study, write_study

TEST_SETS_TOML = 'train = "train0.npz"\nid = "id0.npz"\nood.far = "far0.npz"'
TUNING_SETS_TOML = '[data.tune]\nid = "tune-id0.npz"\nood = "tune-ood0.npz"'
TUNED_KNN_TOML = '[detectors]\nuse = [{ name = "knn", tune = { k = [1, 150] } }]'
PROTOCOL_SET_SIZE = 90  # the number of images in each set of `write_protocol_study`, except `train`


def compute_auroc(id_scores, ood_scores):
    return roc_auc_score([0] * len(id_scores) + [1] * len(ood_scores), np.r_[id_scores, ood_scores])


def compute_expected_aurc(scores, errors):
    return np.mean([errors[scores <= threshold].mean() for threshold in scores])


def load_arrays(results, set_name, seed):
    return np.load(results.study.directory / f"{set_name}{seed}.npz")


def write_tuning_study(directory, best_tuning_ks=(1,)):
    """Write unit vectors for which each seed's tuning sets favour its K in `best_tuning_ks`, and its test sets do not.

    K = 1 misses OOD samples in the small training cluster at 150°. K = 150 misses those at 20°, between two clusters.
    """
    rng = np.random.default_rng(0)

    def sample_cluster(degrees, count=40):
        angles = np.radians(rng.normal(degrees, 1, count))
        return np.c_[np.cos(angles), np.sin(angles)]

    for seed, best_k in enumerate(best_tuning_ks):
        features_by_set = {
            "train": np.r_[sample_cluster(0, 100), sample_cluster(40, 100), sample_cluster(150, 60)],
            "id": sample_cluster(0),
            "tune-id": sample_cluster(0),
            "tune-ood": sample_cluster(20 if best_k == 1 else 150),
            "far": sample_cluster(150 if best_k == 1 else 20),
        }
        for name, features in features_by_set.items():
            np.savez(directory / f"{name}{seed}.npz", features=features)
    return write_study(directory, f"{TEST_SETS_TOML}\n{TUNING_SETS_TOML}", TUNED_KNN_TOML)


def compute_knn_auroc(results, seed, k):
    train_features = load_arrays(results, "train", seed)["features"]
    id_distances = cdist(load_arrays(results, "id", seed)["features"], train_features)
    ood_distances = cdist(load_arrays(results, "far", seed)["features"], train_features)
    return compute_auroc(np.sort(id_distances)[:, k - 1], np.sort(ood_distances)[:, k - 1])


def test_tuning_selects_parameters_per_seed_from_tuning_sets_only(tmp_path):
    study_path = write_tuning_study(tmp_path, best_tuning_ks=(1, 150))
    results = open_study(append_to_study(study_path, '[models.m]\noutputs = "{set}{seed}.npz"\nseeds = [0, 1]'))
    metrics = analysis.metrics_by_seed(results, "m")
    assert metrics["chosen"].tolist() == ["k=1", "k=150"]
    for seed, (selected_k, rejected_k) in enumerate([(1, 150), (150, 1)]):
        expected_auroc = compute_knn_auroc(results, seed, selected_k)
        assert metrics["auroc"][seed] == pytest.approx(expected_auroc, abs=0.01)
        assert compute_knn_auroc(results, seed, rejected_k) > expected_auroc + 0.3
    assert "knn-plus(tuned) chose, seed by seed, k=1; k=150." in results.formatted_table(model="m")
    assert results.intervals("far", "m")["value"].item() == pytest.approx(metrics["auroc"].mean())
    pool = results.pool("far", "m", 1)
    assert_allclose(pool.scores("knn"), pool.scores("knn-plus(k=150)"))


def test_tuning_job_reads_no_test_set_and_searches_once(tmp_path, monkeypatch, operation_counts):
    accessed_set_names = set()
    original_get_outputs = Run.get_outputs

    def record_access(run, image_set):
        accessed_set_names.add(image_set.name)
        return original_get_outputs(run, image_set)

    monkeypatch.setattr(Run, "get_outputs", record_access)
    study_path = replace_in_study(write_tuning_study(tmp_path), "[1, 150]", "[1, 5, 120, 150, 200]")
    results = open_study(study_path)
    *earlier_jobs, tuning_job = results.workspace.list_runs()[0].jobs
    for job in earlier_jobs:
        job.run()
    assert tuning_job in results.plan().jobs
    assert not operation_counts["searched"]

    accessed_set_names.clear()
    tuning_job.run()
    assert accessed_set_names == {"train", "tune-id", "tune-ood"}
    assert operation_counts["searched"] == 80
    results.table()
    assert operation_counts["searched"] == 160

    np.savez(tmp_path / "far0.npz", features=np.ones((5, 2)))
    open_study(study_path).table()
    assert operation_counts["searched"] == 165


def test_leak_between_tuning_and_test_sets_is_reported_in_every_format(tmp_path):
    results = open_study(replace_in_study(write_tuning_study(tmp_path), '"tune-ood0.npz"', '"far0.npz"'))
    for table_format in ("text", "latex", "json"):
        assert "Leak: 40 of the 40 images" in results.formatted_table(table_format, layout="paper")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TUNING_SETS_TOML, "", r"needs sets to tune on"),
        ('ood = "tune-ood0.npz"', 'odd = "tune-ood0.npz"', r'unknown key "data.tune.odd". Did you mean "ood"'),
        ("[1, 150]", "[1, 5000]", "k is 5000, but"),
        ("[1, 150]", "[1, 0]", "k is 0, but"),
        ("[1, 150]", "5", "needs lists of values"),
        ("[1, 150]", "[]", "needs lists of values"),
        ("{ k = [", "{ kk = [", 'no parameter "kk"'),
        ("tune = {", "k = 3, tune = {", "both given and under"),
        ('"far0.npz"', '{ path = "far0.npz", group = "Far" }', 'group name "Far"'),
        ('"far0.npz"', '{ path = "far0.npz", grup = "x" }', 'Did you mean "group"'),
        ('"id0.npz"', '{ path = "id0.npz", group = "x" }', 'unknown key "data.id.group"'),
        ('train = "train0.npz"', "", '"data.train" is missing'),
    ],
)
def test_open_study_rejects_invalid_protocol(tmp_path, old, new, message):
    study_path = replace_in_study(write_tuning_study(tmp_path), old, new)
    with pytest.raises(OodscopeError, match=message):
        open_study(study_path)


@pytest.fixture(scope="module")
def preset_results(tmp_path_factory):
    return open_study(write_protocol_study(tmp_path_factory.mktemp("preset"), 'preset = "openood"', seeds=(0, 1)))


def test_preset_fits_react_on_tuning_set_of_each_seed(preset_results):
    pool = preset_results.pool("a", "m", 1)
    train = load_arrays(preset_results, "train", seed=1)
    tuning_features = load_arrays(preset_results, "tune-id", seed=1)["features"]
    threshold = np.quantile(tuning_features, pool.run.get_detector("react").quantile)
    clipped_logits = np.minimum(pool.outputs.features, threshold) @ train["head_weight"].T + train["head_bias"]
    assert_allclose(pool.scores("react"), -logsumexp(clipped_logits, axis=1))


def test_preset_skips_grid_values_that_exceed_data_size(preset_results):
    (detectors,) = (run["detectors"] for run in preset_results.record("m")["runs"] if run["seed"] == 1)
    assert len(detectors) == 14
    is_skipped = [trial["auroc"] is None for trial in detectors["knn-plus(tuned)"]["trials"]]
    assert is_skipped == [False, False, False, True, True]
    assert detectors["vim(tuned)"]["chosen"] == {"dim": 0}


def test_detector_entry_overrides_preset(tmp_path):
    gen_entry = ', { name = "gen", tune = { top = [2] } }'
    entries = '"ebo", "ash", { name = "ash", kept = 0.2 }, { name = "knn", tune = {} }' + gen_entry
    study_path = write_protocol_study(tmp_path, f'preset = "openood"\nuse = [{entries}]', seeds=(0,))
    *other_detectors, gen = open_study(study_path).study.detectors
    expected_labels = ["energy", "ash(variant=b, tuned)", "ash(kept=0.2, variant=b)", "knn-plus(k=50)"]
    assert [detector.label for detector in other_detectors] == expected_labels
    assert [candidate.top for candidate in list_candidates(gen)] == [2] * 7

    replace_in_study(study_path, gen_entry, "")
    replace_in_study(study_path, "\ntune = { id", "\n# { id")
    untuned_table = open_study(study_path).formatted_table(model="m")
    assert "ash(kept=0.1, variant=b)" in untuned_table
    assert "not tuned" in untuned_table


def compute_expected_near_metrics(results, seed):
    """Return the metrics of MSP on the group "near", which consists of the sets "a" and "b"."""
    scores = {}
    errors = {}
    for name in ("id", "blurred", "a", "b"):
        arrays = load_arrays(results, name, seed)
        scores[name] = -softmax(arrays["logits"], axis=1).max(axis=1)
        errors[name] = arrays["logits"].argmax(axis=1) != arrays["labels"]
    near_scores = [scores["a"], scores["b"]]
    full_spectrum_scores = np.r_[scores["id"], scores["blurred"]]
    pool_errors = np.r_[errors["id"], np.ones(PROTOCOL_SET_SIZE)]
    pool_aurcs = [compute_expected_aurc(np.r_[scores["id"], ood_scores], pool_errors) for ood_scores in near_scores]
    return {
        "auroc": np.mean([compute_auroc(scores["id"], ood_scores) for ood_scores in near_scores]),
        "fs_auroc": np.mean([compute_auroc(full_spectrum_scores, ood_scores) for ood_scores in near_scores]),
        "accuracy": 1 - errors["id"].mean(),
        "fs_accuracy": 1 - np.r_[errors["id"], errors["blurred"]].mean(),
        "aurc": compute_expected_aurc(scores["id"], errors["id"]),
        "aurc_ood": np.mean(pool_aurcs),
    }


def test_group_full_spectrum_and_failure_metrics_match_definitions(preset_results):
    expected = pd.DataFrame([compute_expected_near_metrics(preset_results, seed) for seed in (0, 1)])
    assert expected["aurc"].min() > 0
    rows = json.loads(preset_results.formatted_table("json", "m", layout="paper"))
    assert list(dict.fromkeys(row["ood"] for row in rows)) == ["a", "b", "near", "c", "far"]
    (msp_row,) = (row for row in rows if row["detector"] == "msp" and row["ood"] == "near")
    assert_allclose([msp_row[name] for name in expected], expected.mean())
    assert_allclose([msp_row[f"{name}_sd"] for name in expected], expected.std(), atol=1e-12)
    assert preset_results.list_pool_names() == ["a", "c", "b"]


def test_aurc_is_independent_of_tie_order():
    assert compute_aurc(np.array([1, 2, 3]), np.array([0, 0, 1])) == pytest.approx((0 + 0 + 1 / 3) / 3)
    assert compute_aurc(np.zeros(2), np.array([0, 1])) == 0.5
    assert compute_aurc(np.zeros(2), np.array([1, 0])) == 0.5


def write_energy_score_files(results, pattern):
    """Write one CSV of energy scores for each seed of the model "m", named by the format string `pattern`."""
    for seed, pool_scores in results.scores().query("model == 'm'").groupby("seed"):
        shifted_energies = -logsumexp(load_arrays(results, "blurred", seed)["logits"], axis=1)
        shifted_scores = pd.DataFrame({"set": "blurred", "row": range(PROTOCOL_SET_SIZE), "score": shifted_energies})
        scores = pd.concat([pool_scores.rename(columns={"energy": "score"}), shifted_scores])
        scores[["set", "row", "score"]].to_csv(results.study.directory / pattern.format(model="m", seed=seed))


@pytest.mark.parametrize("pattern", ["{model}-{seed}.csv", "s{seed}.csv"])
def test_score_file_pattern_resolves_per_seed(tmp_path, pattern):
    study_path = write_protocol_study(tmp_path, 'use = ["energy"]')
    write_energy_score_files(open_study(study_path), pattern)
    replace_in_study(study_path, '"energy"', f'"energy", {{ name = "external", scores = "{pattern}" }}')
    results = open_study(study_path)
    table = results.table().set_index(["detector", "model", "ood"]).sort_index().select_dtypes(float)
    assert_allclose(table.loc["external"], table.loc["energy"].loc[["m"]], atol=1e-9)
    assert (table.loc["external", "auroc_sd"] > 0).all()
    assert results.compare("external", "energy", "near", "m")["high"].tolist() == [0] * 4

    deleted_name = pattern.format(model="m", seed=2)
    (tmp_path / deleted_name).unlink()
    assert results.changes() == [f"{deleted_name} has changed."]
    with pytest.raises(OodscopeError, match=r"2\.csv does not exist"):
        open_study(study_path)

    (tmp_path / pattern.format(model="m", seed=0)).rename(tmp_path / "m.csv")
    with pytest.raises(OodscopeError, match=r"needs \{seed\}"):
        open_study(replace_in_study(study_path, pattern, "{model}.csv"))


def test_score_file_without_seed_placeholder_gives_one_row(tmp_path):
    study_path = write_protocol_study(tmp_path, 'use = ["energy"]', seeds=(0, 1))
    write_energy_score_files(open_study(study_path), "s{seed}.csv")
    results = open_study(replace_in_study(study_path, '"energy"', '"energy", { name = "external", scores = "s1.csv" }'))
    metrics = analysis.metrics_by_seed(results, "m").query("ood == 'near'")
    assert metrics["model"].tolist() == ["m", "m", "s1.csv"]

    table = results.formatted_table("text", "m", layout="paper", metrics=["auroc"], sets=["near"])
    rows = [line.split() for line in table.splitlines()]
    expected_cell = f"{100 * metrics['auroc'].iloc[1]:.2f}"
    assert [row[1].strip("[]") for row in rows if row[0] == "external"] == [expected_cell]


@pytest.mark.parametrize(
    ("misspelled_rows", "message"),
    [(slice(None), 'has no set "far", only "id", "fra". Is "fra" a missp'), (slice(3, 4), 'row 3 .* Is "fra" a missp')],
)
def test_misspelled_set_in_score_file_is_reported(outputs_study, misspelled_rows, message):
    set_names = np.full(120, "far")
    set_names[misspelled_rows] = "fra"
    scores = pd.DataFrame({"set": ["id"] * 120 + set_names.tolist(), "row": [*range(120)] * 2, "score": 1})
    scores.to_csv(outputs_study.with_name("external.csv"))
    append_to_study(outputs_study, '[detectors]\nuse = [{ name = "external", scores = "external.csv" }]')
    with pytest.raises(OodscopeError, match=message):
        open_study(outputs_study).table()


def test_detector_object_is_tuned_and_receives_seed(preset_results):
    @dataclass(frozen=True)
    class SignedMaxLogit(Detector):
        name = "signed"

        sign: int = 1

        def score(self, reference, outputs):
            return self.sign * outputs.logits.max(axis=1) + 1000 * reference.seed

    detector = SignedMaxLogit().with_grid({"sign": [1, -1]}).with_title("Ours")
    results = open_study(preset_results.study.path, detectors=[detector])
    table = results.table("m").set_index("title")
    assert table.loc["Ours", "auroc"].tolist() == table.loc["MLS", "auroc"].tolist()
    assert results.pool("a", "m", seed=0).scores("signed").max() < 900
    assert results.pool("a", "m", seed=1).scores("signed").min() > 900


def test_label_codes_are_logit_column_indices():
    features = np.ones((3, 2))
    logits = np.ones((3, 3))
    assert Outputs(features, logits, ["b", "x", "a"], classes=["c", "b", "a"]).codes.tolist() == [1, -1, 2]
    assert Outputs(features, labels=["10", "9", "10"]).codes.tolist() == [1, 0, 1]
    assert Outputs(features, logits, ["2", "0", "2"]).codes.tolist() == [2, 0, 2]
    assert Outputs(features).codes.tolist() == [-1] * 3


def test_fit_on_tuning_set_requires_study():
    train, id_outputs, _ = make_blob_outputs()
    with pytest.raises(OodscopeError, match="needs a study"):
        score("react", train, id_outputs, fit_on="tune")
