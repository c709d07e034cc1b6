"""Images with their anomaly heatmaps overlaid. Each function requires `supports_anomaly_maps(run)`."""

from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from oodscope.api.results import Results
from oodscope.display.overlay import encode_with_heatmap
from oodscope.evaluation.image_analysis import Subject
from oodscope.experiment import Pool, Run
from oodscope.experiment.anomaly_maps import AnomalyMap, build_calibration_key, compute_anomaly_map
from oodscope.runtime.errors import OodscopeError


@dataclass(frozen=True)
class Heatmap:
    """An encoded image with its anomaly heatmap overlaid.

    Attributes:
        content: The image file's content.
        media_type: The file's MIME type.
        description: A sentence on the most anomalous region.
    """

    content: bytes
    media_type: str
    description: str


def get_heatmap_calibration_id(run: Run) -> str:
    """Identify the patch bank and colour scale of a run's heatmaps, without computing them.

    Args:
        run: The result of `Results.model_run`.

    Returns:
        An opaque string.
    """
    return build_calibration_key(run).hash


def get_heatmap_id(pool: Pool) -> str:
    """Identify a pool's heatmaps, without computing them.

    Args:
        pool: The pool.

    Returns:
        An opaque string that is safe in a URL, and that changes whenever the heatmaps do.
    """
    return f"{get_heatmap_calibration_id(pool.run)}-{pool.cache.key.hash}"


def find_heatmap_pool(results: Results, heatmap_id: str) -> Pool | None:
    """Look up a pool by its `get_heatmap_id`.

    Args:
        results: The study.
        heatmap_id: The ID of the pool's heatmaps.

    Returns:
        The pool, or None if the study has none with that ID.
    """
    for pool in results.workspace.list_pools():
        with suppress(OodscopeError):  # The pool's model has no patch features, or has not run yet.
            if get_heatmap_id(pool) == heatmap_id:
                return pool
    return None


def render_pool_heatmap(pool: Pool, index: int, max_side_pixels: int) -> Heatmap:
    """Overlay one of a pool's images with its heatmap.

    Args:
        pool: The pool.
        index: The image's index in the pool.
        max_side_pixels: The maximum width and height of the result.

    Returns:
        The encoded image.

    Raises:
        OodscopeError: If `index` is out of range, or if the image file is no longer readable.
    """
    image_set, index_in_set = pool.locate(index)
    anomaly_map = compute_anomaly_map(pool.run, pool.outputs, index)
    return _encode_heatmap(image_set.load_image(index_in_set, max_side_pixels), anomaly_map, max_side_pixels)


def render_subject_heatmap(subject: Subject, image: Image.Image, max_side_pixels: int) -> Heatmap:
    """Overlay any image with its heatmap.

    Args:
        subject: The image's model outputs and pool.
        image: The image.
        max_side_pixels: The maximum width and height of the result.

    Returns:
        The encoded image.
    """
    anomaly_map = compute_anomaly_map(subject.pool.run, subject.outputs)
    return _encode_heatmap(image, anomaly_map, max_side_pixels)


def _encode_heatmap(image: Image.Image, anomaly_map: AnomalyMap, max_side_pixels: int) -> Heatmap:
    content, media_type = encode_with_heatmap(image, anomaly_map.intensity, max_side_pixels)
    return Heatmap(content, media_type, anomaly_map.peak.description)
