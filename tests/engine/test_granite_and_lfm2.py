"""Granite 4 and LFM2: Mamba-2 and short convolutions, beside blocks of older families."""

import pytest
from transformers import AutoConfig

from manylora.checkpoint.source import locate
from manylora.models.registry import parse_config
from manylora.spec.errors import ModelError
from tests.engine.test_families import run_together
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import HYBRIDS, save_family

slow = pytest.mark.slow
MIXERS = ["in_proj", "out_proj", "q_proj", "v_proj"]
NORMS = ["norm", "operator_norm", "k_layernorm", "embedding_norm"]


def save_adapters(folder, base):
    forms = {
        "all-linear": {"r": 5},
        "dora": {"target_modules": MIXERS, "use_dora": True, "modules_to_save": NORMS},
    }
    return {name: save_adapter(folder / name, base, **form) for name, form in forms.items()}


@pytest.mark.parametrize("name", ["granitemoehybrid", "granitemoehybrid-experts", "lfm2"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_mixed_batch_in_chunks_and_from_the_cache(name, device, tmp_path):
    base = save_family(tmp_path, name)
    run_together(base, save_adapters(tmp_path, base), budgets=[23], device=device, max_num_seqs=16)


@slow
@pytest.mark.parametrize(
    ("name", "form"), [("granitemoehybrid-experts", "fp8-small-blocks"), ("lfm2", "gptq-4")]
)
def test_quantized_over_two_ranks(name, form, tmp_path):
    quantized, plain = quantize_model(save_family(tmp_path, name), tmp_path, form)
    paths = save_adapters(tmp_path, plain)
    with engines(quantized, tp=2, max_num_batched_tokens=50) as remote:
        answers = {path: remote.submit(prompt(60), remote.load(path)) for path in paths.values()}
        remote.finish(*answers.values())
    for path, answer in answers.items():
        assert_matches(answer, Oracle(plain, path), Oracle(plain))


@slow
@pytest.mark.timeout(1800)
def test_a_published_granite_with_an_adapter(tmp_path):
    base = locate("ibm-granite/granite-4.0-350m", weights=True)
    path = save_adapter(tmp_path, base, strength=0.1)
    local = Local(base, dtype="float32", pages=128, host_pages=128, max_model_len=128)
    answer = local.generate(prompt(30), local.load(path))
    del local
    assert_matches(answer, Oracle(base, path), unlike=Oracle(base))


def test_lfm2_has_the_defaults_of_transformers():
    defaults = AutoConfig.for_model("lfm2", full_attn_idxs=[2, 5]).to_dict()
    keys = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    model = parse_config({key: defaults[key] for key in (*keys, "full_attn_idxs")})
    assert model == parse_config(defaults)
    assert list(model.attentions) == [2, 5]


@pytest.mark.parametrize(
    "change", [{"mamba_n_groups": 2}, {"mamba_d_state": 256}, {"time_step_limit": [0.1, 1.0]}]
)
def test_what_granite_does_not_compute_is_refused_by_name(change):
    fields = HYBRIDS["granitemoehybrid"] | {"mamba_n_heads": 128}
    config = AutoConfig.for_model("granitemoehybrid", **fields).to_dict()
    assert parse_config(config).layers[0].recurrent.value_dim == 64
    with pytest.raises(ModelError, match=next(iter(change))):
        parse_config(config | change)
