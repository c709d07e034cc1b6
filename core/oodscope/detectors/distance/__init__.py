"""Detectors based on distances and densities in feature space."""
