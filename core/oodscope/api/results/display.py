"""The methods of `Results` that display it: its text and HTML summaries, and the dashboard."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from oodscope.api.results.metrics import MetricsMethods
from oodscope.api.summary import has_cached_metrics, render_html_summary, render_text_summary
from oodscope.api.validation import check_name_list
from oodscope.numerics.validation import check_integer

if TYPE_CHECKING:
    from oodscope.api.results import Results
    from oodscope_dashboard.server.background import BackgroundServer

logger = logging.getLogger(__name__)

MAX_PORT = 65_535


class DisplayMethods(MetricsMethods):
    """Summaries for consoles and notebooks, and the dashboard."""

    def __repr__(self) -> str:
        return render_text_summary(self.workspace)

    def _repr_html_(self) -> str:
        """Return the summary that a notebook displays. It includes the AUROCs if they are cached."""
        if has_cached_metrics(self.workspace):
            return render_html_summary(self.workspace, self.table(), self.list_warnings())
        return render_html_summary(self.workspace, None, [])

    def show(
        self,
        *,
        port: int | None = None,
        host: str = "127.0.0.1",
        open_browser: bool = True,
        base_path: str = "",
        allowed_hosts: Sequence[str] = (),
    ) -> BackgroundServer:
        """Serve the dashboard on a background thread, print its link, and return.

        A process serves one dashboard at a time. Repeating the call returns the running server, and a call with
        another study or address replaces that server. A script that reaches its end keeps serving until Ctrl+C.

        Args:
            port: The TCP port. Default: the first free one from 8501.
            host: The address to listen on. `"0.0.0.0"` shares the dashboard on the network.
            open_browser: Whether to open the link in a browser on this machine.
            base_path: The path prefix under which a reverse proxy publishes the dashboard.
            allowed_hosts: The host names of reverse proxies, such as `["hub.example.org"]`.

        Returns:
            The server. Its `url` contains the access token, and its `stop()` ends it.

        Raises:
            InvalidInputError: If `port`, `base_path` or `allowed_hosts` is invalid.
            ResourceError: If the address is unavailable, or the caller is itself a Streamlit app.
        """
        # The dashboard imports this package, so it is imported when it is needed.
        from oodscope_dashboard.server.background import ServerAddress, serve_in_background

        if port is not None:
            check_integer(port, "port", 1, MAX_PORT)
        check_name_list(allowed_hosts, "allowed_hosts")
        address = ServerAddress(host, port, base_path, tuple(allowed_hosts))
        server = serve_in_background(cast("Results", self), address, open_browser)
        if self.study.is_temporary and self.list_pool_names("audit"):
            logger.warning("Verdicts are deleted when Python exits. To keep them, pass directory= to create_study.")
        return server
