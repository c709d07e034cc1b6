from .api import Results, check, create_study, open_study
from .data.outputs import Outputs
from .deploy import Guard, load_guard
from .deploy.estimator import OODDetector
from .detectors import Detector, Need, NeighborDetector, Paper, built_in
from .detectors.arrays import score
from .detectors.checks import check_detector
from .detectors.reference import Reference
from .numerics.metrics import evaluate, p_values
from .runtime.errors import (
    ConfigError,
    DataError,
    InvalidInputError,
    OodscopeError,
    ResourceError,
    StorageError,
    UserCodeError,
)
from .runtime.progress import Cancelled, Progress

__all__ = [
    "Cancelled",
    "ConfigError",
    "DataError",
    "Detector",
    "Guard",
    "InvalidInputError",
    "Need",
    "NeighborDetector",
    "OODDetector",
    "OodscopeError",
    "Outputs",
    "Paper",
    "Progress",
    "Reference",
    "ResourceError",
    "Results",
    "StorageError",
    "UserCodeError",
    "built_in",
    "check",
    "check_detector",
    "create_study",
    "evaluate",
    "load_guard",
    "open_study",
    "p_values",
    "score",
]
