"""The route that serves the components' JavaScript modules. `OODSCOPE_PYTHON` selects the server's environment."""

import re

from benchmarks.support.dashboard_driver import serve_dashboard
from oodscope_dashboard.components.assets import STATIC_DIRECTORY, build_module_url
from support.servers import send_get_request

MODULE_PATH = "review/index.js"


def test_module_route_requires_cookie_and_current_hash(outputs_study):
    module_url = build_module_url(MODULE_PATH)
    outdated_url = re.sub(r"/[0-9a-f]{16}/", f"/{'0' * 16}/", module_url)
    with serve_dashboard(outputs_study) as server:
        headers = {"Cookie": server.get_owner_cookie()}
        response = send_get_request(server, module_url, headers)
        assert response.status == 200
        assert response.headers.get_content_type() == "text/javascript"
        assert response.content == (STATIC_DIRECTORY / MODULE_PATH).read_bytes()
        assert send_get_request(server, module_url).status == 403
        assert send_get_request(server, outdated_url, headers).status == 404
