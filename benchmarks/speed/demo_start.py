"""Measure the time from starting `oodscope demo` until a browser has drawn the first chart of its results.

Each run has a new demo directory, and empty oodscope and numba caches. Set OODSCOPE_PYTHON to measure an installation.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

from benchmarks.support.dashboard_driver import (
    PAGE_LOAD_TIMEOUT_MS,
    VIEWPORT,
    get_chromium_options,
    navigate_to,
    serve_dashboard,
)

# The progress page's chart of the training loss is not a result.
FIRST_CHART_SELECTOR = '.chart[data-ready]:not([data-name="training-loss"])'


def measure_start(browser: Browser, directory: Path, use_bytecode: bool) -> str:
    """Start the demo in `directory`, and return a line with its times."""
    os.environ["OODSCOPE_CACHE"] = str(directory / "cache")
    os.environ["NUMBA_CACHE_DIR"] = str(directory / "numba")
    if not use_bytecode:
        os.environ["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")
    page = browser.new_page(viewport=VIEWPORT)
    start_time = time.perf_counter()
    with serve_dashboard(directory / "demo", command="demo") as server:
        listening_seconds = time.perf_counter() - start_time
        navigate_to(page, server)
        page.locator(FIRST_CHART_SELECTOR).first.wait_for(timeout=PAGE_LOAD_TIMEOUT_MS)
        chart_seconds = time.perf_counter() - start_time
        cpu_times = psutil.Process(server.process.pid).cpu_times()
        page.close()
    return (
        f"listening after {listening_seconds:.1f} s, first chart after {chart_seconds:.1f} s "
        f"({cpu_times.user + cpu_times.system:.1f} CPU seconds in the server)"
    )


def main() -> None:
    """Print one line for each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the number of starts to measure")
    parser.add_argument(
        "--no-bytecode", action="store_true", help="compile every module, as after an installation without .pyc files"
    )
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**get_chromium_options())
        for _ in range(options.runs):
            with tempfile.TemporaryDirectory() as directory:
                print(measure_start(browser, Path(directory), not options.no_bytecode), flush=True)


if __name__ == "__main__":
    main()
