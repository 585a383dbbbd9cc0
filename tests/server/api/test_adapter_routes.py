"""Loading and unloading over HTTP, and who may."""

import shutil

import pytest
from aiohttp import test_utils

from manylora.server.app import make_app
from manylora.server.auth.access import is_loopback
from manylora.spec.options import ServerOptions
from tests.support.deadlines import run_async
from tests.support.launcher import COMPLETIONS_ARE_FINE
from tests.support.tiny import save_adapter, save_model

pytestmark = COMPLETIONS_ARE_FINE


def load(tiny, name, path, headers=(), **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return tiny.fetch("/v1/load_lora_adapter", body, headers)


def unload(tiny, name, headers=()):
    return tiny.fetch("/v1/unload_lora_adapter", {"lora_name": name}, headers)


def names(tiny):
    return [card.id for card in tiny.client.models.list()]


def test_load_replace_and_unload(tiny):
    assert load(tiny, "é/x", tiny.files / "a") == (
        200,
        "Success: LoRA adapter 'é/x' added successfully.",
    )
    assert tiny.tokens(model="é/x") == tiny.tokens(model="a")
    assert tiny.client.models.retrieve("é/x").root == str(tiny.files / "a")
    status, reply = load(tiny, "é/x", tiny.files / "head")
    assert (status, reply["type"]) == (400, "InvalidUserInput")
    assert "has already been loaded" in reply["message"] and "load_inplace" in reply["message"]
    assert load(tiny, "é/x", tiny.files / "head", load_inplace=True)[0] == 200
    assert tiny.tokens(model="é/x") == tiny.tokens(model="head") != tiny.tokens(model="a")
    assert unload(tiny, "é/x") == (200, "Success: LoRA adapter 'é/x' removed successfully.")
    assert unload(tiny, "é/x")[0] == 404
    assert tiny.fetch("/v1/completions", {"model": "é/x", "prompt": "a"})[0] == 404


def test_bad_adapters_are_refused_while_a_stream_goes_on(tiny, tmp_path):
    save_adapter(tmp_path / "wide", save_model(tmp_path / "other", hidden_size=32))
    cut = shutil.copytree(tiny.files / "a", tmp_path / "cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    request = {"model": "a", "prompt": "a", "temperature": 0, "max_tokens": 200}
    solo, before = tiny.complete(**request, ignore_eos=True), names(tiny)
    stream = tiny.client.completions.create(**request, stream=True, extra_body={"ignore_eos": True})
    for name, path, status, cause in [
        ("a", tmp_path / "wide", 400, "this model's"),
        ("a", tmp_path / "cut", 400, "cut off"),
        ("x", tmp_path / "nothing", 404, "nothing"),
        ("x", tmp_path / "other", 404, "no adapter_config.json"),
        ("x", "/a\0b", 400, "null character"),
        ("x", "", 400, "lora_path"),
        ("", tiny.files / "a", 400, "lora_name"),
        ("tiny", tiny.files / "a", 400, "base model's name"),
        ("x\r\ny", tiny.files / "a", 400, "control character"),
    ]:
        found, reply = load(tiny, name, path, load_inplace=True)
        assert (found, cause in reply["message"]) == (status, True), reply
    assert "".join(chunk.choices[0].text for chunk in stream) == solo["choices"][0]["text"]
    assert names(tiny) == before
    assert tiny.complete(**request, ignore_eos=True)["choices"] == solo["choices"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "127.0.0.1.page.example:8000"},
    ],
)
def test_a_page_of_another_origin_may_not(tiny, headers):
    before = names(tiny)
    assert load(tiny, "x", tiny.files / "a", headers)[0] == unload(tiny, "a", headers)[0] == 403
    assert names(tiny) == before


def test_a_page_of_the_same_origin_may(tiny):
    assert load(tiny, "x", tiny.files / "a", {"Origin": tiny.url})[0] == 200
    assert unload(tiny, "x", {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"})[0] == 200


def test_nobody_may_on_a_server_that_listens_beyond_loopback(tiny):
    async def statuses():
        app = make_app(tiny.frontend, ServerOptions(), loopback_only=is_loopback("0.0.0.0"))
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            body = {"lora_name": "a", "lora_path": str(tiny.files / "a"), "load_inplace": True}
            routes = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
            return [(await client.post(route, json=body)).status for route in routes]

    assert run_async(statuses()) == [403, 403]
