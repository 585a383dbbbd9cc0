"""Adapters of any rank that cost nothing to make: their factors are views of one random buffer."""

import hashlib
import random

import msgspec
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.frontend.trainer_weights import Weights
from manylora.spec.model import ModelSpec
from manylora.spec.names import ROUTED, ROUTER
from manylora.spec.sites import model_sites

_STARTS = 2**22  # the places in the buffer where a factor may start
_SHIFT = 16  # values, from one trained version to the next: their tensors stay aligned
_SPREAD = 0.02  # the factors' standard deviation
_STRENGTH = 0.1  # the size of an adapter's term, for inputs of unit size


class AdapterMaker:
    def __init__(self, model: ModelSpec, dtype: str) -> None:
        self._shapes = _projections(model)
        noise = torch.randn(2 * _STARTS, generator=torch.Generator().manual_seed(0))
        self._noise = (noise * _SPREAD).to(getattr(torch, dtype))
        self._dtype, self._experts = dtype, model.experts.count if model.experts else 0

    def make(self, name: str, rank: int, dora: bool = False) -> Adapter:
        """An adapter on every projection. The same arguments give the same one, in any thread."""
        # All values follow from these, so they name the content as surely as its bytes would.
        recipe = ("generated", self._shapes, self._dtype, name, rank, dora)
        digest = hashlib.sha256(msgspec.msgpack.encode(recipe)).hexdigest()
        stream = random.Random(digest)
        modules: dict[str, Lora] = {}
        for path, (outputs, inputs) in self._shapes.items():
            ranks = (rank,) * self._experts if ROUTED in path else ()
            rows = sum(ranks) or rank
            a, b = (self._factor(stream.randrange(_STARTS), rows, n) for n in (inputs, outputs))
            if ranks and path.endswith(".up_proj"):  # as PEFT has it for stacked experts
                a = modules[path.replace("up_proj", "gate_proj")].a
            modules[path] = Lora(a, b, _STRENGTH / (_SPREAD**2 * (inputs * rank) ** 0.5), ranks)
        gains = {
            path: 1 + self._factor(stream.randrange(_STARTS), 1, outputs)[0].float()
            for path, (outputs, _) in self._shapes.items()
            if dora and ROUTED not in path and not path.endswith(".kv_b_proj")
        }
        return Adapter(digest, modules, gains)

    def _factor(self, start: int, rank: int, width: int) -> Tensor:
        end, noise = start + rank * width, self._noise
        if end > len(noise):
            noise = noise.repeat(end // len(noise) + 1)
        return noise[start:end].view(rank, width)


def trained_versions(model: ModelSpec, rank: int, count: int) -> list[Weights]:
    """One adapter on every projection as PEFT holds it, in float32, with other values each time."""
    shapes = {}
    for path, (outputs, inputs) in _projections(model).items():
        each = range(model.experts.count) if model.experts and ROUTED in path else ()
        for module in [path.replace(ROUTED, f"{ROUTED}{index}.") for index in each] or [path]:
            shapes[f"base_model.model.{module}.lora_A.weight"] = rank, inputs
            shapes[f"base_model.model.{module}.lora_B.weight"] = outputs, rank
    sizes = [rows * columns for rows, columns in shapes.values()]
    noise = torch.randn(sum(sizes) + count * _SHIFT).mul_(_SPREAD)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}

    def version(start: int) -> Weights:
        parts = zip(shapes, noise[start : start + sum(sizes)].split(sizes), strict=True)
        return Weights(config, {key: part.view(shapes[key]) for key, part in parts})

    return [version(i * _SHIFT) for i in range(count)]


def _projections(model: ModelSpec) -> dict[str, tuple[int, int]]:
    """Those of the text model's layers, without routers."""
    modules = model_sites(model).modules.items()
    return {p: x for p, x in modules if p.startswith("model.layers.") and not p.endswith(ROUTER)}
