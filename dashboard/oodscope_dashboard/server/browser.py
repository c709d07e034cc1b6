"""Opening a URL that contains a token, without passing the token on the browser's command line."""

import html
import logging
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

LAUNCH_DELAY_SECONDS = 0.3  # The server starts to listen only after its startup handler has returned.
REDIRECT_FILE_LIFETIME_SECONDS = 120


@contextmanager
def launch_browser(url: str) -> Iterator[None]:
    """Open `url` through a private redirect file, because other accounts can read any process's command line."""
    with ExitStack() as cleanup:
        try:
            # The directory has mode 0o700.
            directory = tempfile.TemporaryDirectory(prefix="oodscope-", dir=_get_redirect_parent())
            redirect_path = Path(cleanup.enter_context(directory), "open.html")
            redirect_path.write_text(_render_redirect_page(url), "utf-8")
        except OSError as error:
            logger.warning(f"Cannot write the file that opens the browser: {error}. Open the printed link instead.")
        else:
            launch_timer = threading.Timer(LAUNCH_DELAY_SECONDS, webbrowser.open, [redirect_path.as_uri()])
            removal_timer = threading.Timer(REDIRECT_FILE_LIFETIME_SECONDS, directory.cleanup)
            for timer in (launch_timer, removal_timer):
                timer.daemon = True
                timer.start()
                cleanup.callback(timer.cancel)
        yield


def _get_redirect_parent() -> Path | None:
    """Return the home directory if snaps are in use, or None for the system's temporary directory.

    A browser installed as a snap, as on Ubuntu, has its own /tmp and cannot read hidden directories in the home.
    """
    return Path.home() if (Path.home() / "snap").is_dir() else None


def _render_redirect_page(url: str) -> str:
    escaped_url = html.escape(url)
    return (
        '<!doctype html><meta charset="utf-8"><title>oodscope</title>'
        f'<meta http-equiv="refresh" content="0; url={escaped_url}">'
        f'<a href="{escaped_url}">Open the oodscope dashboard</a>'
    )
