"""The server that `explorer_latency` times: `oodscope` with its command line, but without the slow precomputations.

The first two features replace the UMAP projection, and random images replace the nearest neighbours. A real study
computes both once, so they affect no latency. The other pages' analyses are skipped.
"""

from functools import cache
from unittest import mock

import numpy as np

from oodscope.api import Array, Pool, precompute
from oodscope.cli.main import main
from oodscope.detectors.base import DEFAULT_K
from oodscope.experiment.plan import Job
from oodscope.numerics import projection


@cache
def draw_random_neighbors(pool: Pool) -> Array:
    """Return `DEFAULT_K` random pool indices for each image of `pool`."""
    return np.random.default_rng(0).integers(len(pool), size=(len(pool), DEFAULT_K), dtype=np.int32)


def take_first_features(unit_features: Array, _get_neighbor_indices: object) -> Array:
    """Return the first two columns of `unit_features`."""
    return np.array(unit_features[:, :2], np.float32)


def build_finished_job(*_arguments: object) -> Job:
    """Return a job that needs no work."""
    return Job("Skipped", run=lambda: None, is_done=lambda: True)


if __name__ == "__main__":
    with (
        mock.patch.object(Pool, "find_neighbors", draw_random_neighbors),
        mock.patch.object(projection, "compute_umap_projection", take_first_features),
        mock.patch.object(projection, "warm_up_umap"),
        mock.patch.object(precompute, "_build_pages_job", build_finished_job),
    ):
        main()
