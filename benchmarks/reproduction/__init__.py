"""Reproduction of published results, and the generator of docs/results.md."""
