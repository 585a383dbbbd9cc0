"""Routing, in plain torch."""

import torch
from torch import Tensor

from manylora.spec.model import Experts


def route(logits: Tensor, bias: Tensor | None, how: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights: [rows, per_token]."""
    scores = logits.float().sigmoid() if how.sigmoid else logits.float().softmax(1)
    merits = scores if bias is None else scores + bias
    if how.groups > 1:
        grouped = merits.unflatten(1, (how.groups, -1))
        kept = grouped.topk(how.group_best).values.sum(2).topk(how.kept_groups).indices
        shut = grouped.new_full(grouped.shape[:2], -torch.inf).scatter_(1, kept, 0)
        merits = (grouped + shut[..., None]).flatten(1)
    experts = merits.topk(how.per_token).indices
    weights = scores.gather(1, experts)
    if how.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return experts.int(), weights * how.scale
