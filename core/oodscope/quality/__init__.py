"""Data quality checks: outliers, duplicates and label errors within a set, and leakage between sets."""
