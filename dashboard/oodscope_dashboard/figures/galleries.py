"""A grid of captioned images as a Plotly figure, which a notebook displays and `save` exports like any other."""

import math

import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import LINE_HEIGHT_PIXELS, Trace, build_figure, escape_text

_COLUMN_COUNT = 6
_IMAGE_HEIGHT_PIXELS = 130
_IMAGE_WIDTH_FRACTION = 0.94  # of a column
_CAPTION_HEIGHT_PIXELS = 2 * LINE_HEIGHT_PIXELS + 8
_HEADING_HEIGHT_PIXELS = 26
_MAX_CAPTION_LENGTH = 16
_MARGIN_PIXELS = 10


def plot_gallery(images: pd.DataFrame) -> Figure:
    """Plot `images` in rows, under one heading per `section`.

    The other columns are `data_url` (missing if the image cannot be read), `set`, `image`, `label` and `percentile`.
    """
    layout_images = []
    annotations = []
    tooltips = []
    # The x axis counts columns. The y axis counts pixels from the top.
    top = 0
    for heading, rows in images.groupby("section", sort=False):
        annotations.append(_build_annotation(f"<b>{escape_text(heading)}</b>", 0, top, "left"))
        top += _HEADING_HEIGHT_PIXELS
        row_height = _IMAGE_HEIGHT_PIXELS + _CAPTION_HEIGHT_PIXELS
        for index, image in enumerate(rows.itertuples()):
            row_index, column_index = divmod(index, _COLUMN_COUNT)
            x = column_index + 0.5
            image_bottom = top + row_index * row_height + _IMAGE_HEIGHT_PIXELS
            if pd.notna(image.data_url):
                layout_images.append(_build_layout_image(image.data_url, x, image_bottom))
            caption = f"{escape_text(_shorten_caption(image.label or image.image))}<br>{image.percentile:.1f}%"
            annotations.append(_build_annotation(caption, x, image_bottom, "center"))
            tooltip = escape_text(f"{image.set}: {image.image}") + f"<br>{escape_text(image.label)}"
            tooltips.append((x, image_bottom - _IMAGE_HEIGHT_PIXELS / 2, tooltip))
        top += math.ceil(len(rows) / _COLUMN_COUNT) * row_height

    x_values, y_values, texts = zip(*tooltips, strict=True)
    marker = {"size": _IMAGE_HEIGHT_PIXELS / 2, "opacity": 0}
    trace = {"mode": "markers", "x": x_values, "y": y_values, "hovertext": texts, "hoverinfo": "text", "marker": marker}
    x_axis = {"visible": False, "fixedrange": True, "range": [0, _COLUMN_COUNT]}
    y_axis = {"visible": False, "fixedrange": True, "range": [top, 0]}
    margin = dict.fromkeys("lrtb", _MARGIN_PIXELS)
    height = top + 2 * _MARGIN_PIXELS
    return build_figure([trace], x_axis, y_axis, height, images=layout_images, annotations=annotations, margin=margin)


def _shorten_caption(text: str) -> str:
    """Keep the end of a long `text`, since file names mostly differ there."""
    return text if len(text) <= _MAX_CAPTION_LENGTH else "…" + text[1 - _MAX_CAPTION_LENGTH :]


def _build_annotation(text: str, x: float, top: float, x_anchor: str) -> Trace:
    return {"text": text, "x": x, "y": top, "xanchor": x_anchor, "yanchor": "top", "showarrow": False}


def _build_layout_image(data_url: str, x: float, bottom: float) -> Trace:
    return {
        "source": data_url,
        "xref": "x",
        "yref": "y",
        "x": x,
        "y": bottom,
        "sizex": _IMAGE_WIDTH_FRACTION,
        "sizey": _IMAGE_HEIGHT_PIXELS,
        "xanchor": "center",
        "yanchor": "bottom",
    }
