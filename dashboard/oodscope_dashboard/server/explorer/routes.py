"""The Explorer's POST routes, which only read. Verdicts are posted to `server.review_routes`."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from oodscope import OodscopeError
from oodscope.api import Explorer, render_table
from oodscope_dashboard.server.explorer import colors, images, requests, selections
from oodscope_dashboard.server.study_manager import StudyManager

# Takes the table and the parsed request, and returns a JSON object or binary content.
type _Handler = Callable[[Explorer, Any], dict[str, Any] | bytes]


def build_explorer_routes(study_manager: StudyManager) -> list[Route]:
    """Return the routes under `/oodscope/explorer/`."""

    def build_route(name: str, request_type: type[requests.ExplorerRequest], handler: _Handler) -> Route:
        def build_response(content: bytes) -> Response:
            try:
                body = request_type.model_validate_json(content)
            except ValidationError as error:
                return PlainTextResponse(_describe_validation_error(error), 400)
            try:
                snapshot = study_manager.get_snapshot(body.snapshot_id)
                result = handler(body.open_explorer(snapshot.results), body)
            except OodscopeError as error:
                return PlainTextResponse(str(error), 409)
            if isinstance(result, bytes):
                return Response(result, media_type="application/octet-stream")
            return JSONResponse(result)

        async def respond(request: Request) -> Response:
            return await run_in_threadpool(build_response, await request.body())

        return Route(f"/oodscope/explorer/{name}", respond, methods=["POST"])

    def build_csv(explorer: Explorer, request: requests.SelectionRequest) -> bytes:
        snapshot = study_manager.get_snapshot(request.snapshot_id)
        table = explorer.build_export_table(explorer.compute_mask(request.selection))
        result_warnings = [] if snapshot.is_partial else snapshot.results.list_warnings()
        warning = " ".join([snapshot.estimate_warning, *result_warnings, snapshot.file_monitor.check_now()]).strip()
        return render_table(table, "csv", warning).encode(errors="replace")

    return [
        build_route("points", requests.PointsRequest, selections.encode_points),
        build_route("summary", requests.SummaryRequest, selections.summarize_selection),
        build_route("threshold", requests.ThresholdRequest, selections.convert_threshold),
        build_route("slices", requests.ExplorerRequest, selections.list_worst_slices),
        build_route("image-ids", requests.SelectionRequest, selections.list_image_ids),
        build_route("download", requests.SelectionRequest, build_csv),
        build_route("colors", requests.ColorsRequest, colors.assign_colors),
        build_route("tile", requests.TileRequest, images.describe_tile),
        build_route("image", requests.ImageRequest, images.describe_image),
        build_route("explanation", requests.ImageRequest, images.explain_image),
        build_route("heatmap", requests.ImageRequest, images.render_heatmap),
    ]


def _describe_validation_error(error: ValidationError) -> str:
    """Name the first invalid field, whose value may come from a URL that the user edited."""
    first_error = error.errors()[0]
    field_path = ".".join(map(str, first_error["loc"]))
    return f'The value of "{field_path}" is invalid. {first_error["msg"]}.' if field_path else "Malformed request."
