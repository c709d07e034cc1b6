"""The export of a figure with OOD groups to files."""

from xml.etree import ElementTree

import pytest

from oodscope import open_study
from oodscope_dashboard import figures
from support.factories import write_protocol_study

DETECTORS_TOML = 'preset = "openood"\nuse = ["msp", "react", "knn", "typicality"]'


@pytest.mark.usefixtures("browser")
def test_save_figure_writes_svg_and_pdf_with_escaped_names(tmp_path):
    study = write_protocol_study(tmp_path, DETECTORS_TOML, seeds=(0,))
    table = open_study(study).table("m").replace({"MSP": "$a$ <b>"})
    for file_name in ("grid.svg", "grid.pdf"):
        figures.save(figures.metric_grid(table), tmp_path / file_name)
    assert "$a$ <b>" in ElementTree.parse(tmp_path / "grid.svg").getroot().itertext()
    assert (tmp_path / "grid.pdf").read_bytes().startswith(b"%PDF")
