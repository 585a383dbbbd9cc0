"""The LoRA kernels of SGLang and vLLM behind one interface, to time beside ours.

    rivals = load(Path(".rivals"))      # the folder that fetch.py filled
    rival = rivals["sglang-v2"](token_slots, ranks, decode=True)
    y = rival.linear(weight, a, b)(x)   # x @ weight.T, plus each token's adapter term

`token_slots` holds each token's adapter and `ranks` each adapter's rank. `a` and `b` have a tensor
for each slice of the projection, [slots, max rank, inputs] and [slots, outputs, max rank], zero
past an adapter's rank. The scale is 1. After one call, a linear can be captured in a CUDA graph.

The rivals get their best case: tokens are routed once, outside the call, their pools hold only
the adapters in use, and each runs with the settings that it ships.
"""

import sys
from pathlib import Path

from .kernels import SglangDefault, SglangV2, Vllm
from .surroundings import stand_in_for_engines


def load(folder: Path) -> dict[str, type]:
    if not (folder / "deps").is_dir():
        raise FileNotFoundError(f"{folder} holds no kernels; run benchmarks/rivals/fetch.py.")
    sys.path += [str(folder), str(folder / "deps")]
    stand_in_for_engines()
    return {"sglang": SglangDefault, "sglang-v2": SglangV2, "vllm": Vllm}
