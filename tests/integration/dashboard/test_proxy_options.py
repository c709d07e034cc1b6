"""`--base-path` and `--allow-host`: their values, and the requests that they let through."""

from urllib.parse import urljoin

import pytest

from oodscope import InvalidInputError
from oodscope_dashboard.server.proxy import AllowedHost, parse_base_path
from support.servers import send_get_request, start_server_process

WEBSOCKET_HEADERS = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def build_arguments(port):
        hosts = ["--allow-host", "Hub.example.test", "--allow-host", "http://gateway.test:8080"]
        return ["-m", "oodscope", "show", "--no-open", "--port", port, "--base-path", "user/a b/", *hosts]

    with start_server_process(tmp_path_factory.mktemp("proxy"), build_arguments) as server:
        yield server


@pytest.mark.parametrize(
    ("text", "expected"), [("", ""), ("/", ""), ("a/b/", "/a/b"), ("/a%40b", "/a@b"), ("/é", "/%C3%A9")]
)
def test_base_path_is_normalized(text, expected):
    assert parse_base_path(text) == expected


@pytest.mark.parametrize("text", ["https://hub/a", "/a/../b", "/a?b", "/a;b", "/static"])
def test_invalid_base_path_is_rejected(text):
    with pytest.raises(InvalidInputError, match="--base-path"):
        parse_base_path(text)


@pytest.mark.parametrize("text", ["", "*", "hub.test/user/a", "a.test,b.test", "ftp://hub.test"])
def test_invalid_allowed_host_is_rejected(text):
    with pytest.raises(InvalidInputError, match="--allow-host"):
        AllowedHost.parse(text)


def test_printed_links_have_base_path_and_proxy_names(server):
    owner_token, guest_token = server.tokens
    output = server.log_path.read_text()
    assert f"Owner: http://127.0.0.1:{server.port}/user/a%20b/?token={owner_token}" in output
    assert f"proxy: https://hub.example.test/user/a%20b/?token={owner_token}" in output
    assert f"nothing: http://gateway.test:8080/user/a%20b/?token={guest_token}" in output


@pytest.mark.parametrize(
    ("host", "origin", "expected_status"),
    [
        ("hub.example.test", "https://hub.example.test", 101),
        ("hub.example.test", "https://hub.example.test:8443", 101),
        ("127.0.0.1", "http://gateway.test:8080", 101),
        ("127.0.0.1", "http://gateway.test:8081", 403),
        ("hub.example.test", "https://other.example.test", 403),
        ("other.example.test", "https://other.example.test", 403),
    ],
)
def test_websocket_needs_token_and_allowed_host_and_origin(server, host, origin, expected_status):
    headers = WEBSOCKET_HEADERS | {"Host": host, "Origin": origin}
    for path in ("/_stcore/stream", "/user/a%20b/_stcore/stream"):
        assert send_get_request(server, path, headers).status == 403
        assert send_get_request(server, path, headers | {"Cookie": server.get_owner_cookie()}).status == expected_status


@pytest.mark.parametrize(
    ("browser_path", "forwarded_path", "expected_path"),
    [
        ("/user/a%20b/review?seed=1&token={}", "/user/a%20b/review?seed=1&token={}", "/user/a%20b/review?seed=1"),
        ("/user/a%20b/review?seed=1&token={}", "/review?seed=1&token={}", "/user/a%20b/review?seed=1"),
        ("/user/a%20b?seed=1", "/user/a%20b?seed=1", "/user/a%20b/?seed=1"),
        ("/user/a%20b/review/", "/review/", "/user/a%20b/review"),
    ],
)
def test_redirect_is_relative_and_stays_under_base_path(server, browser_path, forwarded_path, expected_path):
    response = send_get_request(server, forwarded_path.format(server.tokens[0]), {"Cookie": server.get_owner_cookie()})
    location = response.headers["location"]
    assert not location.startswith("/")
    assert urljoin(f"https://hub.example.test{browser_path}", location) == f"https://hub.example.test{expected_path}"


def test_cookie_is_secure_only_behind_https(server):
    for scheme in ("http", "https"):
        response = send_get_request(server, f"/?token={server.tokens[0]}", {"X-Forwarded-Proto": scheme})
        assert ("; Secure" in response.headers["set-cookie"]) == (scheme == "https")
