"""Detectors whose scores come from another library or from a file."""
