"""Detectors based on the classifier's logits."""
