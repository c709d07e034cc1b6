"""The review queue: filtering, clustering and paging an audit's images. A rank is a row of `audit.ranking`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.api.results import Results
from oodscope.audit.explanations import explain_flag
from oodscope.audit.flags import AuditResult
from oodscope.audit.similarity import group_by_similarity, group_sequentially
from oodscope.evaluation.image_analysis import Subject
from oodscope.experiment import Pool
from oodscope.review.queue import (
    build_review_queue,
    find_novel_ranks,
    get_similarity_vectors,
    rank_by_similarity,
    search_image_names,
)
from oodscope.review.summary import (
    add_settings_columns,
    compute_review_progress,
    get_ranked_identities,
    select_export_columns,
)
from oodscope.review.verdicts import Verdict
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

MAX_CLUSTERED_IMAGES = 300  # Only this many images at the head of the queue are clustered.
MAX_PAGE_IMAGES = 60  # No further group is added to a page that has this many images.
MAX_SIMILAR_IMAGES = 120


@dataclass(frozen=True)
class QueueFilters:
    """Which of an audit's images to review. Either kind of search covers every image, and overrides the filters.

    Attributes:
        verdicts: The verdicts to include. An empty string stands for unreviewed images.
        set_names: The audit sets to include. An empty sequence includes all.
        predicted_classes: The predicted classes to include. An empty sequence includes all.
        include_unflagged: Whether to include every unflagged image.
        include_novel: Whether to include the unflagged images that a diagnosis attributes to a novel class.
        search_text: Text to search for in the image names.
        similar_to_rank: The rank of an image, to search for the images most similar to it.
    """

    verdicts: Sequence[str]
    set_names: Sequence[str] = ()
    predicted_classes: Sequence[str] = ()
    include_unflagged: bool = False
    include_novel: bool = False
    search_text: str = ""
    similar_to_rank: int | None = None

    @property
    def is_search(self) -> bool:
        """Whether a text or similarity search overrides the filters."""
        return bool(self.search_text) or self.similar_to_rank is not None


@dataclass(frozen=True)
class QueuedImage:
    """One image in the review queue.

    Attributes:
        rank: The image's row in the audit's ranking.
        image_id: The image's content hash, under which its verdict is stored.
        set_name: The image's audit set.
        index: The image's index in that set.
        is_flagged: Whether the audit flags the image.
        prediction: The predicted class, or an empty string.
        similar_outlier: For an unflagged image that relevance feedback has moved up, the confirmed outlier that it
            resembles.
    """

    rank: int
    image_id: str
    set_name: str
    index: int
    is_flagged: bool
    prediction: str
    similar_outlier: QueuedImage | None


@dataclass(frozen=True)
class ImageGroup:
    """Images to display together.

    Attributes:
        images: The images, in queue order.
        is_cluster: Whether they are similar to each other.
    """

    images: list[QueuedImage]
    is_cluster: bool


@dataclass(frozen=True)
class QueuePage:
    """The next images to review.

    Attributes:
        groups: The images, in groups.
        remaining_count: The number of matching images after this page.
        verdicts: The stored verdicts of this page's images, by image ID.
        progress: For each audit set, the numbers of `flagged` images and of reviewed flags (`done`).
    """

    groups: list[ImageGroup]
    remaining_count: int
    verdicts: dict[str, Verdict]
    progress: pd.DataFrame


@dataclass(frozen=True)
class FlagExplanation:
    """Why an audited image has its score.

    Attributes:
        pool: The image's pool.
        index: The image's index in that pool.
        neighbor_distances: The cosine distances to the nearest training images, indexed by their index in `train`.
        text: The explanation in words.
    """

    pool: Pool
    index: int
    neighbor_distances: pd.Series
    text: str


class ReviewSession:
    """An audit's review queue, ordered by the verdicts that were stored when the session was created.

    Args:
        results: The study.
        audit: The result of `Results.flag`.
    """

    def __init__(self, results: Results, audit: AuditResult) -> None:
        self._audit = audit
        self._verdicts = results.verdicts.read_latest()
        self._queue = build_review_queue(audit, self._verdicts)
        self._image_ids = get_ranked_identities(audit)

    def build_page(
        self,
        filters: QueueFilters,
        *,
        displayed_ranks: Sequence[int],
        max_group_size: int,
        should_cluster: bool,
        first_image_id: str | None = None,
    ) -> QueuePage:
        """Select the next images to review.

        Args:
            filters: Which images to include.
            displayed_ranks: The images that are already displayed, which are skipped.
            max_group_size: The maximum number of images in a group.
            should_cluster: Whether to group the images by similarity. Search results are never clustered.
            first_image_id: An image to move to the front, if it matches `filters`. An unflagged image still follows
                the flagged ones, unless `filters` is a search or includes unflagged images.

        Returns:
            Whole groups, until there are `MAX_PAGE_IMAGES` images or more.

        Raises:
            InvalidInputError: If `filters.similar_to_rank` is out of range.
        """
        ranks = self._select_ranks(filters)
        ranks = ranks[~np.isin(ranks, displayed_ranks)]
        if first_image_id:
            is_other_image = self._image_ids.to_numpy()[ranks] != first_image_id
            ranks = ranks[np.argsort(is_other_image, stable=True)]
        groups = []
        page_ranks: list[int] = []
        for group_ranks, is_cluster in self._iter_groups(ranks, filters, max_group_size, should_cluster):
            if len(page_ranks) >= MAX_PAGE_IMAGES:
                break
            groups.append(ImageGroup([self._build_queued_image(rank) for rank in group_ranks], is_cluster))
            page_ranks += group_ranks
        progress = compute_review_progress(self._queue.annotated_ranking)
        return QueuePage(groups, len(ranks) - len(page_ranks), self.get_verdicts(page_ranks), progress)

    def build_export_table(self, filters: QueueFilters, displayed_ranks: Sequence[int]) -> pd.DataFrame:
        """Tabulate the displayed images in display order, followed by the other images that match the filters.

        Args:
            filters: Which other images to include.
            displayed_ranks: The displayed images.

        Returns:
            One row per image, with the columns of `oodscope.api.build_export_table`.

        Raises:
            InvalidInputError: If a rank is out of range.
        """
        for rank in displayed_ranks:
            _check_rank(self._audit, rank)
        ranks = list(dict.fromkeys([*displayed_ranks, *self._select_ranks(filters).tolist()]))
        rows = select_export_columns(self._queue.annotated_ranking).take(ranks)
        return add_settings_columns(rows, self._audit)

    def get_verdicts(self, ranks: Sequence[int]) -> dict[str, Verdict]:
        """Look up the verdicts of ranked images.

        Args:
            ranks: The images' ranks.

        Returns:
            The verdicts by image ID. Unreviewed images are omitted.

        Raises:
            InvalidInputError: If a rank is out of range.
        """
        for rank in ranks:
            _check_rank(self._audit, rank)
        image_ids = self._image_ids.take(list(ranks))
        return {image_id: self._verdicts[image_id] for image_id in image_ids if image_id in self._verdicts}

    def _select_ranks(self, filters: QueueFilters) -> Array:
        """Return the ranks that match `filters`, in review order."""
        if filters.similar_to_rank is not None:
            _check_rank(self._audit, filters.similar_to_rank)
            return rank_by_similarity(self._audit, filters.similar_to_rank)[:MAX_SIMILAR_IMAGES]
        if filters.search_text:
            return search_image_names(self._audit, filters.search_text)
        novel_ranks = find_novel_ranks(self._audit) if filters.include_novel else []
        return self._queue.filter_ranks(
            filters.verdicts, filters.set_names, filters.predicted_classes, filters.include_unflagged, novel_ranks
        )

    def _iter_groups(
        self, ranks: Array, filters: QueueFilters, max_group_size: int, should_cluster: bool
    ) -> Iterator[tuple[list[int], bool]]:
        """Yield the groups at the head of `ranks`, each with whether it is a cluster of similar images."""
        # Unflagged images are grouped after the flagged ones, except in a search or with `include_unflagged`.
        defer_unflagged = not filters.is_search and not filters.include_unflagged
        is_flagged = self._audit.ranking["flagged"].to_numpy()[ranks]
        is_deferred = ~is_flagged & defer_unflagged
        for section_ranks in (ranks[~is_deferred], ranks[is_deferred]):
            head_ranks = section_ranks[:MAX_CLUSTERED_IMAGES]
            if len(head_ranks) and should_cluster and not filters.is_search:
                groups = group_by_similarity(get_similarity_vectors(self._audit, head_ranks), max_group_size)
            else:
                groups = group_sequentially(len(head_ranks), max_group_size)
            for member_indices, is_cluster in groups:
                yield head_ranks[member_indices].tolist(), is_cluster

    def _build_queued_image(self, rank: int) -> QueuedImage:
        image_set, index = self._audit.locate(rank)
        ranking = self._audit.ranking
        outlier_rank = int(self._queue.similar_outlier_ranks[rank])
        return QueuedImage(
            rank=rank,
            image_id=self._image_ids.iat[rank],
            set_name=image_set.name,
            index=index,
            is_flagged=bool(ranking["flagged"].iat[rank]),
            prediction=ranking["prediction"].iat[rank],
            similar_outlier=self._build_queued_image(outlier_rank) if outlier_rank >= 0 else None,
        )


def explain_ranked_image(audit: AuditResult, rank: int, neighbor_count: int) -> FlagExplanation:
    """Explain the score of one audited image.

    Args:
        audit: The result of `Results.flag`.
        rank: The image's rank.
        neighbor_count: The number of nearest training images to return.

    Returns:
        The explanation, with the image's nearest training images.

    Raises:
        InvalidInputError: If `rank` is out of range.
    """
    _check_rank(audit, rank)
    row = audit.ranking.iloc[rank]
    pool = audit.pools[row["set"]]
    index = int(row["position"])
    neighbors = Subject.in_pool(pool, index).training_neighbors(neighbor_count)
    return FlagExplanation(pool, index, neighbors["distance"], explain_flag(audit, rank))


def _check_rank(audit: AuditResult, rank: int) -> None:
    image_count = len(audit.ranking)
    if not 0 <= rank < image_count:
        raise InvalidInputError(f"Rank {rank} is out of range for an audit of {image_count:,} images. Reload the page.")
