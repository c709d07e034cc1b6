"""Token authentication of a server on loopback."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from oodscope import open_study
from support.servers import serve_dashboard, start_server_process


def get_status(server, method, path, body=None, headers=None):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(method, path, body, headers or {})
        return connection.getresponse().status


@pytest.fixture
def server(tmp_path):
    def build_arguments(port):
        return ["-m", "oodscope", "show", "--no-open", "--port", port]

    with start_server_process(tmp_path, build_arguments) as server:
        yield server


def test_loopback_server_stores_verdict_only_with_token(outputs_study):
    results = open_study(outputs_study)
    identity = results.sets["incoming"].identities[0]
    body = json.dumps({"image_ids": [identity], "verdict": "ood", "note": "", "seen_verdicts": {}})
    with serve_dashboard(outputs_study) as server:
        assert get_status(server, "POST", "/oodscope/verdicts", body) == 403
        assert results.verdicts.read_latest() == {}
        headers = {"Cookie": server.get_owner_cookie()}
        assert get_status(server, "POST", "/oodscope/verdicts", body, headers) == 200
        assert list(results.verdicts.read_latest()) == [identity]


def test_loopback_server_answers_only_health_check_without_token(server):
    assert get_status(server, "GET", "/_stcore/health") == 200
    for path in ("/", "/?token=", "/?token=wrong", "/_stcore/host-config"):
        assert get_status(server, "GET", path) == 403
    websocket_headers = {
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    assert get_status(server, "GET", "/_stcore/stream", headers=websocket_headers) == 403
