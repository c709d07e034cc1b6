"""Model settings (`spec` and `strategies`, which do not import torch), backbones, training and inference."""
