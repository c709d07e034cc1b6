"""The HTTP route that serves heatmap overlays."""

from oodscope import open_study
from oodscope_dashboard.server.heatmaps import build_heatmap_url
from support.factories import write_defect_study
from support.heatmap_checks import assert_on_the_flaw, coloured
from support.servers import send_get_request, serve_dashboard


def test_heatmap_route_serves_overlay_only_to_same_site_requests(tmp_path):
    study_path = write_defect_study(tmp_path, "crop = 0.5")
    results = open_study(study_path)
    results.run()
    pool = results.pool()
    with serve_dashboard(study_path) as server:
        server.wait_for_output("Everything is computed", 120)
        owner_headers = {"Cookie": server.get_owner_cookie()}
        response = send_get_request(server, build_heatmap_url(pool, 32), owner_headers)
        assert_on_the_flaw(coloured(response.content), "at the upper left")
        cross_site_headers = owner_headers | {"Sec-Fetch-Site": "cross-site"}
        assert send_get_request(server, build_heatmap_url(pool, 32), cross_site_headers).status == 403
        for path in (build_heatmap_url(pool, 33), "/oodscope/heatmap/study.toml/0"):
            assert send_get_request(server, path, owner_headers).status == 404
