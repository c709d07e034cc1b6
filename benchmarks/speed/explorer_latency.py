"""Measure how long the Explorer's views take to follow a selection in Chromium, beside Embedding Atlas.

A latency runs from the click, or from a drag's last movement, to the first frame after the last server response.
Every selection is new, so no response is cached. The images are synthetic features, so no thumbnail is decoded.

Embedding Atlas gets the same points, scores and columns. Without WebGPU it draws no points, so only a click on a
bar is timed, and its times then omit work that the Explorer's include. Install it in an environment of its own:

    uv venv atlas && uv pip install --python atlas embedding-atlas
    python -m benchmarks.speed.explorer_latency --atlas atlas/bin/embedding-atlas
"""

import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.support.command_line import create_parser
from benchmarks.support.dashboard_driver import VIEWPORT, get_chromium_options, navigate_to, start_server_process
from benchmarks.support.explorer_driver import drag_through, locate_bar, locate_outcome, wait_for_explorer

# Makes one selection. The argument counts the calls, so that each selection differs from the previous one.
type Action = Callable[[int], object]

CLASS_COUNT = 10
FEATURE_COUNT = 8
TRAIN_COUNT = 2000
CAMERAS = [f"camera {number}" for number in range(1, 7)]
SITES = ["north", "south", "east"]
LASSO_VERTEX_COUNT = 24
TIMEOUT_SECONDS = 180
# Neither page can reach another host.
CHROMIUM_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
TIMING_SCRIPT = """
window.timing = { start: 0, end: 0, pendingCount: 0 };
for (const eventType of ["pointerdown", "pointermove"]) {
  addEventListener(eventType, (event) => event.buttons && (timing.start = performance.now()), true);
}
const trackPromise = (promise) => {
  timing.pendingCount++;
  return promise.finally(() => requestAnimationFrame(() => setTimeout(() => {
    timing.end = performance.now();
    timing.pendingCount--;
  })));
};
const originalFetch = fetch;
window.fetch = (...args) => trackPromise(originalFetch(...args));
for (const name of ["json", "arrayBuffer"]) {
  const readBody = Response.prototype[name];
  Response.prototype[name] = function () { return trackPromise(readBody.call(this)); };
}
"""
IS_SETTLED_SCRIPT = "timing.pendingCount === 0 && timing.end > timing.start && performance.now() - timing.end > 400"


def write_study(directory: Path, image_count: int) -> None:
    """Write a study whose pool has `image_count` images, and the same rows for Embedding Atlas to `points.parquet`."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 3, (2 * CLASS_COUNT, FEATURE_COUNT)).astype(np.float32)
    frames = []
    for set_name, count in (("train", TRAIN_COUNT), ("id", image_count // 2), ("ood", image_count // 2)):
        labels = rng.integers(CLASS_COUNT, size=count) + (CLASS_COUNT if set_name == "ood" else 0)
        features = centers[labels] + rng.standard_normal((count, FEATURE_COUNT), np.float32)
        logits = (features @ centers[:CLASS_COUNT].T - np.square(centers[:CLASS_COUNT]).sum(axis=1) / 2) / 10
        metadata: dict[str, Any] = {"camera": rng.choice(CAMERAS, count), "site": rng.choice(SITES, count)}
        np.savez(directory / set_name, features=features, logits=logits, labels=labels, **metadata)
        x, y = features[:, :2].T / np.linalg.norm(features, axis=1)
        columns = {"x": x, "y": y, "score": -logits.max(axis=1), **metadata, "label": labels.astype(str)}
        frames.append(pd.DataFrame(columns).assign(set=set_name, prediction=logits.argmax(axis=1).astype(str)))
    pd.concat(frames[1:], ignore_index=True).to_parquet(directory / "points.parquet")
    sets = 'train = "train.npz"\nid = "id.npz"\nood.ood = "ood.npz"'
    (directory / "study.toml").write_text(f'[data]\n{sets}\n[detectors]\nuse = ["max-logit", "msp"]\n')


def open_timed_page(browser: Browser) -> Page:
    """Open a page that runs `TIMING_SCRIPT`."""
    page = browser.new_page(viewport=VIEWPORT)
    page.add_init_script(TIMING_SCRIPT)
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    return page


def wait_until_settled(page: Page) -> None:
    """Block until `page` has received a response to the last gesture, and has stopped sending requests."""
    page.wait_for_function(IS_SETTLED_SCRIPT, polling=100)


def print_latency(page: Page, title: str, action: Action, repeat_count: int) -> None:
    """Print the median and the maximum latency of `repeat_count` calls of `action`."""
    latencies = []
    for call_index in range(repeat_count):
        action(call_index)
        wait_until_settled(page)
        latencies.append(page.evaluate("timing.end - timing.start") / 1000)
    print(f"  {title}: median {statistics.median(latencies):.2f} s, maximum {max(latencies):.2f} s", flush=True)


def drag_in_element(page: Page, selector: str, fractions: Sequence[tuple[float, float]]) -> None:
    """Drag through positions that are `fractions` of the width and height of the first element at `selector`."""
    box = page.locator(selector).first.bounding_box()
    assert box
    drag_through(page, [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in fractions])


def brush_histogram(page: Page, selector: str, call_index: int) -> None:
    """Brush about half of the histogram at `selector`. It starts outside the previous range, which it would move."""
    drag_in_element(page, selector, [(0.3 - 0.04 * call_index, 0.5), (0.5, 0.5), (0.7, 0.5)])


def time_explorer(browser: Browser, directory: Path, repeat_count: int) -> None:
    """Print the latency of each kind of selection in the Explorer."""

    def build_arguments(port: int) -> list[Any]:
        script_path = Path(__file__).resolve().with_name("explorer_server.py")
        return [script_path, "show", "study.toml", "--no-open", "--port", port]

    def draw_circle(call_index: int) -> None:
        angles = np.linspace(0, 2 * np.pi, LASSO_VERTEX_COUNT, endpoint=False)
        radius = 0.4 - 0.01 * call_index
        drag_in_element(page, ".plot-area", [(0.5 + radius * np.cos(a), 0.5 + radius * np.sin(a)) for a in angles])

    def click_camera(call_index: int) -> None:
        locate_bar(page, "camera", CAMERAS[call_index % len(CAMERAS)]).click()

    def click_outcome(call_index: int) -> None:
        locate_outcome(page, ("true negative", "true positive")[call_index % 2]).click()

    actions: dict[str, Action] = {
        "bar": click_camera,
        "score range": lambda call_index: brush_histogram(page, ".histogram svg", call_index),
        "confusion cell": click_outcome,
        "lasso": draw_circle,
    }
    with start_server_process(directory, build_arguments) as server, open_timed_page(browser) as page:
        navigate_to(page, server, "explorer?detector=max-logit")
        wait_for_explorer(page)
        server.wait_for_output("Everything is computed", TIMEOUT_SECONDS)
        wait_until_settled(page)
        for title, action in actions.items():
            print_latency(page, f"Explorer, {title}", action, repeat_count)
            if title != "lasso":
                page.locator(".chip").click()
                wait_until_settled(page)
        print_latency(page, "Explorer, bar within a lasso", click_camera, repeat_count)
        assert not page.get_by_role("alert").count()


def time_atlas(browser: Browser, directory: Path, executable: Path, repeat_count: int) -> None:
    """Print the latency of a click on a bar in Embedding Atlas."""

    def build_arguments(port: int) -> list[Any]:
        columns = ["--x", "x", "--y", "y", "--disable-projection", "--labels", "disabled"]
        return [executable, "points.parquet", *columns, "--host", "127.0.0.1", "--port", port, "--no-auto-port"]

    def start_process(arguments: Sequence[Any], cwd: Path, log_path: Path) -> subprocess.Popen[bytes]:
        with log_path.open("a") as output:
            return subprocess.Popen(list(map(str, arguments)), stdout=output, stderr=output, cwd=cwd)

    def click_camera(call_index: int) -> None:
        page.locator("button", has_text=CAMERAS[call_index % len(CAMERAS)]).first.click()

    with start_server_process(directory, build_arguments, start_process=start_process) as server:
        page = open_timed_page(browser)
        page.goto(server.url)
        page.get_by_text("Normalize").first.wait_for()
        wait_until_settled(page)
        suffix = " (no points drawn)" if page.get_by_text("WebGPU is unavailable").count() else ""
        print_latency(page, f"Embedding Atlas, bar{suffix}", click_camera, repeat_count)
        page.close()


def main() -> None:
    """Print the latencies for each pool size on the command line."""
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000], help="pool sizes")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 7))
    parser.add_argument("--atlas", type=Path, help="the path of the embedding-atlas command")
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**get_chromium_options(*CHROMIUM_FLAGS))
        for image_count in options.images:
            print(f"{image_count:,} images", flush=True)
            with tempfile.TemporaryDirectory() as directory_name:
                directory = Path(directory_name)
                write_study(directory, image_count)
                time_explorer(browser, directory, options.repeats)
                if options.atlas:
                    time_atlas(browser, directory, options.atlas.absolute(), options.repeats)


if __name__ == "__main__":
    main()
