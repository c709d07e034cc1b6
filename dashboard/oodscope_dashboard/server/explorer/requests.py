"""The JSON bodies of the Explorer's requests."""

from pydantic import BaseModel, ConfigDict, Field

from oodscope import Results
from oodscope.api import Explorer, ImageOrder, ScatterPlot, Selection

MAX_GALLERY_PAGE_SIZE = 200
MAX_NEIGHBOR_COUNT = 100


class ExplorerRequest(BaseModel):
    """The settings that identify the table. `passing` is the percentage of ID images at or below the threshold."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    snapshot_id: int
    model: str
    seed: int
    pool: str
    detector: str
    second: str
    passing: float = Field(ge=0, le=100)

    def open_explorer(self, results: Results) -> Explorer:
        """Return the table of `results` that these settings identify."""
        pool = results.pool(self.pool, self.model, self.seed)
        return Explorer(results, pool, self.detector, self.second, self.passing / 100)


class PointsRequest(ExplorerRequest):
    """A request for the coordinates in `plot`."""

    plot: ScatterPlot


class ColorsRequest(ExplorerRequest):
    """A request for each image's colour under `column`."""

    column: str


class ThresholdRequest(ExplorerRequest):
    """A request for the value of `passing` that puts the threshold at `score`."""

    score: float


class SelectionRequest(ExplorerRequest):
    """A request about the images in `selection`."""

    selection: Selection


class SummaryRequest(SelectionRequest):
    """A request for a selection's aggregates, and for `tile_count` gallery tiles from `start_index` in `order`."""

    order: ImageOrder = "highest"
    start_index: int = Field(default=0, ge=0)
    tile_count: int = Field(default=0, ge=0, le=MAX_GALLERY_PAGE_SIZE)


class TileRequest(ExplorerRequest):
    """A request for the tile of the image at `pool_index`."""

    pool_index: int


class ImageRequest(ExplorerRequest):
    """A request about the image with the number `image` in `set`, and its `k` nearest neighbours."""

    set: str
    image: int
    k: int = Field(ge=1, le=MAX_NEIGHBOR_COUNT)
