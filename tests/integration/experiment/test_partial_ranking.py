"""Partial rankings share the full study's embeddings."""

from oodscope import Results, open_study
from oodscope.experiment import Workspace
from oodscope.experiment.partial_ranking import iter_partial_studies
from support.factories import large_study


def test_partial_rankings_embed_each_image_once_and_write_no_saved_directory(tmp_path, operation_counts):
    results = open_study(large_study(tmp_path))
    partial_audits = [Results(Workspace(study)).flag() for study in iter_partial_studies(results.workspace)]
    assert [len(audit.ranking) for audit in partial_audits] == [100, 400, 500]
    assert not results.study.saved_directory.exists()

    for image_set in results.sets.values():
        results.models["head"].get_embeddings(image_set)
    assert operation_counts["embedded"] == 500 + 120 + 500  # training, ID and audit images
    assert not list(iter_partial_studies(results.workspace))
