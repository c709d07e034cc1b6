"""The supervised contrastive (SupCon) loss."""

import torch
from torch import Tensor


def compute_supcon_loss(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return the SupCon loss of L2-normalized `features`, shape (N, D), averaged over anchors that have a positive."""
    is_self = torch.eye(len(features), dtype=torch.bool, device=features.device)
    similarities = features @ features.T / temperature
    is_positive = (labels[:, None] == labels) & ~is_self
    positive_counts = is_positive.sum(dim=1)
    mean_positive_similarities = (similarities * is_positive).sum(dim=1) / positive_counts.clamp(min=1)
    losses = similarities.masked_fill(is_self, -torch.inf).logsumexp(dim=1) - mean_positive_similarities
    has_positive = positive_counts > 0
    return (losses * has_positive).sum() / has_positive.sum().clamp(min=1)
