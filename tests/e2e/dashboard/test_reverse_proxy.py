"""The dashboard in a browser, behind nginx with a path prefix and a host name."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import wait_until_idle
from oodscope import open_study
from oodscope_dashboard.server.links import build_qr_code_url
from support.on_demand_server import serve_dashboard
from support.page_helpers import download_file, locate_button, open_page, press_verdict_key
from support.servers import find_free_port

# Chromium resolves every name under "localhost" to loopback, and oodscope treats it as it does any other name.
PROXY_HOSTNAME = "hub.localhost"
NGINX_START_TIMEOUT_SECONDS = 30
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port};
        error_page 502 @error;
        # Streamlit's "Connection error" dialog quotes a JSON response.
        location @error {{ default_type application/json; return 502 '{{"error": "Bad Gateway"}}'; }}
        location / {{ return 404; }}
        location {base_path}/ {{
            proxy_pass {upstream_url};
            proxy_http_version 1.1;
            proxy_set_header Host {host_header};
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection "upgrade";
        }}
    }}
}}
"""


@contextmanager
def run_nginx(directory, **settings):
    """Yield the origin of an nginx process that runs `NGINX_CONFIG` with `settings`."""
    executable = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if executable is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("nginx is not installed.")
    port = find_free_port()
    (directory / "nginx.conf").write_text(NGINX_CONFIG.format(port=port, **settings))
    with subprocess.Popen([executable, "-p", directory, "-c", "nginx.conf", "-e", "nginx.log"]) as process:
        try:
            wait_until_listening(port)
            yield f"http://{PROXY_HOSTNAME}:{port}"
        finally:
            process.kill()


def wait_until_listening(port):
    deadline = time.monotonic() + NGINX_START_TIMEOUT_SECONDS
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert time.monotonic() < deadline, f"nginx is not listening on port {port}."
        time.sleep(0.05)


def expect_image_loaded(image):
    expect(image).to_be_visible()
    expect(image).not_to_have_js_property("naturalWidth", 0)


@pytest.mark.parametrize(
    ("base_path", "upstream_path", "host_header"),
    [
        pytest.param("/user/ada@lab/proxy/8501", "", "$host", id="prefix-kept"),
        # The dashboard's own routes start with "/oodscope" too.
        pytest.param("/oodscope", "/", "$proxy_host", id="prefix-stripped"),
    ],
)
def test_dashboard_works_behind_nginx(browser_page, image_study, tmp_path, base_path, upstream_path, host_header):
    page = browser_page
    missing_urls = []
    page.on("response", lambda response: response.status == 404 and missing_urls.append(response.url))
    with (
        serve_dashboard(image_study, "--base-path", base_path, "--allow-host", PROXY_HOSTNAME) as server,
        run_nginx(
            tmp_path,
            base_path=base_path,
            upstream_url=f"http://127.0.0.1:{server.port}{upstream_path}",
            host_header=host_header,
        ) as origin,
    ):
        base_url = f"{origin}{base_path}/"
        page.allowed += (base_url,)  # A request outside the prefix fails the test.
        owner_token, guest_token = server.tokens
        page.goto(f"{base_url}?token={owner_token}")
        expect(page.locator(".chart[data-ready]").first).to_be_visible()
        assert page.url == base_url
        assert [cookie["path"] for cookie in page.context.cookies() if cookie["value"] == owner_token] == [
            f"{base_path}/"
        ]

        locate_button(page, "Share").click()
        guest_url = f"{base_url}?token={guest_token}"
        expect(page.get_by_alt_text("as a QR code")).to_have_attribute("src", build_qr_code_url(guest_url))
        page.keyboard.press("Escape")

        open_page(page, "UMAP Explorer")
        expect(page).to_have_url(f"{base_url}explorer")
        page.locator(".selected-images .tile").first.click()
        expect_image_loaded(page.locator(".image-panel .preview"))
        assert len(pd.read_csv(download_file(locate_button(page, "Download CSV")))) == 200

        page.goto(f"{base_url}review?grouped=false")
        wait_until_idle(page)
        expect_image_loaded(page.locator(".review .viewer-image"))
        expect(page.locator(".review a.tile").first).to_have_attribute("href", re.compile(f"^{base_path}/"))
        image_name = press_verdict_key(page, "o")
        assert open_study(image_study).audit().query("verdict == 'ood'")["image"].tolist() == [image_name]
        # Streamlit looks for its base path by requesting `_stcore` routes below the page's own path too.
        assert [url for url in missing_urls if "/_stcore/" not in url] == []

        server.process.kill()
        server.process.wait()
        page.keyboard.press("o")
        expect(page.get_by_text("A proxy answered with HTTP status 502").first).to_be_visible()
        expect(page.get_by_text("The oodscope server is not responding")).to_be_visible()
        expect(page.get_by_test_id("stDialog")).to_contain_text("Bad Gateway")
        assert "Bad Gateway" not in page.locator("body").inner_text()
