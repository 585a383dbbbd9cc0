"""Other launch sizes, beside those that the rules of `ops/cuda/tuning.py` give.

    python -m benchmarks.launches [codes] [fp8] [blocks] [experts] [cache] [--json FILE]

For each shape it prints the microseconds at the rule's sizes and at the three best, all through the
engine's own ops under a CUDA graph. Every candidate's output is checked against the rule's.
"""

import argparse
import json
import multiprocessing
import os
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from triton import OutOfResources

from benchmarks import experts, products
from benchmarks.kernels import DEVICE, LAYERS, Replay, medians, randn
from manylora.layers.matrices import QuantizedMatrix
from manylora.ops.batch import GraphKey
from manylora.ops.cuda.tuning import MatmulSizes, TileSizes, Tuning
from manylora.runner.batches import BatchBuilder
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.plan import Chunk

MOST_WORKERS = 6  # each holds up to 6 GB of the GPU's memory


class Trial(NamedTuple):
    """One shape of one kernel, and the launch sizes to try on it."""

    name: str
    rule: str  # the method of `Tuning` that chooses the sizes
    candidates: list
    layers: list[Callable[[], torch.Tensor]]

    def run(self, sizes=None):
        """Run all layers with these sizes, or with those that the rule chooses."""
        rule = (lambda *_: sizes) if sizes else getattr(Tuning, self.rule)
        with patch.object(Tuning, self.rule, rule):
            return [layer() for layer in self.layers]


def matmul_trials(form, rule, tiles_by_rows, count):
    """Yield a trial for each of a layer's GEMMs at each number of rows, over `count` layers."""
    ops = products.make_ops()
    for sites in zip(*(layer.values() for layer in ops.config.sites.layers[:count]), strict=True):
        weights = [
            QuantizedMatrix(ops.linear, m) for m in products.matrices(sites, products.FORMATS[form])
        ]
        outputs, inputs = weights[0].packed.outputs, weights[0].packed.inputs
        if outputs > 16384:
            splits = (1, 2)
        elif inputs > 8192:
            splits = (4, 8, 14)
        else:
            splits = (2, 4, 8)
        for rows, tiles in tiles_by_rows.items():
            candidates = [
                MatmulSizes(block_n, 128, warps, stages, split_k, block_m, block_m)
                for block_m, (block_n, warps), stages in tiles
                for split_k in (splits if rows <= block_m else (1,))
            ]
            x = randn(rows, inputs, scale=1.0)
            layers = [partial(weight, x) for weight in weights]
            yield Trial(f"{form}, {outputs} x {inputs}, {rows} rows", rule, candidates, layers)


def tiles_of(block_ms, widths, stages):
    """List all combinations. Each of `widths` is a pair of BLOCK_N and warps."""
    return list(product(block_ms, widths, stages))


def code_trials(count):
    widths = (64, 4), (128, 4), (128, 8)
    tiles = {
        1: tiles_of([8], [(32, 2), *widths], (3, 5)) + tiles_of([16], widths, (3, 4, 6)),
        16: tiles_of([16], widths, (3, 4, 6)),
        64: tiles_of([64], [*widths, (256, 16)], (3, 4)),
        256: tiles_of([64, 128, 256], widths[::2], (3,)),
    }
    return matmul_trials("4 bits", "matmul_codes", tiles, count)


def fp8_trials(count):
    tiles = tiles_of([16], [(64, 4), (128, 8)], (4, 6))
    return matmul_trials("FP8", "matmul_fp8", {1: tiles}, count)


def block_trials(count):
    tiles = tiles_of([64, 128], [(64, 4), (128, 8)], (3, 4)) + tiles_of([64], [(128, 4)], (3, 4))
    return matmul_trials("FP8 blocks", "matmul_fp8", {256: tiles, 2048: tiles}, count)


def expert_trials(count):
    layers = experts.make_layers(count)
    few = [
        MatmulSizes(block_n, block_k, 4, stages, 1, 16, 16)
        for block_n, block_k, stages in product((32, 64, 128), (128, 256), (3, 4))
    ]
    many = [
        MatmulSizes(block_n, 64, warps, stages, 1, block_m, block_m)
        for (block_n, warps), stages, block_m in product(
            [(128, 4), (128, 8), (256, 8)], (3, 4), (64, 128)
        )
    ]
    for rows in experts.TOKENS:
        batch, x = experts.make_step(layers[0], rows)
        runs = [partial(experts.ours, batch, layer, x) for layer in layers]
        yield Trial(f"experts, {rows} rows", "grouped_matmul", many if rows > 256 else few, runs)


def cache_trials(count, rows=256, length=576):
    """Yield a trial of decode attention over a KV cache in FP8."""
    ops = products.make_ops(fp8_cache=True)
    pages = length // BLOCK_TOKENS
    page_bytes = ops.config.layout.page_bytes
    ops.pool.attach(torch.empty(rows * pages, page_bytes, dtype=torch.uint8, device=DEVICE))
    for layer in range(count):
        ops.pool.kv[layer].copy_(randn(*ops.pool.kv[layer].shape, scale=1.0))
    tables = (array("i", range(row, rows * pages, rows)).tobytes() for row in range(rows))
    chunks = [Chunk(0, length - 1, 1, [0], (table,), (), False, True, []) for table in tables]
    batch = BatchBuilder(ops).for_step(GraphKey(rows, False, False), chunks)
    q = randn(rows, ops.config.layout.layers[0].heads, ops.pool.kv[0].shape[-1], scale=1.0)
    candidates = [TileSizes(16, *tile) for tile in product((32, 64, 128), (1, 2, 4), (3, 5))]
    layers = [partial(ops.attention.attend, q, layer, None, batch) for layer in range(count)]
    yield Trial(f"FP8 cache, {rows} rows of {length}", "decode_attention", candidates, layers)


KINDS = {
    "codes": code_trials,
    "fp8": fp8_trials,
    "blocks": block_trials,
    "experts": expert_trials,
    "cache": cache_trials,
}


def compile_share(kinds, workers, index):
    """Compile one worker's share of the candidates into Triton's cache on disk.

    A single process would take many minutes to compile them all.
    """
    for trial in (trial for kind in kinds for trial in KINDS[kind](1)):
        for sizes in islice([None, *trial.candidates], index, None, workers):
            with suppress(OutOfResources):
                trial.run(sizes)


def measure(trial, stream):
    """Return the microseconds of each candidate that fits the GPU, and under None the rule's."""
    replays = {}
    for sizes in (None, *trial.candidates):
        with suppress(OutOfResources):
            replays[sizes] = Replay(partial(trial.run, sizes), stream)
    times = medians(replays, 5, 2)
    wanted = replays[None].output[-1].float()
    for sizes, replay in replays.items():
        if not (replay.output[-1] - wanted).norm() < 0.01 * wanted.norm():
            raise AssertionError(f"{trial.name}: {sizes} gives another result")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)} (default: all)")
    parser.add_argument("--json", type=Path, help="every candidate's time")
    args = parser.parse_args()
    kinds = args.kinds or list(KINDS)
    workers = min(os.cpu_count(), MOST_WORKERS)
    unknown = set(kinds) - set(KINDS)
    if unknown:
        parser.error(f"no kind is called {min(unknown)!r}")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(compile_share, kinds, workers), range(workers)))
    results = {}
    stream = torch.cuda.Stream()
    print(f"{torch.cuda.get_device_name()}; microseconds, and each candidate's launch sizes")
    for trial in (trial for kind in kinds for trial in KINDS[kind](LAYERS)):
        times = measure(trial, stream)
        best = (f"{times[x]:.1f} {tuple(x)}" for x in sorted(filter(None, times), key=times.get))
        print(f"{trial.name:32} rule {times[None]:.1f}", *islice(best, 3), sep="; ", flush=True)
        results[trial.name] = {str(sizes or "rule"): time for sizes, time in times.items()}
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
