"""Compiles the kernels that a model's steps launch, for a card that need not be there.

    python -m tests.support.offline CONFIG_JSON DTYPE CAPABILITY SHARED_BYTES

Prints each kernel's name and the shared memory that it needs.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import Builder
from manylora.models.decoder import Decoder
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.backend import CudaBackend
from manylora.ops.cuda.kernels import jit_functions
from manylora.ops.cuda.tuning import Tuning
from manylora.ops.sampling_params import PARAM_WORDS
from manylora.runner.batches import BatchBuilder, GraphKeys
from manylora.spec.model import parse_config
from manylora.spec.pages import page_layout
from manylora.spec.plan import Limits
from manylora.spec.sites import model_sites

SIZES = (1, 16, 32, 64, 128, 256, 2048)  # of steps; those between launch the same kernels


class NoWeights(RandomTensors):
    """Real shapes, and no memory: each matrix's rows are one row."""

    def _empty(self, part, dtype):
        return super()._empty((slice(0, 1), *part[1:]) if part[1:] else part, dtype)

    def matrix(self, module, shape, rows, columns):
        found = super().matrix(module, shape, rows, columns)
        if isinstance(found, torch.Tensor):
            return found
        tall = {
            name: value.to("meta").expand(len(rows), -1)
            for name in ("codes", "scales", "zeros")
            if (value := getattr(found, name)) is not None
        }
        return replace(found, **tall)


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    for kernel in jit_functions():
        kernel.run = lambda *args, run=kernel.run, **kw: run(*args, **kw | {"warmup": True})


def compile_model(config, dtype, tuning, shapes=None):
    """A "kv" of "fp8" in the config stands for that flag."""
    model = parse_config(config | {"num_hidden_layers": 2, "tie_word_embeddings": True})
    sites, limits = (
        model_sites(model),
        Limits(tokens=2048, sequences=256, rank_tokens=2**17, length=64),
    )
    layout = page_layout(parse_config(config), sites, dtype.itemsize, config.get("kv") == "fp8")
    ops = CudaBackend(BackendConfig(sites, layout, limits, torch.device("meta"), dtype), tuning)
    decoder, batches = (
        Decoder(Builder(model, NoWeights(torch.device("cpu"), dtype, model.quantization), ops)),
        BatchBuilder(ops),
    )
    sizes = [shape for shape in GraphKeys(limits, padded=True).all() if shape.rows in SIZES]
    for shape in shapes or sizes:
        batch = batches.for_step(shape, [])
        hidden = decoder(decoder.embed(batch.tokens, batch), batch)
        if not shape.has_prefill:
            choices = torch.empty(shape.rows, PARAM_WORDS, dtype=torch.int32, device="meta")
            ops.sampling.sample(decoder.logits(hidden, batch)[:, : model.vocab], choices)
    return [each for kernel in jit_functions() for each in kernel.device_caches[0][0].values()]


if __name__ == "__main__":
    config, dtype, capability, shared = sys.argv[1:]
    compile_instead_of_launching(int(capability))
    dtype = getattr(torch, dtype)
    tuning = Tuning(
        132,
        int(shared),
        dtype.itemsize,
        has_pdl=int(capability) >= 90,
        has_fp8=int(capability) >= 89,
    )
    kernels = compile_model(json.loads(config), dtype, tuning)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
