"""Sends each position to the same experts in the engine and in transformers.

In bfloat16, a router's near ties fall differently from one implementation to the next, and a token
that meets another expert would hide every other error. Here a table chooses the experts. Their
weights are still the softmax of the router's own logits, so the router and its adapter count.
"""

from functools import partial

import torch

from manylora.ops.types import Routes

POSITIONS = 4096


class FixedRoutes:
    """It does nothing on a model without experts."""

    def __init__(self, experts, monkeypatch, device="cuda"):
        self.experts = experts
        if experts:
            noise = torch.rand(POSITIONS, experts.count, generator=torch.Generator().manual_seed(0))
            self.table = noise.topk(experts.per_token).indices.to(device)
            monkeypatch.setattr("manylora.ops.cuda.experts.CudaExperts.route", self._route)

    def _choose(self, logits, positions):
        chosen = self.table.index_select(0, positions)
        return chosen, logits.float().gather(1, chosen).softmax(1)

    def _route(self, logits, bias, spec, batch):
        chosen, weights = self._choose(logits, batch.positions)
        is_token = batch.slot_mappings[0][:, None] >= 0
        return Routes(chosen.int().where(is_token, -1), weights, spec.count)

    def impose(self, oracle):
        """In transformers a router runs just before its experts, on one whole sequence."""
        logits = []

        def keep_logits(module, args, output):
            logits.append(output[0] if isinstance(output, tuple) else output)

        def replace_routes(scales, module, args):
            hidden, _, their_weights = args
            positions = torch.arange(len(hidden), device=hidden.device)
            chosen, weights = self._choose(logits.pop().view(-1, self.experts.count), positions)
            if scales is not None:  # Gemma 4 has one for each expert
                weights = weights * scales[chosen]
            return hidden, chosen, weights.to(their_weights.dtype)

        for name, module in oracle.model.named_modules() if self.experts else ():
            if name.endswith((".mlp.gate", ".mlp.router", ".mixer.gate", ".router.proj")):
                module.register_forward_hook(keep_logits)
            elif name.endswith(".experts"):
                owner = oracle.model.get_submodule(name.removesuffix(".experts"))
                scales = getattr(getattr(owner, "router", None), "per_expert_scale", None)
                module.register_forward_pre_hook(partial(replace_routes, scales))
        return oracle
