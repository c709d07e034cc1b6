"""The review queue's order under relevance feedback, and its grouping and search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from oodscope import open_study
from oodscope.audit.similarity import compute_similarity_vectors, group_by_similarity
from oodscope.review.queue import build_review_queue, rank_by_similarity, search_image_names
from support.factories import CLUSTER_SIZE, replace_in_study, write_clusters_study, write_head_model, write_image_study
from support.reference_implementations import normalize_rows, whiten_layers

DETECTOR = "knn-distance"
# The first row of each of the audit set's two clusters.
OUTLIER_ROW = 0
FALSE_POSITIVE_ROW = CLUSTER_SIZE


@pytest.fixture
def results(tmp_path):
    return open_study(write_clusters_study(tmp_path))


def get_queue(results):
    return results.queue(detector=DETECTOR)


def filter_queue_ranks(results, verdicts):
    queue = build_review_queue(results.flag(detector=DETECTOR), results.verdicts.read_latest())
    return queue.filter_ranks(verdicts).tolist()


def record_verdict(results, rows, verdict, set_name="incoming"):
    return results.verdicts.record(results.sets[set_name].identities[rows], verdict)


def find_cluster_indices(queue, first_row):
    """Return the indices in `queue` of the other images of the cluster that starts at `first_row`."""
    return np.flatnonzero(queue["row"].between(first_row + 1, first_row + CLUSTER_SIZE - 1))


def test_queue_starts_as_ranking_and_unsure_verdict_only_removes_its_image(results):
    ranking = results.audit(detector=DETECTOR).drop(columns=["verdict", "note"])
    assert get_queue(results).equals(ranking.assign(like=""))
    record_verdict(results, [OUTLIER_ROW], "unsure")
    assert get_queue(results).index.tolist() == ranking.index[ranking["row"] != OUTLIER_ROW].tolist()


def test_verdicts_reorder_similar_images_without_changing_flags(results):
    before = get_queue(results)
    record_verdict(results, [OUTLIER_ROW], "ood")
    record_verdict(results, [FALSE_POSITIVE_ROW], "id")
    after = get_queue(results)

    def compute_index_ratio(first_row):
        return find_cluster_indices(after, first_row).mean() / find_cluster_indices(before, first_row).mean()

    assert compute_index_ratio(OUTLIER_ROW) < 1 / 2
    assert compute_index_ratio(FALSE_POSITIVE_ROW) > 2
    assert after.drop(columns="like").equals(before.drop(columns="like").loc[after.index])
    assert len(after) == len(before) - 2


def test_promoted_unflagged_images_pass_default_filter_and_name_similar_outlier(results):
    record_verdict(results, [OUTLIER_ROW], "ood")
    queue = get_queue(results)
    promoted = queue.query("like != ''")
    unflagged_members = queue.iloc[find_cluster_indices(queue, OUTLIER_ROW)].query("not flagged")
    assert not promoted.empty
    assert sorted(promoted["row"]) == sorted(unflagged_members["row"])
    assert set(promoted["like"]) == {results.sets["incoming"].image_names[OUTLIER_ROW]}
    assert filter_queue_ranks(results, [""]) == queue.query("flagged or like != ''").index.tolist()

    record_verdict(results, promoted["row"].iloc[:1], "id")
    assert filter_queue_ranks(results, ["id"]) == [promoted.index[0]]


def test_queue_order_depends_only_on_stored_verdicts(results):
    queues = [get_queue(results)]
    action_ids = []
    for _ in range(12):
        row = queues[-1]["row"].iloc[0]
        action_ids.append(record_verdict(results, [row], "ood" if row < CLUSTER_SIZE else "id"))
        queues.append(get_queue(results))
    assert get_queue(open_study(results.study.path)).equals(queues.pop())
    for action_id in reversed(action_ids):
        results.verdicts.undo(action_id)
        assert get_queue(results).equals(queues.pop())


def test_feedback_applies_across_sets_and_ignores_absent_images(tmp_path):
    study_path = write_clusters_study(tmp_path)
    features = np.load(tmp_path / "incoming.npz")["features"]
    np.savez(tmp_path / "incoming.npz", features=features[1:])
    np.savez(tmp_path / "first.npz", features=features[:1])
    results = open_study(replace_in_study(study_path, "audit.incoming", 'audit.first = "first.npz"\naudit.incoming'))
    record_verdict(results, [0], "ood", "first")
    queue = get_queue(results)
    promoted = queue.query("like != ''")
    assert set(promoted["row"]) <= set(range(CLUSTER_SIZE - 1))
    assert len(promoted) > 2

    results.verdicts.record(["0" * 32], "ood")
    assert get_queue(results).equals(queue)


def test_verdict_removes_identical_files_from_queue(image_study):
    audit_directory = image_study.with_name("incoming")
    (audit_directory / "5-000.png").copy(audit_directory / "copy.png")
    results = open_study(image_study)
    record_verdict(results, results.sets["incoming"].image_names == "copy.png", "ood")
    assert set(results.audit()["image"]) - set(results.queue()["image"]) == {"copy.png", "5-000.png"}


@given(st.integers(0, 60), st.integers(3, 16), st.integers(0, 10**6))
def test_group_by_similarity_partitions_images_into_single_class_clusters(image_count, max_group_size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 5, image_count)
    vectors = normalize_rows(np.eye(64)[labels] + rng.normal(0, 0.01, (image_count, 64)))
    groups = group_by_similarity(vectors, max_group_size)
    assert sorted(row for rows, _ in groups for row in rows) == list(range(image_count))
    assert [rows[0] for rows, _ in groups] == sorted(min(rows) for rows, _ in groups)
    assert all(len(rows) <= max_group_size for rows, _ in groups)
    assert all(len(set(labels[rows])) == 1 for rows, is_cluster in groups if is_cluster)


def test_similarity_ranking_and_name_search_include_unflagged_images(results):
    audit = results.flag(detector=DETECTOR)
    rows_by_rank = audit.ranking["row"].to_numpy()
    query_row = 3
    similar_rows = rows_by_rank[rank_by_similarity(audit, rows_by_rank.tolist().index(query_row))]
    assert similar_rows[0] == query_row
    assert sorted(similar_rows[:CLUSTER_SIZE]) == list(range(CLUSTER_SIZE))
    assert sorted(rows_by_rank[search_image_names(audit, "NPZ#16")]) == [16, *range(160, 166)]
    assert len(search_image_names(audit, "incoming.*")) == 0


def test_similarity_vectors_of_head_model_use_whitened_frozen_features(tmp_path):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path), count=8)
    pool = open_study(study_path).pool("incoming")
    vectors = np.asarray(compute_similarity_vectors(pool.run, pool.target_set))
    _, class_indices = np.unique(pool.train_set.labels, return_inverse=True)
    audit_outputs = pool.run.get_outputs(pool.target_set)
    whitened = whiten_layers(pool.reference.train, audit_outputs, {"frozen": 1}, class_indices, 1.5)[1]
    assert 1 - vectors @ vectors.T == pytest.approx(cdist(whitened, whitened, "cosine"), abs=1e-3)
