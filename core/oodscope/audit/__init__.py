"""Auditing of unlabelled image sets: conformal flags, their explanations, and a diagnosis of each audit set."""
