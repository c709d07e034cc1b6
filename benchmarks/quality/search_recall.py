"""Compare the recall that the approximate index reports with its true recall over all queries, on real features."""

from pathlib import Path

import numpy as np

from benchmarks.support.command_line import create_parser
from oodscope import open_study
from oodscope.numerics.neighbors import find_largest_products, index
from oodscope.runtime.lazy_array import Array

MAX_K = 100
# A neighbour counts as correct if its similarity is at most this far below the exact K-th largest.
SIMILARITY_TOLERANCE = 1e-6


def print_recall(title: str, queries: Array, references: Array, excluded_indices: Array | None = None) -> None:
    """Search `references` with the index and exactly, and print the recalls.

    `excluded_indices` has each query's own row in `references`, if the queries are among the references.
    """
    _, similarities, reported_recall = index.find_largest_products(
        queries, references, MAX_K, excluded_indices, lambda build_index: build_index()
    )
    _, exact_similarities = find_largest_products(queries, references, MAX_K, excluded_indices)
    true_recalls = []
    for k in (10, MAX_K):
        recall = np.mean(similarities[:, :k] >= exact_similarities[:, [k - 1]] - SIMILARITY_TOLERANCE)
        true_recalls.append(f"{recall:.4f} at K = {k}")
    print(f"{title}: reported {reported_recall}; true {' and '.join(true_recalls)}")


def main() -> None:
    """Print the recall of each test set against `train`, and of the first pool against itself."""
    parser = create_parser(__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("model", nargs="?")
    options = parser.parse_args()
    pool = open_study(options.study).pool(model=options.model)
    for image_set in (pool.id_set, pool.target_set):
        print_recall(image_set.name, pool.run.get_outputs(image_set).unit, pool.run.reference.train.unit)
    print_recall("pool", pool.outputs.unit, pool.outputs.unit, np.arange(len(pool)))


if __name__ == "__main__":
    main()
