"""The Explorer's responses about one image."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from oodscope import InvalidInputError, analysis
from oodscope.api import (
    Explorer,
    format_distance,
    has_typicality_terms,
    render_subject_heatmap,
    supports_anomaly_maps,
    to_data_url,
)
from oodscope_dashboard import figures
from oodscope_dashboard.components.tiles import Tile, serialize_tile
from oodscope_dashboard.server.explorer.requests import ImageRequest, TileRequest
from oodscope_dashboard.server.image_routes import PREVIEW_SIDE_PIXELS


def serialize_pool_tile(explorer: Explorer, pool_index: int, caption: str = "") -> dict[str, Any]:
    """Return the tile of the image at `pool_index`, with its verdict."""
    image_set, index = explorer.pool.locate(pool_index)
    is_reviewable = image_set.role == "audit" and explorer.verdicts
    verdict = explorer.verdicts.get(str(image_set.identities[index])) if is_reviewable else None
    tile = Tile(image_set.name, index, caption, verdict.title if verdict else "")
    return serialize_tile(explorer.pool.run, tile) | {"poolIndex": pool_index}


def describe_tile(explorer: Explorer, request: TileRequest) -> dict[str, Any]:
    """Return the tile of one point."""
    return serialize_pool_tile(explorer, request.pool_index)


def describe_image(explorer: Explorer, request: ImageRequest) -> dict[str, Any]:
    """Return one image's properties, score percentiles, nearest neighbours and verdict."""
    run = explorer.pool.run
    index = explorer.find_image(request.set, request.image)
    image_set = run.sets[request.set]
    subject = analysis.Subject.from_set(explorer.pool, request.set, index)
    assessment = explorer.assess_image(subject)
    percentiles = subject.percentiles()
    image_id = str(image_set.identities[index]) if image_set.role == "audit" else None
    verdict = explorer.results.verdicts.read_latest([image_id]).get(image_id) if image_id else None
    training_tiles = [
        serialize_tile(run, Tile("train", train_index, format_distance(distance)))
        for train_index, distance in _list_training_neighbors(explorer, subject, request.k)
    ]
    pool_tiles = [
        serialize_pool_tile(explorer, pool_index, format_distance(distance))
        for pool_index, distance in subject.pool_neighbors(request.k)["distance"].to_dict().items()
    ]
    return {
        "tile": serialize_tile(run, Tile(request.set, index), is_large=True),
        "poolIndex": subject.position,
        "properties": _list_properties(subject, str(image_set.labels[index])),
        "detector": assessment.detector.label,
        "percentile": assessment.percentile,
        "isAboveThreshold": assessment.is_above_threshold,
        "percentiles": dict(zip(percentiles["detector"], percentiles["percentile"], strict=True)),
        "trainingNeighbors": training_tiles,
        "poolNeighbors": pool_tiles,
        "hasHeatmap": supports_anomaly_maps(run),
        "imageId": image_id,
        "verdict": asdict(verdict) if verdict else None,
    }


def _list_training_neighbors(explorer: Explorer, subject: analysis.Subject, count: int) -> list[tuple[int, float]]:
    if not explorer.results.study.has_train:
        return []
    return list(subject.training_neighbors(count)["distance"].to_dict().items())


def _list_properties(subject: analysis.Subject, label: str) -> list[tuple[str, str]]:
    """Return the name and text of the label, the prediction and each metadata value that the image has."""
    properties = [("Label", label), ("Prediction", subject.prediction)]
    if subject.position is not None:
        for name, values in analysis.get_pool_metadata(subject.pool).items():
            value = values.iloc[subject.position]
            if not pd.isna(value):
                properties.append((str(name), _format_metadata_value(value)))
    return [(name, text) for name, text in properties if text]


def _format_metadata_value(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    # The appearance statistics are float32, and users' numbers keep all of their digits.
    return f"{value:.3g}" if isinstance(value, np.float32) else str(value)


def explain_image(explorer: Explorer, request: ImageRequest) -> dict[str, Any]:
    """Return sections that explain the image's KNN and typicality scores, each with a text, figures and tiles."""
    pool = explorer.pool
    subject = analysis.Subject.from_set(pool, request.set, explorer.find_image(request.set, request.image))
    sections = []
    if explorer.results.study.has_train:
        text = "The KNN detectors compare the image's distances to the training images with those of ID images."
        sections.append(_serialize_section(text, {"distances": figures.distances(subject.distances())}))
    # The selected detectors come first, so that selecting a typicality variant explains that variant.
    candidates = (explorer.table.detector, explorer.table.second_detector, *pool.run.detectors.values())
    detector = next(filter(has_typicality_terms, candidates), None)
    if detector and subject.position is not None:
        terms = analysis.deviations(pool, subject.position, detector)
        neighbor_count = len(terms.members) - 1
        text = f'The image and its {neighbor_count} nearest pool images are closest to class "{terms.closest_class}".'
        term_figures = {
            "by-direction": figures.deviations_by_direction(terms.by_direction),
            "by-member": figures.deviations_by_member(terms.by_member),
        }
        tiles = [serialize_pool_tile(explorer, pool_index) for pool_index in terms.members.tolist()]
        sections.append(_serialize_section(text, term_figures) | {"detector": detector.label, "tiles": tiles})
    return {"sections": sections}


def _serialize_section(text: str, figures_by_name: dict[str, Figure]) -> dict[str, Any]:
    return {"text": text, "figures": {name: figure.to_json(validate=False) for name, figure in figures_by_name.items()}}


def render_heatmap(explorer: Explorer, request: ImageRequest) -> dict[str, Any]:
    """Return the image with its heatmap as a data URL, and a sentence on it. The first call calibrates the scale."""
    run = explorer.pool.run
    if not supports_anomaly_maps(run):
        raise InvalidInputError(f'Model "{run.name}" has no patch features, which heatmaps need.')
    index = explorer.find_image(request.set, request.image)
    subject = analysis.Subject.from_set(explorer.pool, request.set, index)
    image = run.sets[request.set].load_image(index, PREVIEW_SIDE_PIXELS)
    heatmap = render_subject_heatmap(subject, image, PREVIEW_SIDE_PIXELS)
    return {"url": to_data_url((heatmap.content, heatmap.media_type)), "description": heatmap.description}
