"""A PatchCore-style detector: nearest-neighbour distances between patch features."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval
from PIL import Image

from oodscope.data.outputs import Outputs, Scores, normalize_rows
from oodscope.detectors.base import Count, Detector, DetectorState, Need, Paper, Traits
from oodscope.detectors.caching import get_or_compute_measurement
from oodscope.detectors.reference import Reference
from oodscope.numerics.neighbors import append_norm_column
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

_PEAK_CELL_COUNT = 3  # the number of highest anomaly map cells that are averaged into an image's score
_RIDGE_FRACTION = 0.1  # added to the variance along each axis, as a fraction of the mean variance
_LOCATION_NAMES = (
    ("at the upper left", "at the top", "at the upper right"),
    ("at the left", "in the middle", "at the right"),
    ("at the lower left", "at the bottom", "at the lower right"),
)


@dataclass(frozen=True)
class PatchKnn(Detector):
    """How far the image's most unusual patches are from a bank of training patches. It finds small defects."""

    name = "patch-knn"
    formula = (
        r"\operatorname*{mean}_{\text{3 hottest } p}\ \operatorname*{mean}_{\text{grids } g}\ "
        r"\min_{b \in B_g} \lVert W_g (z_{g,p} - b) \rVert"
    )
    paper = Paper("Towards Total Recall in Industrial Anomaly Detection", "Roth et al.", 2022)
    needs = (Need.PATCHES,)
    traits = Traits(uses_measurements=True)

    # The maximum numbers of training images to run through the network, and of patches to keep per grid.
    images: Count = 200
    bank: Annotated[int, Interval(ge=1, le=50_000)] = 2000

    def fit(self, reference: Reference) -> DetectorState:
        """Fit a whitening transform for each grid, and sample a bank of whitened patches evenly from the images."""
        rng = np.random.default_rng(0)
        image_indices = rng.permutation(len(reference.train))[: self.images].tolist()
        patches_per_image = math.ceil(self.bank / len(image_indices))
        accumulators: list[_PatchAccumulator] = []
        for image_index in track_progress(image_indices, "Gathering training patches", "images"):
            grids = reference.train.patches(image_index)
            accumulators = accumulators or [_PatchAccumulator(grid.shape[2]) for grid in grids]
            for accumulator, grid in zip(accumulators, grids, strict=True):
                accumulator.add_patches(_flatten_grid(grid), patches_per_image, rng)
        state: dict[str, Array] = {}
        for grid_index, accumulator in enumerate(accumulators):
            center, whitening = accumulator.compute_whitening()
            sampled_patches = np.concatenate(accumulator.samples)[: self.bank]
            state[f"centre {grid_index}"] = center
            state[f"whitening {grid_index}"] = whitening
            state[f"bank {grid_index}"] = append_norm_column((sampled_patches - center) @ whitening)
        return state

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the peak score of each image's anomaly map."""
        return self._measure_peaks("score", outputs)

    def compute_anomaly_map(self, outputs: Outputs, index: int) -> Array:
        """Return a map of image `index`: each patch's distance from the bank, averaged over the grids."""
        grids = outputs.patches(index)
        row_count, column_count = max(grid.shape[:2] for grid in grids)
        grid_maps = []
        for grid_index, grid in enumerate(grids):
            centered_patches = _flatten_grid(grid) - self.state[f"centre {grid_index}"]
            whitened_patches = centered_patches @ self.state[f"whitening {grid_index}"]
            distances = _compute_bank_distances(whitened_patches, self.state[f"bank {grid_index}"])
            distance_image = Image.fromarray(distances.reshape(grid.shape[:2]))
            grid_maps.append(np.asarray(distance_image.resize((column_count, row_count), Image.Resampling.BILINEAR)))
        return np.mean(grid_maps, axis=0)

    def list_score_causes(self, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
        """Return a clause that locates the anomaly map's peak for row `index` of `pool`."""
        location = self._measure_peaks("location", Outputs.join((pool, np.array([index]))))[0]
        return [f"its most unusual part is a spot {location}"]

    def _measure_peaks(self, name: str, outputs: Outputs) -> Array:
        """Return the "score" or the "location" of each image's peak. Only these are cached, not the patches."""

        def compute_peaks(part: Outputs) -> DetectorState:
            scores = []
            locations = []
            for index in track_progress(range(len(part)), f"Comparing patches of {part.name}", "images"):
                anomaly_map = self.compute_anomaly_map(part, index)
                scores.append(compute_peak_score(anomaly_map))
                locations.append(describe_peak_location(anomaly_map))
            return {"score": np.array(scores), "location": np.array(locations)}

        return get_or_compute_measurement(self, name, outputs, compute_peaks, entry_name="peaks")


def compute_peak_score(anomaly_map: Array) -> float:
    """Return an image's score: the mean of the highest cells of its `anomaly_map`."""
    return float(np.sort(anomaly_map, axis=None)[-_PEAK_CELL_COUNT:].mean())


def describe_peak_location(anomaly_map: Array) -> str:
    """Return a phrase such as "at the upper left" for the ninth of `anomaly_map` that contains its maximum."""
    row_count, column_count = anomaly_map.shape
    row, column = divmod(int(anomaly_map.argmax()), column_count)
    return _LOCATION_NAMES[int(3 * (row + 0.5) / row_count)][int(3 * (column + 0.5) / column_count)]


def _flatten_grid(grid: Array) -> Array:
    """Return the L2-normalized patches of `grid`, shape (n_patches, n_channels)."""
    return normalize_rows(grid.reshape(-1, grid.shape[2]))


def _compute_bank_distances(patches: Array, bank: Array) -> Array:
    """Return each patch's Euclidean distance to its nearest row of `bank`, which comes from `append_norm_column`."""
    # One image's search is too small to benefit from the blocked, multithreaded search.
    bank_patches = bank[:, :-1]
    nearest_indices = (patches @ bank_patches.T + bank[:, -1]).argmax(axis=1)
    return np.linalg.norm(patches - bank_patches[nearest_indices], axis=1)


class _PatchAccumulator:
    """The first two moments of one grid's training patches, and a random sample of each image's patches."""

    def __init__(self, channel_count: int) -> None:
        self.samples: list[Array] = []
        self._sum = np.zeros(channel_count)
        self._outer_product_sum = np.zeros((channel_count, channel_count))
        self._patch_count = 0

    def add_patches(self, patches: Array, sample_size: int, rng: np.random.Generator) -> None:
        self.samples.append(patches[rng.permutation(len(patches))[:sample_size]])
        patches_float64 = patches.astype(np.float64)
        self._sum += patches_float64.sum(axis=0)
        self._outer_product_sum += patches_float64.T @ patches_float64
        self._patch_count += len(patches)

    def compute_whitening(self) -> tuple[Array, Array]:
        """Return the mean and a matrix that give the patches a mean squared norm of 1, so that grids are comparable."""
        center = self._sum / self._patch_count
        covariance = self._outer_product_sum / self._patch_count - np.outer(center, center)
        variances, axes = np.linalg.eigh(covariance)
        if variances.max() > 1e-12:  # Blank images have no variance to normalize by.
            regularized_variances = variances + _RIDGE_FRACTION * variances.mean()
            axes /= np.sqrt(regularized_variances * (variances / regularized_variances).sum())
        return center.astype(np.float32), axes.astype(np.float32)
