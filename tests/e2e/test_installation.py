"""The installed dependencies work together. `OODSCOPE_PYTHON` selects the environment under test."""

import os
import subprocess
import sys


def test_report_command_runs_umap_and_writes_html(outputs_study):
    python = os.environ.get("OODSCOPE_PYTHON", sys.executable)
    report_path = outputs_study.with_name("report.html")
    subprocess.run([python, "-m", "oodscope", "report", outputs_study, report_path], check=True, cwd=report_path.parent)
    assert "knn-distance" in report_path.read_text("utf-8")
    assert list(outputs_study.parent.glob("cache/projections/*.npz"))
