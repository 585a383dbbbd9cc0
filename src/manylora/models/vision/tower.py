"""The base of the vision towers, which run in plain torch on one image at a time.

Patches are always in *token order*: the `merge` by `merge` patches of one token are neighbours, and
tokens go row by row.

A *role* is a linear layer's short name, such as "0.qkv". Those of row-parallel layers must end in
".o" or ".down", since that is how the tower knows which outputs to all-reduce.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from manylora.layers.builder import LayerBuilder
from manylora.ops.batch import Batch
from manylora.ops.types import Activation
from manylora.spec.messages import Image

Function = Callable[[Tensor], Tensor]
#: Runs the linear layer with this role on [rows, inputs], with the request's adapters.
Project = Callable[[str, Tensor], Tensor]

# cuDNN is left out, because it makes a plan for each new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower(ABC):
    """A family's subclass reads its norms and convolutions, and implements `forward`."""

    def __init__(self, build: LayerBuilder) -> None:
        assert build.model.vision
        self.vision = build.model.vision
        self.weights = build.weights
        self._ops = build.ops
        self._outputs = build.outputs
        self._device = build.ops.config.device
        sites = build.ops.config.sites.tower
        self._linears = {role: build.linear(site) for role, site in sites.items()}
        self._mean = torch.tensor(self.vision.mean, device=self._device)
        self._deviation = torch.tensor(self.vision.deviation, device=self._device)

    def __call__(self, image: Image, batch_of: Callable[[int], Batch]) -> Tensor:
        """Return [image.tokens, vision.feature_width], the same on every rank.

        `batch_of(rows)` gives a batch in which so many rows have the request's adapters.
        """

        def project(role: str, x: Tensor) -> Tensor:
            output = self._linears[role](Activation(x), batch_of(len(x)))
            is_row_parallel = role.endswith((".o", ".down"))
            if is_row_parallel:
                return self._outputs.all_reduced(output)
            return self._ops.lora.resolve(output)

        _, height, width = image.shape
        patch = self.vision.patch
        return self.forward(self._patches(image), height // patch, width // patch, project)

    @abstractmethod
    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        """From a grid of patches, [rows * columns, pixels of a patch], to its tokens' features."""

    # Layers that adapters cannot change

    def rms_norm(self, path: str, size: int | None = None) -> Function:
        """By default over the tower's hidden size."""
        size = size or self.vision.hidden
        weight = self.weights.tensor(f"{path}.weight", (size,))
        return partial(F.rms_norm, normalized_shape=[size], weight=weight, eps=self.vision.norm_eps)

    def layer_norm(self, path: str, size: int | None = None, eps: float | None = None) -> Function:
        """By default with the tower's hidden size and epsilon."""
        shape = (size or self.vision.hidden,)
        return partial(
            F.layer_norm,
            normalized_shape=shape,
            weight=self.weights.tensor(f"{path}.weight", shape),
            bias=self.weights.tensor(f"{path}.bias", shape),
            eps=eps or self.vision.norm_eps,
        )

    def convolution(self, path: str, shape: tuple[int, ...], bias: bool = True) -> Function:
        """One whose stride is its kernel's size, so it is a GEMM on flattened patches."""
        return partial(
            F.linear,
            weight=self.weights.tensor(f"{path}.weight", shape).flatten(1),
            bias=self.weights.tensor(f"{path}.bias", shape[:1]) if bias else None,
        )

    # Patches and their positions

    def in_token_order(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] to [patches, ...]."""
        merge = self.vision.merge
        # [token row, row in the token, token column, column in the token, ...]
        by_token = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return by_token.transpose(1, 2).flatten(0, 3)

    def merge_patches(self, x: Tensor) -> Tensor:
        """[patches, hidden] to [tokens, merge * merge * hidden]."""
        return x.view(len(x) // self.vision.merge**2, -1)

    def pool_patches(self, x: Tensor) -> Tensor:
        """The mean of each token's patches: [patches, hidden] to [tokens, hidden]."""
        return x.unflatten(0, (-1, self.vision.merge**2)).mean(1)

    def coordinates(self, rows: int, columns: int) -> Tensor:
        """Each patch's row and column: [patches, 2]."""
        down = torch.arange(rows, device=self._device)
        across = torch.arange(columns, device=self._device)
        return self.in_token_order(torch.stack(torch.meshgrid(down, across, indexing="ij"), 2))

    def rotary(self, coordinates: Tensor, theta: float) -> Function:
        """2-D RoPE: a patch's row turns half of a head's pairs, its column the rest."""
        half = self.vision.head_dim // 2
        frequencies = theta ** -(torch.arange(0, half, 2, device=self._device) / half)
        angles = (coordinates[..., None] * frequencies).flatten(1)[:, None]  # [patches, 1, pairs]
        cos = angles.cos()
        sin = angles.sin()

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, 2)  # [patches, heads, pairs]
            rotated = [first * cos - second * sin, second * cos + first * sin]
            return torch.cat(rotated, 2).to(x.dtype)

        return rotate

    def attend(
        self, qkv: Tensor, rotate: Function | None = None, windows: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Attention without a causal mask: [patches, 3 * width] to [patches, width].

        It spans all patches, or stays within `windows`. Each of those is the patches' indices for
        all windows of one size: [windows, patches].
        """
        q, k, v = qkv.unflatten(1, (3, -1, self.vision.head_dim)).unbind(1)  # [patches, heads, dim]
        if rotate is not None:
            q = rotate(q)
            k = rotate(k)
        if windows is None:
            return attention(q[None], k[None], v[None])[0].flatten(1)
        context = torch.empty_like(v)
        for patches in windows:
            context[patches] = attention(q[patches], k[patches], v[patches])
        return context.flatten(1)

    def _patches(self, image: Image) -> Tensor:
        """Normalize an image and cut it up: [patches, channels * frames * patch * patch]."""
        patch = self.vision.patch
        pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).to(self._device)
        x = (pixels.view(*image.shape, 3) - self._mean) / self._deviation
        x = x.to(self._ops.config.dtype)
        x = x.expand(self.vision.frames, -1, -1, -1)  # a still picture stands for equal frames
        x = x.unfold(1, patch, patch).unfold(2, patch, patch)  # [frames, rows, columns, 3, y, x]
        return self.in_token_order(x.permute(1, 2, 3, 0, 4, 5)).flatten(1)


def swiglu(gate_up: Tensor) -> Tensor:
    """The activation for towers that fuse gate and up: [rows, 2 * width] to [rows, width]."""
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """All are [batch, patches, heads, dim]. `scale` defaults to `dim ** -0.5`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(_SDPA_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
