"""The layers. None of them knows about adapters, ranks or graphs beyond its site."""

from dataclasses import dataclass

from torch import Tensor

from manylora.layers.weights import Weight
from manylora.ops.plain import Ops
from manylora.ops.types import Batch, Pending, Rotation
from manylora.spec.sites import Site


@dataclass(frozen=True)
class Linear:
    ops: Ops
    site: Site
    weight: Weight
    bias: Tensor | None = None

    def __call__(self, x: Tensor, batch: Batch) -> Pending:
        return self.ops.project(x, self.weight, self.site, self.bias, batch)


class Embedding(Linear):
    def __call__(self, x: Tensor, batch: Batch) -> Pending:
        """Other ranks' tokens become the last of this rank's padding, which gives zeros."""
        if (mine := self.site.inputs).stop - mine.start < len(mine):
            x = (x - mine.start).where((x >= mine.start) & (x < mine.stop), len(mine) - 1)
        return super().__call__(x, batch)


@dataclass(frozen=True)
class AddNorm:
    """Adds a layer's output to the residual stream. Returns its RMSNorm, and the stream."""

    ops: Ops
    weight: Tensor
    eps: float
    entry: int

    def __call__(self, x: Pending, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ops.add_norm(x, residual, self.weight, self.eps, self.entry)


@dataclass(frozen=True)
class Attention:
    ops: Ops
    qkv: Linear
    out: Linear
    rotation: Rotation
    layer: int
    window: int | None

    def __call__(self, x: Tensor, batch: Batch) -> Pending:
        q = self.ops.rotate_store(self.qkv(x, batch), self.rotation, self.layer)
        return self.out(self.ops.attend(q, self.layer, self.window, batch), batch)


@dataclass(frozen=True)
class GatedMLP:
    ops: Ops
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, batch: Batch) -> Pending:
        return self.down(self.ops.silu_mul(self.gate_up(x, batch)), batch)
