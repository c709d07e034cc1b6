"""The `Guard` class, which scores and flags new images."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from oodscope.audit.flags import FlagRule
from oodscope.audit.strata import ClassSizeStrata, compute_stratified_p_values
from oodscope.data.decoding.bit_depth import PixelRange
from oodscope.data.outputs import Outputs
from oodscope.data.scan import make_thumbnail
from oodscope.deploy.inputs import decode_input, read_inputs
from oodscope.detectors import Detector, Need, scoring
from oodscope.detectors.logit.predictions import predict_class_names
from oodscope.detectors.reference import Reference
from oodscope.runtime.errors import DataError, OodscopeError
from oodscope.runtime.lazy_array import Array

if TYPE_CHECKING:
    from oodscope.models.inference.network import Network

_MAX_IMAGES_IN_MEMORY = 256


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """A network, a fitted detector and its calibration scores, which flag OOD images without a study.

    Get one from `load_guard` or `Results.save_guard`. A guard is immutable, so several threads can share it.

    Attributes:
        network: The network that computes each image's outputs.
        classifier: The linear head's weight, shape (n_classes, n_features), and bias, shape (n_classes,), or None.
        classes: The names of the training classes.
        pixel_range: The values of black and white in the training images, or None if they have 8 bits.
        detector: The fitted detector.
        reference: The training outputs that the detector needs.
        rule: The rule that converts p-values to flags. `rule.rate` is the false positive rate.
        strata: The class-size strata within which p-values are computed.
        id_scores: The calibration scores, shape (n_calibration,).
        id_strata: The stratum of each calibration image, shape (n_calibration,).
        has_user_code: Whether the backbone or the detector is custom code. Such code may not be thread-safe, so it
            runs under a lock.
        tiff_bands: The bands that the study selects from multispectral TIFF files.
        bit_depth: The DICOM `BitsStored` that inputs are converted to, or 0 for no conversion.
    """

    network: Network
    classifier: tuple[Array, Array] | None
    classes: list[str]
    pixel_range: PixelRange | None
    detector: Detector
    reference: Reference
    rule: FlagRule
    strata: ClassSizeStrata
    id_scores: Array
    id_strata: Array
    has_user_code: bool
    tiff_bands: tuple[int, ...]
    bit_depth: int = 0
    _user_code_lock: threading.Lock = field(default_factory=threading.Lock)

    def check(self, pictures: Any) -> pd.DataFrame:
        """Score images, and flag those that are OOD at the guard's false positive rate.

        Args:
            pictures: One image, an iterable of images, or a set of images of any kind that `create_study` takes. An
                image is a path, an open binary file, encoded bytes, a Pillow image, or an array or tensor of shape
                (H, W), (H, W, C) or (C, H, W). Arrays are RGB, from 0 to 1 or from 0 to 255, and not normalised. No
                input is modified or closed.

        Returns:
            One row per image, in input order, with the columns `score` (higher means more likely OOD), `p_value`
            (conformal), `flagged` and `prediction` (the predicted class, or "" if the model has no classifier).
            For a directory, a dataset or a DataFrame, the index holds the names of the images.

        Raises:
            DataError: If an image cannot be decoded. The message gives its path or index.
            UserCodeError: If a custom backbone or detector fails.
        """
        # The empty arrays give the columns their dtypes if there are no images.
        batch_results = [(np.empty(0), np.empty(0), np.empty(0, str))]
        image_names, images = read_inputs(pictures)
        preprocessed_images = self._iter_preprocessed_images(images, image_names)
        while batch := list(islice(preprocessed_images, _MAX_IMAGES_IN_MEMORY)):
            pixels, thumbnails, *patch_inputs = map(np.stack, zip(*batch, strict=True))
            with self._user_code_lock if self.has_user_code else nullcontext():
                outputs = self.network.compute_outputs(pixels, thumbnails, self.classifier, *patch_inputs)
                batch_results.append(self._score_outputs(outputs))
        scores, p_values, predictions = map(np.concatenate, zip(*batch_results, strict=True))
        is_flagged = self.rule.compute_flags(p_values)
        columns = {"score": scores, "p_value": p_values, "flagged": is_flagged, "prediction": predictions}
        return pd.DataFrame(columns, index=None if image_names is None else pd.Index(image_names, name="image"))

    def _iter_preprocessed_images(self, images: Iterable[Any], names: Sequence[str] | None) -> Iterator[list[Array]]:
        """Yield each image's network input, its thumbnail and, if the detector needs patches, its enlarged input."""
        resize = self.network.get_encoder().resize
        for index, image_input in enumerate(images):
            try:
                image, thumbnail_source = decode_input(
                    image_input, resize.short_side, self.pixel_range, self.tiff_bands, self.bit_depth
                )
            except (OodscopeError, ValueError, TypeError, RuntimeError) as error:
                name = names[index] if names else f"item {index}"
                if isinstance(image_input, str | os.PathLike):
                    name = os.fspath(image_input)
                raise DataError(f"Cannot check {name}: {str(error).rstrip('.')}.") from error
            arrays = [resize(image), make_thumbnail(thumbnail_source)]
            if Need.PATCHES in self.detector.needs:
                arrays.append(resize.resize_for_patches(image))
            yield arrays

    def _score_outputs(self, outputs: Outputs) -> tuple[Array, Array, Array]:
        """Return the scores, p-values and predicted classes of `outputs`, each of shape (n_images,)."""
        scores = scoring.compute_scores(self.detector, self.reference, outputs)
        strata = self.strata.assign_strata(outputs)
        p_values, _ = compute_stratified_p_values(
            scores, strata, self.id_scores, self.id_strata, self.rule.min_stratum_size
        )
        return scores, p_values, predict_class_names(outputs, self.classes)
