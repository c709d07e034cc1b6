"""Data generators, process helpers and browser helpers that the benchmarks and the tests share."""
