"""Evaluation of detectors against known OOD sets: metrics, error analyses, significance tests and reports."""
