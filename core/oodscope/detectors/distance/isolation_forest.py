"""Isolation forest, fitted by scikit-learn and stored as plain arrays."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Count, Detector, DetectorState
from oodscope.detectors.papers import BACK_TO_BASICS_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

_BLOCK_SIZE = 256


@dataclass(frozen=True)
class IsolationForest(Detector):
    """An isolation forest's anomaly score: high if few random splits isolate the image's features."""

    name = "isolation-forest"
    formula = r"2^{-\mathrm{E}[\text{path length}] / c(n)}"
    paper = BACK_TO_BASICS_PAPER

    trees: Count = 100
    seed: Annotated[int, Interval(ge=0, le=2**31)] = 0

    def fit(self, reference: Reference) -> DetectorState:
        """Fit scikit-learn's forest, and concatenate the nodes of all trees. A leaf is stored as its own child."""
        from sklearn import ensemble

        scale = _select_feature_scale(reference.train.features)
        features = reference.train.features if scale == 1 else scale * reference.train.features
        forest = ensemble.IsolationForest(n_estimators=self.trees, random_state=self.seed).fit(features)
        trees = [estimator.tree_ for estimator in forest.estimators_]
        root_indices = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = [root_index + _get_child_indices(tree) for root_index, tree in zip(root_indices, trees, strict=True)]
        path_lengths = [tree.compute_node_depths() - 1 + _estimate_path_length(tree.n_node_samples) for tree in trees]
        return {
            "roots": root_indices,
            "children": np.concatenate(children).ravel(),
            "feature": np.concatenate([np.maximum(tree.feature, 0) for tree in trees]),
            "cut": np.concatenate([tree.threshold for tree in trees]),
            "length": np.concatenate(path_lengths),
            "scale": scale,
            "depth": max(tree.max_depth for tree in trees),
            "usual": _estimate_path_length(np.array(forest.max_samples_)),
        }

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's anomaly score from its mean path length over the trees."""
        state = self.state

        def compute_path_lengths(block: slice) -> Array:
            features = (state["scale"].item() * outputs.features[block]).astype(np.float32)
            row_offsets = outputs.feature_dim * np.arange(len(features))[:, None]
            node_indices = state["roots"][None]  # broadcasts to shape (n_images, n_trees)
            for _ in range(state["depth"]):
                split_values = features.take(row_offsets + state["feature"].take(node_indices))
                is_right_child = split_values > state["cut"].take(node_indices)
                node_indices = state["children"].take(2 * node_indices + is_right_child)
            return np.broadcast_to(state["length"].take(node_indices).mean(axis=1), len(features))

        expected_length = max(state["usual"], 1)
        return 2 ** -(map_blocks(compute_path_lengths, len(outputs), _BLOCK_SIZE) / expected_length)


def _select_feature_scale(features: Array) -> float:
    """Return a factor that enlarges tiny `features`, since scikit-learn treats a range below 1e-7 as constant."""
    max_magnitude = np.abs(features[:1000]).max()
    # A power of two introduces no rounding error.
    return 2.0 ** -np.floor(np.log2(max_magnitude)) if 0 < max_magnitude < 0.01 else 1


def _get_child_indices(tree: Any) -> Array:
    """Return the left and right child of each node of `tree`, shape (n_nodes, 2). A leaf's children are itself."""
    children = np.column_stack([tree.children_left, tree.children_right])
    return np.where(children < 0, np.arange(len(children))[:, None], children)


def _estimate_path_length(sample_counts: Array) -> Array:
    """Return c(n), the expected number of splits that isolate one of n samples, for each n in `sample_counts`."""
    n = np.maximum(sample_counts, 2)
    return np.where(sample_counts > 2, 2 * (np.log(n - 1) + np.euler_gamma - (n - 1) / n), sample_counts - 1)
