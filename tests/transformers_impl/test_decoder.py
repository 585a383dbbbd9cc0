"""The engine with `--model-impl transformers`, against transformers + PEFT."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from manylora import LLM, Sampling
from manylora.adapters.formats.peft import read_adapter
from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import locate
from manylora.cli.check import check
from manylora.runner import startup
from manylora.spec.errors import AdapterError, ModelError
from manylora.transformers_impl.tracing import trace_model
from tests.support.any_decoder import assert_exact, save_tiny
from tests.support.checks import TOLERANCE, assert_matches, expected, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
FLAG = {"model_impl": "transformers"}
GPU = {"device": "cuda", "pages": 2048}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2", n_layer=2)


def test_learned_positions_and_conv1d(gpt2, tmp_path):
    assert_exact(gpt2, tmp_path)


def test_gpt2_does_not_read_its_tokens_on_the_host(gpt2, monkeypatch):
    """It would look for a pad token in them, which no CUDA graph can do."""
    local = Local(gpt2, **FLAG)
    assert local.engine.runner.model.model.config.pad_token_id is not None
    searches = []
    monkeypatch.setattr(torch.Tensor, "__contains__", lambda *args: searches.append(args))
    local.generate(prompt(3))
    assert not searches


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_neox",  # partial rotary, parallel blocks, and a head that checkpoints name otherwise
        "phi",  # a bias on the head
        "cohere2",  # windows and a logit scale
        "gemma2",  # soft caps and a scaled embedding
        "gpt_oss",  # sinks and experts
        "deepseek_v3",  # values that are narrower than keys
    ],
)
def test_other_ingredients(model_type, tmp_path):
    assert_exact(save_tiny(tmp_path / "base", model_type), tmp_path)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 2}])
def test_the_self_check_fits_the_smallest_limits(gpt2, limits):
    local = Local(gpt2, max_model_len=12, **FLAG, **limits)
    assert_matches(local.generate(prompt(3)), Oracle(gpt2))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("axis", [0, 1], ids=["across sequences", "along a sequence"])
def test_the_self_check_finds_mixing_outside_attention(gpt2, monkeypatch, dtype, axis):
    Local(gpt2, dtype=dtype, **FLAG)
    forward = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: forward(self, x + x.roll(1, axis) / 4))
    with pytest.raises(ModelError, match=r"the input of transformer\.h\.0\.mlp\.c_fc differs"):
        Local(gpt2, dtype=dtype, **FLAG)


def test_a_missing_tensor_is_not_made_up(tmp_path):
    file = save_tiny(tmp_path, "gpt2", n_layer=1) / "model.safetensors"
    tensors = load_file(file)
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, file, metadata={"format": "pt"})
    with pytest.raises(ModelError, match=r"has no transformer\.ln_f\.bias"):
        Local(tmp_path, **FLAG)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"modules_to_save": ["ln_f"]}, "uses modules_to_save"),
        ({"bias": "lora_only"}, r"holds .*c_attn\.base_layer\.bias"),
        ({"retrained": [5], "embeddings": True}, "replaces or resizes the embedding"),
        ({"target_modules": ["wpe"]}, "wpe.* fits no module"),
    ],
)
def test_other_forms_are_refused_by_name(gpt2, tmp_path, form, reason):
    model = trace_model(gpt2)
    adapter = save_adapter(tmp_path, gpt2, **form)
    with pytest.raises(AdapterError, match=f"{reason}.*--model-impl transformers"):
        read_adapter(str(adapter), model, "float32", Checkpoint.of(model, gpt2).module_weight)


def test_check_takes_the_flag_and_an_unchanged_embedding(gpt2, tmp_path, capsys):
    adapter = save_adapter(tmp_path, gpt2, target_modules=["c_attn", "wte"], embeddings=True)
    check(str(gpt2), str(adapter), model_impl="transformers")
    assert "on c_attn x 2, embed_tokens" in capsys.readouterr().out


def test_lora_on_a_head_with_a_bias_needs_no_weights_but_a_trained_bias_is_refused(
    tmp_path, capsys
):
    base = save_tiny(tmp_path / "base", "phi", num_hidden_layers=1)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["lm_head"])
    assert any(key.endswith(".bias") for key in load_file(adapter / "adapter_model.safetensors"))
    check(str(base), str(adapter), model_impl="transformers")
    assert "lm_head" in capsys.readouterr().out
    model = trace_model(base)
    assert not read_adapter(str(adapter), model, "float32", lambda *_: None).has_extras

    trained = save_adapter(tmp_path / "trained", base, target_modules=["lm_head"], bias="lora_only")
    with pytest.raises(AdapterError, match="only plain LoRA"):
        read_adapter(str(trained), model, "float32", Checkpoint.of(model, base).module_weight)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run on it")
def test_in_the_interpreter(tmp_path, monkeypatch):
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr(startup, "make_backend", backend)
    base = save_tiny(tmp_path / "base", "phi", num_hidden_layers=1)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["k_proj", "fc2", "lm_head"])
    local = Local(base, max_num_batched_tokens=16, **FLAG)
    adapted = local.submit(prompt(20), local.load(adapter), max_tokens=2)
    plain = local.generate(prompt(3), max_tokens=2)
    assert_matches(adapted, Oracle(base, adapter), unlike=Oracle(base))
    assert_matches(plain, Oracle(base))


@pytest.mark.slow
def test_the_real_gpt2_with_an_adapter(tmp_path):
    base = locate("openai-community/gpt2", weights=True)
    adapter = save_adapter(tmp_path, base, r=12, strength=0.5)
    tokens = AutoTokenizer.from_pretrained(base).encode("The capital of France is a city that " * 4)
    options = {"device": "cpu", "pool_size": "256MiB", "max_num_batched_tokens": 24}
    sampling = Sampling(temperature=0, max_tokens=8, logprobs=0)
    with LLM("openai-community/gpt2", {"a": adapter}, **FLAG, **options) as llm:
        results = llm.generate([tokens, tokens], sampling, adapter=["a", None])
    assert abs(results[0].logprobs[-1].logprob - results[1].logprobs[-1].logprob) > 0.1
    for result, path in zip(results, (adapter, None), strict=True):
        scores = Oracle(base, path).score(tokens + result.token_ids)[len(tokens) - 1 :]
        ours = torch.tensor([each.logprob for each in result.logprobs])
        torch.testing.assert_close(ours, scores, atol=TOLERANCE, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2"])
def test_under_graphs_in_float32(model_type, tmp_path):
    local = assert_exact(save_tiny(tmp_path / "base", model_type), tmp_path, **GPU)
    assert local.engine.runner.graphs
    assert local.engine.stats().late_compiles == 0


@pytest.mark.gpu
def test_under_graphs_in_bfloat16(tmp_path):
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128}
    base = save_tiny(tmp_path / "base", "llama", intermediate_size=1408, **sizes)
    Oracle(base, dtype=torch.bfloat16).model.float().save_pretrained(base)
    adapter = save_adapter(tmp_path / "adapter", base, r=16)
    local = Local(base, dtype="bfloat16", max_num_batched_tokens=64, max_num_seqs=8, **FLAG, **GPU)
    assert local.engine.runner.graphs
    local.submit(prompt(30), max_tokens=40)
    answer = local.generate(prompt(150), local.load(adapter), max_tokens=40, logprobs=8)

    ids = torch.tensor([output.logprob.top_ids for output in answer.outputs])
    ours = torch.tensor([output.logprob.top_values for output in answer.outputs])
    exact = expected(answer, Oracle(base, adapter)).gather(1, ids)
    peft = expected(answer, Oracle(base, adapter, torch.bfloat16, "cuda")).gather(1, ids)
    plain = expected(answer, Oracle(base)).gather(1, ids)
    assert (ours - exact).norm() <= 2 * (peft - exact).norm() < (plain - exact).norm() / 3


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_runs_without_graphs(gpt2, tmp_path, monkeypatch, caplog):
    forward = GPT2MLP.forward

    def waiting(self, x):
        x.sum().item()
        return forward(self, x)

    monkeypatch.setattr(GPT2MLP, "forward", waiting)
    assert assert_exact(gpt2, tmp_path, **GPU).engine.runner.graphs is None
    assert "runs without CUDA graphs" in caplog.text
