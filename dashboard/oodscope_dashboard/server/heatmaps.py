"""The HTTP route that serves a pool's images with their anomaly heatmaps."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from oodscope import OodscopeError
from oodscope.api import Pool, find_heatmap_pool, get_heatmap_id, render_pool_heatmap
from oodscope_dashboard.server.image_routes import CACHE_HEADERS, PREVIEW_SIDE_PIXELS
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.server.urls import build_url

_HEATMAP_PATH = "/oodscope/heatmap"


def build_heatmap_url(pool: Pool, index: int) -> str:
    """Return the URL of the heatmap of the image at `index` in `pool`, without computing the heatmap."""
    return build_url(f"{_HEATMAP_PATH}/{get_heatmap_id(pool)}/{index}")


def build_heatmap_route(study_manager: StudyManager) -> Route:
    """Return the route for the URLs of `build_heatmap_url`."""

    def serve_heatmap(request: Request) -> Response:
        for results in study_manager.list_open_results():
            pool = find_heatmap_pool(results, request.path_params["heatmap_id"])
            if pool is not None:
                with suppress(OodscopeError):  # The index is out of range, or the image file has been removed.
                    heatmap = render_pool_heatmap(pool, request.path_params["index"], PREVIEW_SIDE_PIXELS)
                    return Response(heatmap.content, 200, CACHE_HEADERS, heatmap.media_type)
        return Response(status_code=404)

    return Route(_HEATMAP_PATH + "/{heatmap_id}/{index:int}", serve_heatmap)
