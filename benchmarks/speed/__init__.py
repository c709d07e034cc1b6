"""Benchmarks of run time, latency and peak memory."""
