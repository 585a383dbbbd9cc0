"""A mixture of experts, in place of an MLP."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from manylora.layers.blocks import GatedMLP, Linear
from manylora.ops.plain import Ops
from manylora.ops.quantized import Rounding
from manylora.ops.types import Activation, Batch, Pending, Routes
from manylora.spec.model import Experts
from manylora.spec.shards import Site


@dataclass(frozen=True)
class Stack:
    """One projection of all this rank's experts."""

    ops: Ops
    site: Site
    packed: Any
    rounding: Rounding | None

    def __call__(self, x: Activation, routes: Routes, batch: Batch) -> Pending:
        """x has a line for each row, or for each pair of a row and an expert, as the result has."""
        return Pending(self.ops.grouped(x, self.packed, routes, self.site, batch), self.site, batch)


@dataclass(frozen=True)
class MixtureOfExperts:
    ops: Ops
    how: Experts
    router: Linear
    bias: Tensor | None
    gate_up: Stack
    down: Stack
    shared: GatedMLP | None

    @property
    def rounding(self) -> Rounding | None:
        return self.gate_up.rounding

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        ops, group, plain = self.ops, self.ops.group, Activation(x.value)
        routes = ops.route(ops.resolve(self.router(plain, batch)), self.bias, self.how, batch)
        everyone = x
        if group and group.shard.groups > 1:  # the experts serve the rows of all groups
            value, experts, weights = map(
                group.gather_rows, (x.value, routes.experts, routes.weights)
            )
            everyone, routes = Activation(value), replace(routes, experts=experts, weights=weights)
        routes = ops.sort(routes, self.gate_up.site)
        both = self.gate_up(everyone, routes, batch)
        rounded = ops.room_to_round(both, len(self.down.site.inputs), self.down.rounding)
        y = self.down(Activation(ops.gate_mul(both, rounded), rounded), routes, batch)
        out = ops.combine(y.base, routes, self.down.site)
        if group:
            out = group.scatter_rows(out)
        if self.shared:
            alike = self.shared.rounding == self.rounding
            out += ops.resolve(self.shared(x if alike else plain, batch))
        return Pending(out, self.down.site, batch)
