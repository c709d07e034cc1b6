"""Numerical routines on plain arrays: neighbour search, Gaussians, metrics, image registration and UMAP."""
