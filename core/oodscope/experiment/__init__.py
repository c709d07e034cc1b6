"""An opened study: its sets, models, runs and pools, and the jobs that compute them."""

from oodscope.experiment.pool import Pool
from oodscope.experiment.providers.base import Model
from oodscope.experiment.run import Run
from oodscope.experiment.workspace import Workspace, resolve_cache_directory

__all__ = ["Model", "Pool", "Run", "Workspace", "resolve_cache_directory"]
