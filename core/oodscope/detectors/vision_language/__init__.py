"""Detectors for zero-shot models, based on the similarity of image and text embeddings."""
