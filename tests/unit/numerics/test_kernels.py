"""The kernels give the same results with torch, on whichever device is present, as with NumPy."""

from dataclasses import astuple

import numpy as np
import pytest

from oodscope.data.outputs import normalize_rows
from oodscope.numerics import kernels
from oodscope.numerics.gaussian import ClassGaussians, SharedGaussian
from oodscope.numerics.whitening import WhitenedSpace
from oodscope.runtime.shared_arrays import make_read_only

RNG = np.random.default_rng(0)
LABELS = np.arange(1500) % 5
FEATURES = make_read_only(normalize_rows((RNG.normal(size=(1500, 24)) + RNG.normal(size=(5, 24))[LABELS]).astype("f4")))


def compute_shared_gaussian_distances():
    gaussian = SharedGaussian.fit(FEATURES, LABELS)
    return gaussian.compute_nearest_class_distances(FEATURES), gaussian.compute_background_distances(FEATURES)


def compute_whitened_distances():
    space = WhitenedSpace.fit(FEATURES, LABELS, [(24, 1)], 0.1, np.arange(len(FEATURES)))
    return astuple(space.compute_distances(FEATURES))


def compute_class_tables():
    gaussians = ClassGaussians.fit(FEATURES, LABELS, 16)
    return tuple(gaussians.compute_class_tables(gaussians.project(FEATURES), slice(1, 4)).values())


@pytest.mark.parametrize(
    "compute", [compute_shared_gaussian_distances, compute_whitened_distances, compute_class_tables]
)
def test_torch_matches_numpy(compute, monkeypatch):
    expected_arrays = compute()
    monkeypatch.setattr(kernels, "_should_use_cuda", lambda _: True)
    monkeypatch.setattr(kernels, "_DEVICE_BLOCK_ROWS", 400)
    for actual, expected in zip(compute(), expected_arrays, strict=True):
        tolerance = 2e-3 if expected.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-4, strict=True)
