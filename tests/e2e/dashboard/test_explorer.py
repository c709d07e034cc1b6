"""The Explorer's linked views in the browser, against pandas on the export."""

import json
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist
from scipy.stats import percentileofscore
from sklearn.metrics import roc_auc_score

from benchmarks.support.dashboard_driver import locate_component, visit_page, wait_until_idle
from benchmarks.support.explorer_driver import (
    drag_through,
    draw_lasso,
    get_point_position,
    get_score_position,
    locate_bar,
    locate_outcome,
    wait_for_explorer,
)
from oodscope import open_study
from oodscope_dashboard.figures.style import ID_COLOR, OOD_COLOR
from support.explorer_study import (
    BAD_CAMERA,
    DETECTOR,
    ID_COUNT,
    SECOND_DETECTOR,
    flag_rows,
    read_export,
    write_explorer_study,
)
from support.on_demand_server import serve_dashboard
from support.page_helpers import download_file, locate_button, select_option, submit_input

OUTCOMES = ["true negative", "false positive", "false negative", "true positive"]
READ_TILES_SCRIPT = "tiles => tiles.map(({dataset}) => [dataset.set, Number(dataset.index)])"
READ_PIXEL_SCRIPT = """(canvas, [x, y]) => {
    const { left, top, width } = canvas.getBoundingClientRect();
    const scale = canvas.width / width;
    return [...canvas.getContext("2d").getImageData(scale * (x - left), scale * (y - top), 1, 1).data];
}"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    results = open_study(write_explorer_study(tmp_path_factory.mktemp("explorer")))
    results.run(pages=False)
    return results


@pytest.fixture(scope="module")
def export(results, tmp_path_factory):
    return read_export(results, tmp_path_factory.mktemp("export") / "scores.parquet")


@pytest.fixture(scope="module")
def server(results):
    with serve_dashboard(results.study.path) as server:
        server.wait_for_output("Everything is computed", 120)
        yield server


@pytest.fixture
def page(shared_browser_page, server):
    open_explorer(shared_browser_page, server)
    return shared_browser_page


def open_explorer(page, server, **parameters):
    """Open the Explorer with `parameters`. An open page navigates as for a link, which is faster than a reload."""
    path = f"explorer?{urlencode({'detector': DETECTOR} | parameters)}"
    if page.url.startswith(server.url):
        page.evaluate("url => { history.pushState({}, '', url); dispatchEvent(new PopStateEvent('popstate')); }", path)
    else:
        visit_page(page, server, path)
    wait_for_explorer(page)
    wait_until_idle(page)  # Streamlit writes its copy of the query string during a rerun.


def read_parameter(page, name):
    return parse_qs(urlsplit(page.url).query).get(name, [None])[0]


def read_tiles(page, gallery_name):
    tiles = locate_component(page, "gallery", gallery_name).locator(".tile")
    return [tuple(tile) for tile in tiles.evaluate_all(READ_TILES_SCRIPT)]


def list_images(rows):
    return list(zip(rows["set"], rows["row"], strict=True))


def lasso_triangle(page, points, plot_name="projection"):
    """Lasso a triangle over about half of `points`, and return the mask of those inside it."""
    low = points.min(axis=0)
    extent = np.ptp(points, axis=0)
    vertices = low + extent * np.array([[0.01, 0.01], [0.3, 0.99], [0.99, 0.2]])
    draw_lasso(page, vertices, plot_name)
    wait_for_explorer(page)
    # The mouse moves in whole pixels, so the exact vertices are those in the URL.
    drawn_vertices = np.array(json.loads(read_parameter(page, "select"))["lassos"][-1]["vertices"])
    assert (np.abs(drawn_vertices - vertices) < 0.01 * extent).all()
    return Delaunay(drawn_vertices).find_simplex(points) >= 0


def find_most_isolated(points, candidate_mask):
    scaled_points = points / np.ptp(points, axis=0)
    nearest_distances = np.sort(cdist(scaled_points, scaled_points), axis=1)[:, 1]
    return int(np.argmax(nearest_distances * candidate_mask))


def assert_views_match(page, export, mask, is_lowest_first=False):
    """Assert that the counts, AUROC, bars, gallery and download describe the rows of `export` where `mask` is true."""
    wait_for_explorer(page)
    rows = export[mask].sort_values(DETECTOR, ascending=False, kind="stable")
    assert 0 < len(rows) < len(export)
    ood_count = rows["is_ood"].sum()
    has_both_sets = 0 < ood_count < len(rows)
    evaluated_rows = rows if has_both_sets else export[mask | (export["is_ood"] != bool(ood_count))]
    auroc = roc_auc_score(evaluated_rows["is_ood"], evaluated_rows[DETECTOR])
    suffix = "" if has_both_sets else f" against all {'ID' if ood_count else 'OOD'}"
    assert page.locator("[data-statistic]").all_inner_texts()[:4] == [
        f"{len(rows)} of {len(export)} images",
        f"{len(rows) - ood_count} ID",
        f"{ood_count} OOD",
        f"AUROC {auroc:.3f}{suffix}",
    ]
    outcome_counts = np.bincount(2 * rows["is_ood"] + rows["is_flagged"], minlength=len(OUTCOMES))
    assert [int(locate_outcome(page, name).locator("b").inner_text()) for name in OUTCOMES] == outcome_counts.tolist()
    for column_name in ("label", "camera"):
        chart = page.locator(f'.bar-chart[data-column="{column_name}"]')
        counts = map(int, chart.locator(".count").all_inner_texts())
        actual_counts = dict(zip(chart.locator(".value").all_inner_texts(), counts, strict=True))
        assert actual_counts == {value: (rows[column_name] == value).sum() for value in export[column_name].unique()}

    tiles = read_tiles(page, "selection")
    assert len(tiles) >= min(len(rows), 8)
    assert tiles == list_images(rows[::-1] if is_lowest_first else rows)[: len(tiles)]
    download = pd.read_csv(download_file(locate_button(page, "Download CSV")))
    assert list_images(download) == list_images(rows)
    np.testing.assert_allclose(download["score"], rows[DETECTOR], rtol=1e-6)
    assert download["above_threshold"].tolist() == rows["is_flagged"].tolist()
    assert download["camera"].tolist() == rows["camera"].replace("=2+2", "'=2+2").tolist()


def test_lasso_and_bar_combine_and_survive_reload_and_back(page, results, export):
    points = results.pool("far").coordinates
    in_lasso = lasso_triangle(page, points)
    assert_views_match(page, export, in_lasso)
    canvas = page.locator('.scatter[data-name="projection"] canvas')
    selected_index = find_most_isolated(points, in_lasso)
    expected_color = OOD_COLOR if selected_index >= ID_COUNT else ID_COLOR
    selected_pixel = canvas.evaluate(READ_PIXEL_SCRIPT, get_point_position(page, points[selected_index]))
    assert bytes(selected_pixel).hex() == f"{expected_color[1:]}ff"
    other_position = get_point_position(page, points[find_most_isolated(points, ~in_lasso)])
    *_, other_opacity = canvas.evaluate(READ_PIXEL_SCRIPT, other_position)
    assert 0 < other_opacity < 128

    has_camera = export["camera"] == BAD_CAMERA
    locate_bar(page, "camera", BAD_CAMERA).click()
    assert_views_match(page, export, in_lasso & has_camera)
    page.reload()
    assert_views_match(page, export, in_lasso & has_camera)
    locate_button(page, "Clear Lasso").click()
    assert_views_match(page, export, has_camera)
    for _ in range(2):
        page.go_back()
    expect(locate_button(page, "Clear Lasso")).to_be_visible()
    assert_views_match(page, export, in_lasso)


def test_brush_and_confusion_cell_combine(page, export):
    scores = export[DETECTOR]
    requested_bounds = scores.quantile([0.3, 0.85]).tolist()
    drag_through(page, [get_score_position(page, score) for score in requested_bounds])
    wait_for_explorer(page)
    bounds = json.loads(read_parameter(page, "select"))["scores"]
    assert bounds == pytest.approx(requested_bounds, abs=0.01 * np.ptp(scores))
    in_range = scores.between(*bounds)
    assert_views_match(page, export, in_range)

    locate_outcome(page, "false negative").click()
    assert_views_match(page, export, in_range & export["is_ood"] & ~export["is_flagged"], is_lowest_first=True)
    locate_button(page, "Clear all").click()
    locate_outcome(page, "false positive").click()
    assert_views_match(page, export, ~export["is_ood"] & export["is_flagged"])


def test_dragged_threshold_moves_selected_errors_and_precision(page, export):
    locate_outcome(page, "false positive").click()
    wait_for_explorer(page)
    id_scores = export.loc[~export["is_ood"], DETECTOR]
    drag_through(page, [get_score_position(page, id_scores.quantile(rate)) for rate in (0.95, 0.6)])
    wait_for_explorer(page)
    passing = float(read_parameter(page, "passing"))
    assert passing == pytest.approx(60, abs=5)
    is_flagged = flag_rows(export, DETECTOR, passing / 100 - 1e-9)
    assert_views_match(page, export.assign(is_flagged=is_flagged), ~export["is_ood"] & is_flagged)

    submit_input(page.get_by_label("OOD rate in your data (%)"), "20")
    fpr, tpr = is_flagged.groupby(export["is_ood"]).mean()
    expect(page.locator(".confusion")).to_contain_text(f"{0.2 * tpr / (0.2 * tpr + 0.8 * fpr):.1%} of all flags")


def test_worst_slice_class_bars_and_legend_select_their_images(page, export):
    worst_slice = page.locator(".slice").first
    expect(worst_slice).to_contain_text(BAD_CAMERA)
    worst_slice.click()
    assert_views_match(page, export, export["is_ood"] & (export["camera"] == BAD_CAMERA))

    locate_button(page, "Clear all").click()
    locate_bar(page, "label", "<b>x<_b>").click()
    locate_bar(page, "label", "novel a").click(modifiers=["Shift"])
    has_class = export["label"].isin(["<b>x<_b>", "novel a"])
    assert_views_match(page, export, has_class)

    page.get_by_label("Colour by").select_option(label="Detector disagreement")
    page.locator(".legend").get_by_text(f"only {DETECTOR} flags").click()
    assert_views_match(page, export, has_class & export["is_flagged"] & ~flag_rows(export, SECOND_DETECTOR))


def test_lassos_in_second_model_and_percentile_plot_combine(page, results, export):
    page.get_by_label("Second plot").select_option(label="UMAP of b")
    wait_for_explorer(page)
    in_first_lasso = lasso_triangle(page, results.pool("far", "b").coordinates, "beside")
    assert_views_match(page, export, in_first_lasso)

    page.get_by_label("Second plot").select_option(label="Two detectors")
    wait_for_explorer(page)
    id_rows = export[~export["is_ood"]]
    percentiles = [percentileofscore(id_rows[name], export[name], "mean") for name in (DETECTOR, SECOND_DETECTOR)]
    in_second_lasso = lasso_triangle(page, np.column_stack(percentiles), "beside")
    assert_views_match(page, export, in_first_lasso & in_second_lasso)


def test_delayed_response_does_not_replace_newer_selection(page, export):
    held_routes = []
    page.route("**/explorer/summary", lambda route: held_routes.append(route), times=1)
    locate_bar(page, "camera", "camera 1").click()
    locate_bar(page, "camera", "camera 2").click()
    wait_for_explorer(page)
    with page.expect_request_finished(lambda request: request.url.endswith("/summary")):
        held_routes[0].continue_()
    page.wait_for_timeout(200)
    assert_views_match(page, export, export["camera"] == "camera 2")


def test_gallery_pages_through_selection(page, export):
    page_size = len(read_tiles(page, "selection"))
    locate_button(page, "Next page").click()
    wait_for_explorer(page)
    ranked_images = list_images(export.sort_values(DETECTOR, ascending=False, kind="stable"))
    assert read_tiles(page, "selection") == ranked_images[page_size : 2 * page_size]


def test_clicked_point_opens_panel_with_lines_to_its_neighbors(page, results, export):
    points = results.pool("far").coordinates
    # The first ten images of each set have copies, which tie as neighbours.
    pool_index = find_most_isolated(points, export["is_ood"] & export["row"].between(10, 280))
    row = export.iloc[pool_index]
    page.mouse.move(*get_point_position(page, points[pool_index]))
    page.mouse.wheel(0, -100)
    expect(page.locator(".point-tooltip:visible")).to_have_text(f"far: {row['label']}")
    page.mouse.click(*get_point_position(page, points[pool_index]))
    wait_for_explorer(page)
    assert (read_parameter(page, "set"), read_parameter(page, "image")) == ("far", str(row["row"]))
    submit_input(page.get_by_label("Number of neighbours"), "4")
    wait_for_explorer(page)

    features = {name: np.load(results.study.path.with_name(f"a-{name}.npz"))["features"] for name in results.sets}
    pool_features = np.concatenate([features["id"], features["far"]])
    image_features = pool_features[[pool_index]]
    neighbor_indices = cdist(image_features, pool_features, "cosine")[0].argsort()[1:5]
    assert read_tiles(page, "pool-neighbors") == list_images(export.iloc[neighbor_indices])
    train_indices = cdist(image_features, features["train"], "cosine")[0].argsort()[:4]
    assert read_tiles(page, "training-neighbors") == [("train", index) for index in train_indices]
    line_ends = page.locator("line.neighbor").evaluate_all("""lines => lines.map((line) => {
        const { left, top } = line.ownerSVGElement.getBoundingClientRect();
        return [left + line.x2.baseVal.value, top + line.y2.baseVal.value];
    })""")
    np.testing.assert_allclose(
        line_ends, [get_point_position(page, point) for point in points[neighbor_indices]], atol=1
    )

    id_rows = export[~export["is_ood"]]
    percentiles = [percentileofscore(id_rows[name], row[name], "mean") for name in (DETECTOR, SECOND_DETECTOR)]
    displayed_percentiles = page.locator(".percentiles:visible .bar span:last-child").all_inner_texts()
    assert list(map(float, displayed_percentiles)) == pytest.approx(percentiles, abs=0.051)
    expect(page.locator(".assessment")).to_contain_text("is unusual" if row["is_flagged"] else "is not unusual")
    expect(page.locator(".image-panel dl")).to_contain_text(row["camera"])
    expect(page.get_by_text("Heatmap")).to_be_hidden()

    locate_component(page, "gallery", "training-neighbors").locator(".tile").first.click()
    expect(page.locator(".assessment")).to_contain_text("The detectors were fitted on it")
    locate_button(page, "Close the image").click()
    expect(page.locator("line.neighbor")).to_have_count(0)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"select": "{"}, 'The URL parameter "select" has the invalid value "{".'),
        ({"select": '{"values": {"camera": ["<b>9"]}}'}, 'Column "camera" has no value "<b>9".'),
        ({"passing": "101"}, 'The URL parameter "passing" has the invalid value "101".'),
        ({"colour": "camra"}, 'The images have no column "camra".'),
        ({"set": "far", "image": "300"}, 'Set "far" has no image 300.'),
    ],
)
def test_invalid_url_parameter_is_reported_and_can_be_reset(shared_browser_page, server, parameters, message):
    page = shared_browser_page
    open_explorer(page, server, **parameters)
    expect(page.get_by_role("alert")).to_contain_text(message)
    locate_button(page, "Reset the Explorer").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator('[data-statistic="count"]')).to_have_text("All 700 images")


# This test is last, since the expanders that it opens would slow every later rerun.
def test_page_controls_keep_only_conditions_that_still_apply(shared_browser_page, server, results, export):
    page = shared_browser_page
    page.goto("about:blank")  # An open Explorer keeps the zoom and the scroll position of earlier tests.
    min_score = round(float(export[DETECTOR].median()), 3)
    open_explorer(page, server, select=json.dumps({"scores": [min_score, None]}))
    in_lasso = lasso_triangle(page, results.pool("far").coordinates)
    # This rerun sends Streamlit's copy of the query string, which lacks the lasso.
    page.get_by_text("Metrics by class").click()
    expect(locate_component(page, "chart", "ood-classes")).to_contain_text("novel a")
    page.get_by_text("Rank correlation between detectors").click()
    expect(locate_component(page, "chart", "correlations")).to_contain_text(SECOND_DETECTOR)
    assert json.loads(read_parameter(page, "select")).keys() == {"scores", "lassos"}

    select_option(page, "Model", "b")
    expect(page.locator(".chip")).to_have_text(["Lasso in a✕"])
    expect(page.locator('[data-statistic="count"]')).to_have_text(f"{in_lasso.sum()} of {len(export)} images")
    select_option(page, "Pool", "incoming")
    expect(page.locator('[data-statistic="count"]')).to_have_text("All 520 images")
    expect(page.locator('[data-statistic="auroc"], .curves:visible, .slices:visible')).to_have_count(0)
    assert read_parameter(page, "select") is None
    page.go_back()
    expect(page.locator(".chip")).to_have_text([f"Score ≥ {min_score}✕"])
    assert_views_match(page, export, export[DETECTOR] >= min_score)
