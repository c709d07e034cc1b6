"""Papers that several detectors come from."""

from oodscope.detectors.base import Paper

BACK_TO_BASICS_PAPER = Paper(
    "Back to the Basics: Revisiting Out-of-Distribution Detection Baselines",
    "Kuan and Mueller",
    2022,
    "ICML Workshop on Principles of Distribution Shift",
)
TYPICALITY_PAPER = Paper(
    "Typicality-based point OOD detection with contrastive learning",
    "Keshtmand, Santos-Rodriguez and Lawry",
    2024,
    "NLDL",
)
SCALING_OOD_PAPER = Paper(
    "Scaling Out-of-Distribution Detection for Real-World Settings",
    "Hendrycks et al.",
    2022,
    "ICML",
    "https://arxiv.org/abs/1911.11132",
)
