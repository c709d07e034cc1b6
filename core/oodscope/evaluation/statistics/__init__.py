"""Confidence intervals and paired significance tests for detectors' metrics."""
