"""The dashboard on a background thread of a user's script or notebook."""

import html
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import uvicorn

from oodscope import ResourceError, Results
from oodscope.api import mark_cache_in_use
from oodscope_dashboard.server import embedding
from oodscope_dashboard.server.proxy import AllowedHost, parse_base_path

if TYPE_CHECKING:
    from oodscope_dashboard.server.main import ServerSetup

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.05
_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS = 5

# Streamlit supports one server per process at a time. This is the most recent one, which may have stopped.
_latest_server: BackgroundServer | None = None
_latest_server_lock = threading.Lock()


@dataclass(frozen=True)
class ServerAddress:
    """The arguments of `Results.show` that determine where the dashboard is reached."""

    host: str
    port: int | None
    base_path: str
    allowed_hosts: tuple[str, ...]

    def __post_init__(self) -> None:
        # A typo must be reported before it stops a running server.
        parse_base_path(self.base_path)
        for name in self.allowed_hosts:
            AllowedHost.parse(name)


class BackgroundServer:
    """The dashboard that `Results.show` started. As a context manager, it stops at the end of the block.

    Attributes:
        url: The owner's link, with its access token. With `allowed_hosts`, it goes through the first of them.
    """

    def __init__(self, results: Results, address: ServerAddress, setup: ServerSetup) -> None:
        self.url = next(iter(setup.links.proxied_owner_urls), setup.links.owner_url)
        self._results = results
        self._address = address
        self._setup = setup
        config = uvicorn.Config(
            setup.application,
            host=address.host,
            port=setup.settings["server.port"],
            log_config=None,  # Uvicorn's default would close the caller's logging handlers.
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS,
            **embedding.configure_streamlit(setup.settings),
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._serve, name="oodscope-dashboard", daemon=True)

    @property
    def is_running(self) -> bool:
        """Whether the server has not stopped yet."""
        return self._thread.is_alive()

    def stop(self) -> None:
        """Close the port, and cancel the dashboard's computations. Finished steps stay in the cache."""
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<oodscope dashboard at {self.url}>" if self.is_running else "<oodscope dashboard, stopped>"

    def _repr_html_(self) -> str:
        if not self.is_running:
            return "The oodscope dashboard has stopped."
        return f'<a href="{html.escape(self.url)}" target="_blank" rel="noreferrer">Open the oodscope dashboard</a>'

    def _start(self) -> None:
        """Start the thread, and wait until the server accepts connections."""
        self._thread.start()
        while not self._server.started:
            self._thread.join(_POLL_INTERVAL_SECONDS)
            if not self.is_running:
                raise ResourceError("The dashboard could not start. The log above has the cause.")

    def _serve(self) -> None:
        study_manager = self._setup.study_manager
        try:
            # Uvicorn logs a failure to start, and then calls `sys.exit`.
            with mark_cache_in_use(study_manager.cache_directory), suppress(SystemExit):
                self._server.run()
        finally:
            if study_manager.background_job:
                study_manager.background_job.progress.cancel()


def serve_in_background(results: Results, address: ServerAddress, open_browser: bool) -> BackgroundServer:
    """Return the running server of `results` at `address`, starting it in place of any other if there is none."""
    global _latest_server
    with embedding.preserve_plotting_defaults():
        from oodscope_dashboard.server.main import set_up_server

    with _latest_server_lock:
        previous_server = _latest_server
        if previous_server is None:
            embedding.prepare_process(before_exit=_serve_until_interrupted)
        else:
            if previous_server.is_running:
                if previous_server._results is results and previous_server._address == address:
                    logger.info(previous_server._setup.links.announcement)
                    return previous_server
                previous_server.stop()
                logger.info("Stopped the previous dashboard, since a process serves one at a time.")
            embedding.discard_streamlit_runtime()
        setup = set_up_server(
            results, None, address.host, address.port, open_browser, address.base_path, address.allowed_hosts
        )
        _latest_server = BackgroundServer(results, address, setup)
        _latest_server._start()
        return _latest_server


def _serve_until_interrupted() -> None:
    server = _latest_server
    if server is None or not server.is_running:
        return
    with suppress(KeyboardInterrupt):
        if embedding.has_script_finished():
            logger.info("The script has finished, and the dashboard is still running. Press Ctrl+C to stop it.")
            # On Windows, Ctrl+C does not interrupt a wait without a timeout.
            while server.is_running:
                server._thread.join(1)
    with suppress(KeyboardInterrupt):
        server.stop()
