"""Token authentication of a server on loopback."""

import stat
import time
from pathlib import Path

import pytest

from support.servers import start_server_process


def wait_for_line(path, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (path.exists() and path.read_text().endswith("\n")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return path.read_text().strip()


@pytest.fixture(scope="module")
def launched_server(tmp_path_factory):
    """Start a server whose browser is a script that writes its command line to arguments.txt."""
    directory = tmp_path_factory.mktemp("launch")
    browser_script = directory / "browser.sh"
    browser_script.write_text('#!/bin/sh\necho "$@" > arguments.txt\n')
    browser_script.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROWSER", str(browser_script))
        patch.setenv("TMPDIR", str(directory))
        patch.setenv("HOME", str(directory))
        with start_server_process(directory, lambda port: ["-m", "oodscope", "show", "--port", port]) as server:
            patch.undo()
            yield server


def test_browser_is_authenticated_without_token_in_command_line(launched_server, browser_page):
    browser_argument = wait_for_line(launched_server.log_path.with_name("arguments.txt"))
    (token,) = launched_server.tokens
    assert token not in browser_argument
    redirect_directory = Path.from_uri(browser_argument).parent
    assert stat.S_IMODE(redirect_directory.stat().st_mode) == 0o700
    browser_page.allowed += (launched_server.url,)
    browser_page.goto(browser_argument, wait_until="commit")
    browser_page.get_by_role("heading", name="Start").wait_for()
    assert browser_page.url == launched_server.url


def test_servers_on_different_ports_keep_separate_cookies(launched_server, browser_page, tmp_path):
    with start_server_process(
        tmp_path, lambda port: ["-m", "oodscope", "show", "--no-open", "--port", port]
    ) as second_server:
        browser_page.request.get(launched_server.url, params={"token": launched_server.tokens[0]})
        assert browser_page.request.get(second_server.url).status == 403
        browser_page.request.get(second_server.url, params={"token": second_server.tokens[0]})
        assert browser_page.request.get(second_server.url).status == 200
        assert browser_page.request.get(launched_server.url).status == 200
