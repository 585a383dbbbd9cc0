"""The layers. None of them knows about adapters, ranks or graphs beyond its site."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from manylora.layers.weights import Weight
from manylora.ops.plain import Ops
from manylora.ops.quantized import Rounding
from manylora.ops.types import Activation, Batch, Pending, Rotation
from manylora.spec.shards import Site


@dataclass(frozen=True)
class Linear:
    ops: Ops
    site: Site
    weight: Weight
    bias: Tensor | None = None

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        base = partial(self.weight, rounded=x.rounded) if x.rounded else self.weight
        return self.ops.project(x.value, base, self.site, self.bias, batch)


class Embedding(Linear):
    def __call__(self, tokens: Activation, batch: Batch) -> Pending:
        """Other ranks' tokens become the last of this rank's padding, which gives zeros."""
        x = tokens.value
        if (mine := self.site.inputs).stop - mine.start < len(mine):
            x = (x - mine.start).where((x >= mine.start) & (x < mine.stop), len(mine) - 1)
        return super().__call__(Activation(x), batch)


@dataclass(frozen=True)
class AddNorm:
    """Adds a layer's output to the residual stream. Returns its RMSNorm, and the stream."""

    ops: Ops
    weight: Tensor
    eps: float
    entry: int
    rounding: Rounding | None  # of the projection that follows

    def __call__(self, x: Pending, residual: Tensor | None) -> tuple[Activation, Tensor]:
        rounded = self.ops.room_to_round(x, len(self.weight), self.rounding)
        h, residual = self.ops.add_norm(x, residual, self.weight, self.eps, self.entry, rounded)
        return Activation(h, rounded), residual

    def alone(self, x: Pending) -> Activation:
        """Of what every rank has whole."""
        return self(replace(x, whole=True), None)[0]

    def output(self, x: Pending) -> Pending:
        """A block's output, normed before it joins the stream."""
        return Pending(self(x, None)[0].value, x.site, x.batch, whole=True)


@dataclass(frozen=True)
class Attention:
    ops: Ops
    qkv: Linear
    out: Linear
    rotation: Rotation
    layer: int
    window: int | None
    scale: float | None

    @property
    def rounding(self) -> Rounding | None:
        return self.qkv.weight.rounding

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        q = self.ops.rotate_store(self.qkv(x, batch), self.rotation, self.layer)
        context = self.ops.attend(q, self.layer, self.window, batch, self.scale)
        return self.out(Activation(context), batch)


@dataclass(frozen=True)
class GatedMLP:
    ops: Ops
    gate_up: Linear
    down: Linear
    gelu: bool

    @property
    def rounding(self) -> Rounding | None:
        return self.gate_up.weight.rounding

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        both, width = self.gate_up(x, batch), len(self.down.site.inputs)
        rounded = self.ops.room_to_round(both, width, self.down.weight.rounding)
        return self.down(Activation(self.ops.gate_mul(both, rounded, self.gelu), rounded), batch)
