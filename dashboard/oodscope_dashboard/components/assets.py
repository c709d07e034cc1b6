"""Serve the components' JavaScript modules from `static/`, under URLs that change whenever any module does."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from oodscope_dashboard.server.urls import build_url

STATIC_DIRECTORY = Path(__file__).with_name("static")
_MODULES_PATH = "/oodscope/modules"
_CACHE_HEADERS = {"cache-control": "private, max-age=31536000, immutable"}


@cache
def read_module_sources() -> dict[str, bytes]:
    """Return the source of each JavaScript module, keyed by its path relative to `STATIC_DIRECTORY`."""
    paths = sorted(STATIC_DIRECTORY.rglob("*.js"))
    return {path.relative_to(STATIC_DIRECTORY).as_posix(): path.read_bytes() for path in paths}


@cache
def _compute_content_hash() -> str:
    digest = hashlib.sha256()
    for module_path, source in read_module_sources().items():
        digest.update(module_path.encode())
        digest.update(source)
    return digest.hexdigest()[:16]


def build_module_url(module_path: str) -> str:
    """Return the URL of `module_path`. All modules share one hashed prefix, so relative imports are versioned too."""
    return build_url(f"{_MODULES_PATH}/{_compute_content_hash()}/{module_path}")


def build_module_route() -> Route:
    """Build the route that serves the URLs from `build_module_url`."""
    sources_by_path = {f"{_compute_content_hash()}/{path}": source for path, source in read_module_sources().items()}

    async def serve_module(request: Request) -> Response:
        source = sources_by_path.get(request.path_params["versioned_path"])
        if source is None:
            return Response(status_code=404)
        return Response(source, headers=_CACHE_HEADERS, media_type="text/javascript")

    return Route(f"{_MODULES_PATH}/{{versioned_path:path}}", serve_module)
