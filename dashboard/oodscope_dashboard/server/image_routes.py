"""The HTTP routes for images and Plotly. A URL has a dataset's content ID and an index, and never a file path."""

from plotly.offline import get_plotlyjs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from oodscope.api import ImageSet, encode_thumbnail, find_image_set
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.server.urls import build_url

_IMAGE_PATH = "/oodscope/image"
CACHE_HEADERS = {"cache-control": "private, max-age=86400"}
PREVIEW_SIDE_PIXELS = 512
# The maximum side for each value of the query parameter `size`. "full" uses the limit of the JPEG format.
IMAGE_SIDES_PIXELS = {"small": 160, "tile": 320, "large": 1024, "full": 65_500}
_PLACEHOLDER_SVG = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 96 96">
<rect width="96" height="96" fill="#8882"/>
<text x="48" y="52" font-family="sans-serif" font-size="13" text-anchor="middle" fill="#888">no image</text></svg>"""


def build_image_url(content_id: str, index: int | str = "") -> str:
    """Return the URL of the image at `index` in the dataset with `content_id`, or its prefix if there is no `index`."""
    return build_url(f"{_IMAGE_PATH}/{content_id}/{index}")


def build_image_routes(study_manager: StudyManager) -> list[Route]:
    """Return the routes for the URLs of `build_image_url`, and for the Plotly bundle."""

    def find_open_set(content_id: str) -> ImageSet | None:
        for results in study_manager.list_open_results():
            image_set = find_image_set(results, content_id)
            if image_set is not None:
                return image_set
        return None

    def serve_image(request: Request) -> Response:
        image_set = find_open_set(request.path_params["content_id"])
        index = request.path_params["index"]
        max_side_pixels = IMAGE_SIDES_PIXELS.get(request.query_params.get("size", "small"))
        if image_set is None or max_side_pixels is None or index >= len(image_set):
            return Response(status_code=404)
        thumbnail = encode_thumbnail(image_set, index, max_side_pixels)
        if thumbnail is None:
            return Response(_PLACEHOLDER_SVG, media_type="image/svg+xml")
        content, media_type = thumbnail
        return Response(content, 200, CACHE_HEADERS, media_type)

    def serve_plotly(_: Request) -> Response:
        return Response(get_plotlyjs(), 200, CACHE_HEADERS, "text/javascript")

    return [
        Route(_IMAGE_PATH + "/{content_id}/{index:int}", serve_image),
        Route("/oodscope/plotly.js", serve_plotly),
    ]
