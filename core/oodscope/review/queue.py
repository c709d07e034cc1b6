"""The order in which an audit's images are reviewed. Verdicts change that order, but never the flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.audit.diagnosis import diagnose_pool
from oodscope.audit.flags import AuditResult
from oodscope.audit.similarity import compute_similarity_vectors
from oodscope.data.text import normalize_nfc
from oodscope.numerics.relevance_feedback import SimilarityKernel, apply_relevance_feedback, compute_prior_z_scores
from oodscope.review.summary import add_verdict_columns, find_verdict_indices
from oodscope.review.verdicts import Verdict
from oodscope.runtime.lazy_array import Array, concatenate_lazily
from oodscope.runtime.memoize import memoize
from oodscope.runtime.parallel import map_blocks


@dataclass(frozen=True, eq=False)
class ReviewQueue:
    """An audit's images in review order. A rank is a row index of the audit's ranking.

    Attributes:
        annotated_ranking: The audit's ranking, with each image's `verdict`, `note` and `class`.
        ordered_ranks: All ranks in review order, shape (n_images,).
        similar_outlier_ranks: Indexed by rank, shape (n_images,). For an unflagged, unreviewed image that feedback
            promoted among the flagged images, the rank of the confirmed outlier that it resembles. Otherwise -1.
    """

    annotated_ranking: pd.DataFrame
    ordered_ranks: Array
    similar_outlier_ranks: Array

    def filter_ranks(
        self,
        verdicts: Sequence[str],
        sets: Sequence[str] = (),
        classes: Sequence[str] = (),
        include_unflagged: bool = False,
        novel_ranks: Sequence[int] = (),
    ) -> Array:
        """Return the ranks of the images that pass every filter, in review order.

        Args:
            verdicts: The verdicts to include. "" selects unreviewed images.
            sets: The audit sets to include (default: all).
            classes: The predicted classes to include (default: all).
            include_unflagged: Whether to include every unflagged image. Otherwise one is included only if it was
                promoted, if it has a verdict, if it is in `novel_ranks`, or if nothing is flagged.
            novel_ranks: The images that a diagnosis attributes to a novel class.
        """
        ranking = self.annotated_ranking
        is_selected = ranking["verdict"].isin(verdicts)
        if not include_unflagged and ranking["flagged"].any():
            is_promoted = self.similar_outlier_ranks >= 0
            has_verdict = ~ranking["verdict"].isin([""])
            is_selected &= ranking["flagged"] | is_promoted | has_verdict | ranking.index.isin(novel_ranks)
        if sets:
            is_selected &= ranking["set"].isin(sets)
        if classes:
            is_selected &= ranking["prediction"].isin(classes)
        return self.ordered_ranks[is_selected.to_numpy()[self.ordered_ranks]]

    def get_unreviewed_images(self) -> pd.DataFrame:
        """Return the images without a verdict, in review order and indexed by rank.

        The `like` column names the confirmed outlier that promoted an image, and is otherwise empty.
        """
        ranks = self.filter_ranks([""], include_unflagged=True)
        outlier_names = self.annotated_ranking["image"].reindex(self.similar_outlier_ranks[ranks], fill_value="")
        ranking = self.annotated_ranking.drop(columns=["position", "verdict", "note", "class"])
        return ranking.take(ranks).assign(like=outlier_names.array)


def build_review_queue(audit: AuditResult, verdicts: Mapping[str, Verdict]) -> ReviewQueue:
    """Order the images of `audit` by relevance feedback from `verdicts`, which must be in chronological order.

    Only "ood" and "id" verdicts are feedback, and byte-identical files count once.
    """
    ranking = add_verdict_columns(audit, verdicts)
    verdict_indices, first_ranks = np.unique(find_verdict_indices(audit, verdicts), return_index=True)
    reviewed_ranks = first_ranks[verdict_indices >= 0]
    verdict_values = ranking["verdict"].take(reviewed_ranks).to_numpy()
    is_decisive = verdict_values != "unsure"

    row_by_rank = _get_kernel_rows(audit)
    prior_z_scores = _get_prior_z_scores(audit)
    flag_threshold = prior_z_scores[row_by_rank[ranking["flagged"]]].min(initial=np.inf)
    feedback_rows = row_by_rank[reviewed_ranks[is_decisive]]
    is_ood = verdict_values[is_decisive] == "ood"
    feedback = apply_relevance_feedback(prior_z_scores, _get_kernel(audit), feedback_rows, is_ood, flag_threshold)

    rank_by_row = np.empty_like(row_by_rank)
    rank_by_row[row_by_rank] = np.arange(len(row_by_rank))
    outlier_rows = feedback.similar_outlier_indices[row_by_rank]
    is_promoted = (outlier_rows >= 0) & ranking["verdict"].isin([""])
    ordered_ranks = np.argsort(-feedback.priority[row_by_rank], stable=True)
    return ReviewQueue(ranking, ordered_ranks, np.where(is_promoted, rank_by_row[outlier_rows], -1))


def find_novel_ranks(audit: AuditResult) -> list[int]:
    """Return the ranks of the images that the diagnoses attribute to a novel class, whether flagged or not."""

    def find_ranks() -> list[int]:
        ranking = audit.ranking
        is_novel = np.zeros(len(ranking), bool)
        for set_name, pool in audit.pools.items():
            positions = audit.id_count + diagnose_pool(pool)["novel_indices"]
            is_novel |= ((ranking["set"] == set_name) & ranking["position"].isin(positions)).to_numpy()
        return np.flatnonzero(is_novel).tolist()

    return memoize(audit.memo, "novel_ranks", find_ranks)


def get_similarity_vectors(audit: AuditResult, ranks: Array) -> Array:
    """Return the unit similarity vectors of the images at `ranks`, shape (n_ranks, n_features)."""
    rows = _get_kernel_rows(audit)[ranks]
    return np.asarray(_get_kernel(audit).vectors[rows])


def rank_by_similarity(audit: AuditResult, rank: int) -> Array:
    """Return all ranks in order of decreasing similarity to the image at `rank`, which comes first."""
    vectors = _get_kernel(audit).vectors
    (query_vector,) = get_similarity_vectors(audit, np.array([rank]))
    similarity_by_row = map_blocks(lambda block: vectors[block] @ query_vector, len(vectors))
    similarities = similarity_by_row[_get_kernel_rows(audit)]
    similarities[rank] = np.inf
    return np.argsort(-similarities, stable=True)


def search_image_names(audit: AuditResult, text: str) -> Array:
    """Return the ranks of the images whose names contain `text`, ignoring case."""
    return np.flatnonzero(audit.ranking["image"].str.contains(normalize_nfc(text), case=False, regex=False))


def _get_kernel(audit: AuditResult) -> SimilarityKernel:
    """Return the cached kernel. Its rows are in set order, not rank order, so that all detectors and rules share it."""
    pools = tuple(audit.pools.values())

    def build_kernel() -> SimilarityKernel:
        parts = [(compute_similarity_vectors(pool.run, pool.target_set), slice(None)) for pool in pools]
        return SimilarityKernel(concatenate_lazily(parts))

    return memoize(audit.run.memo, ("similarity kernel", tuple(pools)), build_kernel)


def _get_kernel_rows(audit: AuditResult) -> Array:
    """Return the kernel row of each rank, shape (n_images,)."""

    def compute_kernel_rows() -> Array:
        set_sizes = pd.Series({name: len(pool.target_set) for name, pool in audit.pools.items()})
        set_offsets = audit.ranking["set"].map(set_sizes.cumsum() - set_sizes)
        return (set_offsets + audit.ranking["position"] - audit.id_count).to_numpy()

    return memoize(audit.memo, "kernel_rows", compute_kernel_rows)


def _get_prior_z_scores(audit: AuditResult) -> Array:
    """Return the z-score before any feedback of each kernel row, shape (n_images,)."""

    def compute_in_kernel_order() -> Array:
        z_scores = np.empty(len(audit.ranking))
        z_scores[_get_kernel_rows(audit)] = compute_prior_z_scores(audit.ranking["p_value"].to_numpy(), audit.id_count)
        return z_scores

    return memoize(audit.memo, "prior_z_scores", compute_in_kernel_order)
