"""The experts that replies name are those that transformers' routers choose."""

import base64
import io
from functools import partial

import numpy as np
import pytest
import torch

from manylora import LLM, ModelError, RequestError, Sampling
from tests.support.checks import prompt
from tests.support.launcher import fetch, serving
from tests.support.local import Local
from tests.support.text import save_tokenizer
from tests.support.tiny import Oracle, save_adapter, save_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    base = save_tokenizer(save_model(folder / "base", "qwen3_moe"))
    return base, save_adapter(folder / "a", base, target_modules=["q_proj", "o_proj"])


def routers_choices(files, tokens):
    """[tokens - 1, layers, experts of a token], each token's in ascending order."""
    model = Oracle(*files).model
    layers = model.base_model.model.model.layers
    chosen = torch.zeros(len(tokens) - 1, len(layers), model.config.num_experts_per_tok)

    def record(index, _router, _inputs, output):
        chosen[:, index] = output[-1]

    for index, layer in enumerate(layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.gate.register_forward_hook(partial(record, index))
    with torch.no_grad():
        model(torch.tensor([tokens[:-1]]))
    assert chosen.max() > 1
    return np.sort(chosen.numpy())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_chunks_cache_hits_and_preemption(files, device):
    sizes = {"pages": 16, "max_num_batched_tokens": 16, "max_model_len": 96}
    local = Local(files[0], device=device, return_routed_experts=True, speculation="auto", **sizes)
    digest = local.load(files[1])
    options = {"return_routed_experts": True, "max_tokens": 40}
    starts = [0, 0, 20, 37, 0]
    answers = [
        local.submit(prompt(37), digest, routed_experts_prompt_start=start, **options)
        for start in starts
    ]
    local.run()
    expected = routers_choices(files, prompt(37) + answers[0].tokens)
    for start, answer in zip(starts, answers, strict=True):
        routes = np.frombuffer(b"".join(output.routes for output in answer.outputs), np.int16)
        assert np.array_equal(np.sort(routes.reshape(-1, *expected.shape[1:])), expected[start:])
    assert local.engine.stats().preemptions and answers[3].outputs[0].cached_tokens


def test_they_are_refused_without_the_flag_or_without_experts(tiny):
    status, reply = tiny.fetch("/v1/completions", {"prompt": "in", "return_routed_experts": True})
    assert status == 400 and "--return-routed-experts" in reply["message"]
    with pytest.raises(ModelError, match="routed experts"):
        Local(tiny.files / "base", return_routed_experts=True)


def test_a_start_needs_the_requests_own_field():
    with pytest.raises(RequestError, match="needs return_routed_experts to be true"):
        Sampling(routed_experts_prompt_start=3, return_routed_experts=False)


@pytest.mark.slow
def test_each_dialect_has_them_in_its_own_form(files):
    flags = ["--lora", f"a={files[1]}", "--pool-size", "8MiB", "--enable-return-routed-experts"]
    greedy = {"temperature": 0, "max_tokens": 5}
    with serving(files[0], *flags) as server:

        def ask(path, **body):
            status, reply = fetch(server.url + path, {"model": "a"} | body)
            assert status == 200, reply
            return reply["choices"][0] if "choices" in reply else reply["meta_info"]

        by_ids = ask("/inference/v1/generate", token_ids=prompt(9), sampling_params=greedy)
        expected = routers_choices(files, prompt(9) + by_ids["token_ids"])
        for choice in (by_ids, ask("/v1/completions", prompt=prompt(9), **greedy)):
            routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            assert np.array_equal(np.sort(routes), expected)
        sglang = {
            "input_ids": prompt(9),
            "sampling_params": {"temperature": 0, "max_new_tokens": 5},
        }
        flat = base64.b64decode(
            ask("/generate", return_routed_experts=True, **sglang)["routed_experts"]
        )
        assert np.array_equal(np.frombuffer(flat, np.int32), routes.ravel())
        assert "routed_experts" not in ask("/generate", **sglang)


@pytest.mark.slow
def test_with_data_parallel_attention(files):
    options = {"device": "cpu", "pool_size": "8MiB", "tp": 2, "enable_dp_attention": True}
    with LLM(files[0], {"a": files[1]}, return_routed_experts=True, **options) as llm:
        sampling = Sampling(max_tokens=4, return_routed_experts=True)
        for result in llm.generate(
            [prompt(length) for length in (7, 12, 20)], sampling, adapter="a"
        ):
            expected = routers_choices(files, result.prompt_token_ids + result.token_ids)
            assert np.array_equal(np.sort(result.routed_experts), expected)
