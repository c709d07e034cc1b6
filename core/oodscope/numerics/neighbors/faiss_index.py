"""Calls to faiss. They run in a `WorkerProcess`, which keeps the index in a global variable between calls."""

from typing import Any

import numpy as np

from oodscope.runtime.lazy_array import Array

_index: Any = None


def create_index(training_vectors: Array, list_count: int) -> None:
    """Train an empty IVF-PQ index with `list_count` inverted lists and one 4-bit code for every two features."""
    import faiss

    global _index
    feature_count = training_vectors.shape[1]
    _index = faiss.index_factory(feature_count, f"IVF{list_count},PQ{feature_count // 2}x4fs")
    _index.cp.min_points_per_centroid = 1  # otherwise faiss prints a warning to stderr
    _index.train(training_vectors)


def add_vectors(references: Array) -> None:
    """Append `references`, shape (n_references, n_features), to the index."""
    _index.add(references)


def serialize_index() -> Array:
    """Return the index as an array of bytes."""
    import faiss

    return faiss.serialize_index(_index)


def load_index(serialized_index: Array) -> None:
    """Replace the index with `serialized_index`, a result of `serialize_index`."""
    import faiss

    global _index
    _index = faiss.deserialize_index(serialized_index)


def search_candidates(queries: Array, probe_count: int, candidate_count: int) -> Array:
    """Return the indices of the approximately nearest references, shape (n_queries, `candidate_count`).

    A row is padded with −1 if the `probe_count` nearest inverted lists contain too few references.
    """
    _index.nprobe = probe_count
    _, indices = _index.search(queries, candidate_count)
    return indices.astype(np.int32)
