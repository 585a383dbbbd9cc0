"""What is particular to gpt-oss: MXFP4, the clamps, and adapters on its interleaved stacks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from manylora.adapters.formats.peft import read_adapter
from manylora.bench.shapes import SHAPES
from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import parse_config, read_model
from manylora.ops.quantized import Quantized
from manylora.spec.errors import AdapterError, ModelError
from tests.adapters.conftest import Base
from tests.support.checks import assert_matches, prompt
from tests.support.experts import WEIGHTS
from tests.support.local import Local
from tests.support.mxfp4 import save_mxfp4
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import save_expert_forms, save_family

EXPERTS = "base_model.model.model.layers.{}.mlp.experts"
COUNT = 5  # of experts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """In MXFP4 and dequantized. The limit is so low that it clamps, and --tp 2 pads the width."""
    root = tmp_path_factory.mktemp("gpt-oss")
    base = save_family(root, "gpt_oss", swiglu_limit=0.8, intermediate_size=96)
    return save_mxfp4(base, root)


def test_mxfp4_gives_the_answer_of_transformers(folders, tmp_path):
    quantized, plain = folders
    paths = save_expert_forms(tmp_path, plain, ["everything", "per expert, uneven"])
    local = Local(quantized, max_num_batched_tokens=23)
    answers = {path: local.submit(prompt(60), local.load(path)) for path in paths.values()}
    local.run()
    for path, answer in answers.items():
        assert_matches(answer, Oracle(plain, path), unlike=Oracle(plain))


@pytest.mark.slow
@pytest.mark.parametrize("whole_experts", [False, True])
def test_mxfp4_over_two_ranks(folders, tmp_path, whole_experts):
    quantized, plain = folders
    [path] = save_expert_forms(tmp_path, plain, ["everything"]).values()
    with engines(quantized, tp=2, enable_expert_parallel=whole_experts) as remote:
        answer = remote.finish(remote.submit(prompt(60), remote.load(path)))
    assert_matches(answer, Oracle(plain, path), Oracle(plain))


@pytest.mark.slow
def test_after_preemption(folders, tmp_path):
    quantized, plain = folders
    path = save_adapter(tmp_path, plain, r=2, target_modules=["v_proj"])
    local = Local(quantized, pages=20, max_num_batched_tokens=24)
    digest = local.load(path)
    answers = [local.submit(prompt(length), digest, max_tokens=70) for length in (30, 47, 90)]
    local.run()
    assert local.engine.stats().preemptions
    oracle = Oracle(plain, path)
    for answer in answers:
        assert_matches(answer, oracle)


@pytest.mark.slow
def test_mxfp4_on_the_triton_kernels_in_the_interpreter(folders, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, kernels are compiled, and test_gpu.py runs them")
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr("manylora.runner.startup.make_backend", backend)
    quantized, plain = folders
    [path] = save_expert_forms(tmp_path, plain, ["everything"]).values()
    local = Local(quantized, max_num_batched_tokens=40)
    answer = local.generate(prompt(22), local.load(path), max_tokens=2)
    assert_matches(answer, Oracle(plain, path), unlike=Oracle(plain))


@pytest.mark.slow
def test_converting_to_fp8_scales_each_output(tmp_path):
    base = save_family(tmp_path, "gpt_oss")
    answer = Local(base, quantization="fp8").generate(prompt(21))
    weights = load_file(base / "model.safetensors")
    for key, weight in weights.items():
        if key.endswith("_proj.weight"):
            weight.copy_(Quantized.as_fp8(weight).dequantize())
        elif key.endswith("_proj"):
            for matrix in weight.transpose(1, 2):
                matrix.copy_(Quantized.as_fp8(matrix).dequantize())
    converted = Oracle(base)
    converted.model.load_state_dict(weights, assign=True)
    assert_matches(answer, converted, unlike=Oracle(base))


def changed_checkpoint(source, target, changes):
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | changes(tensors), target / "model.safetensors")
    return Checkpoint.of(read_model(source), target)


def test_a_scale_that_stands_for_nan_is_refused(folders, tmp_path):
    key = "model.layers.0.mlp.experts.down_proj_scales"
    checkpoint = changed_checkpoint(folders[0], tmp_path, lambda old: {key: old[key] | 255})
    with pytest.raises(ModelError, match="scales holds values that are not finite"):
        checkpoint.module_weight("model.layers.0.mlp.experts.1.down_proj")


def test_interleaved_stacks_in_fp8_are_refused(folders, tmp_path):
    scale = {"model.layers.0.mlp.experts.gate_up_proj_scale": torch.ones(COUNT, 1, 192)}
    with pytest.raises(ModelError, match="quantized stack whose gate and up outputs alternate"):
        changed_checkpoint(folders[1], tmp_path, lambda old: scale)


def with_a_module_for_each_expert(tensors):
    """Take the stacks apart, and the gate from the up projection, as quantizers do."""
    apart = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
    for key in tensors.keys() - apart.keys():
        owner, _, stack = key.rpartition(".")
        kind = "bias" if stack.endswith("_bias") else "weight"
        modules = ["gate_proj", "up_proj"] if stack.startswith("gate_up") else ["down_proj"]
        for expert, values in enumerate(tensors[key]):
            by_output = values if kind == "bias" else values.T
            for index, module in enumerate(modules):
                part = by_output[index :: len(modules)]
                apart[f"{owner}.{expert}.{module}.{kind}"] = part.contiguous().clone()
    return apart


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gptq-4", "awq"])
def test_integer_experts_with_a_matrix_for_each_projection(form, tmp_path):
    base = save_family(tmp_path, "gpt_oss")
    oracle = Oracle(base)
    file = base / "model.safetensors"
    save_file(with_a_module_for_each_expert(load_file(file)), tmp_path / "apart")
    (tmp_path / "apart").replace(file)
    quantized, plain = quantize_model(base, tmp_path, form)
    # These are views of the oracle's own parameters, which so become the dequantized ones.
    rounded = load_file(plain / "model.safetensors")
    for key, weight in oracle.model.state_dict().items():
        owner, _, stack = key.rpartition(".")
        if key in rounded:
            weight.copy_(rounded[key])
        elif stack.endswith("_proj"):
            modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else ["down_proj"]
            for expert, matrix in enumerate(weight):
                parts = [rounded[f"{owner}.{expert}.{module}.weight"].T for module in modules]
                matrix.copy_(torch.stack(parts, 2).flatten(1))
    oracle.model.save_pretrained(stacked := tmp_path / "stacked")
    [path] = save_expert_forms(tmp_path, stacked, ["everything"]).values()
    local = Local(quantized, max_num_batched_tokens=23)
    answer = local.generate(prompt(60), local.load(path))
    assert_matches(answer, Oracle(stacked, path), unlike=oracle)


@pytest.mark.parametrize("module", ["gate_up.0", "gate_up_projs.0", "gate_up_proj"])
def test_integer_experts_whose_gate_and_up_are_fused_are_refused(module, folders, tmp_path):
    key = f"model.layers.0.mlp.experts.{module}.qweight"
    save_file({key: torch.ones(8, 192, dtype=torch.int32)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint.of(read_model(folders[1]), tmp_path)
    with pytest.raises(ModelError, match=f"holds {key}, and experts in that layout are not"):
        checkpoint.module_weight("model.layers.0.mlp.experts.0.gate_proj")


def test_the_published_config_and_a_silent_one():
    published = SHAPES["gpt-oss-20b"]
    model = parse_config(published)
    assert [layer.attention.window for layer in model.layers] == [128, None] * 12
    modules = ["mlp.experts.3.up_proj", "mlp.gate", "self_attn.q_proj"]
    schemes = [model.quantization.scheme(f"model.layers.0.{module}") for module in modules]
    assert [scheme and scheme.layout for scheme in schemes] == ["mxfp4", None, None]

    defaults = AutoConfig.for_model("gpt_oss").to_dict()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    silent = {key: defaults[key] for key in ("model_type", "num_attention_heads", *sizes)}
    assert parse_config(silent) == parse_config(defaults)
    assert parse_config(silent).rope == model.rope


def read(path, base):
    return read_adapter(str(path), read_model(base), "float32", lambda *_: None)


def rewrite(path, tensors, **fields):
    save_file({key: each.clone().contiguous() for key, each in tensors.items()}, path / WEIGHTS)
    config = json.loads((path / "adapter_config.json").read_text())
    (path / "adapter_config.json").write_text(json.dumps(config | fields))


def as_unsloth(owner, stack, a, b):
    """A module for each expert. a is [experts, rank, inputs], and b [experts, outputs, rank]."""
    for expert in range(COUNT):
        yield f"{owner}.{stack}s.{expert}", a[expert], b[expert]


def as_tinker(owner, stack, a, b):
    if stack == "down_proj":
        yield f"{owner}.w2", a, b
    else:
        yield f"{owner}.w1", a, b[:, ::2]
        yield f"{owner}.w3", a, b[:, 1::2]


@pytest.mark.parametrize(("trainer", "block"), [(as_unsloth, "self_attn"), (as_tinker, "attn")])
def test_other_trainers_forms_are_the_same_adapter_as_pefts(folders, tmp_path, trainer, block):
    _, plain = folders
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    path = save_adapter(tmp_path, plain, target_modules=["v_proj"], target_parameters=stacks)
    stacked = read(path, plain)
    saved = load_file(path / WEIGHTS)
    tensors = {key.replace("self_attn", block): saved[key] for key in saved if "v_proj" in key}
    for owner in map(EXPERTS.format, range(2)):
        for stack, module in (("gate_up_proj", f"{owner}.base_layer"), ("down_proj", owner)):
            a = saved[f"{module}.lora_A.weight"].unflatten(0, (COUNT, -1))
            b = saved[f"{module}.lora_B.weight"].unflatten(1, (-1, COUNT)).permute(2, 0, 1)
            for name, its_a, its_b in trainer(owner, stack, a, b):
                tensors |= {f"{name}.lora_A.weight": its_a, f"{name}.lora_B.weight": its_b}
    rewrite(path, tensors, target_parameters=None)
    found = read(path, plain)
    assert found.modules.keys() == stacked.modules.keys() and len(found.modules) == 8
    for name, lora in found.modules.items():
        wanted = stacked.modules[name]
        assert torch.equal(lora.a, wanted.a) and torch.equal(lora.b, wanted.b), name
        assert (lora.scale, lora.ranks) == (wanted.scale, wanted.ranks)


def test_only_peft_0_19_0_swapped_a_square_transposed_stack(tmp_path):
    base = save_family(tmp_path, "gpt_oss")
    [path] = save_expert_forms(tmp_path, base, ["stacked down"]).values()
    digest, tensors = read(path, base).digest, load_file(path / WEIGHTS)
    for version in (None, "0.18.1", "0.19.1"):
        rewrite(path, tensors, peft_version=version)
        assert read(path, base).digest == digest
    rewrite(path, tensors, peft_version="0.19.0")
    with pytest.raises(AdapterError, match=r"is square, and PEFT 0\.19\.0"):
        read(path, base)


def test_trained_biases_of_experts_are_refused(folders, tmp_path):
    _, plain = folders
    path = save_adapter(tmp_path, plain, target_modules=["v_proj"])
    bias = {f"{EXPERTS.format(0)}.down_proj_bias": torch.ones(COUNT, 64)}
    rewrite(path, load_file(path / WEIGHTS) | bias)
    with pytest.raises(AdapterError, match=r"_proj_bias' would replace a part of the routed"):
        Base(plain).read(path)
