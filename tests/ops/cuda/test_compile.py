"""The kernels compile, and fit in shared memory, for cards that are not here."""

import dis
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import manylora
from manylora.bench.shapes import SHAPES
from tests.support.tiny import SIZES

pytest.importorskip("triton")


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SHUFFLED = {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
GPTQ = SHAPES["llama-3.1-8b-gptq"]["quantization_config"]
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
GEMMA_4 = {  # one layer of each kind
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
HYBRID = {"full_attention_interval": 2}  # since only two layers are run
# A card is the model's dtype, the compute capability, and the KiB of shared memory of one program.
H100 = ("bfloat16", 90, 227)
A10 = ("float16", 86, 99)


def compile_offline(card, *configs, once=False):
    """Return the name and the shared memory of each variant that these models' steps compile."""
    dtype, capability, shared_kib = card
    command = [sys.executable, "-m", "tests.support.offline", dtype, str(capability)]
    command += [str(shared_kib * 1024), *map(json.dumps, configs)]
    if once:
        command.append("--once")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=590))


def kernel_names(functions):
    """A kernel is a Triton function that no other one calls."""
    called = {
        instruction.argval
        for function in functions
        for instruction in dis.get_instructions(function.fn)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return sorted(each.fn.__name__ for each in functions if each.fn.__name__ not in called)


def test_every_kernel_compiles_for_hopper():
    """One variant of each, from toy models. A new kernel needs a model here that launches it."""
    functions = pytest.importorskip("manylora.ops.cuda.kernels").jit_functions()
    sources = [path.read_text() for path in Path(manylora.__file__).parent.rglob("*.py")]
    assert len(functions) == sum(source.count("@triton.jit") for source in sources)

    toy = {"model_type": "llama"} | SIZES
    experts = {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
    experts |= HYBRID | {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    experts |= {"moe_intermediate_size": 64, "quantization_config": FP8}
    convolving = {"model_type": "lfm2", "full_attn_idxs": [1], "quantization_config": SHUFFLED}
    ungated = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "head_dim": 16}
    ungated |= {"mamba_num_heads": 8}
    compiled = compile_offline(H100, toy | convolving, toy | experts, toy | ungated, once=True)
    assert sorted(name for name, _ in compiled) == kernel_names(functions)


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
        ("qwen3.5-35b-a3b", HYBRID | {"num_experts": 16}, H100),
        ("gpt-oss-20b", {}, H100),
        ("gemma-4-e4b", GEMMA_4, H100),
    ],
)
def test_every_launch_compiles(shape, changes, card):
    kernels = compile_offline(card, SHAPES[shape] | changes)
    assert {"shrink", "expand", "attend", "replace_logits", "sample"} <= {n for n, _ in kernels}
    _, _, shared_kib = card
    assert max(shared for _, shared in kernels) <= shared_kib * 1024
