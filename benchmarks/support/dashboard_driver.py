"""Start a dashboard server in a subprocess, and drive its pages with Playwright. The tests use this module too."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from playwright.sync_api import Locator, Page, expect

from oodscope_dashboard.app import VIEWS, get_url_path

VIEWPORT: Any = {"width": 1280, "height": 720}
SERVER_START_TIMEOUT_SECONDS = 120
PAGE_LOAD_TIMEOUT_MS = 600_000
# By default Playwright polls on every animation frame, which keeps the browser's compositor busy.
POLLING_INTERVAL_MS = 50
# Streamlit displays a skeleton until an element's code has loaded. A custom component then stays empty until its
# JavaScript has run.
IS_IDLE_SCRIPT = """() => document.querySelector('[data-test-script-state="notRunning"]')
    && !document.querySelector('[data-testid="stSkeleton"]')
    && !document.querySelector('.stBidiComponent:not(:has(.gallery, [data-ready]))')"""
# Resolves once the script run for the new URL has started.
FOLLOW_LINK_SCRIPT = """(url) => new Promise((resolve) => {
    const observer = new MutationObserver(() => resolve(observer.disconnect()));
    observer.observe(document.querySelector("[data-test-script-state]"), {attributeFilter: ["data-test-script-state"]});
    dispatchEvent(new Event("pointerdown"));  // The frame adds a history entry only after user input.
    history.pushState({}, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
})"""


def _build_page_paths() -> dict[str, str]:
    """Return the relative URL of each page by its title or, if the page has sections, that of each section."""
    paths = {}
    for view in VIEWS:
        path = get_url_path(view)
        first_section, *other_sections = getattr(view, "SECTIONS", [view])
        paths[first_section.TITLE] = path
        for section in other_sections:
            paths[section.TITLE] = f"{path}?{urlencode({'section': section.TITLE})}"
    return paths | {"Overview": ""}


PAGE_PATHS = _build_page_paths()


def get_chromium_options(*flags: str) -> dict[str, Any]:
    """Return the keyword arguments of `chromium.launch`, with `flags` added to the command line."""
    # The headless shell has the same engine as the full browser, and uses less CPU time.
    installed_paths = (shutil.which(name) for name in ("chromium-headless-shell", "chromium", "chromium-browser"))
    path = os.environ.get("OODSCOPE_CHROMIUM") or next(filter(None, installed_paths), None)
    return {"executable_path": path, "args": ["--enable-unsafe-swiftshader", *flags]}


@dataclass
class DashboardServer:
    """A running server process, with its port and the file that receives its output."""

    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        """The base URL, with a trailing slash."""
        return f"http://127.0.0.1:{self.port}/"

    @property
    def tokens(self) -> list[str]:
        """The access tokens that the server has printed: the owner's, then the guests'."""
        return list(dict.fromkeys(re.findall(r"token=(\S+)", self.log_path.read_text())))

    def get_owner_cookie(self) -> str:
        """Return the value of a Cookie header that authenticates the owner."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", f"/?token={self.tokens[0]}")
            return connection.getresponse().headers["set-cookie"].partition(";")[0]

    def wait_for_output(self, text: str, timeout_seconds: float) -> None:
        """Block until the server has printed `text` and accepts connections."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            with socket.socket() as probe:
                if text in self.log_path.read_text() and probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            assert self.process.poll() is None, self.log_path.read_text()
            assert time.monotonic() < deadline, f"The server did not print {text!r} within {timeout_seconds} s."
            time.sleep(0.05)


def start_python(arguments: Sequence[Any], cwd: Path, log_path: Path) -> subprocess.Popen[bytes]:
    """Start `OODSCOPE_PYTHON` (default: this interpreter), with both output streams appended to `log_path`."""
    command = [os.environ.get("OODSCOPE_PYTHON", sys.executable), *map(str, arguments)]
    with log_path.open("a") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, cwd=cwd)


@contextmanager
def start_server_process(
    directory: Path,
    build_arguments: Callable[[int], Sequence[Any]],
    port: int = 0,
    start_process: Callable[..., Any] = start_python,
) -> Iterator[DashboardServer]:
    """Run Python with `build_arguments(port)` in `directory`, on a free port if `port` is 0.

    On exit, kill the process and assert that it logged no traceback.
    """
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
    log_path = directory / f"server-{port}.log"
    log_path.write_text("")
    process = start_process(build_arguments(port), directory, log_path)
    server = DashboardServer(process, port, log_path)
    try:
        server.wait_for_output("http://", SERVER_START_TIMEOUT_SECONDS)
        yield server
    finally:
        server.process.kill()
        server.process.wait()
    assert "Traceback" not in log_path.read_text(), log_path.read_text()


def serve_dashboard(
    target: Path, *options: str, command: str = "show", port: int = 0, start_process: Callable[..., Any] = start_python
) -> AbstractContextManager[DashboardServer]:
    """Return a context manager that runs `oodscope COMMAND TARGET OPTIONS...` as a server."""

    def build_arguments(port: int) -> list[Any]:
        return ["-m", "oodscope", command, target, "--no-open", "--port", port, *options]

    return start_server_process(target.parent, build_arguments, port, start_process)


def navigate_to(page: Any, server: DashboardServer, path: str = "") -> None:
    """Navigate to `path`, as the owner unless `path` has a token or `page` is already authenticated."""
    # The tests fail on any request to a URL that is not in `page.allowed`.
    page.allowed = (*getattr(page, "allowed", ()), server.url)
    if "token=" not in path and page.request.get(server.url).status == 403:
        # `page.request` shares the page's cookies, and adds no entry to its history.
        page.request.get(server.url, params={"token": server.tokens[0]})
    page.goto(server.url + path)


def visit_page(page: Any, server: DashboardServer, path: str = "") -> None:
    """Navigate to `path`, and wait until the page has rendered."""
    navigate_to(page, server, path)
    expect(page.locator('[class*="st-key-header-"] h2')).to_be_visible(timeout=PAGE_LOAD_TIMEOUT_MS)
    wait_until_idle(page)


def visit_page_in_session(page: Any, server: DashboardServer, path: str = "") -> None:
    """Open `path` as a link within the dashboard does, which takes a fraction of the CPU time of `visit_page`.

    The Streamlit session is kept. If `page` has none on `server`, this is `visit_page`.
    """
    if not page.url.startswith(server.url):
        visit_page(page, server, path)
        return
    page.evaluate(FOLLOW_LINK_SCRIPT, server.url + path)
    wait_until_idle(page)


def wait_until_idle(page: Page) -> None:
    """Block until the Streamlit script has finished and every component has rendered."""
    page.wait_for_function(IS_IDLE_SCRIPT, polling=POLLING_INTERVAL_MS)


def locate_component(page: Page, css_class: str, name: str) -> Locator:
    """Return the component that has the class `css_class` and the `data-name` attribute `name`."""
    return page.locator(f'.{css_class}[data-name="{name}"]')


def drag_mouse(page: Page, vertices: Sequence[Sequence[float]]) -> None:
    """Drag the mouse through `vertices`, which are (x, y) pairs in viewport pixels."""
    page.mouse.move(vertices[0][0], vertices[0][1])
    page.mouse.down()
    for x, y in vertices[1:]:
        page.mouse.move(x, y, steps=4)
    page.mouse.up()
