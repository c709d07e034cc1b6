"""Captioned thumbnails, and their JSON representation for the browser."""

from dataclasses import dataclass

from oodscope.api import Run, get_content_id
from oodscope_dashboard.figures.style import ROLE_COLORS, ROLE_TITLES
from oodscope_dashboard.server.image_routes import build_image_url


@dataclass(frozen=True)
class Tile:
    """The image at `index` in the set `set_name`, with an optional caption and verdict badge."""

    set_name: str
    index: int
    caption: str = ""
    verdict: str = ""


def serialize_tile(run: Run, tile: Tile, is_large: bool = False) -> dict[str, object]:
    """Return the data that `static/shared/tiles.js` needs for `tile`. `is_large` selects the larger thumbnail."""
    image_set = run.sets[tile.set_name]
    image_name = str(image_set.image_names[tile.index])
    label = str(image_set.labels[tile.index])
    # The labels of an audit set are directory names, not classes.
    has_class_label = bool(label) and image_set.role != "audit"
    file_name = image_name.rpartition("/")[2]
    url = build_image_url(get_content_id(image_set), tile.index)
    return {
        "set": tile.set_name,
        "index": tile.index,
        "caption": tile.caption,
        "verdict": tile.verdict,
        "url": f"{url}?size=large" if is_large else url,
        "row": int(image_set.source_rows[tile.index]),
        "pool": tile.set_name if tile.set_name in run.pool_names else None,
        "name": image_name,
        "label": label,
        "title": label if has_class_label else file_name,
        "role": ROLE_TITLES[image_set.role],
        "color": ROLE_COLORS[image_set.role],
    }
