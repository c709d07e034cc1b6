"""Analysis of one image: its scores, its neighbours, its typicality terms and its response to distortions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

from oodscope.data.outputs import Outputs
from oodscope.detectors import Detector, scoring
from oodscope.detectors.explanations import compute_typicality_terms
from oodscope.detectors.external.from_file import get_scores_file
from oodscope.detectors.introspection import is_transductive
from oodscope.experiment import Pool
from oodscope.numerics.neighbors import NeighborGraph, compute_cosine_distances, find_nearest_neighbors
from oodscope.numerics.validation import check_integer
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

_RANGE_QUANTILES = (0.05, 0.95)
_PROJECTION_NEIGHBOR_COUNT = 5
_MAX_ID_IMAGES_FOR_QUANTILES = 10_000
_GRAY_LEVELS_PER_PERCENT = 2.55


@dataclass(frozen=True)
class Deviations:
    """The terms of one image's typicality score, for the closest class.

    In both frames, `low` and `high` are the 5th and 95th percentiles over that class's training images.

    Attributes:
        closest_class: The class's name.
        members: The pool indices of the image's group, with the image first, shape (n_members,).
        by_direction: One row per principal `direction`, with the group's `mean` deviation, the deviation of the
            `image` itself, `low` and `high`.
        by_member: One row per `member`, with `is_ood`, `cost` (the sum of squared deviations), `low` and `high`.
    """

    closest_class: str
    members: Array
    by_direction: pd.DataFrame
    by_member: pd.DataFrame


@dataclass(frozen=True)
class Subject:
    """One image to analyse: an image of a pool, or an external image that is scored as if it were added to the pool.

    Create one with `in_pool`, `from_set` or `of_picture`.

    Attributes:
        pool: The pool that provides the neighbours and the ID scores.
        outputs: The model's outputs for the image, with one row.
        position: The image's index in `pool`, or None for an external image.
    """

    pool: Pool
    outputs: Outputs
    position: int | None = None

    @classmethod
    def in_pool(cls, pool: Pool, position: int) -> Subject:
        """Select an image of a pool.

        Args:
            pool: The pool.
            position: The image's index in `pool`, where the ID images come first.

        Returns:
            The subject.

        Raises:
            InvalidInputError: If `position` is out of range.
        """
        check_integer(position, "position", 0, len(pool) - 1)
        outputs = Outputs.join((pool.outputs, np.array([position])))
        return cls(pool, outputs, position)

    @classmethod
    def from_set(cls, pool: Pool, set_name: str, position: int) -> Subject:
        """Select an image of any set in the study.

        Args:
            pool: The pool to compare the image with.
            set_name: The set's name. If the set is not part of `pool`, the image is treated as external.
            position: The image's index in that set.

        Returns:
            The subject.

        Raises:
            InvalidInputError: If the study has no such set, or if `position` is out of range.
        """
        if set_name not in pool.run.sets:
            raise InvalidInputError(f'The study has no set "{set_name}". {format_suggestion(set_name, pool.run.sets)}')
        image_set = pool.run.sets[set_name]
        check_integer(position, "position", 0, len(image_set) - 1)
        if set_name == "id":
            return cls.in_pool(pool, position)
        if set_name == pool.name:
            return cls.in_pool(pool, len(pool.id_set) + position)
        # Detach the image from its set, so that scoring the image does not score the entire set.
        if pool.run.has_network:
            return cls(pool, pool.run.compute_set_image_outputs(image_set, position))
        set_outputs = pool.run.get_outputs(image_set)
        return cls(pool, set_outputs.select_rows(np.array([position])))

    @classmethod
    def of_picture(cls, pool: Pool, picture: Image.Image) -> Subject:
        """Run the pool's network on an external image.

        Args:
            pool: The pool to compare the image with.
            picture: A Pillow image.

        Returns:
            The subject.

        Raises:
            OodscopeError: If the model has only precomputed outputs.
        """
        return cls(pool, pool.run.compute_image_outputs([picture]))

    @property
    def prediction(self) -> str:
        """The predicted class, or "" if the model has no classifier."""
        return str(self.pool.run.predict_class_names(self.outputs)[0])

    @locked_cached_property
    def _pool_neighbor_graph(self) -> NeighborGraph:
        pool_features = self.pool.outputs.unit
        if self.position is None:
            return find_nearest_neighbors(self.outputs.unit, pool_features, self.pool.run.max_k)
        indices = self.pool.find_neighbors()[[self.position]].astype(int)
        return NeighborGraph(indices, compute_cosine_distances(self.outputs.unit, pool_features, indices))

    def training_neighbors(self, count: int) -> pd.DataFrame:
        """Find the image's nearest training images.

        Args:
            count: The maximum number of neighbours.

        Returns:
            One row per neighbour, nearest first, with its cosine `distance`. The index is the row in `train`.

        Raises:
            InvalidInputError: If `count` is not a non-negative integer.
        """
        return _to_neighbor_frame(self.pool.reference.neighbors(self.outputs), count)

    def pool_neighbors(self, count: int) -> pd.DataFrame:
        """Find the image's nearest neighbours in the pool, excluding itself.

        Args:
            count: The maximum number of neighbours.

        Returns:
            One row per neighbour, nearest first, with its cosine `distance`. The index is the row in the pool.

        Raises:
            InvalidInputError: If `count` is not a non-negative integer.
        """
        return _to_neighbor_frame(self._pool_neighbor_graph, count)

    def estimate_coordinates(self) -> Array:
        """Estimate the image's coordinates in the pool's UMAP projection.

        Returns:
            The median coordinates of its five nearest pool neighbours, shape (2,). A mean could lie between clusters.
        """
        neighbor_indices = self._pool_neighbor_graph.indices[0, :_PROJECTION_NEIGHBOR_COUNT]
        return np.median(self.pool.coordinates[neighbor_indices], axis=0)

    @locked_cached_property
    def _outputs_with_neighbors(self) -> Outputs:
        # A transductive detector's group is a subset of the nearest neighbours, so they can replace the entire pool.
        return Outputs.join((self.outputs, slice(None)), (self.pool.outputs, self._pool_neighbor_graph.indices[0]))

    def score(self, detector: Detector) -> float:
        """Score the image.

        Args:
            detector: A detector of the pool's run.

        Returns:
            The OOD score. Higher means more likely OOD.

        Raises:
            OodscopeError: If the model does not support `detector`, or if the image is external and `detector` reads
                precomputed scores.
        """
        if self.position is not None:
            return float(self.pool.scores(detector)[self.position])
        if detector.traits.uses_entire_pool:
            outputs = Outputs.join((self.outputs, slice(None)), (self.pool.outputs, slice(None)))
        elif is_transductive(detector):
            outputs = self._outputs_with_neighbors
        else:
            outputs = self.outputs
        return float(scoring.compute_scores(detector, self.pool.reference, outputs)[0])

    def percentiles(self) -> pd.DataFrame:
        """Score the image with each of the study's detectors.

        Returns:
            One row per `detector`, by decreasing percentile, with the `score`, its `percentile` among the ID scores,
            and `uses_pool` (whether the detector is transductive). For an external image, detectors that read
            precomputed scores or need the entire pool are omitted.
        """
        rows = []
        for label, detector in self.pool.run.detectors.items():
            if self.position is None and (get_scores_file(detector) or detector.traits.uses_entire_pool):
                continue
            score = self.score(detector)
            percentile = self.pool.convert_to_percentiles(np.array([score]), detector)[0]
            rows.append((label, score, percentile, is_transductive(detector)))
        frame = pd.DataFrame(rows, columns=["detector", "score", "percentile", "uses_pool"])
        return frame.sort_values("percentile", ascending=False, kind="stable", ignore_index=True)

    def distances(self, count: int = 50) -> pd.DataFrame:
        """Compare the image's distance to its k-th nearest training image with that of ID images.

        Args:
            count: The largest k. Default: 50.

        Returns:
            One row per `k`, with the cosine distance of the `image`. `low`, `median` and `high` are the 5th, 50th and
            95th percentiles of that distance over the first 10,000 ID images.

        Raises:
            InvalidInputError: If `count` is not a positive integer.
        """
        check_integer(count, "count", 1)
        reference = self.pool.reference
        id_outputs = self.pool.run.get_outputs(self.pool.id_set)
        id_distances = reference.neighbors(id_outputs).distances[:_MAX_ID_IMAGES_FOR_QUANTILES, :count]
        id_quantiles = np.quantile(id_distances, [0.05, 0.5, 0.95], axis=0)
        frame = pd.DataFrame(id_quantiles.T, columns=["low", "median", "high"])
        return frame.assign(k=frame.index + 1, image=reference.neighbors(self.outputs).distances[0, :count])


def _to_neighbor_frame(graph: NeighborGraph, count: int) -> pd.DataFrame:
    """Return the distances to the first `count` neighbours of the only query in `graph`, by neighbour index."""
    check_integer(count, "count", 0)
    return pd.DataFrame({"distance": graph.distances[0, :count]}, index=graph.indices[0, :count])


def deviations(pool: Pool, position: int, detector: str | Detector = "typicality") -> Deviations:
    """Decompose one image's typicality score by principal direction and by group member.

    Args:
        pool: The pool that contains the image.
        position: The image's index in `pool`.
        detector: A typicality detector or its label. Default: "typicality".

    Returns:
        The `closest_class`, the group's `members`, and the frames `by_direction` (`direction`, `mean`, `image`, `low`,
        `high`) and `by_member` (`member`, `is_ood`, `cost`, `low`, `high`). `low` and `high` are the 5th and 95th
        percentiles over the class's training images.

    Raises:
        InvalidInputError: If `position` is out of range.
        OodscopeError: If `detector` is unknown, is not supported by the model, or has no typicality terms.
    """
    check_integer(position, "position", 0, len(pool) - 1)
    fitted_detector = scoring.fit_detector(pool.run.get_detector(detector), pool.reference)
    terms = compute_typicality_terms(fitted_detector, pool.reference, pool.outputs, position)
    group_deviations = terms.group_deviations

    low_deviations, high_deviations = np.quantile(terms.train_deviations, _RANGE_QUANTILES, axis=0)
    by_direction = pd.DataFrame(
        {
            "direction": np.arange(len(low_deviations)) + 1,
            "mean": group_deviations.mean(axis=0),
            "image": group_deviations[0],
            "low": low_deviations,
            "high": high_deviations,
        }
    )
    train_costs = np.square(terms.train_deviations).sum(axis=1)
    low_cost, high_cost = np.quantile(train_costs, _RANGE_QUANTILES)
    by_member = pd.DataFrame(
        {
            "member": np.arange(len(group_deviations)),
            "is_ood": pool.is_target[terms.member_indices],
            "cost": np.square(group_deviations).sum(axis=1),
            "low": low_cost,
            "high": high_cost,
        }
    )
    return Deviations(terms.closest_class, terms.member_indices, by_direction, by_member)


def distort_image(
    image: Image.Image, blur: float = 0, noise: float = 0, rotation: float = 0, brightness: float = 1
) -> Image.Image:
    """Rotate, brighten, blur and add noise to an image, in that order.

    Args:
        image: An 8-bit RGB image.
        blur: The radius of the Gaussian blur, as a percentage of the shorter side.
        noise: The standard deviation of the seeded Gaussian noise, as a percentage of white.
        rotation: The angle in degrees.
        brightness: The factor by which to multiply the pixel values.

    Returns:
        A new image of the same size.
    """
    if rotation:
        from scipy.ndimage import rotate

        # Fill the corners by reflection: blank corners would affect the scores more than the rotation does.
        rotated_pixels = rotate(np.asarray(image), rotation, reshape=False, order=1, mode="reflect")
        image = Image.fromarray(rotated_pixels)
    image = ImageEnhance.Brightness(image).enhance(brightness)
    blur_radius = blur * min(image.size) / 100
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(blur_radius)))
    noise_values = np.random.default_rng(0).normal(0, _GRAY_LEVELS_PER_PERCENT * noise, (*pixels.shape[:2], 1))
    noisy_pixels = np.rint(pixels + noise_values).clip(0, 255)
    return Image.fromarray(noisy_pixels.astype(np.uint8))
