"""LoRAX's arithmetic for merging adapters. It combines the A's and the B's, and not the updates."""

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
    weights: tuple[float, ...]  # one for each member
    strategy: Strategy = "linear"
    density: float = 1.0  # the share of each factor that is kept, but for "linear"
    election: Election = "total"


class Recipe(msgspec.Struct, frozen=True):
    """All that a merge's weights depend on."""

    digests: tuple[str, ...]  # of its members
    method: Method

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()


@torch.no_grad()
def merge(recipe: Recipe, members: Sequence[Adapter]) -> Adapter:
    """The first member gives the scale and the tokenizer. All are plain LoRA."""
    method, first = recipe.method, members[0]
    random = np.random.default_rng(int(recipe.key, 16))
    scales = {lora.scale for lora in first.modules.values()}
    dtype = next(first.tensors()).dtype
    modules = {}
    for path in sorted({path for member in members for path in member.modules}):
        present = [i for i, member in enumerate(members) if path in member.modules]
        loras = [members[i].modules[path] for i in present]
        if len(ranks := {len(lora.a) for lora in loras}) > 1:
            raise AdapterError(f"their ranks in {path} must be equal, but are {sorted(ranks)}.")
        if len({lora.ranks for lora in loras}) > 1:
            raise AdapterError(f"they must change the same experts in {path}, at equal ranks.")
        if path not in first.modules and len(scales) > 1:
            raise AdapterError(f"the first has no {path}, and no single scale to give it.")
        weights = [method.weights[i] for i in present]
        a = _combine([lora.a for lora in loras], weights, method, random)
        b = _combine([lora.b for lora in loras], weights, method, random)
        scale = loras[0].scale if path in first.modules else min(scales)
        modules[path] = Lora(a, b, scale, loras[0].ranks)
    return seal(Adapter("", modules, text=first.text), dtype)


def _combine(
    factors: list[Tensor], weights: list[float], method: Method, random: np.random.Generator
) -> Tensor:
    values = torch.stack(factors).flatten(1).float()  # [members, elements]
    if method.strategy == "ties":
        largest = values.abs().topk(int(method.density * values.shape[1]), sorted=False).indices
        values = torch.zeros_like(values).scatter(1, largest, values.gather(1, largest))
    elif method.strategy != "linear":  # LoRAX does not scale what is left up again
        values = values * torch.from_numpy(random.random(values.shape, np.float32) < method.density)
    weighted = values * torch.tensor(weights, dtype=torch.float32)[:, None]
    if method.strategy in ("linear", "dare_linear"):
        return _total(weighted).view(factors[0].shape)
    votes = _total(values if method.election == "total" else values.sign())
    agree = values.sign() == torch.where(votes < 0, -1, 1)
    return (_total(weighted * agree) / agree.sum(0).clamp_min(1)).view(factors[0].shape)


def _total(rows: Tensor) -> Tensor:
    """In a fixed order: a merge that is made again must have the same digest."""
    return sum(rows[1:], rows[0])
