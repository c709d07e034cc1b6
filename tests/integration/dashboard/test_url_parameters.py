"""A page displays what its URL requests, or an error. It never substitutes a default."""

import pytest

from oodscope import open_study
from support.factories import write_outputs_study
from support.headless_dashboard import HeadlessSession

DETECTORS = '[detectors]\nuse = ["msp", "knn-distance", "typicality", "energy", "entropy", "max-logit", "gen"]'


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return open_study(write_outputs_study(tmp_path_factory.mktemp("url"), DETECTORS))


@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        ("explorer", "pool", "missing"),
        ("explorer", "model", "missing"),
        ("explorer", "seed", "7"),
        ("explorer", "detector", "missing"),
        ("overview", "metric", "aupr"),
        ("overview", "all", "no"),
        ("curves?section=Risk–coverage", "accuracy", "101"),
        ("curves?section=Risk–coverage", "deployed-ood-rate", "nan"),
        ("curves", "curves", "missing"),
        ("neighbors", "with-k", "msp"),
        ("neighbors?section=Rare OOD", "thinned", "missing"),
        ("compare", "section", "missing"),
        ("compare", "other", "missing"),
        ("neighbors?section=Neighbour purity", "k", "5000"),
        ("neighbors?section=Neighbour purity", "k", "-1"),
        ("neighbors?section=Neighbour purity", "k", "1.5"),
        ("neighbors?section=Neighbour purity", "k", ""),
        ("review", "rate", "80"),
        ("review", "rule", "fdr"),
        ("review", "verdict", "missing"),
        ("review", "sets", "missing"),
        ("review", "predicted", "missing"),
        ("review", "grouped", "no"),
        ("verdicts", "flagged-by", "missing"),
        ("verdicts", "flagged-by.fused-pool.group", "0"),
    ],
)
def test_invalid_parameter_shows_error_instead_of_default(results, path, key, value):
    separator = "&" if "?" in path else "?"
    session = HeadlessSession(results).open_url(f"{path}{separator}{key}={value}")
    (error,) = session.get_notices("error")
    assert f'"{key}" has the invalid value "{value}"' in error


def test_one_invalid_value_among_several_shows_error(results):
    session = HeadlessSession(results).open_url("curves?curves=mps&curves=knn-distance")
    (error,) = session.get_notices("error")
    assert 'Did you mean "msp"?' in error


def test_invalid_parameter_shows_no_result_until_it_is_removed(results):
    session = HeadlessSession(results).open_url("neighbors?section=Neighbour purity&k=5000")
    assert "impure-id" not in session.component_data
    assert "The maximum is 100." in session.get_notices("error")[0]

    session.app_test.button[0].click()
    session.rerun()
    assert session.get_notices("error") == []
    assert session.app_test.query_params == {"section": "Neighbour purity"}


def test_opening_page_with_other_sections_resets_section_without_error(results):
    session = HeadlessSession(results).open_url("neighbors?section=Neighbour purity")
    session.open_url("compare?section=Neighbour purity")
    assert session.get_notices("error") == []
    assert "paired-test.csv" in session.downloads


def test_flag_settings_persist_from_review_to_verdicts(results):
    query = "rate=20&flagged-by=knn-distance&flagged-by.knn-distance.k=3"
    session = HeadlessSession(results).open_url(f"review?{query}")
    expected = results.flag(detector="knn-distance(k=3)").detector.label

    # Streamlit's menu drops the parameters of widgets inside a closed popover.
    session.open_url("verdicts")
    (summary,) = session.get_notices("info")
    assert summary.startswith(f"{expected}: ")
    assert "rate of 20%" in summary
    assert session.app_test.query_params["flagged-by"] == "knn-distance"
