"""The methods of `Results` that return Plotly figures.

The figures import `oodscope.api`, so each method imports its figure when it is called.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd

from oodscope.api.results.base import ResultsBase
from oodscope.api.validation import check_choice, check_name_list, check_ood_name
from oodscope.detectors import Detector, NeighborDetector
from oodscope.display.thumbnails import encode_thumbnail, select_evenly_spaced_indices, to_data_url
from oodscope.evaluation.binning import MISSING_LABEL
from oodscope.evaluation.image_columns import bin_pool_column, list_column_names
from oodscope.evaluation.metrics_table import k_sensitivity, rank_detectors
from oodscope.evaluation.purity import compute_purity_by_set
from oodscope.evaluation.thresholds import curves
from oodscope.experiment import Pool
from oodscope.numerics.metrics import METRIC_NAMES
from oodscope.numerics.validation import check_integer
from oodscope.runtime.errors import ConfigError, InvalidInputError
from oodscope.runtime.lazy_array import Array

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

GalleryKind = Literal["errors", "false-positives", "false-negatives", "outliers"]

MAX_DEFAULT_CURVE_COUNT = 6
MAX_UMAP_POINT_COUNT = 20_000
MAX_GALLERY_IMAGE_COUNT = 600
_THUMBNAIL_SIDE_PIXELS = 256


class PlotMethods(ResultsBase):
    """The dashboard's main figures."""

    def plot_roc(
        self,
        ood: str | None = None,
        detectors: Sequence[str | Detector] | None = None,
        *,
        model: str | None = None,
        seed: int | None = None,
    ) -> Figure:
        """Plot ROC curves, with OOD as the positive class and each detector's AUROC in the legend.

        Args:
            ood: The name of an OOD set. Default: the first.
            detectors: The detectors to plot. Default: the study's six best, by AUROC.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            A Plotly figure.

        Raises:
            InvalidInputError: If a name is unknown, or if `ood` is an audit set.
        """
        from oodscope_dashboard.figures import roc, standalone

        pool = self.pool(self._resolve_ood_name(ood), model, seed)
        figure = roc(_compute_curves(pool, detectors))
        return standalone.add_title(figure, f"ROC curves and AUROC: {self._describe_curves(pool, detectors)}")

    def plot_pr(
        self,
        ood: str | None = None,
        detectors: Sequence[str | Detector] | None = None,
        *,
        model: str | None = None,
        seed: int | None = None,
    ) -> Figure:
        """Plot precision-recall curves, with OOD as the positive class and each detector's AUPR in the legend.

        Args:
            ood: The name of an OOD set. Default: the first.
            detectors: The detectors to plot. Default: the study's six best, by AUROC.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            A Plotly figure.

        Raises:
            InvalidInputError: If a name is unknown, or if `ood` is an audit set.
        """
        from oodscope_dashboard.figures import precision_recall, standalone

        pool = self.pool(self._resolve_ood_name(ood), model, seed)
        figure = precision_recall(_compute_curves(pool, detectors))
        title = f"Precision-recall curves and AUPR: {self._describe_curves(pool, detectors)}"
        return standalone.add_title(figure, title)

    def plot_umap(
        self,
        name: str | None = None,
        color: str | Detector = "set",
        *,
        model: str | None = None,
        seed: int | None = None,
    ) -> Figure:
        """Plot the UMAP projection of the `id` set and one other set, or of 20,000 evenly spaced images of them.

        Args:
            name: The name of an OOD or audit set. Default: the first.
            color: `"set"`, `"class"`, `"prediction"`, a metadata column, or a detector. Numbers and dates are binned.
                A detector colours each image by the percentage of ID images that score lower.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            A Plotly figure.

        Raises:
            InvalidInputError: If a name is unknown.
        """
        from oodscope_dashboard.figures import image_map, standalone

        pool = self.pool(name, model, seed)
        indices = select_evenly_spaced_indices(pool, MAX_UMAP_POINT_COUNT)
        point_colors = _resolve_colors(pool, color, indices)
        images = pool.images.take(indices)
        figure = image_map(images, pool.coordinates[indices], point_colors)
        color_name = color.label if isinstance(color, Detector) else color
        title = f"UMAP of ID and {self._format_pool_title(pool)}, coloured by {color_name}"
        if len(indices) < len(pool):
            title += f" ({len(indices):,} of {len(pool):,} images)"
        return standalone.add_title(standalone.add_image_tooltips(figure, images), title)

    def plot_k_sensitivity(
        self,
        ood: str | None = None,
        detectors: Sequence[str | Detector] | None = None,
        *,
        metric: str = "auroc",
        model: str | None = None,
    ) -> Figure:
        """Plot a metric against K, the number of neighbours, as a mean over seeds.

        Args:
            ood: The name of an OOD set. Default: the first.
            detectors: The detectors to plot. Those without a parameter `k` are skipped. Default: the study's, or
                `knn-distance` if none of them has a `k`.
            metric: `"auroc"`, `"aupr"`, `"fpr95"` or `"fpr95_id_positive"`.
            model: The model's name. Default: the first model.

        Returns:
            A Plotly figure.

        Raises:
            InvalidInputError: If a name is unknown, if `ood` is an audit set, or if none of `detectors` has a `k`.
        """
        from oodscope_dashboard import figures
        from oodscope_dashboard.figures import standalone

        check_choice(metric, METRIC_NAMES, "metric")
        check_name_list(detectors, "detectors")
        pool = self.pool(self._resolve_ood_name(ood), model)
        if not any(isinstance(detector, NeighborDetector) for detector in pool.run.select_detectors(detectors)):
            if detectors is not None:
                raise InvalidInputError('None of detectors has a parameter k. Pass one such as "knn-distance".')
            detectors = ["knn-distance"]
        figure = figures.k_sensitivity(k_sensitivity(self.workspace, pool.name, model, detectors), metric)
        model_suffix = f" ({pool.run.name})" if len(self.models) > 1 else ""
        return standalone.add_title(figure, f"K sensitivity: ID against {pool.name}{model_suffix}")

    def plot_purity(self, *, model: str | None = None, seed: int | None = None) -> Figure:
        """Plot the percentage of OOD images among the K nearest pool neighbours against K, for each OOD set.

        Args:
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            A Plotly figure.

        Raises:
            InvalidInputError: If the study has no such model or seed, or no OOD set.
        """
        from oodscope_dashboard.figures import purity, standalone

        figure = purity(compute_purity_by_set(self.workspace, model, seed))
        self._report_leaks()
        return standalone.add_title(figure, "Neighbour purity of OOD images (solid) and of ID images (dashed)")

    def plot_gallery(
        self,
        name: str | None = None,
        detector: str | Detector | None = None,
        *,
        count: int = 12,
        kind: GalleryKind | None = None,
        model: str | None = None,
        seed: int | None = None,
    ) -> Figure:
        """Plot a detector's worst errors on an OOD set, or the most OOD images of an audit set.

        Args:
            name: The name of an OOD or audit set. Default: the first.
            detector: The detector. Default: the study's best by AUROC or, for an audit set, that of `audit`.
            count: The number of images.
            kind: `"false-positives"` are the ID images that score highest, `"false-negatives"` are the OOD images
                that score lowest, and `"errors"` is half of each. `"outliers"` are the images of the set `name` that
                score highest. Default: `"errors"`, or `"outliers"` for an audit set.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.

        Returns:
            A Plotly figure. Each caption has the image's label or name, and the percentage of ID images that score
            lower.

        Raises:
            InvalidInputError: If a name is unknown, if the sets have no pixels, or if `kind` needs an OOD set.
        """
        from oodscope_dashboard.figures import galleries, standalone

        check_integer(count, "count", 1, MAX_GALLERY_IMAGE_COUNT)
        if kind is not None:
            check_choice(kind, get_args(GalleryKind), "kind")
        pool = self.pool(name, model, seed)
        if not pool.target_set.has_pixels:
            raise InvalidInputError(f'plot_gallery needs images, but set "{pool.name}" holds only precomputed outputs.')
        if detector is None:
            detector = rank_detectors(pool)[0] if pool.has_ood_labels else pool.run.default_audit_detector
        detector = pool.run.get_detector(detector)
        kind = kind or ("errors" if pool.has_ood_labels else "outliers")
        figure = galleries.plot_gallery(_build_gallery_table(pool, detector, kind, count))
        title = (
            f"{detector.label} on {self._format_pool_title(pool)}, with the percentage of ID images that score lower"
        )
        return standalone.add_title(figure, title)

    def _resolve_ood_name(self, ood: str | None) -> str:
        """Return `ood` if it names an OOD set, or the name of the first OOD set if it is None."""
        if ood is not None:
            check_ood_name(self.study, ood, allow_group=False)
            return ood
        ood_names = self.list_pool_names("ood")
        if not ood_names:
            raise InvalidInputError(
                "This plot needs a set that is known to be OOD, and the study has none under `ood`."
            )
        return ood_names[0]

    def _describe_curves(self, pool: Pool, detectors: Sequence[str | Detector] | None) -> str:
        description = f"ID against {self._format_pool_title(pool)}"
        detector_count = len(pool.run.detectors)
        if detectors is None and detector_count > MAX_DEFAULT_CURVE_COUNT:
            description += f", best {MAX_DEFAULT_CURVE_COUNT} of {detector_count} detectors"
        return description

    def _format_pool_title(self, pool: Pool) -> str:
        """Return the name of `pool`, with its model and seed if the study has several."""
        return pool.title if len(self.workspace.list_runs()) > 1 else pool.name


def _compute_curves(pool: Pool, detectors: Sequence[str | Detector] | None) -> pd.DataFrame:
    """Return `curves` of `detectors` (default: the best few), with each detector's metrics as further columns."""
    check_name_list(detectors, "detectors")
    if detectors is None:
        detectors = rank_detectors(pool)[:MAX_DEFAULT_CURVE_COUNT]
    detectors_by_label = {detector.label: detector for detector in pool.run.select_detectors(detectors)}
    points = curves(pool, list(detectors_by_label.values()))
    metric_values = [pool.compute_metrics(detector) for detector in detectors_by_label.values()]
    metrics = pd.DataFrame(metric_values, index=list(detectors_by_label), columns=list(METRIC_NAMES))
    return points.join(metrics, on="detector")


def _resolve_colors(pool: Pool, color: str | Detector, indices: Array) -> str | Array | pd.Categorical:
    """Convert `color` to the argument of `figures.image_map` for the images at `indices`."""
    if not isinstance(color, str | Detector):
        raise InvalidInputError(f"color must be a column's name or a detector; got {type(color).__name__}.")
    if isinstance(color, Detector):
        return pool.compute_percentiles(color)[indices]
    if color in ("set", "class"):
        return color
    column_names = list_column_names(pool)
    if color in column_names:
        bins = bin_pool_column(pool, color)
        categories = pd.Categorical.from_codes(bins.codes[indices], bins.labels, ordered=bins.is_ordered)
        return categories.remove_categories(MISSING_LABEL) if MISSING_LABEL in bins.labels else categories
    try:
        return pool.compute_percentiles(color)[indices]
    except ConfigError:
        if "(" not in color:  # With parameters, `color` is meant as a detector.
            check_choice(color, ["class", *column_names, *pool.run.detectors], "color")
        raise


def _build_gallery_table(pool: Pool, detector: Detector, kind: GalleryKind, count: int) -> pd.DataFrame:
    """Return the rows of `pool.images` that `kind` selects, with `section`, `percentile` and `data_url`."""
    if kind != "outliers" and not pool.has_ood_labels:
        raise InvalidInputError(f'kind="{kind}" needs an OOD set, but "{pool.name}" is an audit set. Use "outliers".')
    ranking = pool.rank_images(detector)
    is_target = pool.is_target[ranking]
    false_positive_count = {"errors": count // 2, "false-positives": count}.get(kind, 0)
    indices_by_section = {"ID images that look most OOD": ranking[~is_target][:false_positive_count]}
    if kind == "outliers":
        indices_by_section[f"Images of {pool.name} that look most OOD"] = ranking[is_target][:count]
    else:
        false_negatives = ranking[is_target][::-1][: count - false_positive_count]
        indices_by_section["OOD images that look most ID"] = false_negatives
    indices = np.concatenate(list(indices_by_section.values()))
    return pool.images.take(indices).assign(
        section=[section for section, section_indices in indices_by_section.items() for _ in section_indices],
        percentile=pool.compute_percentiles(detector)[indices],
        data_url=[to_data_url(encode_thumbnail(*pool.locate(index), _THUMBNAIL_SIDE_PIXELS)) for index in indices],
    )
