"""A mixture of experts, in place of an MLP. A *pair* is a row and one of its top-k experts.

A *site* describes a linear layer and this rank's part of it. A `Pending` is such a layer's output,
which `resolve` returns as a finished tensor. An `Activation` is its input: a tensor, perhaps with a
copy in FP8 as `input_quant` describes.
"""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from manylora.layers.linear import Linear
from manylora.layers.mlp import MLP, activate
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, PackedWeight, Pending, Routes
from manylora.parallel.group import Group
from manylora.spec.model import ExpertsSpec
from manylora.spec.model.shards import Site


@dataclass(frozen=True)
class GroupedLinear:
    """One projection of all this rank's routed experts."""

    ops: Backend
    site: Site
    weight: PackedWeight
    input_quant: ActivationQuant | None
    bias: Tensor | None = None  # [this rank's experts, outputs]

    def __call__(self, x: Activation, routes: Routes, batch: Batch) -> Tensor:
        """[rows or pairs, inputs] to [pairs, outputs], with the adapters' terms added already."""
        return self.ops.experts.grouped_matmul(x, self.weight, self.bias, routes, self.site, batch)


@dataclass(frozen=True)
class MixtureOfExperts:
    ops: Backend
    group: Group | None
    spec: ExpertsSpec
    router: Linear
    choice_bias: Tensor | None  # [experts], added to the scores to choose the experts
    gate_up: GroupedLinear  # without a gate, the up projection alone
    down: GroupedLinear
    shared: MLP | None  # the shared experts, as one MLP
    shared_gate: Linear | None  # its sigmoid multiplies their result
    # With `--return-routed-experts`, the runner reads this after a step for the requests that ask.
    route_log: Tensor | None  # [most rows, top-k], to which each row's experts are written

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.gate_up.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        """Returns this rank's part of the sum, which the next norm all-reduces."""
        unquantized = Activation(x.value)
        logits = self.ops.lora.resolve(self.router(unquantized, batch))  # [rows, experts]

        def routed() -> Tensor:
            routes = self.ops.experts.route(logits, self.choice_bias, self.spec, batch)
            return self.routed(x, routes, batch)

        if self.shared is None:
            return Pending(routed(), self.down.site, batch)
        shared = partial(self._shared, self.shared, x, batch)
        if self.group and self.group.shard.dp_groups > 1:
            # `run_both` may put the routed experts in a second CUDA stream. Here they start
            # collectives, which must stay in the main one, so the two run in turn.
            out = routed()
            shared_out, gate = shared()
        else:
            out, (shared_out, gate) = self.ops.experts.run_both(routed, shared, batch)
        if gate is None:
            out += self.ops.lora.resolve(shared_out)
        else:
            out = self.ops.activations.add_gated(out, shared_out, gate)
        return Pending(out, self.down.site, batch)

    def _shared(self, mlp: MLP, x: Activation, batch: Batch) -> tuple[Pending, Pending | None]:
        """The outputs of the shared experts, and of their gate if they have one."""
        unquantized = Activation(x.value)
        # The quantized copy of x was made for the routed experts.
        copy_suits = mlp.input_quant == self.input_quant
        out = mlp(x if copy_suits else unquantized, batch)
        return out, self.shared_gate(unquantized, batch) if self.shared_gate else None

    def routed(self, x: Activation, routes: Routes, batch: Batch) -> Tensor:
        """This rank's part of the routed experts' weighted sum: [rows, hidden].

        A layer that computes the routes in its own way, as Gemma 4's does, calls this directly.
        """
        if self.group and self.group.shard.dp_groups > 1:
            return self._routed_for_all_dp_groups(self.group, x, routes, batch)
        return self._routed(x, routes, batch)

    def _routed(self, x: Activation, routes: Routes, batch: Batch) -> Tensor:
        """The weighted sum of each row's experts, of those that this rank has: [rows, hidden]."""
        if self.route_log is not None:
            self.route_log[: len(routes.experts)] = routes.experts
        routes = self.ops.experts.sort(routes, self.gate_up.site)
        gate_up = Pending(self.gate_up(x, routes, batch), self.gate_up.site, batch)
        hidden = activate(self.ops, gate_up, self.spec.function, self.down.input_quant)
        by_pair = self.down(hidden, routes, batch)  # [pairs, hidden]
        return self.ops.experts.combine(by_pair, routes, self.down.site)

    def _routed_for_all_dp_groups(
        self, group: Group, x: Activation, routes: Routes, batch: Batch
    ) -> Tensor:
        """With data-parallel attention, every rank's experts serve the rows of all DP groups."""
        all_rows = Activation(group.gather_rows(x.value))
        experts = group.gather_rows(routes.experts)
        weights = group.gather_rows(routes.weights)
        all_routes = replace(routes, experts=experts, weights=weights)
        return group.scatter_rows(self._routed(all_rows, all_routes, batch))
