"""The default detectors, which sum standardized distances from several layers."""
