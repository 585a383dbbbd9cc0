"""Qwen3-30B-A3B's layer of experts, beside the same layer on `torch._grouped_mm`.

    python -m benchmarks.experts

Both run under a CUDA graph, from the normed input to the combined output, the router included.
"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.kernels import DEVICE, DTYPE, LAYERS, Replay, medians, randn
from manylora.bench.shapes import SHAPES
from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import Builder
from manylora.ops.batch import GraphKey
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.backend import CudaBackend
from manylora.ops.reference.experts import choose_experts
from manylora.ops.types import Activation
from manylora.runner.batches import BatchBuilder
from manylora.spec.model import parse_config
from manylora.spec.pages import page_layout
from manylora.spec.plan import Chunk, Limits
from manylora.spec.sites import model_sites

TOKENS = (1, 64, 4096)


def on_grouped_mm(layer, x):
    how = layer.how
    first, second = (
        stack.packed.tensors.data.unflatten(0, (how.count, -1)).mT
        for stack in (layer.gate_up, layer.down)
    )
    experts, weights = choose_experts(layer.router.weight(x), None, how)
    chosen, order = experts.flatten().sort()
    every = torch.arange(how.count, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // how.per_token], first, ends).chunk(2, 1)
    y = torch._grouped_mm(F.silu(gate) * up, second, ends)
    y = torch.empty_like(y).index_copy_(0, order, y).view(len(x), how.per_token, -1)
    return torch.bmm(weights.to(y.dtype)[:, None], y)[:, 0]


def ours(batch, layer, x):
    return layer(Activation(x), batch).base


def make_layers(count):
    model = parse_config(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": count})
    sites = model_sites(model)
    limits = Limits(tokens=max(TOKENS), sequences=64, rank_tokens=1, length=max(TOKENS))
    layout = page_layout(model, sites, DTYPE.itemsize)
    ops = CudaBackend(BackendConfig(sites, layout, limits, DEVICE, DTYPE))
    build = Builder(model, RandomTensors(DEVICE, DTYPE), ops)
    return [build.mlp(index) for index in range(count)]


def make_step(layer, tokens):
    chunk = Chunk(0, 0, tokens, [0] * tokens, (bytes(tokens * 4),), (), False, True, [])
    batch = BatchBuilder(layer.ops).for_step(GraphKey(tokens, False, tokens > 1), [chunk])
    return batch, randn(tokens, len(layer.gate_up.site.inputs), scale=1.0)


def main():
    layers, stream = make_layers(LAYERS), torch.cuda.Stream()
    print(f"{torch.cuda.get_device_name()}; microseconds a layer")
    print("tokens      ours  _grouped_mm   ratio")
    for tokens in TOKENS:
        batch, x = make_step(layers[0], tokens)
        replays = {
            name: Replay(lambda run=run, x=x: [run(each, x) for each in layers], stream)
            for name, run in (("ours", partial(ours, batch)), ("torch", on_grouped_mm))
        }
        mine, theirs = medians(replays, 9, 2).values()
        got, wanted = (torch.cat(replay.output).float() for replay in replays.values())
        errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.median() < 0.02  # tied logits send a few rows to other experts
        print(f"{tokens:6} {mine:9.1f} {theirs:12.1f} {mine / theirs:7.2f}", flush=True)


if __name__ == "__main__":
    main()
