"""Detectors that combine the penultimate activations with the linear classifier."""
