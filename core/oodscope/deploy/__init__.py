"""Guards: a network, a fitted detector and its calibration scores, which flag OOD images without a study."""

from oodscope.deploy.guard import Guard
from oodscope.deploy.storage import load_guard, save_guard, validate_guard_request

__all__ = ["Guard", "load_guard", "save_guard", "validate_guard_request"]
