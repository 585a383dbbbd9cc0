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
from manylora.layers.builder import LayerBuilder
from manylora.models.registry import parse_config
from manylora.ops.batch import GraphKey
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.backend import CudaBackend
from manylora.ops.reference.experts import choose_experts
from manylora.ops.types import Activation
from manylora.runner.batches import BatchBuilder
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.plan import Chunk, Limits

TOKENS = (1, 64, 4096)


def on_grouped_mm(layer, x):
    """Compute the layer with torch alone: sort the pairs by expert, multiply, and sort back."""
    how = layer.spec
    gate_up_weights, down_weights = (
        stack.weight.tensors.data.unflatten(0, (how.count, -1)).mT  # [experts, inputs, outputs]
        for stack in (layer.gate_up, layer.down)
    )
    experts, weights = choose_experts(layer.router.weight(x), None, how)
    sorted_experts, order = experts.flatten().sort()
    all_experts = torch.arange(how.count, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(sorted_experts, all_experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // how.per_token], gate_up_weights, ends).chunk(2, 1)
    y = torch._grouped_mm(F.silu(gate) * up, down_weights, ends)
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
    build = LayerBuilder(model, RandomTensors(DEVICE, DTYPE), ops)
    return [build.mlp(index) for index in range(count)]


def make_step(layer, tokens):
    """Return a batch of one sequence, and its random hidden states."""
    chunk = Chunk(0, 0, tokens, [0] * tokens, (bytes(tokens * 4),), (), False, True, [])
    batch = BatchBuilder(layer.ops).for_step(GraphKey(tokens, False, tokens > 1), [chunk])
    return batch, randn(tokens, len(layer.gate_up.site.inputs), scale=1.0)


def main():
    layers = make_layers(LAYERS)
    stream = torch.cuda.Stream()
    print(f"{torch.cuda.get_device_name()}; microseconds a layer")
    print("tokens      ours  _grouped_mm   ratio")
    for tokens in TOKENS:
        batch, x = make_step(layers[0], tokens)
        replays = {
            name: Replay(lambda run=run, x=x: [run(each, x) for each in layers], stream)
            for name, run in (("ours", partial(ours, batch)), ("torch", on_grouped_mm))
        }
        our_time, torch_time = medians(replays, 9, 2).values()
        got, wanted = (torch.cat(replay.output).float() for replay in replays.values())
        errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.median() < 0.02  # tied logits send a few rows to other experts
        ratio = our_time / torch_time
        print(f"{tokens:6} {our_time:9.1f} {torch_time:12.1f} {ratio:7.2f}", flush=True)


if __name__ == "__main__":
    main()
