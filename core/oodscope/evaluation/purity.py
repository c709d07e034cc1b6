"""Neighbour purity: the fraction of OOD images among an image's nearest pool neighbours, excluding itself."""

import numpy as np
import pandas as pd

from oodscope.detectors.base import DEFAULT_K
from oodscope.detectors.distance.running_sums import compute_running_means
from oodscope.experiment import Pool, Workspace
from oodscope.numerics.validation import check_integer
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array


def compute_ood_neighbor_fractions(neighbor_indices: Array, is_ood: Array, k: int) -> Array:
    """Return the OOD fraction of the first `k` columns of `neighbor_indices` (n_images, max_k), shape (n_images,)."""
    return is_ood[neighbor_indices[:, :k]].mean(axis=1)


def purity_by_image(pool: Pool, k: int = DEFAULT_K) -> pd.DataFrame:
    """Compute the neighbour purity of each image.

    Args:
        pool: The pool of an OOD set.
        k: The number of pool neighbours. Default: 10.

    Returns:
        One row per image, in pool order, with the columns of `pool.images`, `is_ood`, `ood_share` (the fraction of its
        neighbours that are OOD) and `impurity` (the fraction whose `is_ood` differs from the image's).

    Raises:
        InvalidInputError: If `pool` holds an audit set, or if `k` is out of range.
    """
    pool.check_ood_labels()
    # As for detectors, the default K is clipped to the size of the pool.
    check_integer(k, "k", 1, max(len(pool) - 1, DEFAULT_K))
    neighbor_indices = pool.reference.find_pool_neighbors(pool.outputs, k)
    ood_fractions = compute_ood_neighbor_fractions(neighbor_indices, pool.is_target, k)
    impurities = np.where(pool.is_target, 1 - ood_fractions, ood_fractions)
    return pool.images.assign(is_ood=pool.is_target, ood_share=ood_fractions, impurity=impurities)


def compute_purity_by_k(pool: Pool) -> pd.DataFrame:
    """Return the percentage of OOD neighbours of ID images (`id_ood`) and of OOD images (`ood_ood`) at each `k`."""
    pool.check_ood_labels()

    def compute_percentages() -> Array:
        is_ood_neighbor = pool.is_target[pool.find_neighbors()]
        # The OOD fraction at each neighbour rank, for ID images and for OOD images. Shape (2, max_k).
        fractions_by_rank = np.array([rows.mean(axis=0) for rows in pool.split(is_ood_neighbor)])
        k_values = np.arange(1, fractions_by_rank.shape[1] + 1)
        return 100 * compute_running_means(fractions_by_rank, k_values).T

    percentages = pool.cache.get_or_compute_array("purity", compute_percentages, pool.cache.neighbors_key)
    frame = pd.DataFrame(percentages, columns=["id_ood", "ood_ood"])
    return frame.assign(ood=pool.name, k=frame.index + 1)[["ood", "k", "id_ood", "ood_ood"]]


def compute_purity_by_set(workspace: Workspace, model: str | None = None, seed: int | None = None) -> pd.DataFrame:
    """Return the rows of `compute_purity_by_k` for every OOD set, under `model` and `seed` (default: the first)."""
    ood_names = workspace.list_pool_names("ood")
    if not ood_names:
        raise InvalidInputError("Purity needs a set that is known to be OOD. Add one under [data.ood].")
    frames = [compute_purity_by_k(workspace.prepare_pool(name, model, seed)) for name in ood_names]
    return pd.concat(frames, ignore_index=True)
