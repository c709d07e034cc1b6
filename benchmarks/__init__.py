"""Benchmarks of oodscope. Run one from the repository root with `python -m benchmarks.PACKAGE.NAME`."""
