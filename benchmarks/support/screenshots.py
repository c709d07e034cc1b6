"""Save the manual's screenshots to docs/images.

The demo must be running and fully computed, and must have no verdicts.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import Page, sync_playwright
from plotly.graph_objects import Figure

from benchmarks.support.command_line import create_parser
from benchmarks.support.dashboard_driver import get_chromium_options

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "images"
PAGE_TIMEOUT_MS = 300_000
THUMBNAIL_LOAD_DELAY_MS = 2000
# The Explorer's selection: the sandals among the demo's unseen clothes.
EXPLORER_QUERY = {"select": json.dumps({"values": {"label": ["Sandal"]}})}


def save_figures(name: str, figures_by_title: dict[str, Figure]) -> None:
    """Render the figures side by side, each under its title, to `docs/images/NAME.png`."""
    cells = ""
    for index, (title, figure) in enumerate(figures_by_title.items()):
        figure_html = figure.to_html(full_html=False, include_plotlyjs=index == 0)
        cells += f'<div style="width: 440px"><b>{title}</b>{figure_html}</div>'
    with _open_page(width=460 * len(figures_by_title), height=500) as page:
        page.set_content(f'<main style="display: flex; gap: 12px; font-family: sans-serif">{cells}</main>')
        page.locator("main").screenshot(path=IMAGE_DIRECTORY / f"{name}.png")


def save_screenshots(owner_url: str) -> None:
    """Save screenshots of four pages of the demo at `owner_url`, which includes the owner's token."""
    base_url = owner_url.partition("/?")[0]
    with _open_page(width=1280, height=720) as page:
        page.set_default_timeout(PAGE_TIMEOUT_MS)
        page.goto(owner_url)
        page.locator('.chart[data-name="intervals"][data-ready]').wait_for()
        _save_screenshot(page, "overview")

        page.goto(f"{base_url}/explorer?{urlencode(EXPLORER_QUERY)}")
        page.locator(".explorer[data-ready]").wait_for()
        page.get_by_text("Computing the UMAP projection").wait_for(state="hidden")
        _save_screenshot(page, "explorer")

        page.goto(f"{base_url}/review?sets=tuesday")
        page.get_by_text("Nearest training images", exact=True).wait_for()
        _save_screenshot(page, "review")

        page.goto(f"{base_url}/audit")
        page.locator(".chart[data-ready]").first.wait_for()
        _save_screenshot(page, "audit")


@contextmanager
def _open_page(width: int, height: int) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**get_chromium_options())
        yield browser.new_page(viewport={"width": width, "height": height})


def _save_screenshot(page: Page, name: str) -> None:
    page.wait_for_timeout(THUMBNAIL_LOAD_DELAY_MS)
    page.screenshot(path=IMAGE_DIRECTORY / f"{name}.png")


def main() -> None:
    """Save the screenshots of the dashboard named on the command line."""
    parser = create_parser(__doc__)
    parser.add_argument("owner_url", help="the link that `oodscope demo` prints")
    save_screenshots(parser.parse_args().owner_url)


if __name__ == "__main__":
    main()
