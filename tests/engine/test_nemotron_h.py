"""Nemotron-H's checkpoints, ranks and kernels. test_hybrids.py has every adapter form."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.bench.generated import AdapterMaker
from manylora.ops.quantized import Quantized
from manylora.spec.errors import AdapterError
from tests.engine.test_families import run_together
from tests.support.checks import assert_matches, error, prompt
from tests.support.experts import WEIGHTS
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import save_expert_forms, save_family

slow = pytest.mark.slow
EXTRAS = {
    "target_modules": ["in_proj", "v_proj", "up_proj"],
    "use_dora": True,
    "modules_to_save": ["norm", "norm_f"],
}


def rewrite(file, change):
    save_file(change(load_file(file)), file.with_name("new"), {"format": "pt"})
    file.with_name("new").replace(file)


def as_published(tensors):
    """NVIDIA's own code calls the text model `backbone`."""
    return {key.replace(".model.model.", ".model.backbone."): x for key, x in tensors.items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("nemotron"), "nemotron_h-experts")


def test_the_published_names(base, tmp_path):
    assert "backbone.layers.2.mixer.experts.5.up_proj.weight" in load_file(
        base / "model.safetensors"
    )
    paths = save_expert_forms(tmp_path, base, ["everything", "attention and per expert"])
    oracles = {path: Oracle(base, path) for path in paths.values()}
    served = save_family(tmp_path, "nemotron_h-experts")
    further = {"mtp.layers.0.mixer.q_proj.weight": torch.ones(4, 4)}
    rewrite(served / "model.safetensors", lambda tensors: tensors | further)
    local = Local(served, max_num_batched_tokens=23)
    for path, oracle in oracles.items():
        rewrite(path / WEIGHTS, as_published)
        assert_matches(local.generate(prompt(40), local.load(path)), oracle, unlike=Oracle(base))


@slow
def test_a_checkpoint_with_stacks_of_experts(base, tmp_path):
    oracle = Oracle(base)
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.2.mixer.experts.up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(Local(tmp_path).generate(prompt(20)), oracle)


@slow
def test_lora_on_out_proj_which_only_older_peft_trains(base, tmp_path):
    path = save_adapter(tmp_path, base, r=4, target_modules=["in_proj"])
    a, b = torch.randn(4, 120) * 0.1, torch.randn(64, 4) * 0.3
    oracle = Oracle(base, path)
    oracle.model.base_model.model.model.layers[0].mixer.out_proj.weight.data += b @ a
    without = Oracle(base, path)
    module = "base_model.model.backbone.layers.0.mixer.out_proj"
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    rewrite(path / WEIGHTS, lambda tensors: tensors | factors)
    local = Local(base)
    assert_matches(local.generate(prompt(20), local.load(path)), oracle, unlike=without)


@slow
@pytest.mark.parametrize("module", ["conv1d", "experts"])
def test_what_cannot_be_replaced_is_refused(module, base, tmp_path):
    path = save_adapter(tmp_path, base, target_modules=["q_proj"], modules_to_save=[module])
    with pytest.raises(AdapterError, match=module):
        Local(base).load(path)


@slow
def test_the_dense_form_with_biases(tmp_path):
    base = save_family(tmp_path, "nemotron_h")
    forms = {"extras": EXTRAS | {"bias": "lora_only"}, "lora_bias": {"lora_bias": True}}
    paths = {name: save_adapter(tmp_path / name, base, **form) for name, form in forms.items()}
    run_together(base, paths, budgets=[23])


@slow
@pytest.mark.parametrize(
    ("family", "groups", "form", "mode"),
    [
        # One rank has two groups, and the other one and padding.
        ("nemotron_h", 3, "awq", {"tp": 2}),
        # Two ranks share each group, and one of them has a head of padding.
        ("nemotron_h-experts", 2, "ct-w4", {"tp": 4, "enable_expert_parallel": True}),
        ("nemotron_h-experts", 2, "fp8-small-blocks", {"tp": 2}),
    ],
)
def test_quantized_over_ranks(family, groups, form, mode, tmp_path):
    heads = 24 if form == "awq" else 6  # AWQ packs the outputs by eights
    base = save_family(tmp_path, family, n_groups=groups, mamba_num_heads=heads)
    quantized, plain = quantize_model(base, tmp_path, form)
    paths = save_expert_forms(tmp_path, plain, ["everything"])
    paths["extras"] = save_adapter(tmp_path / "extras", plain, **EXTRAS)
    paths["lora_bias"] = save_adapter(tmp_path / "lora_bias", plain, lora_bias=True)
    with engines(quantized, max_num_batched_tokens=50, **mode) as remote:
        answers = {path: remote.submit(prompt(60), remote.load(path)) for path in paths.values()}
        remote.finish(*answers.values())
    for path, answer in answers.items():
        assert_matches(answer, Oracle(plain, path), Oracle(plain))


@slow
def test_gptq(tmp_path):
    base = save_family(tmp_path, "nemotron_h-experts", mamba_num_heads=24)
    quantized, plain = quantize_model(base, tmp_path, "gptq-4-desc-act")
    run_together(quantized, save_expert_forms(tmp_path, plain, ["stacked"]), plain, budgets=[23])


@slow
def test_converting_to_fp8_spares_the_router(tmp_path):
    base = save_family(tmp_path, "nemotron_h-experts")
    answer = Local(base, quantization="fp8").generate(prompt(21))
    assert error(answer, Oracle(base)) > 0.01

    def rounded(tensors):
        projections = {key: x for key, x in tensors.items() if key.endswith("_proj.weight")}
        return tensors | {key: Quantized.as_fp8(x).dequantize() for key, x in projections.items()}

    rewrite(base / "model.safetensors", rounded)
    assert_matches(answer, Oracle(base))


@slow
def test_generated_adapters_on_made_up_weights(base):
    local = Local(base, load_format="dummy")
    adapter = AdapterMaker(local.model, "float32").make("a", 8)
    plain, adapted = (local.generate(prompt(9), x).logprobs for x in (None, local.load(adapter)))
    assert adapted.isfinite().all() and (plain - adapted).abs().max() > 0.01


@slow
def test_on_the_triton_kernels_in_the_interpreter(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, kernels are compiled, and test_gpu.py runs them")
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr("manylora.runner.startup.make_backend", backend)
    sizes = {"hybrid_override_pattern": "M*E", "n_groups": 2, "mamba_num_heads": 2}
    base = save_family(tmp_path, "nemotron_h-experts", **sizes)
    stacks = ["experts.up_proj", "experts.down_proj"]
    targets = {"target_modules": ["in_proj", "k_proj", "up_proj"], "target_parameters": stacks}
    path = save_adapter(tmp_path / "a", base, **targets)
    local = Local(base, max_num_batched_tokens=40)
    answer = local.generate(prompt(10), local.load(path), max_tokens=2)
    assert_matches(answer, Oracle(base, path), unlike=Oracle(base))
