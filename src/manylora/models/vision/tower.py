"""What the towers share.

Patches are always in the order of their tokens: the `merge` by `merge` of one are neighbours.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from manylora.layers.blocks import all_reduced
from manylora.layers.builder import Builder
from manylora.ops.batch import Batch
from manylora.ops.types import Activation
from manylora.spec.messages import Image
from manylora.spec.vision import Vision

Layer = Callable[[Tensor], Tensor]
Project = Callable[[str, Tensor], Tensor]  # by a site's role, with the request's adapters

# Not cuDNN, which makes a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower:
    def __init__(self, build: Builder, vision: Vision) -> None:
        self.vision, self.ops = vision, build.ops
        self._group = build.group
        self._linears = {
            role: build.linear(site) for role, site in self.ops.config.sites.tower.items()
        }
        self._mean, self._deviation = (
            torch.tensor(each, device=self.ops.config.device)
            for each in (vision.mean, vision.deviation)
        )

    def __call__(self, image: Image, batch_of: Callable[[int], Batch]) -> Tensor:
        """[image.tokens, the text model's hidden size], the same on every rank."""

        def project(role: str, x: Tensor) -> Tensor:
            pending = self._linears[role](Activation(x), batch_of(len(x)))
            summed = role.endswith((".o", ".down"))
            return all_reduced(self.ops, self._group if summed else None, pending)

        rows, columns = (size // self.vision.patch for size in image.shape[1:])
        return self.forward(self._patches(image), rows, columns, project)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        raise NotImplementedError

    def in_order(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] to [patches, ...]."""
        blocks = grid.unflatten(1, (-1, self.vision.merge)).unflatten(0, (-1, self.vision.merge))
        return blocks.transpose(1, 2).flatten(0, 3)

    def places(self, rows: int, columns: int) -> Tensor:
        """[patches, row or column]"""
        axes = (torch.arange(size, device=self.ops.config.device) for size in (rows, columns))
        return self.in_order(torch.stack(torch.meshgrid(*axes, indexing="ij"), 2))

    def rotary(self, places: Tensor) -> Layer:
        """A patch's row turns half of a head's pairs, and its column the others."""
        half = self.vision.head_dim // 2
        frequencies = self.vision.theta ** -(torch.arange(0, half, 2, device=places.device) / half)
        angles = (places[..., None] * frequencies).flatten(1)[:, None]
        cos, sin = angles.cos(), angles.sin()

        def turn(x: Tensor) -> Tensor:
            a, b = x.chunk(2, 2)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], 2).to(x.dtype)

        return turn

    def attend(
        self, qkv: Tensor, turn: Layer | None = None, windows: Sequence[Tensor] = ()
    ) -> Tensor:
        """Over all patches, or within windows: each entry is [windows of one size, patches]."""
        q, k, v = qkv.unflatten(1, (3, -1, self.vision.head_dim)).unbind(1)
        if turn:
            q, k = turn(q), turn(k)
        if not windows:
            return _attention(q[None], k[None], v[None])[0].flatten(1)
        out = torch.empty_like(v)
        for patches in windows:
            out[patches] = _attention(q[patches], k[patches], v[patches])
        return out.flatten(1)

    def _patches(self, image: Image) -> Tensor:
        """[patches, channels * frames * patch * patch]. A picture stands for equal frames."""
        patch = self.vision.patch
        pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).to(
            self.ops.config.device
        )
        x = ((pixels.view(*image.shape, 3) - self._mean) / self._deviation).to(
            self.ops.config.dtype
        )
        x = x.expand(self.vision.frames, -1, -1, -1).unfold(1, patch, patch).unfold(2, patch, patch)
        return self.in_order(x.permute(1, 2, 3, 0, 4, 5)).flatten(1)


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def rms_norm(build: Builder, path: str, size: int, eps: float) -> Layer:
    weight = build.tensor(f"{path}.weight", (size,))
    return partial(F.rms_norm, normalized_shape=[size], weight=weight, eps=eps)


def layer_norm(build: Builder, path: str, size: int, eps: float) -> Layer:
    weight, bias = (build.tensor(f"{path}.{kind}", (size,)) for kind in ("weight", "bias"))
    return partial(F.layer_norm, normalized_shape=[size], weight=weight, bias=bias, eps=eps)


def convolution(build: Builder, path: str, shape: tuple[int, ...], bias: bool = True) -> Layer:
    """Its stride is its kernel's size, so it is a product with flattened patches."""
    shift = build.tensor(f"{path}.bias", shape[:1]) if bias else None
    return partial(F.linear, weight=build.tensor(f"{path}.weight", shape).flatten(1), bias=shift)


def _attention(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
