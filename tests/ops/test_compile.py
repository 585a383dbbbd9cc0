"""The kernels compile, and fit in shared memory, for cards that are not here."""

import json
import os
import subprocess
import sys

import pytest

from manylora.bench.shapes import SHAPES

pytest.importorskip("triton")


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SHUFFLED = {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}
BLOCKS, GPTQ = (
    FP8 | {"weight_block_size": [128, 128]},
    SHAPES["llama-3.1-8b-gptq"]["quantization_config"],
)
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "architectures": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "num_key_value_heads": 32,
    "head_dim": 64,
}
GEMMA = {
    "model_type": "gemma3_text",
    "architectures": None,
    "head_dim": 256,
    "sliding_window_pattern": 2,
}
H100, A10 = ("bfloat16", 90, 227), ("float16", 86, 99)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "changes", "card"),
    [
        ("llama-3.1-8b", {}, H100),
        ("qwen3-0.6b", {}, A10),
        ("llama-3.1-70b-gptq", {}, H100),
        ("llama-3.1-8b-gptq", {}, A10),
        ("llama-3.1-8b", {"quantization_config": FP8, "kv": "fp8"}, H100),
        ("qwen3-0.6b", {"quantization_config": BLOCKS}, H100),
        ("qwen3-0.6b", {"quantization_config": FP8, "kv": "fp8"}, ("bfloat16", 89, 99)),
        ("qwen3-0.6b", {"quantization_config": FP8}, A10),
        ("qwen3-0.6b", {"quantization_config": NF4}, H100),
        ("qwen3-0.6b", {"quantization_config": SHUFFLED}, H100),
        ("qwen3-30b-a3b", {}, H100),
        ("qwen3-30b-a3b", {"quantization_config": GPTQ}, H100),
        ("qwen3-30b-a3b", DEEPSEEK | {"quantization_config": BLOCKS, "kv": "fp8"}, H100),
        ("qwen3-30b-a3b", DEEPSEEK, A10),
        ("qwen3-0.6b", GEMMA, H100),
    ],
)
def test_every_launch_compiles(shape, changes, card):
    dtype, capability, shared_kib = card
    arguments = json.dumps(SHAPES[shape] | changes), dtype, str(capability), str(shared_kib * 1024)
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.offline", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = json.loads(printed)
    assert {"shrink", "expand", "attend", "replace_logits", "sample"} <= {
        name for name, _ in kernels
    }
    assert max(shared for _, shared in kernels) <= shared_kib * 1024
