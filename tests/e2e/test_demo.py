"""The demo, from its first start through each step of docs/guides/workshop.md.

The tests share one server, and those that need UMAP come last, so that it compiles while the others run.
"""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.spatial import KDTree
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from benchmarks.support.dashboard_driver import (
    PAGE_PATHS,
    drag_mouse,
    locate_component,
    navigate_to,
    serve_dashboard,
    visit_page_in_session,
    wait_until_idle,
)
from benchmarks.support.explorer_driver import wait_for_explorer
from oodscope import open_study
from support.page_helpers import locate_button, wait_until_saved
from support.reference_implementations import fit_class_gaussians, normalize_rows

COMPUTATION_TIMEOUT_MS = 600_000
READ_TRACES_SCRIPT = (
    "plot => Object.fromEntries(plot._fullData.map(({name, x, y}) => [name, [Array.from(x), Array.from(y)]]))"
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("workshop") / "demo"


@pytest.fixture(scope="module")
def server(directory, browser):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("OODSCOPE_CACHE", raising=False)
        with serve_dashboard(directory, command="demo") as server:
            yield server


@pytest.fixture(scope="module")
def page(shared_browser_page, server):
    """Return the page, once it displays the first chart."""
    shared_browser_page.set_default_timeout(COMPUTATION_TIMEOUT_MS)
    navigate_to(shared_browser_page, server)
    shared_browser_page.locator('.chart[data-name="intervals"][data-ready]').wait_for()
    return shared_browser_page


@pytest.fixture(scope="module")
def results(page, directory):
    return open_study(directory / "demo.toml", directory / "cache")


def read_traces(page, name):
    page.locator(f'.chart[data-name="{name}"][data-ready]').wait_for()
    wait_until_idle(page)
    return locate_component(page, "chart", name).evaluate(READ_TRACES_SCRIPT)


def read_percentiles(page):
    return np.concatenate([x for x, _ in read_traces(page, "percentiles").values()])


def open_explorer(page, server, pool_name):
    visit_page_in_session(page, server, f"explorer?pool={pool_name}")
    wait_for_explorer(page)


def compute_mixing_fraction(page, id_count):
    """Return the fraction of OOD points whose nearest neighbour is an ID point, in the displayed projection."""
    with page.expect_response("**/explorer/points") as response:
        page.reload()
    wait_for_explorer(page)
    points = np.frombuffer(response.value.body(), np.float32).reshape(-1, 2)
    id_points, ood_points = np.split(points, [id_count])
    return np.mean(KDTree(id_points).query(ood_points)[0] < KDTree(ood_points).query(ood_points, 2)[0][:, 1])


def sample_literal_aurocs(pool, ood_fraction, sample_count):
    """Return the AUROC of the literal `typicality-mean` (K = 10) on the largest samples with `ood_fraction` OOD."""
    train, features = pool.reference.train, normalize_rows(np.asarray(pool.outputs.features, float))
    axes, models = fit_class_gaussians(np.asarray(train.features, float), train.labels)
    deviations = [(((features @ axes - mean) @ nu) ** 2 / lam - m) / s for mean, lam, nu, m, s in models]
    similarities = features @ features.T
    id_count, ood_count = len(pool.id_set), len(pool.target_set)
    size = min(id_count / (1 - ood_fraction), ood_count / ood_fraction)
    random, aurocs = np.random.default_rng(0), []
    for _ in range(sample_count):
        id_rows = random.choice(id_count, round(size * (1 - ood_fraction)), replace=False)
        ood_rows = id_count + random.choice(ood_count, round(size * ood_fraction), replace=False)
        rows = np.r_[id_rows, ood_rows]
        groups = rows[np.argpartition(-similarities[np.ix_(rows, rows)], 10, axis=1)[:, :10]]
        scores = np.min([np.square(table[groups].mean(axis=1)).sum(axis=1) for table in deviations], axis=0)
        aurocs.append(roc_auc_score(rows >= id_count, scores))
    return np.array(aurocs)


def check_prevalence_curve(pool, ood_fractions, aurocs):
    """Check that the AUROC falls from the highest OOD fraction to the lowest as the literal formula's does."""
    rare, balanced = (sample_literal_aurocs(pool, fraction, 100) for fraction in (0.005, 0.5))
    expected_drop = balanced.mean() - rare.mean()
    assert expected_drop > 3 * np.sqrt((rare.var() + balanced.var()) / 100)
    # The page averages 25 samples at the lowest fraction, and 3 at the highest.
    standard_error = np.sqrt(rare.var() * (1 / 25 + 1 / 100) + balanced.var() * (1 / 3 + 1 / 100))
    drop = aurocs[np.argmax(ood_fractions)] - aurocs[np.argmin(ood_fractions)]
    assert drop > 0
    assert abs(drop - expected_drop) < 3 * standard_error


def test_first_chart_needs_no_training_and_has_no_warning(page, server, results):
    wait_until_idle(page)
    expect(page.get_by_text(re.compile(r"classifies (7[5-9]|8\d)\.\d% of ID images"))).to_be_visible()
    expect(page.get_by_text("Show all 16 detectors")).to_be_visible()
    expect(page.locator(".notice.warning, .notice.error")).to_have_count(0)
    assert "Training" not in server.log_path.read_text()


def test_ranking_depends_on_the_ood_set_and_intervals_overlap(page, server, results):
    visit_page_in_session(page, server)
    aurocs = results.table("cross-entropy").pivot(index="detector", columns="ood", values="auroc")
    assert spearmanr(aurocs).statistic.min() < 0.9
    values, margins = locate_component(page, "chart", "intervals").evaluate(
        "({_fullData: [{x, error_x}]}) => [Array.from(x), Array.from(error_x.array)]"
    )
    assert (np.diff(np.sort(values)) < min(margins)).any()


def test_data_page_lists_the_sets_without_warnings(page, server):
    visit_page_in_session(page, server, "data")
    expect(page.get_by_text("train: 4,096 images")).to_be_visible()
    expect(page.locator(".notice.warning, .notice.error")).to_have_count(0)


def test_detectors_react_differently_to_noise(page, server):
    visit_page_in_session(page, server, "try-image")
    percentiles_before = read_percentiles(page)
    page.get_by_role("slider", name="Noise").press("End")
    expect(locate_button(page, "Reset the sliders")).to_be_enabled()
    page.wait_for_timeout(500)
    percentiles_after = read_percentiles(page)
    assert np.median(percentiles_after) > np.median(percentiles_before)
    assert percentiles_after.max() > 99
    assert np.ptp(percentiles_after) > 10
    expect(page.get_by_text(re.compile("Prediction: [A-Z]"))).to_be_visible()


def test_models_differ(page, server):
    visit_page_in_session(page, server, PAGE_PATHS["Models"])
    first_model, second_model = (dict(zip(y, x, strict=True)) for x, y in read_traces(page, "models").values())
    assert max(abs(first_model[name] - second_model[name]) for name in first_model.keys() & second_model.keys()) > 0.05


def test_transductive_detector_degrades_when_ood_is_rare(page, server, results):
    visit_page_in_session(page, server, PAGE_PATHS["Rare OOD"] + "&thinned=typicality-mean")
    (ood_fractions, aurocs), *_ = (
        line for name, line in read_traces(page, "rarity").items() if "typicality-mean" in name
    )
    check_prevalence_curve(results.pool("unseen-clothes"), ood_fractions, aurocs)


def test_audit_sets_have_three_findings_and_zeros_take_one_verdict(page, server):
    visit_page_in_session(page, server, "audit")
    expect(page.locator(".finding")).to_have_text(["outliers", "novel class", "shift"])
    locate_button(page, "Review").nth(1).click()
    expect(page.locator(".audit-set[aria-pressed=true]")).to_contain_text("tuesday")
    wait_until_saved(page)
    page.wait_for_function("[...document.querySelectorAll('.grid-tile img')].every((image) => image.complete)")
    page.keyboard.press("Shift+O")
    expect(page.get_by_text(re.compile(r"Saved OOD for \d+ images"))).to_be_visible()


def test_explorer_finds_the_hazy_camera_and_most_flags_are_wrong(page, server, directory):
    open_explorer(page, server, "unseen-clothes")
    precision_match = re.search(r"([\d.]+)% of all flags are right", page.locator(".confusion").inner_text())
    assert float(precision_match[1]) < 50

    with np.load(directory / "demo-data" / "id.npz") as id_set:
        is_hazy = id_set["images"].min(axis=(1, 2)) > 0
    worst_slice = page.locator(".slice").first
    expect(worst_slice).to_contain_text("ID images with camera C")
    worst_slice.click()
    expect(page.locator('[data-statistic="count"]')).to_have_text(f"{is_hazy.sum()} of 1,400 images")
    page.locator(".selected-images .tile").first.click()
    expect(page.locator(".assessment")).to_contain_text("This image is unusual")


def test_projection_mixes_near_ood_and_separates_far_ood(page, server, results):
    open_explorer(page, server, "unseen-clothes")
    box = page.locator(".plot-area").first.bounding_box()
    corners = [(0.1, 0.15), (0.5, 0.15), (0.5, 0.9), (0.1, 0.9)]
    drag_mouse(page, [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in corners])
    expect(page.locator('[data-statistic="count"]')).to_have_text(re.compile(r"^[1-9][\d,]* of 1,400 images"))
    id_count = len(results.sets["id"])
    near_ood_mixing = compute_mixing_fraction(page, id_count)

    open_explorer(page, server, "photos")
    expect(page.locator('.explorer[data-ready] [data-statistic="count"]')).to_have_text("All 1,250 images")
    assert near_ood_mixing > 2 * compute_mixing_fraction(page, id_count)
