"""Benchmarks of detection accuracy, diagnosis accuracy and confidence interval coverage."""
