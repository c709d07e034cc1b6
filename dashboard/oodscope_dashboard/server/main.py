"""The entry point that starts the dashboard's server."""

import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st
from starlette.formparsers import MultiPartParser
from starlette.middleware import Middleware

from oodscope import ResourceError, Results
from oodscope.api import MAX_UPLOAD_MB, mark_cache_in_use, resolve_cache_directory
from oodscope_dashboard import app
from oodscope_dashboard.components.assets import build_module_route
from oodscope_dashboard.server.auth import AccessTokens, AuthMiddleware, is_loopback
from oodscope_dashboard.server.browser import launch_browser
from oodscope_dashboard.server.explorer.routes import build_explorer_routes
from oodscope_dashboard.server.heatmaps import build_heatmap_route
from oodscope_dashboard.server.image_routes import build_image_routes
from oodscope_dashboard.server.links import DashboardLinks, build_origin
from oodscope_dashboard.server.proxy import AllowedHost, BasePathMiddleware, parse_base_path
from oodscope_dashboard.server.review_routes import build_review_routes
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.server.urls import set_base_path

logger = logging.getLogger(__name__)

DEFAULT_PORTS = range(8501, 8601)

# These are set here, and not in a config file, so that they apply to an installed package as well as to a checkout.
STREAMLIT_SETTINGS = {
    "browser.gatherUsageStats": False,
    "client.disableDataExport": True,  # Streamlit's own export does not escape spreadsheet formulas.
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.disableWidgetStateDuplicationWarning": True,  # `url_state` sets both state and defaults.
    "logger.hideWelcomeMessage": True,  # The message queries an external service for the host's IP address.
    "logger.level": "warning",
    "runner.postScriptGC": False,  # With torch loaded, a full garbage collection takes longer than a rerun.
    "server.baseUrlPath": "",  # `BasePathMiddleware` removes the base path before Streamlit sees a request.
    "server.enableAgentApi": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": MAX_UPLOAD_MB,
    "theme.light.primaryColor": "#0072b2",
    "theme.dark.primaryColor": "#2b8fd0",
}


@dataclass(frozen=True)
class ServerSetup:
    """A dashboard that is ready to run: its ASGI application, and the Streamlit options that it needs."""

    application: st.App
    settings: dict[str, Any]
    links: DashboardLinks
    study_manager: StudyManager


def serve(
    results: Results | None,
    cache: Path | None,
    host: str,
    port: int | None,
    open_browser: bool,
    base_path: str = "",
    allowed_host_names: Sequence[str] = (),
) -> None:
    """Serve the dashboard until interrupted. Without `results`, it opens on a page that creates a study."""
    setup = set_up_server(results, cache, host, port, open_browser, base_path, allowed_host_names)
    with suppress(KeyboardInterrupt), mark_cache_in_use(setup.study_manager.cache_directory):
        setup.application.run(config=setup.settings)


def set_up_server(
    results: Results | None,
    cache: Path | None,
    host: str,
    port: int | None,
    open_browser: bool,
    base_path: str,
    allowed_host_names: Sequence[str],
) -> ServerSetup:
    """Validate the options, choose the port and the tokens, and build the application without starting it."""
    base_path = parse_base_path(base_path)
    set_base_path(base_path)
    allowed_hosts = [AllowedHost.parse(name) for name in allowed_host_names]
    port = _find_free_port(host, port)
    access = AccessTokens(is_shared=not is_loopback(host))
    links = DashboardLinks.from_address(host, port, access, allowed_hosts)
    cache_directory = results.cache_directory if results else resolve_cache_directory(cache, Path.cwd())
    study_manager = StudyManager(cache_directory)
    # Uploads must stay in memory, and Starlette writes any that exceeds this size to a temporary file.
    MultiPartParser.spool_max_size = 2 * MAX_UPLOAD_MB * 2**20

    @asynccontextmanager
    async def run_lifespan(_: st.App) -> AsyncIterator[None]:
        logger.info(links.announcement)
        if results:
            study_manager.open_study(results.study.source, results)
        with launch_browser(links.owner_url) if open_browser else nullcontext():
            yield

    routes = [
        build_module_route(),
        *build_image_routes(study_manager),
        build_heatmap_route(study_manager),
        *build_explorer_routes(study_manager),
        *build_review_routes(study_manager, access),
    ]
    application = st.App(
        partial(_render_page, study_manager, access, links),
        lifespan=run_lifespan,
        routes=routes,
        middleware=[
            Middleware(BasePathMiddleware, base_path=base_path, routes=routes),
            Middleware(AuthMiddleware, access=access, allowed_hosts=allowed_hosts),
        ],
    )
    address_settings = {
        "server.address": host,
        "server.port": port,
        # Streamlit checks a WebSocket's origin too.
        "server.corsAllowedOrigins": [build_origin(proxy.scheme, proxy.hostname, None) for proxy in allowed_hosts],
    }
    return ServerSetup(application, STREAMLIT_SETTINGS | address_settings, links, study_manager)


def _render_page(study_manager: StudyManager, access: AccessTokens, links: DashboardLinks) -> None:
    with study_manager.first_page.track_script_run() if study_manager.current_snapshot else nullcontext():
        app.render_app(study_manager, access, links)


def _find_free_port(host: str, requested_port: int | None) -> int:
    """Return `requested_port` if it is free on `host` or, if it is None, the first free one of `DEFAULT_PORTS`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in [requested_port] if requested_port else DEFAULT_PORTS:
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        else:
            return port
    raise ResourceError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.")
