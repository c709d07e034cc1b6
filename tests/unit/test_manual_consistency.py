"""The manual's study files parse, and the manual lists every detector and model key."""

import re

import pytest

from oodscope import built_in
from oodscope.config.schema import parse_study
from oodscope.models.spec import ModelSpec
from support.manual import ROOT, read_code_blocks, read_page


@pytest.mark.parametrize(
    ("page", "block_index", "model_names"),
    [
        ("docs/reference/study-file.md", 0, ["dino", "theirs"]),
        ("docs/reference/models.md", 0, ["mine"]),
        ("docs/reference/models.md", 1, ["production"]),
        ("docs/reference/models.md", 2, ["exported"]),
        ("docs/reference/models.md", 3, ["strips"]),
        ("docs/reference/models.md", 4, ["clip"]),
        ("docs/guides/paper-evaluation.md", 1, ["mine"]),
        ("docs/guides/large-studies.md", 0, []),
    ],
)
def test_documented_study_file_parses(page, block_index, model_names):
    _, text = read_code_blocks(page)[block_index]
    assert list(parse_study(text, ROOT / "study.toml").models) == model_names


def test_every_detector_is_documented():
    detector_reference = read_page("docs/reference/detectors.md")
    assert [name for name in built_in() if f"`{name}`" not in detector_reference] == []


def test_every_model_key_is_documented():
    text = read_page("docs/reference/models.md") + read_page("docs/reference/study-file.md")
    assert [key for key in ModelSpec.model_fields if not re.search(rf"`{key}[` ]|^{key} =", text, re.MULTILINE)] == []
