"""The detectors of cleanlab, PyOD and pytorch-ood, applied to frozen features and a linear probe."""

import warnings

import numpy as np
import torch
from cleanlab.outlier import OutOfDistribution
from pyod.models import ecod, iforest, knn, lof, ocsvm, pca
from pytorch_ood.detector import KNN, RMD, EnergyBased, Mahalanobis, ViM

from oodscope import Outputs
from oodscope.runtime.lazy_array import Array


def compute_baseline_scores(train: Outputs, queries: Outputs) -> dict[str, Array]:
    """Fit each baseline on `train`, and return its scores of `queries` under the key "library: detector".

    Higher means more likely OOD. pytorch-ood is omitted if `train` has no labels or no classifier head.
    """
    warnings.simplefilter("ignore")
    scores = _compute_cleanlab_scores(train, queries) | _compute_pyod_scores(train, queries)
    if train.labels is not None and train.head_weight is not None:
        scores |= _compute_pytorch_ood_scores(train, queries)
    return scores


def _compute_cleanlab_scores(train: Outputs, queries: Outputs) -> dict[str, Array]:
    detector = OutOfDistribution()
    detector.fit(features=train.features, verbose=False)
    return {"cleanlab: knn": -detector.score(features=queries.features)}


def _compute_pyod_scores(train: Outputs, queries: Outputs) -> dict[str, Array]:
    scores = {}
    for detector in (knn.KNN(), lof.LOF(), ocsvm.OCSVM(), ecod.ECOD(), iforest.IForest(random_state=0), pca.PCA(0.9)):
        detector.fit(train.unit)
        scores[f"PyOD: {type(detector).__name__}"] = detector.decision_function(queries.unit)
    return scores


def _compute_pytorch_ood_scores(train: Outputs, queries: Outputs) -> dict[str, Array]:
    train_features = torch.tensor(np.asarray(train.features))
    train_labels = torch.tensor(np.unique_inverse(np.asarray(train.labels)).inverse_indices)
    query_features = torch.tensor(np.asarray(queries.features))
    weight = torch.tensor(np.asarray(train.head_weight))
    bias = torch.tensor(np.asarray(train.head_bias))

    vim_dim = min(train.feature_dim, len(train)) // 2
    scores = {}
    for detector in (ViM(None, vim_dim, weight, bias), KNN(None, k=10), Mahalanobis(None), RMD(None)):
        detector.fit_features(train_features, train_labels)
        scores[f"pytorch-ood: {type(detector).__name__}"] = detector.predict_features(query_features).numpy()
    query_logits = query_features @ weight.T + bias
    scores["pytorch-ood: Energy"] = EnergyBased(None).predict_logits(query_logits).numpy()
    return scores
