"""`Results.show` in a user's script, which replaces its server and then reaches its end."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import DashboardServer
from support.factories import write_outputs_study
from support.servers import find_free_port, send_get_request

TIMEOUT_SECONDS = 120
SCRIPT = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import plotly.io, pytest
import oodscope

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore SIGINT.
sys.path.append(sys.argv[1])
from support.fast_projection import replace_umap_with_pca
replace_umap_with_pca(pytest.MonkeyPatch())

def read_process_state():
    return list(sys.argv), list(sys.path), plotly.io.templates.default, os.environ.get("MPLBACKEND")

pyplot = sys.modules["matplotlib.pyplot"] = mock.Mock()
port = int(sys.argv[2])
results = oodscope.open_study("study.toml")
state = read_process_state()
first_server = results.show(port=port, open_browser=False)
assert results.show(port=port, open_browser=False) is first_server
input("Serving the first dashboard.\\n")
assert read_process_state() == state and not pyplot.close.called

first_server.stop()
input("Stopped.\\n")
second_server = results.show(port=port, open_browser=False)
results = oodscope.create_study(
    train=oodscope.Outputs(results.pool().reference.train.features),
    id=oodscope.Outputs(results.pool().outputs.features[:120]),
    ood={"in-memory": oodscope.Outputs(results.pool().outputs.features[120:])},
    detectors=["knn-distance"],
)
results.show(port=port, open_browser=False, base_path="/tools/ood", allowed_hosts=["hub.example.org"])
assert not first_server.is_running and not second_server.is_running

def use_thread_pool_after_the_script():
    while "finished" not in open("script.log").read():
        time.sleep(0.05)
    print(ThreadPoolExecutor().submit(str, "The thread pool works.").result(), flush=True)

threading.Thread(target=use_thread_pool_after_the_script, daemon=True).start()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process.")
def test_script_serves_replaces_and_outlives_its_end(tmp_path, browser_page):
    write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]')
    port = find_free_port()
    log_path = tmp_path / "script.log"
    command = [sys.executable, "-u", "-c", SCRIPT, Path(__file__).parents[1], str(port)]
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
    server = DashboardServer(process, port, log_path)
    browser_page.allowed += (server.url,)

    def expect_dashboard(path, token, text):
        browser_page.goto(f"{server.url}{path}?token={token}")
        expect(browser_page.locator(".js-plotly-plot").first).to_be_visible()
        expect(browser_page.get_by_text(text).locator("visible=true").first).to_be_visible()
        browser_page.goto("about:blank")

    try:
        server.wait_for_output("Serving the first dashboard.", TIMEOUT_SECONDS)
        assert send_get_request(server, "/").status == 403
        expect_dashboard("", server.tokens[0], "msp")

        process.stdin.write(b"\n")
        wait_until_logged(server, "Stopped.")
        socket.create_server(("127.0.0.1", port)).close()

        process.stdin.write(b"\n")
        server.wait_for_output("The thread pool works.", TIMEOUT_SECONDS)
        first_token, _, owner_token, _ = server.tokens
        assert send_get_request(server, f"/tools/ood/?token={first_token}").status == 403
        assert send_get_request(server, f"/tools/ood/?token={owner_token}", {"Host": "hub.example.org"}).status == 303
        expect_dashboard("tools/ood/", owner_token, "knn-distance")

        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 0
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log_path.read_text()


def wait_until_logged(server, text):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while text not in server.log_path.read_text():
        assert server.process.poll() is None, server.log_path.read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)
