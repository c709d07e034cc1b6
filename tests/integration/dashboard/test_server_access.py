"""The addresses that the server listens on, and the requests that it accepts."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from oodscope import open_study
from oodscope_dashboard.server.auth import AccessTokens
from oodscope_dashboard.server.links import DashboardLinks
from support.servers import send_get_request, serve_dashboard

WEBSOCKET_HEADERS = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
CROSS_SITE_HEADERS = [
    {"Host": "example.test"},
    {"Origin": "http://example.test"},
    {"Origin": "http://127.0.0.1:9"},
    {"Sec-Fetch-Site": "cross-site"},
]


@pytest.fixture(scope="module")
def id_set_path(trained_study):
    """Return the URL path under which the server provides the images of `id`."""
    return f"/oodscope/image/{open_study(trained_study).sets['id'].key.hash}"


def get_listening_hosts(server):
    connections = psutil.Process(server.process.pid).net_connections()
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


def test_default_server_accepts_only_same_origin_requests_on_loopback(trained_study, id_set_path):
    with serve_dashboard(trained_study) as server:
        owner_headers = {"Cookie": server.get_owner_cookie()}
        same_origin_headers = {"Origin": server.url.rstrip("/")}
        requests = [
            ("/", owner_headers, 200),
            (f"{id_set_path}/0", owner_headers, 200),
            ("/_stcore/stream", WEBSOCKET_HEADERS | owner_headers, 101),
        ]
        for path, headers, expected_status in requests:
            assert send_get_request(server, path, headers | same_origin_headers).status == expected_status
            for cross_site_headers in CROSS_SITE_HEADERS:
                assert send_get_request(server, path, headers | cross_site_headers).status == 403
        for path in (f"{id_set_path}/120", "/oodscope/image/study.toml/0"):
            assert send_get_request(server, path, owner_headers).status == 404
        assert "default-src 'self'" in send_get_request(server, "/").headers["content-security-policy"]
        assert get_listening_hosts(server) == {"127.0.0.1"}


def test_shared_server_answers_only_health_check_without_token(trained_study, id_set_path):
    with serve_dashboard(trained_study, "--host", "0.0.0.0") as server:
        assert send_get_request(server, "/_stcore/health").status == 200
        _owner_token, guest_token = server.tokens
        login_response = send_get_request(server, f"/?token={guest_token}")
        cookie = login_response.headers["set-cookie"].partition(";")[0]
        headers_by_path = {
            "/": {},
            f"{id_set_path}/0": {},
            "/_stcore/host-config": {},
            "/_stcore/stream": WEBSOCKET_HEADERS,
        }
        for path, headers in headers_by_path.items():
            assert send_get_request(server, path, headers).status == 403
            assert send_get_request(server, f"{path}?token=%C3%A9", headers).status == 403
            assert send_get_request(server, path, headers | {"Cookie": cookie + "x"}).status == 403
            assert send_get_request(server, path, headers | {"Cookie": cookie}).status in (101, 200)


def test_guest_links_list_each_reachable_interface_address(monkeypatch):
    ip_by_interface = {
        "lo": "127.0.0.1",
        "docker0": "172.17.0.1",
        "wlan0": "192.168.1.7",
        "down": "10.0.0.2",
        "link-local": "169.254.3.3",
    }
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in ip_by_interface.items()}
    statuses = {name: SimpleNamespace(isup=name != "down") for name in ip_by_interface}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: statuses)
    links = DashboardLinks.from_address("0.0.0.0", 80, AccessTokens(True, "owner", "guest"))
    expected_guest_urls = ["http://192.168.1.7:80/?token=guest", "http://172.17.0.1:80/?token=guest"]
    assert links == DashboardLinks("http://localhost:80/?token=owner", expected_guest_urls)


def test_show_reports_port_in_use(cli, trained_study):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        completed = cli("show", trained_study, "--port", listener.getsockname()[1])
    assert completed.returncode == 2
    assert "Choose another --port" in completed.stderr
