"""Compare out-of-distribution (OOD) image detectors, and audit the images that they flag."""

import os

import lazy_loader

from oodscope.runtime.logs import configure_logging

# torch reads this on import. By default its idle OpenMP threads spin, which makes training several times slower when
# another process occupies a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
configure_logging()

# The names in `__init__.pyi` are imported on first use, so that `oodscope --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
