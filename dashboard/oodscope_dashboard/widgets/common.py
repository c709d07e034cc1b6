"""Basic page elements: notices, control rows, image grids and a progress bar."""

import html
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from oodscope import Progress
from oodscope_dashboard.widgets.page_warnings import get_page_warnings

# The session state key under which the app stores the `FileChangeMonitor` of the displayed study.
FILE_MONITOR_KEY = "_file_monitor"
# The key under which it stores the display names of that study's detectors, by label.
DETECTOR_TITLES_KEY = "_detector_titles"
_PROGRESS_POLL_INTERVAL_SECONDS = 0.25


def get_detector_title(label: str) -> str:
    """Return the display name of the detector `label` in the displayed study."""
    return st.session_state[DETECTOR_TITLES_KEY].get(label, label)


def render_notice(text: str, kind: Literal["info", "warning", "error", "plain", "answer", "heading"] = "info") -> None:
    """Display `text` literally. It may contain user input, which Streamlit's alerts would parse as Markdown."""
    st.html(f'<div class="notice {kind}">{html.escape(text)}</div>')


def render_result_warning(text: str) -> None:
    """Display a warning about the page's results once, and add it to the page's downloads."""
    page_warnings = get_page_warnings()
    if text not in page_warnings:
        page_warnings.append(text)
        render_notice(text, "warning")


def create_control_row(width: Literal["stretch", "content"] = "stretch") -> DeltaGenerator:
    """Create a horizontal container whose widgets are aligned at the bottom."""
    return st.container(horizontal=True, vertical_alignment="bottom", width=width)


def render_image_grid(items: Iterable[tuple[Sequence[str], str]], tile_width: int = 120) -> None:
    """Display `items`, each a list of image URLs and one caption, with images of `tile_width` pixels."""
    figure_elements = []
    for urls, caption in items:
        images_html = "".join(_build_image_html(url) for url in urls)
        caption_html = html.escape(caption)
        figure_elements.append(f"<figure><div>{images_html}</div><figcaption>{caption_html}</figcaption></figure>")
    st.html(f'<div class="image-grid" style="--tile-width: {tile_width}px">{"".join(figure_elements)}</div>')


def run_with_progress[Result](task: Callable[[], Result], label: str) -> Result:
    """Return the result of `task`, displaying its progress. The task's thread continues if the user leaves the page."""
    progress = Progress()
    bar_slot = st.empty()
    future: Future[Result] = Future()

    def run_task() -> None:
        try:
            with progress:
                future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_task, daemon=True).start()
    while not wait([future], _PROGRESS_POLL_INTERVAL_SECONDS).done:
        bars = list(progress.bars)  # The task's thread mutates the list.
        bar_slot.progress(bars[-1].fraction if bars else 0, label)
    bar_slot.empty()
    return future.result()


def _build_image_html(url: str) -> str:
    """Return an `img` element. Unless `url` is a data URL, it links to the full-size image."""
    if url.startswith("data:"):
        return f'<img src="{url}" alt="">'
    return f'<a href="{url}?size=full" target="_blank"><img src="{url}?size=tile" alt="" loading="lazy"></a>'
