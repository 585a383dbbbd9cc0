"""Random adapters for benchmarks, on every projection of a model's layers.

Their factors, LoRA's A and B matrices, are views of one buffer of noise, so thousands of adapters
cost almost nothing to make.
"""

import hashlib
import random

import msgspec
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.frontend.library.trainer_weights import Weights
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import ROUTED, ROUTER
from manylora.spec.model.sites import model_sites

_STARTS = 2**22  # the number of offsets in the noise at which a factor may start
_VERSION_SHIFT = 16  # values between the starts of two trained versions; it keeps tensors aligned
_NOISE_STD = 0.02
_STRENGTH = 0.1  # the size of what an adapter adds to an output, for inputs of unit size


class AdapterMaker:
    """Makes adapters as the engine takes them, so that loading them reads and hashes nothing."""

    def __init__(self, model: ModelSpec, dtype: str) -> None:
        self._shapes = _projections(model)
        self._dtype = dtype
        self._expert_count = model.experts.count if model.experts else 0
        noise = torch.randn(2 * _STARTS, generator=torch.Generator().manual_seed(0))
        self._noise = (noise * _NOISE_STD).to(getattr(torch, dtype))

    def make(
        self, name: str, rank: int, dora: bool = False, routed_experts: bool = True
    ) -> Adapter:
        """Make one adapter. The same arguments give the same one, in any thread."""
        shapes = self._shapes
        if not routed_experts:
            shapes = {path: shape for path, shape in shapes.items() if ROUTED not in path}
        # Every value follows from the recipe, so its hash can stand for the hash of the content.
        recipe = ("generated", shapes, self._dtype, name, rank, dora)
        digest = hashlib.sha256(msgspec.msgpack.encode(recipe)).hexdigest()
        rng = random.Random(digest)

        modules: dict[str, Lora] = {}
        for path, (outputs, inputs) in shapes.items():
            # One path stands for a projection of all routed experts, whose factors are stacked.
            expert_ranks = (rank,) * self._expert_count if ROUTED in path else ()
            rows = sum(expert_ranks) if expert_ranks else rank
            a = self._noise_matrix(rng, rows, inputs)
            b = self._noise_matrix(rng, rows, outputs)
            gate = modules.get(path.replace("up_proj", "gate_proj"))
            if expert_ranks and gate:
                # In PEFT, the gate and up projections of stacked experts share their A.
                a = gate.a
            scale = _STRENGTH / (_NOISE_STD**2 * (inputs * rank) ** 0.5)
            modules[path] = Lora(a, b, scale, expert_ranks)

        gains: dict[str, Tensor] = {}  # DoRA's factor on each output
        for path, (outputs, _) in shapes.items():
            supports_dora = ROUTED not in path and not path.endswith(".kv_b_proj")
            if dora and supports_dora:
                gains[path] = 1 + self._noise_matrix(rng, 1, outputs)[0].float()  # [outputs]
        return Adapter(digest, modules, gains)

    def _noise_matrix(self, rng: random.Random, rows: int, columns: int) -> Tensor:
        """A view of the noise at a random offset, or a copy if the noise is too short."""
        start = rng.randrange(_STARTS)
        end = start + rows * columns
        noise = self._noise
        if end > len(noise):
            noise = noise.repeat(end // len(noise) + 1)
        return noise[start:end].view(rows, columns)


def trained_versions(model: ModelSpec, rank: int, count: int) -> list[Weights]:
    """Make `count` versions of one adapter as a trainer holds them: float32, under PEFT's names.

    They are for the benchmark that replaces an adapter while requests stream from it. Every tensor
    differs from one version to the next.
    """
    shapes = {}
    for path, (outputs, inputs) in _projections(model).items():
        modules = [path]
        if model.experts and ROUTED in path:
            modules = [path.replace(ROUTED, f"{ROUTED}{i}.") for i in range(model.experts.count)]
        for module in modules:
            shapes[f"base_model.model.{module}.lora_A.weight"] = rank, inputs
            shapes[f"base_model.model.{module}.lora_B.weight"] = outputs, rank
    sizes = [rows * columns for rows, columns in shapes.values()]
    noise = torch.randn(sum(sizes) + count * _VERSION_SHIFT).mul_(_NOISE_STD)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}

    def version(start: int) -> Weights:
        parts = noise[start : start + sum(sizes)].split(sizes)
        tensors = {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
        return Weights(config, tensors)

    return [version(i * _VERSION_SHIFT) for i in range(count)]


def _projections(model: ModelSpec) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each projection in the text model's layers, except routers."""
    # A site is one matrix product of a layer, and its slices are the modules that it fuses.
    return {
        part.module: part.shape
        for roles in model_sites(model).layers
        for site in roles.values()
        for part in site.slices
        if not part.module.endswith(ROUTER)
    }
