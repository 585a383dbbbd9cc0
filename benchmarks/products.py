"""A Llama-3.1-8B layer's four GEMMs in each weight format, beside ours in bfloat16.

    python -m benchmarks.products

Each time covers all that the engine launches for a GEMM that stands alone, activation quantization
and the split-K reduction included. Every output is checked against the dequantized weights.
"""

import torch

from benchmarks.kernels import DEVICE, DTYPE, LAYERS, Replay, medians, randn
from manylora.bench.shapes import SHAPES
from manylora.checkpoint.files import RandomTensors
from manylora.layers.matrices import DenseMatrix, QuantizedMatrix
from manylora.models.registry import parse_config
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.backend import CudaBackend
from manylora.runner.sizing import step_limits
from manylora.spec.model.quantization import parse_quantization
from manylora.spec.model.shards import Run
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.settings import Settings

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "bf16": None,
    "4 bits": SHAPES["llama-3.1-8b-gptq"]["quantization_config"],
    "NF4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "FP8": FP8,
    "FP8 blocks": FP8 | {"weight_block_size": [128, 128]},
}
TOKENS = (1, 16, 64, 256, 2048)


def make_ops(fp8_cache=False):
    model = parse_config(SHAPES["llama-3.1-8b"] | {"num_hidden_layers": LAYERS})
    sites = model_sites(model)
    limits = step_limits(Settings(model=""), model, DEVICE)
    layout = page_layout(model, sites, DTYPE.itemsize, fp8_cache)
    return CudaBackend(BackendConfig(sites, layout, limits, DEVICE, DTYPE))


def matrices(sites, config):
    """Yield a random weight for each site, quantized as this `quantization_config` says."""
    made = RandomTensors(DEVICE, DTYPE, parse_quantization(config) if config else None)
    for site in sites:
        shape = site.bounds[-1], len(site.inputs)
        yield made.matrix(site.slices[0].module, shape, *map(Run.whole, shape))


def check(weight, matrix):
    dense = matrix.dequantize()
    for tokens in TOKENS:
        x = randn(tokens, dense.shape[1], scale=1.0)
        seen = weight.input_quant.fake_quantize(x.float()) if weight.input_quant else x.float()
        wanted = seen @ dense.T
        assert (weight(x) - wanted).norm() < 0.01 * wanted.norm(), (dense.shape, tokens)


def main():
    ops = make_ops()
    weights = {name: [] for name in FORMATS}
    sites = list(ops.config.sites)[1:-1]  # all but the embedding and the LM head
    for name, config in FORMATS.items():
        for index, matrix in enumerate(matrices(sites, config)):
            weight = (
                QuantizedMatrix(ops.linear, matrix) if config else DenseMatrix(ops.linear, matrix)
            )
            weights[name].append(weight)
            if config and index < 4:  # the first layer's
                check(weight, matrix)
    print(f"{torch.cuda.get_device_name()}; microseconds a layer, and times as fast as bf16")
    print("tokens", *(f"{name:>16}" for name in FORMATS))
    stream = torch.cuda.Stream()
    for tokens in TOKENS:
        xs = [randn(tokens, len(site.inputs), scale=1.0) for site in sites]
        replays = {
            name: Replay(lambda ws=ws, xs=xs: [w(x) for w, x in zip(ws, xs, strict=True)], stream)
            for name, ws in weights.items()
        }
        times = medians(replays, 9, 4)
        cells = (f"{time:10.1f} {times['bf16'] / time:5.2f}" for time in times.values())
        print(f"{tokens:6}", *cells, flush=True)


if __name__ == "__main__":
    main()
