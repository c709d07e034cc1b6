"""A replacement for the UMAP worker process, whose imports and JIT compilation dominate the time of a small study."""

from oodscope.numerics import projection


class PcaWorker:
    """Return UMAP's initial layout, the first two principal components, without optimising it."""

    def submit(self, function, *arguments):
        """Ignore the warm-up call."""

    def call(self, function, initial_layout, *neighbor_graph):
        return initial_layout


def replace_umap_with_pca(monkeypatch):
    monkeypatch.setattr(projection, "_get_worker", PcaWorker)
