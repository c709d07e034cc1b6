"""What a figure needs outside the dashboard, where no page supplies its heading, background and tooltips."""

import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import LINE_HEIGHT_PIXELS, escape_text, wrap_text

_TITLE_LINE_LENGTH = 75
_TITLE_FONT_PIXELS = 14
_TITLE_PADDING_PIXELS = 8


def add_title(figure: Figure, title: str) -> Figure:
    """Return `figure` with the plain text `title`, on a white background that keeps it legible in a dark notebook."""
    if any(" †" in (trace.name or "") for trace in figure.data):
        title += " († transductive)"
    text = wrap_text(title, _TITLE_LINE_LENGTH)
    title_height = LINE_HEIGHT_PIXELS * (1 + text.count("<br>")) + 2 * _TITLE_PADDING_PIXELS
    title_layout = {
        "text": text,
        "font": {"size": _TITLE_FONT_PIXELS},
        "x": 0.01,
        "y": 1,
        "yref": "container",
        "yanchor": "top",
        "pad": {"t": _TITLE_PADDING_PIXELS},
        "automargin": True,
    }
    # The dashboard's legends lie above the plot, where the title goes.
    legend = {"orientation": "v", "x": 1.02, "y": 1, "yanchor": "top", "maxheight": 1}
    height = figure.layout.height + title_height
    return figure.update_layout(
        title=title_layout, legend=legend, height=height, paper_bgcolor="white", plot_bgcolor="white"
    )


def add_image_tooltips(figure: Figure, images: pd.DataFrame) -> Figure:
    """Return `figure`, which is `image_map` of `images`, with each point's set, name and label on hover."""
    names = (images["set"] + ": " + images["image"]).map(escape_text)
    tooltips = (names + "<br>" + images["label"].map(escape_text)).str.removesuffix("<br>")
    for trace in figure.data:
        pool_indices = trace.customdata[:, 0]
        trace.update(hovertext=tooltips.loc[pool_indices].tolist(), hoverinfo="text")
    return figure.update_layout(legend={"itemclick": "toggle", "itemdoubleclick": "toggleothers"})
