"""The benchmarks' server helpers with forked processes in place of new interpreters, and an HTTP client."""

import http.client
import socket
from contextlib import closing
from functools import partial
from types import SimpleNamespace

from benchmarks.support import dashboard_driver
from support.processes import fork_python

start_server_process = partial(dashboard_driver.start_server_process, start_process=fork_python)
serve_dashboard = partial(dashboard_driver.serve_dashboard, start_process=fork_python)


def send_get_request(server, path, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("GET", path, headers=headers or {})
    with closing(connection):
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, content=response.read())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
