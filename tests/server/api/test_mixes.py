"""Mixes and `adapter_digest`, over HTTP and in a file of requests."""

import io
import json

import pytest

from manylora.server.api.openai.lines import answer_lines

HELLO = [{"role": "user", "content": "hello"}]
MIX = {"a": 2, "head": -0.5}


def test_replies_and_chunks_name_what_made_them(tiny):
    digests = {entry.name: entry.digest for entry in tiny.frontend.registry.entries()}
    assert tiny.complete()["adapter_digest"] is None
    assert tiny.complete(model="a", n=2)["adapter_digest"] == digests["a"]
    each = tiny.complete(prompt=["x", "y"], lora_path=["head", None], n=2)
    assert each["adapter_digest"] == [digests["head"], None]
    mixed = tiny.complete(adapters=MIX)["adapter_digest"]
    assert mixed not in (None, *digests.values())
    chunks = tiny.client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"adapters": MIX},
    )
    assert {chunk.adapter_digest for chunk in chunks} == {mixed}


def test_a_mix_changes_the_answer_here_and_in_a_file(tiny):
    assert tiny.tokens(adapters={"a": 1}) == tiny.tokens(model="a") != tiny.tokens(adapters=MIX)
    body = {"prompt": "in the night", "temperature": 0, "return_token_ids": True, "adapters": MIX}
    output = io.BytesIO()
    tiny.background.run(answer_lines([(1, json.dumps(body).encode())], tiny.frontend, output))
    assert json.loads(output.getvalue())["choices"][0]["token_ids"] == tiny.tokens(adapters=MIX)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"adapters": {"a": 1, "absent": 1}}, 404, "absent"),
        ({"adapters": {"tiny": 1}}, 404, "tiny"),
        ({"adapters": {"a": 1}, "model": "head"}, 400, "also names 'head'"),
        ({"adapters": {"a": 1}, "lora_path": "head"}, 400, "also names 'head'"),
        ({"adapters": {"a": None}}, 400, "weights from"),
        ({"adapters": {"a": 1e300}}, 400, "weights from"),
        ({"adapters": ["a"]}, 400, "adapters"),
    ],
)
def test_wrong_mixes(tiny, fields, status, cause):
    found, reply = tiny.fetch("/v1/completions", {"prompt": "x"} | fields)
    assert (found, cause in reply["message"]) == (status, True), reply
