"""`OODDetector`, a scikit-learn estimator over any inductive detector."""

import warnings
import zlib
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.model_selection import GroupShuffleSplit
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from oodscope.audit.flags import DEFAULT_FALSE_ALARM_RATE, FlagRule
from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors import Detector, Need, NeighborDetector
from oodscope.detectors.arrays import resolve_detector, score
from oodscope.detectors.introspection import is_builtin, is_transductive, needs_tuning_sets
from oodscope.detectors.reference import DEFAULT_MAX_K, Reference
from oodscope.detectors.requirements import (
    compute_satisfied_needs,
    get_capabilities,
    get_needs,
    get_unsupported_reason,
)
from oodscope.detectors.scoring import fit_detector
from oodscope.numerics.metrics import p_values
from oodscope.numerics.validation import check_fraction
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

_FLOAT_DTYPES = (np.float64, np.float32)
_REMEDIES_BY_NEED = {
    Need.HEAD: "Pass the linear classifier as head=(weight, bias).",
    Need.LOGITS: 'Pass the linear classifier as head=(weight, bias), or pass logits as X with input_type="logits".',
    Need.PROBABILITIES: (
        'Pass the linear classifier as head=(weight, bias), or pass its outputs as X with input_type="logits".'
    ),
    Need.CLASSES: "Pass the labels as y.",
}


class OODDetector(OutlierMixin, BaseEstimator):
    """A scikit-learn novelty detector that flags rows at a given false-alarm rate, with conformal p-values.

    `fit` holds out some rows, fits the detector on the others, and calibrates on the held-out rows. The signs are
    scikit-learn's, unlike in the rest of oodscope: a higher score means more normal, and -1 means OOD.

    Args:
        detector: An inductive detector, or its label, such as `"knn-distance(k=5)"`.
        false_alarm_rate: The expected fraction of new ID rows that `predict` flags, at most.
        calibration_fraction: The fraction of the rows of `X` to hold out. Identical rows stay together.
        head: The linear classifier that maps `X` to logits, for detectors such as `msp` and `vim`: a
            `torch.nn.Linear`, or its weight, shape (n_classes, n_features), and bias, shape (n_classes,).
        input_type: `"logits"` if `X` holds a classifier's logits or probabilities, and not its features.
        random_state: The seed of the split, as in scikit-learn.

    Attributes:
        detector_: The fitted `Detector`.
        calibration_scores_: `score_samples` of the calibration rows, shape (n_calibration,).
        offset_: The value of `score_samples` below which a row is flagged.
        n_features_in_: The number of columns of `X`.
    """

    def __init__(
        self,
        detector: str | Detector = "knn-distance",
        *,
        false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
        calibration_fraction: float = 0.2,
        head: Any = None,
        input_type: Literal["features", "logits"] = "features",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.detector = detector
        self.false_alarm_rate = false_alarm_rate
        self.calibration_fraction = calibration_fraction
        self.head = head
        self.input_type = input_type
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, *, X_calibration: ArrayLike | None = None) -> Self:
        """Fit the detector on ID rows, and calibrate it on other ID rows.

        Args:
            X: ID features, shape (n_samples, n_features).
            y: Class labels, shape (n_samples,). Default: one class.
            X_calibration: Other ID rows to calibrate on, in place of a part of `X`. Pass them if the network that
                computed `X` was trained on those images, since new images then score as less normal than any of `X`.

        Returns:
            This estimator.

        Raises:
            ValueError: If scikit-learn's validation rejects an array.
            ConfigError: If the detector is unknown, or one of its parameters is invalid or too large for the data.
            InvalidInputError: If a parameter is invalid, or the detector is transductive or needs more than it gets.
        """
        self._validate_parameters()
        detector = _resolve_inductive_detector(self.detector)
        features, labels = self._validate_training_data(X, y)
        if X_calibration is None:
            fit_indices, calibration_indices = self._split_rows(features)
            calibration_features = features[calibration_indices]
        else:
            fit_indices = np.arange(len(features))
            calibration_features = validate_data(self, X_calibration, dtype=_FLOAT_DTYPES, reset=False)

        self._head = None if self.head is None else _copy_head(self.head, self.n_features_in_)
        self._is_input_logits = self.input_type == "logits"
        self._fit_features = features[fit_indices]
        self._fit_labels = None if labels is None else labels[fit_indices]
        self._reference = self._build_reference(detector)
        _check_needs(detector, self._reference.train)
        self.detector_ = fit_detector(detector, self._reference)
        self.calibration_scores_ = -self._compute_ood_scores(calibration_features)
        self.offset_ = _compute_offset(self.calibration_scores_, self.false_alarm_rate)
        return self

    def score_samples(self, X: ArrayLike) -> Scores:
        """Score rows with scikit-learn's sign.

        Args:
            X: Features, shape (n_samples, n_features).

        Returns:
            The negated OOD scores, shape (n_samples,). Higher means more normal.
        """
        check_is_fitted(self, "offset_")
        features = validate_data(self, X, dtype=_FLOAT_DTYPES, reset=False)
        return -self._compute_ood_scores(features)

    def decision_function(self, X: ArrayLike) -> Scores:
        """Score rows relative to the threshold.

        Args:
            X: Features, shape (n_samples, n_features).

        Returns:
            `score_samples(X) - offset_`, shape (n_samples,). It is negative for OOD rows.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """Flag the rows whose p-value is at most `false_alarm_rate`.

        Args:
            X: Features, shape (n_samples, n_features).

        Returns:
            1 for each ID row and -1 for each OOD row, shape (n_samples,).
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def predict_p_value(self, X: ArrayLike) -> Array:
        """Compute split-conformal p-values, which are valid for rows that `fit` did not receive.

        Args:
            X: Features, shape (n_samples, n_features).

        Returns:
            P-values in (0, 1], shape (n_samples,). Lower means more likely OOD.
        """
        return p_values(-self.score_samples(X), -self.calibration_scores_)

    def fit_predict(self, X: ArrayLike, y: ArrayLike | None = None, **fit_arguments: Any) -> Array:
        """Call `fit`, and then `predict` on the same rows, which look more normal than new rows would.

        Args:
            X: ID features, shape (n_samples, n_features).
            y: Class labels, shape (n_samples,). Default: one class.
            **fit_arguments: Other arguments of `fit`.

        Returns:
            1 for each ID row and -1 for each OOD row, shape (n_samples,).
        """
        # `OutlierMixin.fit_predict` discards `y`.
        return self.fit(X, y, **fit_arguments).predict(X)

    def __getstate__(self) -> dict[str, Any]:
        # The reference holds caches that cannot be pickled.
        return {name: value for name, value in super().__getstate__().items() if name != "_reference"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "offset_" in state:
            self._reference = self._build_reference(self.detector_)

    def _validate_parameters(self) -> None:
        check_fraction(self.false_alarm_rate, "false_alarm_rate", inclusive=False)
        check_fraction(self.calibration_fraction, "calibration_fraction", inclusive=False)
        if self.input_type not in ("features", "logits"):
            raise InvalidInputError(f'input_type must be "features" or "logits"; got {self.input_type!r}.')
        if self.input_type == "logits" and self.head is not None:
            raise InvalidInputError('head computes logits from features, but input_type is "logits". Remove one.')

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike | None) -> tuple[Array, Array | None]:
        if y is None:
            return validate_data(self, X, dtype=_FLOAT_DTYPES, ensure_min_samples=2), None
        features, labels = validate_data(self, X, y, dtype=_FLOAT_DTYPES, ensure_min_samples=2)
        check_classification_targets(labels)
        return features, labels.astype(str) if labels.dtype.hasobject else labels

    def _split_rows(self, features: Array) -> tuple[Array, Array]:
        """Return the indices of the rows to fit on and of those to calibrate on."""
        # A calibration row that has a copy among the fitted rows would look more normal than new rows do.
        checksums = [zlib.crc32(row.tobytes()) for row in features]
        distinct_count = len(set(checksums))
        if distinct_count * (1 - self.calibration_fraction) < 1:
            raise InvalidInputError(
                f"X has {distinct_count} distinct rows, and calibration_fraction={self.calibration_fraction} leaves "
                "none to fit on. Pass more rows."
            )
        splitter = GroupShuffleSplit(1, test_size=self.calibration_fraction, random_state=self.random_state)
        # Numbering the groups by their first rows makes the split independent of the dtype and scale of `features`.
        first_indices: dict[int, int] = {}
        groups = [first_indices.setdefault(checksum, index) for index, checksum in enumerate(checksums)]
        return next(splitter.split(features, groups=groups))

    def _build_reference(self, detector: Detector) -> Reference:
        if self._is_input_logits:
            train = Outputs(self._fit_features, self._fit_features, self._fit_labels, name="X")
        else:
            train = Outputs.from_classifier(self._fit_features, self._head, labels=self._fit_labels, name="X")
        max_k = detector.k if is_builtin(detector) and isinstance(detector, NeighborDetector) else DEFAULT_MAX_K
        return Reference(train, max_k=max_k, exact=True)

    def _compute_ood_scores(self, features: Array) -> Scores:
        if not self._is_input_logits:
            outputs = Outputs.from_classifier(features, self._head, name="X")
        elif self._reference.train.has_raw_logits:
            # Without `has_raw_logits`, a few logits that sum to 1 by chance would be read as probabilities.
            outputs = Outputs(features, features, has_raw_logits=True, name="X")
        else:
            outputs = Outputs(features, features, name="X")
            if outputs.has_raw_logits:
                raise InvalidInputError("fit received probabilities, but the rows of this X do not sum to 1.")
        return score(self.detector_, self._reference, outputs)


def _resolve_inductive_detector(detector: object) -> Detector:
    if not isinstance(detector, str | Detector):
        raise InvalidInputError(f'detector must be a Detector or a label such as "knn-distance"; got {detector!r}.')
    detector = resolve_detector(detector)
    if is_transductive(detector):
        raise InvalidInputError(
            f'Detector "{detector.label}" is transductive: a row\'s score depends on the other rows of X, so it '
            'cannot be calibrated in advance. Use an inductive detector such as "knn-distance", or oodscope.score.'
        )
    if needs_tuning_sets(detector):
        raise InvalidInputError(f'Detector "{detector.label}" needs the tuning sets of a study. Fix its parameters.')
    return detector


def _copy_head(head: Any, feature_count: int) -> tuple[Array, Array]:
    """Return copies of the weight and bias of `head`, so that further training does not change the scores."""
    if hasattr(head, "weight"):
        head = head.weight, getattr(head, "bias", None)
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise InvalidInputError(f"head must be a torch.nn.Linear or a pair (weight, bias); got {type(head).__name__}.")
    weight = _copy_array(head[0])
    bias = np.zeros(weight.shape[:1]) if head[1] is None else _copy_array(head[1])
    if weight.shape[1:] != (feature_count,) or bias.shape != weight.shape[:1]:
        raise InvalidInputError(
            f"head has a weight of shape {weight.shape} and a bias of shape {bias.shape}, but X needs "
            f"(n_classes, {feature_count}) and (n_classes,)."
        )
    return weight, bias


def _copy_array(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    return np.array(values, np.float64)


def _check_needs(detector: Detector, train: Outputs) -> None:
    satisfied_needs = compute_satisfied_needs(get_capabilities(train))
    reason = get_unsupported_reason(detector, satisfied_needs)
    if reason:
        missing_needs = set(get_needs(detector)) - satisfied_needs
        remedies = (remedy for need, remedy in _REMEDIES_BY_NEED.items() if need in missing_needs)
        remedy = next(remedies, "Choose another detector.")
        raise InvalidInputError(f'Detector "{detector.label}" cannot run on X. {reason} {remedy}')


def _compute_offset(calibration_scores: Scores, false_alarm_rate: float) -> float:
    """Return the score below which a p-value is at most `false_alarm_rate`. Higher scores are more normal."""
    calibration_count = len(calibration_scores)
    attainable_p_values = np.arange(1, calibration_count + 1) / (calibration_count + 1)
    flagged_rank_count = FlagRule(false_alarm_rate).compute_flags(attainable_p_values).sum()
    if not flagged_rank_count:
        warnings.warn(
            f"predict can flag nothing: the smallest p-value from {calibration_count} calibration rows is "
            f"{attainable_p_values[0]:.3g}, above false_alarm_rate={false_alarm_rate}. Pass more rows, or raise "
            "calibration_fraction or false_alarm_rate.",
            stacklevel=3,
        )
        return -np.inf
    return float(np.sort(calibration_scores)[flagged_rank_count - 1])
