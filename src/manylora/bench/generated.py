"""Adapters of any rank that cost nothing to make: their factors are views of one random buffer."""

import hashlib
import random

import msgspec
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.spec.model import ModelSpec
from manylora.spec.sites import EMBEDDING, HEAD, model_sites

_STARTS = 2**22  # the places in the buffer where a factor may start
_SPREAD = 0.02  # the factors' standard deviation
_STRENGTH = 0.1  # the size of an adapter's term, for inputs of unit size


class AdapterMaker:
    def __init__(self, model: ModelSpec, dtype: str) -> None:
        modules = model_sites(model).modules
        self._shapes = {path: modules[path] for path in modules if path not in (EMBEDDING, HEAD)}
        noise = torch.randn(2 * _STARTS, generator=torch.Generator().manual_seed(0))
        self._noise = (noise * _SPREAD).to(getattr(torch, dtype))
        self._dtype = dtype

    def make(self, name: str, rank: int) -> Adapter:
        """An adapter on every projection. The same arguments give the same one, in any thread."""
        # All values follow from these, so they name the content as surely as its bytes would.
        recipe = ("generated", self._shapes, self._dtype, name, rank)
        digest = hashlib.sha256(msgspec.msgpack.encode(recipe)).hexdigest()
        stream = random.Random(digest)
        modules = {
            path: Lora(
                self._factor(stream.randrange(_STARTS), rank, inputs),
                self._factor(stream.randrange(_STARTS), rank, outputs),
                _STRENGTH / (_SPREAD**2 * (inputs * rank) ** 0.5),
            )
            for path, (outputs, inputs) in self._shapes.items()
        }
        return Adapter(digest, modules)

    def _factor(self, start: int, rank: int, width: int) -> Tensor:
        end, noise = start + rank * width, self._noise
        if end > len(noise):
            noise = noise.repeat(end // len(noise) + 1)
        return noise[start:end].view(rank, width)
