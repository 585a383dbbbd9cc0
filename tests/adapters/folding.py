"""A canonical adapter's answers, computed just as its docstrings define them."""

import torch

from manylora.spec.model.names import EMBEDDING, HEAD
from tests.support.tiny import Oracle


@torch.no_grad()
def folded(base, adapter):
    oracle = Oracle(base)
    model = oracle.model
    for path in (EMBEDDING, HEAD):
        module = model.get_submodule(path)
        weight = torch.full(
            (adapter.vocab or len(module.weight), module.weight.shape[1]), torch.nan
        )
        weight[: len(module.weight)] = module.weight[: len(weight)]
        if rows := adapter.rows.get(path):
            weight[rows.ids] = rows.values
        module.weight = torch.nn.Parameter(weight)
    for path, lora in adapter.modules.items():
        if lora.ranks:
            _fold_experts(model, path, lora)
            continue
        weight = _module(model, path).weight
        weight = weight.T if path == EMBEDDING else weight
        weight += lora.scale * lora.b.T @ lora.a
        if path in adapter.gains:
            weight *= adapter.gains[path][:, None]
    for path, shift in adapter.shifts.items():
        module = model.get_submodule(path)
        module.bias = torch.nn.Parameter(shift if module.bias is None else module.bias + shift)
    for path, weight in adapter.norms.items():
        model.get_submodule(path).weight.copy_(weight - float("gemma" in model.config.model_type))
    return oracle


def _module(model, path):
    if model.config.model_type == "granitemoe":
        path = path.replace("mlp.gate", "mlp.router").replace("mlp", "block_sparse_moe")
    return model.get_submodule(path)


def _fold_experts(model, path, lora):
    owner, _, name = path.rpartition(".")
    stacks = _module(model, owner)
    weights = *stacks.gate_up_proj.chunk(2, 1), stacks.down_proj
    weights = weights[["gate_proj", "up_proj", "down_proj"].index(name)]
    for weight, a, b in zip(
        weights, lora.a.split(lora.ranks), lora.b.split(lora.ranks), strict=True
    ):
        weight += lora.scale * b.T @ a
