"""The projection with the real UMAP worker process, which other tests replace with PCA."""

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness

from oodscope.data.outputs import normalize_rows
from oodscope.numerics import projection
from support.factories import make_blob_outputs


def test_subsampled_projection_preserves_neighborhoods(monkeypatch, umap_projection):
    train = make_blob_outputs(class_sizes=[150] * 8)[0]
    monkeypatch.setattr(projection, "MAX_UMAP_SAMPLE_SIZE", 400)
    points = projection.compute_umap_projection(normalize_rows(train.features), None)
    assert trustworthiness(train.unit, points, n_neighbors=15) > 0.93
    assert len(np.unique(points, axis=0)) == len(train)


def test_umap_layout_is_identical_in_a_new_worker_process(umap_projection):
    features = normalize_rows(make_blob_outputs()[0].features)
    neighbor_indices = cdist(features, features).argsort(axis=1)[:, 1:]
    first_layout = projection.compute_umap_projection(features, lambda: neighbor_indices)
    projection._get_worker().close()
    projection._get_worker.cache_clear()
    assert_array_equal(projection.compute_umap_projection(features, lambda: neighbor_indices), first_layout)
