"""The example notebook and the manual's quickstart, run in a Jupyter kernel."""

import re

import nbformat
from nbclient import NotebookClient

from support.manual import ROOT, read_code_blocks

CELL_TIMEOUT_SECONDS = 300
FIGURE_MEDIA_TYPE = "application/vnd.plotly.v1+json"
USE_PCA_CODE = f"""
import sys, pytest
sys.path.append({str(ROOT / "tests")!r})
from support.fast_projection import replace_umap_with_pca
replace_umap_with_pca(pytest.MonkeyPatch())
"""
OPEN_DASHBOARD_CODE = """
import urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
assert opener.open(dashboard.url).status == 200
dashboard.stop()
"""


def list_displayed(cells, media_type):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [output.data[media_type] for output in outputs if media_type in output.get("data", {})]


def test_notebook_and_quickstart_run(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER", "true")  # The command that does nothing.
    monkeypatch.setenv("PLOTLY_RENDERER", "plotly_mimetype")
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    example_cells = notebook.cells
    assert not any(cell.get("outputs") for cell in example_cells)
    quickstart = next(code for language, code in read_code_blocks("docs/getting-started.md") if language == "python")
    assert len([line for line in quickstart.splitlines() if line]) <= 6
    use_pca_cell, dashboard_cell, quickstart_cell = map(
        nbformat.v4.new_code_cell, (USE_PCA_CODE, OPEN_DASHBOARD_CODE, quickstart)
    )
    notebook.cells = [use_pca_cell, *example_cells, dashboard_cell, quickstart_cell]

    NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS, resources={"metadata": {"path": tmp_path}}).execute()

    assert len(list_displayed(example_cells, FIGURE_MEDIA_TYPE)) == 4
    _, summary, link = list_displayed(example_cells, "text/html")
    assert "AUROC" in summary
    assert "token=" in link
    false_alarm_percentage = re.search(r"Flagged ID images: ([\d.]+)%", str(example_cells))[1]
    assert 1 < float(false_alarm_percentage) < 10

    roc, umap, gallery = list_displayed([quickstart_cell], FIGURE_MEDIA_TYPE)
    assert (len(roc["data"]), len(umap["data"]), len(gallery["layout"]["images"])) == (6, 2, 12)
    assert list(tmp_path.iterdir()) == []
