"""Measure the latency of each dashboard control in Chromium, against a page with a single `st.plotly_chart`.

A latency runs from the key or mouse event until the page has stopped changing and drawing. Each control is first set to
both of its values once, so that all results are cached. The Explorer's linked views have a benchmark of their own.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import Browser, Locator, Page, sync_playwright

from benchmarks.support.command_line import create_parser
from benchmarks.support.dashboard_driver import (
    IS_IDLE_SCRIPT,
    PAGE_PATHS,
    VIEWPORT,
    get_chromium_options,
    serve_dashboard,
    start_server_process,
    visit_page,
    wait_until_idle,
)
from benchmarks.support.processes import get_resident_memory_gb
from oodscope import open_study
from oodscope_dashboard.server.main import STREAMLIT_SETTINGS

# Operates one control. The argument counts the calls, so that the action can alternate between two values.
Action = Callable[[int], object]

WARM_UP_COUNT = 2
COMPUTATION_TIMEOUT_SECONDS = 7200
ACTION_TIMEOUT_MS = 300_000
# The labels of the select boxes that every page has.
SHARED_SELECT_LABELS = ("Model", "Seed", "Pool: ID images and")
# Records the time of the last input event, and of the last long task, server message or DOM change after it.
TIMING_SCRIPT = """
window.timing = {};
const recordActivity = (time) => (timing.lastActivity = Math.max(timing.lastActivity ?? 0, time));
for (const eventType of ["pointerup", "keydown", "wheel"]) {
  addEventListener(eventType, () => (timing = {start: performance.now()}), true);
}
new PerformanceObserver((tasks) => {
  for (const task of tasks.getEntries()) recordActivity(task.startTime + task.duration);
}).observe({type: "longtask"});
window.WebSocket = class extends WebSocket {
  constructor(...args) {
    super(...args);
    this.addEventListener("message", () => {
      timing.hasResponse = true;
      recordActivity(performance.now());
    });
  }
};
new MutationObserver((mutations) => {
  const isRerun = mutations.some((mutation) => mutation.attributeName === "data-test-script-state");
  const isRedraw = mutations.some((mutation) => mutation.target.closest?.(".js-plotly-plot, .gallery, .stHtml"));
  if (isRerun || isRedraw) recordActivity(performance.now());
}).observe(document, {subtree: true, childList: true, attributes: true});
"""
IS_SETTLED_SCRIPT = f"() => ({IS_IDLE_SCRIPT})() && timing.hasResponse && performance.now() - timing.lastActivity > 350"


def measure_median_seconds(page: Page, action: Action, repeat_count: int) -> float:
    """Return the median latency of `repeat_count` calls of `action`, after a warm-up."""
    latencies = []
    for call_index in range(WARM_UP_COUNT + repeat_count):
        action(call_index)
        page.wait_for_function(IS_SETTLED_SCRIPT, polling=100)
        latencies.append(page.evaluate("timing.lastActivity - timing.start") / 1000)
    return statistics.median(latencies[WARM_UP_COUNT:])


def select_other_option(page: Page, combobox: Locator, _call_index: int) -> None:
    """Select the first unselected option of `combobox`."""
    combobox.scroll_into_view_if_needed()
    page.keyboard.press("Escape")
    page.wait_for_timeout(100)  # A dropdown closes while the page scrolls.
    combobox.click()
    page.locator('[role="option"]:not([aria-selected="true"])').filter(has_not_text="Select all").first.click()


def toggle_option(page: Page, combobox: Locator, call_index: int) -> None:
    """Alternately remove and add an option of the multiselect `combobox`."""
    if call_index % 2:
        select_other_option(page, combobox, call_index)
    else:
        combobox.press("Backspace")


def press_alternating_key(control: Locator, keys: tuple[str, str], call_index: int) -> None:
    """Alternately press each of `keys` in `control`."""
    control.press(keys[call_index % 2])


def turn_gallery_page(pager: Locator, call_index: int) -> None:
    """Alternately click the next and previous buttons of `pager`."""
    pager.get_by_role("button").nth(1 - call_index % 2).click()


def iter_select_actions(page: Page, shared: bool) -> Iterator[tuple[str, Action]]:
    """Yield a label and an action for each select box that all pages share, or if not `shared`, for each other one."""
    for combobox in page.locator('[data-testid="stSelectbox"] [role="combobox"]:visible:enabled').all():
        label = combobox.get_attribute("aria-label") or ""
        if (label in SHARED_SELECT_LABELS) == shared:
            yield label, partial(select_other_option, page, combobox)


def iter_page_actions(page: Page) -> Iterator[tuple[str, Action]]:
    """Yield a label and an action for each control that is specific to `page`."""
    yield from iter_select_actions(page, shared=False)
    for multiselect in page.locator('[data-testid="stMultiSelect"]:visible').all():
        yield "detector list", partial(toggle_option, page, multiselect.get_by_role("combobox"))
    keys_by_role: dict[Any, tuple[str, str]] = {
        "spinbutton": ("ArrowUp", "ArrowDown"),
        "slider": ("ArrowRight", "ArrowLeft"),
    }
    for role, keys in keys_by_role.items():
        for control in page.locator('[data-testid="stNumberInput"], [data-testid="stSlider"]').get_by_role(role).all():
            yield control.get_attribute("aria-label") or role, partial(press_alternating_key, control, keys)
    for pager in page.locator(".stBidiComponent:not(:has(.explorer)) .pager:has(button)").all()[:1]:
        yield "gallery page", partial(turn_gallery_page, pager)


def open_timed_page(browser: Browser) -> Page:
    """Open a page that runs `TIMING_SCRIPT`."""
    page = browser.new_page(viewport=VIEWPORT)
    page.add_init_script(TIMING_SCRIPT)
    page.set_default_timeout(ACTION_TIMEOUT_MS)
    return page


@contextmanager
def open_baseline_page(browser: Browser, study_path: Path) -> Iterator[Page]:
    """Serve `baseline_page.py` with the study's first pool, and open it in `browser`."""
    script_path = Path(__file__).resolve().with_name("baseline_page.py")
    settings = STREAMLIT_SETTINGS | {"logger.hideWelcomeMessage": False, "server.address": "127.0.0.1"}
    flags = [f"--{name}={str(value).lower()}" for name, value in settings.items()]

    def build_arguments(port: int) -> list[str | Path]:
        return ["-u", "-m", "streamlit", "run", script_path, f"--server.port={port}", *flags, "pool.parquet"]

    pool = open_study(study_path).pool()
    x, y = pool.coordinates.T
    points = pool.images[["set"]].assign(x=x, y=y, score=pool.scores())
    with tempfile.TemporaryDirectory() as temporary_directory:
        points.to_parquet(Path(temporary_directory, "pool.parquet"))
        with start_server_process(Path(temporary_directory), build_arguments) as server:
            page = open_timed_page(browser)
            page.goto(server.url)
            page.wait_for_selector(".js-plotly-plot")
            wait_until_idle(page)
            yield page


def main() -> None:
    """Print the latency of each control on the pages named on the command line."""
    parser = create_parser(__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("pages", nargs="*", default=list(PAGE_PATHS), help="titles of pages, or of their tabs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True, help="time the baseline page")
    parser.add_argument("--lists", action="store_true", help="time the model, seed and pool select boxes instead")
    options = parser.parse_intermixed_args()
    study_path: Path = options.study.resolve()

    with sync_playwright() as playwright, serve_dashboard(study_path) as server, ExitStack() as stack:
        server.wait_for_output("Everything is computed", COMPUTATION_TIMEOUT_SECONDS)
        browser = playwright.chromium.launch(**get_chromium_options())
        page = open_timed_page(browser)
        baseline_page = stack.enter_context(open_baseline_page(browser, study_path)) if options.peer else None
        for title in options.pages:
            baseline_seconds = None
            if baseline_page:
                change_color = partial(select_other_option, baseline_page, baseline_page.get_by_role("combobox"))
                baseline_seconds = measure_median_seconds(baseline_page, change_color, options.repeats)
            visit_page(page, server, PAGE_PATHS[title])
            actions = iter_select_actions(page, shared=True) if options.lists else iter_page_actions(page)
            for label, action in list(actions):
                visit_page(page, server, PAGE_PATHS[title])
                seconds = measure_median_seconds(page, action, options.repeats)
                line = f"{title}, {label}: {seconds:.2f} s"
                if baseline_seconds is not None:
                    line += f", {baseline_seconds / seconds:.1f}× ({baseline_seconds:.2f} s)"
                print(line, flush=True)
        print(f"Server memory: {get_resident_memory_gb(psutil.Process(server.process.pid)):.2f} GB")


if __name__ == "__main__":
    main()
