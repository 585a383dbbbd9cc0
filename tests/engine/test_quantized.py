"""Adapters on quantized bases give what PEFT gives on the dequantized weights."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from examples.adapters import train
from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import locate
from manylora.layers.builder import LayerBuilder
from manylora.models.decoder import Decoder
from manylora.models.registry import read_model
from manylora.ops.config import BackendConfig
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.selection import make_backend
from manylora.runner import startup
from manylora.spec.errors import AdapterError
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.plan import Limits
from tests.engine.test_gpu import rms
from tests.support.checks import assert_matches, error, expected, prompt
from tests.support.gpu import GPU, save_real
from tests.support.local import Local
from tests.support.quantized import FORMATS, quantize_model
from tests.support.remote import engines
from tests.support.text import SMOL
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import save_family, save_forms, save_special_forms

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
SIZES = {"intermediate_size": 160, "hidden_size": 128}


def prepare(folder, name, family="llama"):
    quantized, plain = quantize_model(save_family(folder, family, **SIZES), folder, name)
    paths = save_forms(folder, plain, ["all-linear", "both ends"])
    return quantized, plain, paths | save_special_forms(folder, plain, ["dora"]) | {None: None}


def check(engine, finish, plain, paths):
    answers = [
        engine.submit(prompt(21), p and engine.load(p), max_tokens=3) for p in paths.values()
    ]
    finish(*answers)
    base = Oracle(plain)
    for answer, path in zip(answers, paths.values(), strict=True):
        assert_matches(answer, Oracle(plain, path), unlike=path and base)


@pytest.mark.parametrize(
    ("name", "family"),
    [*((name, "llama") for name in FORMATS), ("awq", "phi3-partial"), ("nf4", "llama-tied-linear")],
)
def test_each_format(tmp_path, name, family):
    quantized, plain, paths = prepare(tmp_path, name, family)
    local = Local(quantized)
    check(local, lambda *_: local.run(), plain, paths)


@pytest.mark.parametrize(
    ("name", "family", "tp"),
    [
        ("gptq-4-desc-act", "llama", 2),
        *(pytest.param(name, "llama", 4, marks=slow) for name in ("nf4-double", "gptq-head")),
        *(
            pytest.param(name, "phi3-partial", 2, marks=slow)
            for name in ("awq", "fp8-small-blocks")
        ),
        pytest.param("ct-w4-asymmetric", "mistral", 3, marks=slow),
    ],
)
def test_over_ranks(tmp_path, name, family, tp):
    quantized, plain, paths = prepare(tmp_path, name, family)
    with engines(quantized, tp=tp) as remote:
        check(remote, remote.finish, plain, paths)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run on it")
@pytest.mark.parametrize("name", ["gptq-4-desc-act", pytest.param("gptq-dense-k", marks=slow)])
def test_the_kernels_in_the_interpreter(tmp_path, monkeypatch, name):
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr(startup, "make_backend", backend)
    quantized, plain, paths = prepare(tmp_path, name)
    local = Local(quantized)
    check(local, lambda *_: local.run(), plain, {"dora": paths["dora"]})


def round_inputs(oracle, rounding):
    """Of the base's projections, and not of the adapter's."""
    for name, module in oracle.model.named_modules():
        if isinstance(module, torch.nn.Linear) and name.endswith(("_proj", "_proj.base_layer")):
            module.register_forward_pre_hook(lambda _, x: rounding.fake_quantize(x[0][0])[None])
    return oracle


def test_converting_to_fp8_with_inputs_rounded_for_the_base_alone(tmp_path):
    base = save_family(tmp_path, "mistral")
    paths = save_special_forms(tmp_path, base, ["dora", "pissa"])
    exact, weights = Local(base).read(paths["pissa"]), load_file(base / "model.safetensors")
    local = Local(base, quantization="fp8")
    assert all(map(torch.equal, local.read(paths["pissa"]).tensors(), exact.tensors()))
    answer = local.generate(prompt(21), local.load(paths["dora"]))
    local = Local(base, quantization="fp8", emulate_rounding=True)
    rounded = local.generate(
        prompt(2), local.load(save_adapter(tmp_path / "a", base)), max_tokens=1
    )
    assert error(answer, Oracle(base, paths["dora"])) > 0.01
    weights |= {k: Quantized.as_fp8(w).dequantize() for k, w in weights.items() if "_proj" in k}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert_matches(answer, Oracle(base, paths["dora"]))
    assert error(rounded, Oracle(base, tmp_path / "a")) > 0.003
    assert_matches(rounded, round_inputs(Oracle(base, tmp_path / "a"), ActivationQuant()))


def test_pissa_on_a_quantized_checkpoint_is_refused(tmp_path):
    quantized, plain, _ = prepare(tmp_path, "awq")
    with pytest.raises(AdapterError, match="unquantized weights, which this awq checkpoint"):
        Local(quantized).read(save_special_forms(tmp_path, plain, ["pissa"])["pissa"])


def round_cache(monkeypatch):
    attend = F.scaled_dot_product_attention

    def rounded(q, k, v, *rest, **options):
        k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
        return attend(q, k, v, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", rounded)


def test_a_cache_in_fp8_shares_the_pool_with_adapters(tmp_path, monkeypatch):
    base = save_family(tmp_path, "mistral", head_dim=64, num_key_value_heads=2)
    path, local = save_adapter(tmp_path / "a", base), Local(base, kv_cache_dtype="fp8")
    assert 4 * local.info.page_bytes == Local(base).info.page_bytes
    answer = local.generate(prompt(20), local.load(path), max_tokens=3)
    assert error(answer, Oracle(base, path)) > 0.003
    round_cache(monkeypatch)
    assert_matches(answer, Oracle(base, path), unlike=Oracle(base))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv"),
    [
        *((name, "auto") for name in ("gptq-4-desc-act", "gptq-8", "awq", "nf4-double")),
        *((name, "auto") for name in ("gptq-dense-k", "gptq-head", "ct-fp8-weights", "fp8-static")),
        ("fp8-block", "auto"),
        ("ct-fp8-channel", "fp8"),
    ],
)
def test_on_a_gpu_the_error_is_at_most_twice_that_of_the_same_roundings_in_peft(
    tmp_path, monkeypatch, name, kv
):
    """Rounding amplifies any difference, so no run in 16 bits can be close to another's bits.

    The yardstick is how far PEFT moves from float32 when it rounds what the format rounds.
    """
    quantized, plain = quantize_model(save_real(tmp_path, "llama"), tmp_path, name)
    paths = save_forms(tmp_path, plain, ["all-linear"]) | save_special_forms(
        tmp_path, plain, ["dora"]
    )
    options = GPU | {"max_num_batched_tokens": 384, "kv_cache_dtype": kv}
    local, recipe = Local(quantized, dtype="bfloat16", host_pages=8192, **options), FORMATS[name]
    answers = {
        path: [
            local.submit(prompt(n, vocab=8900), local.load(path), max_tokens=16, logprobs=8)
            for n in (300, 1, 45)
        ]
        for path in paths.values()
    }
    local.run()
    assert local.engine.stats().late_compiles == 0
    for path, mine in answers.items():
        exact, peft = (
            Oracle(plain, path, device="cuda"),
            Oracle(plain, path, torch.bfloat16, "cuda"),
        )
        if recipe.inputs:
            static = recipe.input_scale if recipe.inputs == "static" else None
            round_inputs(peft, ActivationQuant(max(recipe.group, 0), static))
        errors = [], [], []
        for answer in mine:
            ids = torch.tensor([output.logprob.top_ids for output in answer.outputs])
            wanted = expected(answer, exact).gather(1, ids)
            errors[0].append(torch.tensor([o.logprob.top_values for o in answer.outputs]) - wanted)
            errors[2].append(expected(answer, Oracle(plain, device="cuda")).gather(1, ids) - wanted)
            with monkeypatch.context() as patch:
                if kv == "fp8":
                    round_cache(patch)
                errors[1].append(expected(answer, peft).gather(1, ids) - wanted)
        ours, theirs, without = map(rms, errors)
        print(f"{name}: {ours / theirs:.2f} of PEFT's error")
        assert ours <= 2 * theirs < without


def requested(when):
    """Without the allocator's rounding, which counts on matrices this small."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gptq-4", "nf4-double", "fp8-block"])
def test_device_memory_is_the_checkpoints_size_and_never_that_of_16_bits(tmp_path, name):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 24}
    group = {"group": 128} if "gptq" in name else {}
    base = save_model(tmp_path / "base", num_attention_heads=8, **sizes)
    folder, _ = quantize_model(base, tmp_path, name, **group)
    model, device = read_model(folder), torch.device("cuda")
    sites, limits = model_sites(model), Limits(tokens=16, sequences=1, rank_tokens=16, length=16)
    ops = make_backend(
        BackendConfig(sites, page_layout(model, sites, 2), limits, device, torch.bfloat16)
    )
    torch.cuda.reset_peak_memory_stats()
    before, stored = requested("current"), (folder / "model.safetensors").stat().st_size
    decoder = Decoder(LayerBuilder(model, Checkpoint.of(model, folder, device), ops))
    assert decoder.layers and requested("current") - before < 1.1 * stored
    in_16_bits = (base / "model.safetensors").stat().st_size / 2
    assert requested("peak") - before < 0.8 * in_16_bits


@slow
@pytest.mark.parametrize("form", ["fp8", "4 bits"])
def test_the_example_adapters_still_do_their_tasks(tmp_path, form):
    folder, options = locate(SMOL, True), {"quantization": "fp8", "emulate_rounding": True}
    if form == "4 bits":
        folder, options = quantize_model(folder, tmp_path, "awq", group=64)[0], {}
    local, examples = Local(folder, pages=1024, **options), Path(train.__file__).parent
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for name in train.TASKS:
        digest, cases = local.load(examples / name), train.held_out(name)
        prompts = (train.prompt_ids(tokenizer, text) for text in cases)
        answers = [local.submit(ids, digest, max_tokens=32, end_tokens=(2,)) for ids in prompts]
        local.run()
        texts = [tokenizer.decode(answer.tokens[:-1]) for answer in answers]
        right = sum(map(str.__eq__, texts, cases.values()))
        print(f"{form}, {name}: {right} of {len(cases)} are right")
        assert right >= 0.9 * len(cases)
