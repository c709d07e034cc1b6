"""The JSON routes of the review components. They bypass Streamlit, so that a rerun never delays or drops a request."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from oodscope import InvalidInputError, OodscopeError, Results
from oodscope.api import (
    MAX_PAGE_IMAGES,
    AuditResult,
    FlagRule,
    QueuedImage,
    QueueFilters,
    ReviewSession,
    Run,
    Verdict,
    explain_ranked_image,
    format_distance,
    record_verdict,
    render_table,
    supports_anomaly_maps,
)
from oodscope_dashboard.components.tiles import Tile, serialize_tile
from oodscope_dashboard.server.auth import AccessTokens
from oodscope_dashboard.server.heatmaps import build_heatmap_url
from oodscope_dashboard.server.study_manager import StudyManager, StudySnapshot

EXPLANATION_NEIGHBOR_COUNT = 4
CHANGE_CHECK_TIMEOUT_SECONDS = 1

ImageId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
JsonObject = dict[str, Any]


class FlagSettings(BaseModel):
    """The settings that identify an audit. They include the snapshot's ID, since ranks differ between snapshots."""

    snapshot_id: int
    model: str
    seed: int
    detector: str
    rule: FlagRule

    def run_audit(self, results: Results) -> AuditResult:
        """Flag the audit sets of `results` with these settings."""
        return results.flag(model=self.model, seed=self.seed, detector=self.detector, rule=self.rule)


class _AuditRequest(BaseModel):
    """A read-only request about one audit."""

    flag_settings: FlagSettings


class ReviewFilters(_AuditRequest):
    """The JSON form of `QueueFilters`, with the audit that they apply to and whether to cluster (`grouped`)."""

    verdicts: list[str]
    sets: list[str]
    classes: list[str]
    unflagged: bool
    novel: bool = False
    grouped: bool
    search: str = ""
    similar_to: int | None = None

    def to_queue_filters(self) -> QueueFilters:
        """Convert to the library's type."""
        return QueueFilters(
            verdicts=self.verdicts,
            set_names=self.sets,
            predicted_classes=self.classes,
            include_unflagged=self.unflagged,
            include_novel=self.novel,
            search_text=self.search,
            similar_to_rank=self.similar_to,
        )


class _QueueRequest(ReviewFilters):
    """The arguments of `ReviewSession.build_page`."""

    displayed_ranks: list[int] = []
    max_group_size: int = Field(default=12, ge=1, le=MAX_PAGE_IMAGES)
    start_image_id: ImageId | None = None


class _DownloadRequest(ReviewFilters):
    """The arguments of `ReviewSession.build_export_table`."""

    displayed_ranks: list[int] = []


class _ExplanationRequest(_AuditRequest):
    rank: int


class _VerdictRequest(BaseModel):
    """The arguments of `record_verdict`, and the `get_study_id` of the study that the reviewer saw."""

    image_ids: list[ImageId]
    verdict: str
    note: str
    label: str = ""
    clears_note: bool = False
    seen_verdicts: dict[ImageId, Verdict]
    study_id: str | None = None


class _UndoRequest(BaseModel):
    image_ids: list[ImageId]
    action_id: str


def get_study_id(results: Results) -> str:
    """Return an ID that is the same for every snapshot of one study, and reveals no path."""
    return hashlib.sha256(bytes(results.verdicts.path.resolve())).hexdigest()


def build_review_routes(study_manager: StudyManager, access: AccessTokens) -> list[Route]:
    """Return the POST routes that read the review queue, and those that let the owner change verdicts."""

    def build_route(name: str, request_type: type[BaseModel], handler: Callable[[Any, Any], JsonObject]) -> Route:
        """Route to `handler`, which gets the request's snapshot if it reads an audit, and the `Results` otherwise."""

        async def respond(request: Request) -> Response:
            is_read_only = issubclass(request_type, _AuditRequest)
            if not is_read_only and not access.is_owner(request.cookies):
                return PlainTextResponse("Guests cannot change verdicts.", 403)
            try:
                body = request_type.model_validate_json(await request.body())
                study: StudySnapshot | Results
                if isinstance(body, _AuditRequest):
                    study = study_manager.get_snapshot(body.flag_settings.snapshot_id)
                else:
                    study = study_manager.get_results()  # All snapshots share their verdicts.
                return JSONResponse(await run_in_threadpool(handler, study, body))
            except ValidationError:
                return PlainTextResponse("Malformed request.", 400)
            except OodscopeError as error:
                return PlainTextResponse(str(error), 409)

        return Route(f"/oodscope/{name}", respond, methods=["POST"])

    return [
        build_route("queue", _QueueRequest, _handle_queue),
        build_route("explanation", _ExplanationRequest, _handle_explanation),
        build_route("download", _DownloadRequest, _handle_download),
        build_route("changes", _AuditRequest, _handle_changes),
        build_route("verdicts", _VerdictRequest, _handle_verdict),
        build_route("undo", _UndoRequest, _handle_undo),
    ]


def _handle_queue(snapshot: StudySnapshot, request: _QueueRequest) -> JsonObject:
    """Return the next groups of images, the number of images after them, and each set's progress."""
    audit = request.flag_settings.run_audit(snapshot.results)
    page = ReviewSession(snapshot.results, audit).build_page(
        request.to_queue_filters(),
        displayed_ranks=request.displayed_ranks,
        max_group_size=request.max_group_size,
        should_cluster=request.grouped,
        first_image_id=request.start_image_id,
    )
    groups = []
    for group in page.groups:
        tiles = [_serialize_queued_image(audit.run, image) for image in group.images]
        groups.append({"isCluster": group.is_cluster, "tiles": tiles})
    return {
        "groups": groups,
        "remainingCount": page.remaining_count,
        "verdicts": _serialize_verdicts(page.verdicts),
        "progress": page.progress.rename(columns={"done": "reviewed"}).to_dict("index"),
    }


def _handle_explanation(snapshot: StudySnapshot, request: _ExplanationRequest) -> JsonObject:
    """Return one image's nearest training images, the URL of its heatmap, and the reason for its score."""
    audit = request.flag_settings.run_audit(snapshot.results)
    explanation = explain_ranked_image(audit, request.rank, EXPLANATION_NEIGHBOR_COUNT)
    neighbor_tiles = []
    for train_index, distance in explanation.neighbor_distances.items():
        tile = serialize_tile(audit.run, Tile("train", train_index, format_distance(distance)))
        neighbor_tiles.append(tile | {"role": ""})  # The heading above these tiles already names their role.
    heatmap_url = build_heatmap_url(explanation.pool, explanation.index) if supports_anomaly_maps(audit.run) else None
    return {"nearest": neighbor_tiles, "heatmapUrl": heatmap_url, "explanation": explanation.text}


def _handle_download(snapshot: StudySnapshot, request: _DownloadRequest) -> JsonObject:
    """Return the displayed and matching images as CSV, and the displayed images' stored verdicts."""
    results = snapshot.results
    session = ReviewSession(results, request.flag_settings.run_audit(results))
    table = session.build_export_table(request.to_queue_filters(), request.displayed_ranks)
    result_warnings = [] if snapshot.is_partial else results.list_warnings()
    warning = " ".join([*result_warnings, snapshot.file_monitor.check_now()]).strip()
    return {
        "count": len(table),
        "csv": render_table(table, "csv", warning),
        "verdicts": _serialize_verdicts(session.get_verdicts(request.displayed_ranks)),
    }


def _handle_changes(snapshot: StudySnapshot, request: _AuditRequest) -> JsonObject:
    """Return the warning about changed input files."""
    return {"warning": snapshot.file_monitor.check_with_timeout(CHANGE_CHECK_TIMEOUT_SECONDS)}


def _handle_verdict(results: Results, request: _VerdictRequest) -> JsonObject:
    if request.study_id not in (None, get_study_id(results)):
        raise InvalidInputError("The dashboard now shows another study. Reload the page.")
    recorded = record_verdict(
        results,
        request.image_ids,
        request.verdict,
        note=request.note,
        label=request.label,
        seen_verdicts=request.seen_verdicts,
        clears_note=request.clears_note,
    )
    return {
        "actionId": recorded.action_id,
        "savedImageIds": recorded.saved_image_ids,
        "verdict": recorded.verdict,
        "label": recorded.label,
        "verdicts": _serialize_verdicts(results.verdicts.read_latest(request.image_ids)),
    }


def _handle_undo(results: Results, request: _UndoRequest) -> JsonObject:
    undone_count = results.verdicts.undo(request.action_id)
    return {"count": undone_count, "verdicts": _serialize_verdicts(results.verdicts.read_latest(request.image_ids))}


def _serialize_queued_image(run: Run, image: QueuedImage) -> JsonObject:
    return serialize_tile(run, Tile(image.set_name, image.index)) | {
        "rank": image.rank,
        "imageId": image.image_id,
        "flagged": image.is_flagged,
        "prediction": image.prediction,
        "similarOutlier": _serialize_queued_image(run, image.similar_outlier) if image.similar_outlier else None,
    }


def _serialize_verdicts(verdicts: Mapping[str, Verdict]) -> JsonObject:
    return {image_id: asdict(verdict) for image_id, verdict in verdicts.items()}
