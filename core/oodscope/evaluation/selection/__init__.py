"""Estimates of detection quality for a study without OOD sets: held-out classes, and synthetic outliers."""
