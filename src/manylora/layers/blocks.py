"""The layers. None of them knows about adapters, ranks or graphs beyond its site."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from manylora.layers.weights import Weight
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, GateFunction, Pending, Rotation
from manylora.parallel.group import Group
from manylora.spec.shards import Site


def scaled(ops: Backend, x: Pending, scale: float) -> Pending:
    if scale == 1:
        return x
    return Pending(ops.lora.resolve(x) * scale, x.site, x.batch)


def all_reduced(ops: Backend, group: Group | None, x: Pending) -> Tensor:
    """Finish a row-parallel layer's output, and sum it over the ranks."""
    y = ops.lora.resolve(x)
    return group.all_reduce(y) if group and not x.replicated else y


@dataclass(frozen=True)
class Linear:
    ops: Backend
    site: Site
    weight: Weight
    bias: Tensor | None = None

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        base = partial(self.weight, quantized=x.quantized) if x.quantized else self.weight
        return self.ops.lora.project(x.value, base, self.site, self.bias, batch)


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

    ops: Backend
    group: Group | None
    weight: Tensor
    eps: float
    entry: int
    input_quant: ActivationQuant | None  # of the projection that follows

    def __call__(self, x: Pending, residual: Tensor | None) -> tuple[Activation, Tensor]:
        if self.group and self.group.needs_all_reduce and not x.replicated:
            x = Pending(all_reduced(self.ops, self.group, x), x.site, x.batch)
        return self.ops.norms.add_norm(
            x, residual, self.weight, self.eps, self.entry, self.input_quant
        )

    def alone(self, x: Pending) -> Activation:
        """Of what every rank has whole."""
        return self(replace(x, replicated=True), None)[0]

    def output(self, x: Pending) -> Pending:
        """A block's output, normed before it joins the stream."""
        return Pending(self(x, None)[0].value, x.site, x.batch, replicated=True)


@dataclass(frozen=True)
class Attention:
    ops: Backend
    qkv: Linear
    out: Linear
    rotation: Rotation
    layer: int
    window: int | None
    scale: float | None

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.qkv.weight.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        q = self.ops.attention.rotate_store(self.qkv(x, batch), self.rotation, self.layer)
        context = self.ops.attention.attend(q, self.layer, self.window, batch, self.scale)
        return self.out(Activation(context), batch)


@dataclass(frozen=True)
class GatedMLP:
    ops: Backend
    gate_up: Linear
    down: Linear
    function: GateFunction

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.gate_up.weight.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        gate_up = self.gate_up(x, batch)
        hidden = self.ops.activations.gate_mul(gate_up, self.function, self.down.weight.input_quant)
        return self.down(hidden, batch)
