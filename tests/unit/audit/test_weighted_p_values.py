"""Weighted conformal p-values for the classes that `refit` added."""

import numpy as np
import pytest

from oodscope.audit.added_classes import AddedClassMix, estimate_class_fraction


def test_weighted_p_values_match_a_worked_example():
    # The added class is a quarter of `id` and three quarters of the audit set.
    mix = AddedClassMix(np.array(["metal"]), np.array([False, True, False, False]), audit_fraction=0.75)
    assert 4 * mix.weights == pytest.approx([1 / 3, 3, 1 / 3, 1 / 3])
    p_values = mix.compute_p_values(np.array([0.0, 3.0, 5.0, 9.0]), np.array([1.0, 5.0, 3.0, 2.0]), calibration_count=4)
    assert p_values == pytest.approx([1, (1 + 3 + 1 / 3) / 5, (1 + 3) / 5, 1 / 5])


@pytest.mark.parametrize(("audit_fraction", "expected_count"), [(0.1, 100), (1.0, 10)])
def test_effective_count_is_the_number_of_equally_weighted_images(audit_fraction, expected_count):
    mix = AddedClassMix(np.array(["metal"]), np.arange(100) < 10, audit_fraction)
    assert mix.effective_count == expected_count


def test_class_fraction_includes_misclassified_members():
    rng = np.random.default_rng(0)
    recall = 0.5
    is_member = rng.random(10_000) < 0.8
    audit_predictions = is_member & (rng.random(10_000) < recall)
    assert estimate_class_fraction(audit_predictions, rng.random(10_000) < recall) == pytest.approx(0.8, abs=0.03)
