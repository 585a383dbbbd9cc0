"""Experts, and adapters on latent attention, in plain torch."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manylora.ops.types import Batch, Ints, Routes
from manylora.spec.model import Experts
from manylora.spec.shards import Run, Site

#: From an adapter's address, a site and a slice's number to A, scaled, and B transposed.
Factors = Callable[[int, Site, int], tuple[Tensor, Tensor] | None]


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


def sort(routes: Routes, site: Site) -> list[tuple[int, Tensor]]:
    """Those of this rank's experts that have pairs, counted from its first, with these."""
    mine = site.experts or Run.whole(routes.of)
    chosen, order = routes.experts.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    found = zip(experts, order.split(counts), strict=True)
    return [(e - mine.start, pairs) for e, pairs in found if mine.start <= e < mine.stop]


def grouped(
    x: Tensor,
    multiply: Callable[[Tensor, int], Tensor],
    factors: Factors,
    routes: Routes,
    site: Site,
    batch: Batch,
) -> Tensor:
    out, per_token = x.new_zeros(routes.experts.numel(), site.bounds[-1]), routes.experts.shape[1]
    members = batch.everyone.cpu().numpy()
    for expert, pairs in routes.lists:
        y = multiply(mine := x[pairs * len(x) // len(out)], expert)
        users = _users(members[(pairs // per_token).cpu().numpy()]) if batch.shape.adapted else ()
        for adapter, rows, weights in users:
            for part, (left, right) in enumerate(pairwise(site.bounds)):
                if found := factors(adapter, site, expert * len(site.slices) + part):
                    a, b = (side.to(y.dtype) for side in found)
                    y[rows, left:right] += (mine[rows] @ a.T * weights.to(y)) @ b
        out[pairs] = y
    return out


def add_head_terms(
    x: Tensor, out: Tensor, factors: Factors, site: Site, start: int, back: bool, batch: Batch
) -> None:
    width = (x if back else out).shape[2]
    for adapter, rows, weights in _users(batch.members.cpu().numpy()):
        if found := factors(adapter, site, 0):
            a, b = (side.to(x.dtype) for side in found)
            b = b.unflatten(1, (x.shape[1], -1))[..., start : start + width]
            rule, sides = ("thd,rhd,rk->thk", (b, a)) if back else ("thk,rk,rhd->thd", (a, b))
            out[rows] += torch.einsum(rule, x[rows], *sides) * weights.to(out)[..., None]


def _users(members: Ints) -> Iterator[tuple[int, list[int], Tensor]]:
    """Each adapter in `Batch.members`, with its rows and its weight in each: [rows, 1]."""
    for adapter in np.unique(members[..., 0]).tolist():
        if adapter >= 0:
            found = members[..., 0] == adapter
            weights = torch.from_numpy(members[..., 1][found].view(np.float32))
            yield adapter, found.nonzero()[0].tolist(), weights[:, None]
