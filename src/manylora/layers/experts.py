"""A mixture of experts, in place of an MLP."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from manylora.layers.blocks import GatedMLP, Linear
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, GateFunction, Pending, Routes
from manylora.parallel.group import Group
from manylora.spec.model import Experts
from manylora.spec.shards import Site


@dataclass(frozen=True)
class Stack:
    """One projection of all this rank's experts."""

    ops: Backend
    site: Site
    packed: Any
    input_quant: ActivationQuant | None

    def __call__(self, x: Activation, routes: Routes, batch: Batch) -> Pending:
        """x has a line for each row, or for each pair of a row and an expert, as the result has."""
        return Pending(
            self.ops.experts.grouped_matmul(x, self.packed, routes, self.site, batch),
            self.site,
            batch,
        )


@dataclass(frozen=True)
class MixtureOfExperts:
    ops: Backend
    group: Group | None
    how: Experts
    router: Linear
    bias: Tensor | None
    gate_up: Stack
    down: Stack
    function: GateFunction
    shared: GatedMLP | None

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.gate_up.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        ops, group, plain = self.ops, self.group, Activation(x.value)
        routes = ops.experts.route(
            ops.lora.resolve(self.router(plain, batch)), self.bias, self.how, batch
        )
        everyone = x
        if group and group.shard.groups > 1:  # the experts serve the rows of all groups
            value, experts, weights = map(
                group.gather_rows, (x.value, routes.experts, routes.weights)
            )
            everyone, routes = Activation(value), replace(routes, experts=experts, weights=weights)
        routes = ops.experts.sort(routes, self.gate_up.site)
        both = self.gate_up(everyone, routes, batch)
        hidden = ops.activations.gate_mul(both, self.function, self.down.input_quant)
        y = self.down(hidden, routes, batch)
        out = ops.experts.combine(y.base, routes, self.down.site)
        if group:
            out = group.scatter_rows(out)
        if self.shared:
            alike = self.shared.input_quant == self.input_quant
            out += ops.lora.resolve(self.shared(x if alike else plain, batch))
        return Pending(out, self.down.site, batch)
