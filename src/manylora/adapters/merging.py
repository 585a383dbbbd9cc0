"""Merges several adapters, the *members*, into a new one, with the arithmetic of LoRAX.

LoRAX combines the A matrices and the B matrices separately, so the result is not the weighted sum
of the updates. TIES keeps each factor's largest values, and averages those whose sign wins a
vote. DARE keeps a random share of the values.
"""

import hashlib
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.digest import seal
from manylora.spec.errors import AdapterError

Strategy = Literal["linear", "ties", "dare_linear", "dare_ties"]
Election = Literal["total", "frequency"]


class Method(msgspec.Struct, frozen=True):
    """How to merge, whichever the members are."""

    weights: tuple[float, ...]  # one for each member
    strategy: Strategy = "linear"
    density: float = 1.0  # the share of each factor that is kept; "linear" keeps all
    election: Election = "total"  # whether TIES votes on a sign by summed values or by count


class Recipe(msgspec.Struct, frozen=True):
    """All that a merge's weights depend on."""

    digests: tuple[str, ...]  # the content hash of each member
    method: Method

    @property
    def key(self) -> str:
        """Names the recipe, and seeds DARE so that a merge can be repeated."""
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()


@torch.no_grad()
def merge(recipe: Recipe, members: Sequence[Adapter]) -> Adapter:
    """Merge members that are all plain LoRA. The first gives the scale and the tokenizer."""
    method = recipe.method
    first = members[0]
    random = np.random.default_rng(int(recipe.key, 16))
    first_scales = {lora.scale for lora in first.modules.values()}
    modules = {}
    for path in sorted({path for member in members for path in member.modules}):
        present = [i for i, member in enumerate(members) if path in member.modules]
        loras = [members[i].modules[path] for i in present]
        weights = [method.weights[i] for i in present]
        _check_ranks(path, loras)
        if path in first.modules:
            scale = first.modules[path].scale
        elif len(first_scales) == 1:
            [scale] = first_scales
        else:
            raise AdapterError(f"the first has no {path}, and no single scale to give it.")
        a = _combine([lora.a for lora in loras], weights, method, random)
        b = _combine([lora.b for lora in loras], weights, method, random)
        modules[path] = Lora(a, b, scale, loras[0].ranks)
    dtype = next(first.tensors()).dtype
    return seal(Adapter("", modules, text=first.text), dtype)


def _check_ranks(path: str, loras: list[Lora]) -> None:
    ranks = {len(lora.a) for lora in loras}
    if len(ranks) > 1:
        raise AdapterError(f"their ranks in {path} must be equal, but are {sorted(ranks)}.")
    if len({lora.ranks for lora in loras}) > 1:
        raise AdapterError(f"they must change the same experts in {path}, at equal ranks.")


def _combine(
    factors: list[Tensor], weights: list[float], method: Method, random: np.random.Generator
) -> Tensor:
    """Combine one factor of one module, given as a matrix from each member."""
    shape = factors[0].shape
    values = _prune(torch.stack(factors).flatten(1).float(), method, random)  # [members, elements]
    weighted = values * torch.tensor(weights, dtype=torch.float32)[:, None]
    if method.strategy in ("linear", "dare_linear"):
        return _sum_in_order(weighted).view(shape)
    votes = _sum_in_order(values if method.election == "total" else values.sign())
    elected_sign = torch.where(votes < 0, -1, 1)
    agrees = values.sign() == elected_sign  # [members, elements]
    mean = _sum_in_order(weighted * agrees) / agrees.sum(0).clamp_min(1)
    return mean.view(shape)


def _prune(values: Tensor, method: Method, random: np.random.Generator) -> Tensor:
    """Set all but the method's `density` of each member's values to zero."""
    if method.strategy == "linear":
        return values
    if method.strategy == "ties":
        count = int(method.density * values.shape[1])
        largest = values.abs().topk(count, sorted=False).indices
        return torch.zeros_like(values).scatter(1, largest, values.gather(1, largest))
    # Unlike the DARE paper, LoRAX does not scale up the values that are left.
    keep_mask = random.random(values.shape, np.float32) < method.density
    return values * torch.from_numpy(keep_mask)


def _sum_in_order(rows: Tensor) -> Tensor:
    """Add the rows first to last, since a merge that is made again must have the same digest."""
    return sum(rows[1:], rows[0])
