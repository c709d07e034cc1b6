"""Paginated galleries of lazily loaded thumbnails, each of which opens its image in the Explorer."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import streamlit as st

from oodscope.api import Array, Pool, Run, format_distance
from oodscope_dashboard.components import get_component
from oodscope_dashboard.components.tiles import Tile, serialize_tile

CaptionFunction = Callable[[int], str] | None
_SMALL_THUMBNAIL_SIDE_PIXELS = 160


def render_gallery(
    run: Run,
    build_tile: Callable[[int], Tile],
    indices: Sequence[int] | Array,
    key: str,
    per_page: int = 24,
    tile_width: int = 72,
) -> None:
    """Display one page of a gallery. It returns to the first page whenever `indices` changes.

    Args:
        run: The run whose sets contain the images.
        build_tile: Builds the tile for one of `indices`. It is called only for the current page.
        indices: The gallery's items, in display order.
        key: The widget key.
        per_page: The number of tiles on a page.
        tile_width: The tile width in pixels.
    """
    indices_hash = hash(np.asarray(indices).tobytes())
    state = st.session_state.setdefault(f"_{key}", {})
    if state.get("indices_hash") != indices_hash:
        state.update(indices_hash=indices_hash, page=0)

    def handle_page_change() -> None:
        state["page"] = st.session_state[key]["page"]["page"]

    start = state["page"] * per_page
    tiles = [build_tile(int(index)) for index in indices[start : start + per_page]]
    is_large = tile_width > _SMALL_THUMBNAIL_SIDE_PIXELS
    data = {
        "name": key,
        "tiles": [serialize_tile(run, tile, is_large=is_large) for tile in tiles],
        "tileWidth": tile_width,
        "startIndex": start,
        "totalCount": len(indices),
        "page": state["page"],
    }
    get_component("gallery")(key=key, data=data, on_page_change=handle_page_change)


def render_pool_gallery(
    pool: Pool,
    indices: Sequence[int] | Array,
    key: str,
    captions: CaptionFunction = None,
    **layout: int,
) -> None:
    """Display the images at `indices` in `pool`.

    `captions` is a function of the pool index. `layout` takes `per_page` and `tile_width`.
    """

    def build_tile(pool_index: int) -> Tile:
        image_set, index_in_set = pool.locate(pool_index)
        caption = captions(pool_index) if captions else ""
        return Tile(image_set.name, index_in_set, caption)

    render_gallery(pool.run, build_tile, indices, key, **layout)


def render_set_gallery(
    run: Run, set_name: str, indices: Sequence[int] | Array, key: str, captions: CaptionFunction = None, **layout: int
) -> None:
    """Display the images at `indices` in the set `set_name`. `layout` is passed to `render_gallery`."""

    def build_tile(index: int) -> Tile:
        caption = captions(index) if captions else ""
        return Tile(set_name, index, caption)

    render_gallery(run, build_tile, indices, key, **layout)


def build_distance_captions(neighbors: pd.DataFrame) -> CaptionFunction:
    """Return a function that formats the "distance" column of `neighbors` at an image index."""
    return lambda index: format_distance(neighbors["distance"][index])
