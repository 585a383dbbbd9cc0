"""Long replies are made and written in slices, between which the event loop runs."""

import asyncio
import json

import pytest

from manylora.frontend.results import PackedLogprobs
from manylora.server.large_json import json_stream
from manylora.server.large_json.json_stream import (
    SLICE_BYTES,
    GrowingList,
    encode_in_pieces,
    join_into_slices,
)
from tests.support.launcher import open_url


def decoded(value):
    return json.loads(b"".join(encode_in_pieces(value)))


def test_iterators_become_lists_at_any_depth_and_text_cannot_pose_as_one():
    value = {"\0": iter([{"b": iter([]), "c": "\0"}, iter([1, None])]), "d": map(str, [2])}
    assert decoded(value) == {"\0": [{"b": [], "c": "\0"}, [1, None]], "d": ["2"]}
    with pytest.raises(TypeError, match="a range cannot"):
        decoded({"a": range(3)})


def test_a_slice_makes_only_the_items_in_it():
    items = iter(["x" * 1000] * 1000)
    first = next(join_into_slices(encode_in_pieces({"a": items})))
    assert SLICE_BYTES <= len(first) < SLICE_BYTES + 1003
    assert 1000 - len(list(items)) == first.count(b"x") // 1000


def test_a_growing_list_repeats_what_it_has_had(monkeypatch):
    monkeypatch.setattr(json_stream, "SLICE_BYTES", 10)
    growing, expected = GrowingList(), []
    for items in ([], [None], [[1, "a"]] * 5, [], [2]):
        expected += items
        assert decoded(growing.extended_by(items)) == expected


TOKENS = 300
PROMPT = [5] * TOKENS
CHAT = {"messages": [{"role": "user", "content": "z" * TOKENS}], "max_tokens": 1}
SGLANG = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
LORAX = {"max_new_tokens": TOKENS, "ignore_eos_token": True, "return_k_alternatives": 100}
ECHO = {"prompt": PROMPT, "max_tokens": 1, "echo": True, "logprobs": 100}
LONG_REPLIES = {
    "echo": ("/v1/completions", ECHO),
    "prompt_logprobs": ("/v1/completions", {"prompt": PROMPT, "prompt_logprobs": 100}),
    "chat": ("/v1/chat/completions", CHAT | {"prompt_logprobs": 100}),
    "sglang": ("/generate", SGLANG | {"logprob_start_len": 0, "top_logprobs_num": 100}),
    "lorax": ("/", {"inputs": "a", "parameters": LORAX | {"details": True}}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", LONG_REPLIES)
def test_no_round_of_the_event_loop_unpacks_much_of_a_long_reply(tiny, monkeypatch, kind, stream):
    unpack, rounds = PackedLogprobs._unpack, []

    def counting(*arguments):
        if not rounds or rounds[-1]["over"]:
            rounds.append({"positions": 0, "over": False})
            asyncio.get_running_loop().call_soon(rounds[-1].update, {"over": True})
        rounds[-1]["positions"] += 1
        return unpack(*arguments)

    monkeypatch.setattr(PackedLogprobs, "_unpack", counting)
    path, body = LONG_REPLIES[kind]
    with open_url(tiny.url + path, body | {"stream": stream}) as response:
        text = response.read()
        assert response.status == 200 and response.headers.get_content_charset() == "utf-8"
    json.loads(text.split(b"\n\n")[0].removeprefix(b"data: "))
    positions = [each["positions"] for each in rounds]
    assert sum(positions) >= TOKENS - 1 and max(positions) < TOKENS // 3
