"""Trainers' ways to send an adapter, and the refusal of full weights."""

import pytest

from manylora.server.api.trainers.weights import ROUTES
from tests.support.launcher import fetch, serving

SKYRL = "/skyrl/v1/load_lora_adapter"


def body(server, name, folder, **fields):
    return {"lora_name": name, "lora_path": str(server.files / folder)} | fields


@pytest.mark.parametrize(
    ("path", "fields", "options"),
    [
        (SKYRL, {}, {}),
        ("/load_lora_adapter", {"load_inplace": True}, {}),
        ("/load_lora_adapter", {}, {"load_inplace": True}),
    ],
)
def test_a_name_gets_new_weights(tiny, path, fields, options):
    assert tiny.tokens(model="a") != tiny.tokens(model="head")
    with tiny.listen(**options) as server:
        for folder in ("a", "head"):
            assert server.fetch(path, body(tiny, "policy", folder, **fields))[0] == 200
            assert tiny.tokens(model="policy") == tiny.tokens(model=folder)
        assert server.fetch(path, body(tiny, "policy", "base", **fields))[0] in (400, 404)
    assert tiny.tokens(model="policy") == tiny.tokens(model="head")
    assert tiny.fetch("/v1/unload_lora_adapter", {"lora_name": "policy"})[0] == 200


def test_what_would_come_over_nccl_is_refused_with_the_way_to_send_an_adapter(tiny):
    for route in ROUTES[1:]:
        status, reply = tiny.fetch(route.path, {"update_info": {}})
        assert status == 400 and "/v1/load_lora_adapter" in reply["message"]
    status, reply = tiny.fetch(SKYRL, {"lora_name": "policy", "in_memory": True})
    assert status == 400 and "sync_mode" in reply["message"]


@pytest.mark.slow
def test_with_load_inplace_an_adapter_takes_the_base_models_first_name(tiny):
    def tokens(model):
        asked = {"model": model, "prompt": "in the night", "temperature": 0}
        reply = fetch(f"{server.url}/v1/completions", asked | {"return_token_ids": True})[1]
        return reply["choices"][0]["token_ids"]

    def load(name, folder):
        return fetch(f"{server.url}/load_lora_adapter", body(tiny, name, folder))[0]

    assert tiny.fetch("/load_lora_adapter", body(tiny, "tiny", "a"))[0] == 400
    flags = ["--served-model-name", "org/m", "base", "--load-inplace", "--pool-size", "8MiB"]
    with serving(tiny.files / "base", *flags) as server:
        assert tokens("org/m") == tiny.tokens()
        for folder in ("a", "head"):
            assert load("org/m", folder) == 200
            assert tokens("org/m") == tiny.tokens(model=folder) != tiny.tokens()
        assert load("base", "a") == 400
        assert tokens("base") == tokens("") == tiny.tokens()
