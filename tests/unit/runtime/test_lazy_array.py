"""A LazyArray is indexed like the array that it represents."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from oodscope.runtime.lazy_array import concatenate_lazily


@given(st.lists(st.integers(-40, 39), max_size=9), st.slices(40))
def test_lazy_array_indexing_equals_numpy_indexing(row_indices, row_slice):
    first, second = np.random.default_rng(0).normal(size=(2, 30, 3))
    lazy_array = concatenate_lazily([(first, slice(None)), (second, np.arange(10) * 2)])
    expected = np.vstack([first, second[:20:2]])
    for index in (np.array(row_indices, int), row_slice, 7, np.s_[:, 1], expected[:, 0] > 0):
        assert_array_equal(lazy_array[index], expected[index])
    assert_array_equal(2 * lazy_array.T @ lazy_array, 2 * expected.T @ expected)
