"""Custom Streamlit components. Each has a Python wrapper here, and a directory of ES modules and CSS in `static/`."""

from functools import cache
from typing import Any

import streamlit as st

from oodscope_dashboard.components.assets import STATIC_DIRECTORY, build_module_url, read_module_sources

_VERDICT_BAR_STYLESHEETS = ["shared/controls.css", "shared/verdicts/bar.css"]
# These are inlined, so that a component is never displayed before its styles have loaded.
_STYLESHEETS_BY_COMPONENT = {
    "chart": ["chart/chart.css"],
    "explorer": ["chart/chart.css", "shared/tiles.css", *_VERDICT_BAR_STYLESHEETS, "explorer/explorer.css"],
    "frame": [],
    "gallery": ["shared/tiles.css", "gallery/gallery.css"],
    "review": ["shared/tiles.css", *_VERDICT_BAR_STYLESHEETS, "review/review.css"],
}

# Streamlit runs a component's script from a blob: URL, against which only absolute URLs resolve.
_LOADER_SCRIPT = """\
const {{ default: render }} = await import(new URL("{entry_url}", location.origin));
// The user may have left the page while the module was loading.
export default (component) => (component.parentElement.isConnected ? render(component) : undefined);
"""


@cache
def get_component(name: str) -> Any:
    """Return the component whose entry point is `static/<name>/index.js`, registering it on first use."""
    stylesheets = [(STATIC_DIRECTORY / path).read_text("utf-8") for path in _STYLESHEETS_BY_COMPONENT[name]]
    return st.components.v2.component(
        f"oodscope_{name}",
        # The frame is the first element of every page, so the modules load while the server computes the rest.
        html=_build_preload_links() if name == "frame" else None,
        js=_LOADER_SCRIPT.format(entry_url=build_module_url(f"{name}/index.js")),
        css="\n".join(stylesheets),
        isolate_styles=False,
    )


def _build_preload_links() -> str:
    """Return HTML that fetches all modules in parallel, instead of one level of imports at a time."""
    links = [f'<link rel="modulepreload" href="{build_module_url(path)}">' for path in read_module_sources()]
    return "\n".join(links)
