"""Drive the Explorer's views with Playwright. The tests use this module too."""

from collections.abc import Sequence

from playwright.sync_api import Locator, Page

type Position = Sequence[float]  # (x, y)

_DATA_TO_SCREEN_SCRIPT = """(scatter, point) => {
    const { left, top } = scatter.querySelector(".plot-area").getBoundingClientRect();
    const [x, y] = scatter.view.viewport.toPixels(point);
    return [left + x, top + y];
}"""
_SCORE_TO_SCREEN_SCRIPT = """(histogram, score) => {
    const { left, top, height } = histogram.querySelector("svg").getBoundingClientRect();
    return [left + histogram.view.toPixels(score), top + height / 2];
}"""


def wait_for_explorer(page: Page) -> None:
    """Block until every view displays the current selection."""
    page.locator(".explorer[data-ready]").wait_for()


def get_point_position(page: Page, point: Position, plot_name: str = "projection") -> list[float]:
    """Convert the data coordinates `point` of the plot "projection" or "beside" to viewport pixels."""
    scatter = page.locator(f'.explorer .scatter[data-name="{plot_name}"]')
    return scatter.evaluate(_DATA_TO_SCREEN_SCRIPT, [float(value) for value in point])


def get_score_position(page: Page, score: float) -> list[float]:
    """Return the viewport pixels of `score` in the histogram."""
    return page.locator(".explorer .histogram").evaluate(_SCORE_TO_SCREEN_SCRIPT, float(score))


def drag_through(page: Page, positions: Sequence[Position]) -> None:
    """Drag the mouse through exactly these `positions`, in viewport pixels."""
    page.mouse.move(positions[0][0], positions[0][1])
    page.mouse.down()
    for x, y in positions[1:]:
        page.mouse.move(x, y)
    page.mouse.up()


def draw_lasso(page: Page, vertices: Sequence[Position], plot_name: str = "projection") -> None:
    """Draw a lasso through `vertices`, which are in data coordinates. The first must lie within the plot."""
    drag_through(page, [get_point_position(page, vertex, plot_name) for vertex in vertices])


def locate_bar(page: Page, column_name: str, label: str) -> Locator:
    """Return the bar of `label` in the chart of the column `column_name`."""
    bars = page.locator(f'.explorer .bar-chart[data-column="{column_name}"] .bar')
    return bars.filter(has=page.get_by_text(label, exact=True))


def locate_outcome(page: Page, outcome: str) -> Locator:
    """Return the confusion counts' cell of `outcome`, such as "false positive"."""
    return page.locator(f'.explorer .cells [data-key="{outcome}"]')
