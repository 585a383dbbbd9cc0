"""Compiles the kernels that a model's steps launch, for a GPU that need not be there.

    python -m tests.support.offline DTYPE CAPABILITY SHARED_BYTES CONFIG_JSON... [--once]

Prints, as JSON, the name of each compiled variant and the shared memory that it needs. It must run
in a process of its own, with Triton's interpreter off.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import LayerBuilder
from manylora.models.decoder import Decoder
from manylora.models.registry import parse_config
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.backend import CudaBackend
from manylora.ops.cuda.kernels import jit_functions
from manylora.ops.cuda.tuning import Tuning
from manylora.ops.sampling_params import PARAM_WORDS
from manylora.runner.batches import BatchBuilder
from manylora.runner.graph_keys import GraphKeys
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.plan import DraftCosts, Limits

SIZES = (1, 16, 32, 64, 128, 256, 2048)  # of steps; those between launch the same kernels
DRAFTS = DraftCosts(most_rows=16, step=1, wait=0, row=0, key=0)
LIMITS = Limits(tokens=2048, sequences=256, rank_tokens=2**17, length=64, drafts=DRAFTS)
MULTIPROCESSORS = 132


class NoWeights(RandomTensors):
    """Gives weights their real shapes and almost no memory: all rows of a matrix are one row."""

    def _empty(self, part, dtype):
        if len(part) > 1:
            part = (slice(0, 1), *part[1:])
        return super()._empty(part, dtype)

    def matrix(self, module, shape, rows, columns):
        found = super().matrix(module, shape, rows, columns)
        if isinstance(found, torch.Tensor):
            return found
        tensors = {"codes": found.codes, "scales": found.scales, "zeros": found.zeros}
        expanded = {
            name: tensor.to("meta").expand(len(rows), -1)
            for name, tensor in tensors.items()
            if tensor is not None
        }
        return replace(found, **expanded)


def variants(kernel):
    """Return what Triton has compiled of a kernel so far."""
    cache, *_ = kernel.device_caches[0]
    return list(cache.values())


def compile_instead_of_launching(capability, once):
    """Stand in for the CUDA driver. With `once`, only each kernel's first launch is compiled."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, run, *args, **options):
        if not (once and variants(kernel)):
            run(*args, **options | {"warmup": True})

    for kernel in jit_functions():
        kernel.run = partial(compile_only, kernel, kernel.run)


def compile_model(config, dtype, tuning, keys=None):
    """Run two layers, or the listed ones, on meta tensors. `"kv": "fp8"` stands for that flag."""
    layers = len(config["layer_types"]) if "layer_types" in config else 2
    model = replace(parse_config(config | {"num_hidden_layers": layers}), tied=True)
    sites = model_sites(model)
    layout = page_layout(parse_config(config), sites, dtype.itemsize, config.get("kv") == "fp8")
    ops = CudaBackend(BackendConfig(sites, layout, LIMITS, torch.device("meta"), dtype), tuning)
    weights = NoWeights(torch.device("cpu"), dtype, model.quantization)
    decoder = Decoder(LayerBuilder(model, weights, ops))
    batches = BatchBuilder(ops)
    for key in keys or all_keys():
        batch = batches.for_step(key, [])
        batch = replace(batch, lookahead=batch.positions)  # only layers that take it are affected
        hidden = decoder.hidden_states(batch.tokens, batch)
        if not key.has_prefill:
            params = torch.empty(key.rows, PARAM_WORDS, dtype=torch.int32, device="meta")
            ops.sampling.sample(decoder.logits(hidden, batch)[:, : model.vocab], params)


def all_keys():
    return [
        key for key in GraphKeys(LIMITS, padded=True, has_experts=True).all() if key.rows in SIZES
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("dtype", type=partial(getattr, torch))
    parser.add_argument("capability", type=int)
    parser.add_argument("shared_bytes", type=int)
    parser.add_argument("configs", type=json.loads, nargs="+")
    parser.add_argument("--once", action="store_true", help="one variant of each kernel")
    args = parser.parse_args()

    compile_instead_of_launching(args.capability, args.once)
    tuning = Tuning(
        MULTIPROCESSORS,
        args.shared_bytes,
        args.dtype.itemsize,
        has_pdl=args.capability >= 90,
        has_fp8=args.capability >= 89,
    )
    keys = None
    if args.once:  # The smallest and the largest step, with all that adapters can add to them.
        with_extras = [key for key in all_keys() if key.has_mixes_or_extras]
        keys = [min(with_extras), max(with_extras)]
    for config in args.configs:
        compile_model(config, args.dtype, tuning, keys)
    compiled = [variant for kernel in jit_functions() for variant in variants(kernel)]
    print(json.dumps([(variant.name, variant.metadata.shared) for variant in compiled]))


if __name__ == "__main__":
    main()
