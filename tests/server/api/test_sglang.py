"""SGLang's `/generate` and control routes."""

import base64
import hashlib
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save

from tests.support.checks import TOLERANCE, prompt
from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.events import read_events
from tests.support.launcher import open_url
from tests.support.text import ID
from tests.support.tiny import WEIGHTS, Oracle

TEXT = "in the night"
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


def body(params=(), **fields):
    given = {} if "input_ids" in fields else {"text": TEXT}
    greedy = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    return given | {"sampling_params": greedy | dict(params)} | fields


def generate(server, params=(), **fields):
    status, reply = server.fetch("/generate", body(params, **fields))
    assert status == 200, reply
    return reply


def stream(server, params=(), **fields):
    *events, done = read_events(server.url + "/generate", body(params, stream=True, **fields))
    assert done == "[DONE]"
    return events


def test_one_prompt(tiny):
    reply = generate(tiny, lora_path="a", rid="mine", return_prompt_token_ids=True, other=1)
    same = tiny.complete(model="a", ignore_eos=True)
    [choice] = same["choices"]
    assert (reply["text"], reply["output_ids"]) == (choice["text"], choice["token_ids"])
    assert reply["output_ids"] != generate(tiny)["output_ids"]
    assert reply["prompt_token_ids"] == choice["prompt_token_ids"]
    expected = {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 16},
        "prompt_tokens": len(choice["prompt_token_ids"]),
        "completion_tokens": 16,
        "adapter_digest": same["adapter_digest"],
    }
    assert expected.items() <= reply["meta_info"].items()
    assert reply["meta_info"]["e2e_latency"] > 0


def test_defaults_are_the_routes_and_not_the_models(tiny):
    def ids(**params):
        return generate(tiny, sampling_params={"ignore_eos": True} | params)["output_ids"]

    first = ids(sampling_seed=1, top_p=None, stop=None, stream_interval=4, regex="")
    assert len(first) == 128
    assert first == ids(sampling_seed=1) != ids(sampling_seed=2)  # the model's file has top_k 1
    rest = generate(tiny, {"max_new_tokens": None}, input_ids=prompt(4090))
    assert len(rest["output_ids"]) == 6


def test_a_batch_has_its_own_values_for_each_prompt(tiny):
    replies = generate(
        tiny,
        text=[TEXT, "on a"],
        lora_path=["a", None],
        sampling_params=[{"temperature": 0, "max_new_tokens": k, "n": k - 1} for k in (3, 2)],
        return_logprob=[False, True],
        token_ids_logprob=[None, [5]],
        rid="r",
    )
    first, second = tiny.tokens(model="a")[:3], tiny.tokens(prompt="on a")[:2]
    assert [each["output_ids"] for each in replies] == [first, first, second]
    metas = [each["meta_info"] for each in replies]
    assert [meta["id"] for meta in metas] == ["r_0", "r_0", "r_1"]
    assert ["output_token_ids_logprobs" in meta for meta in metas] == [False, False, True]
    assert len(generate(tiny, input_ids=[[5, 6]])) == 1 and len(generate(tiny, {"n": 2})) == 2


@pytest.mark.parametrize("start", [-1, 0, 70, 80])
def test_logprobs_are_pefts(tiny, start):
    ids, asked = prompt(80), {"top_logprobs_num": 3, "token_ids_logprob": [9, 4]}
    reply = generate(
        tiny, input_ids=ids, lora_path="head", return_logprob=True, logprob_start_len=start, **asked
    )
    meta, whole = reply["meta_info"], ids + reply["output_ids"]
    rows = Oracle(tiny.files / "base", tiny.files / "head").distributions(whole)

    def triples(at, tokens):
        return [[pytest.approx(rows[at - 1, t].item(), abs=TOLERANCE), t, None] for t in tokens]

    for side, positions in ("input", range(start % 81, 80)), ("output", range(80, 96)):
        own = [triples(at, [whole[at]])[0] for at in positions]
        top = [triples(at, rows[at - 1].topk(3).indices.tolist()) for at in positions]
        listed = [triples(at, [9, 4]) for at in positions]
        if side == "input" and positions:
            own[0][0] = top[0] = listed[0] = None
        found = [meta[f"{side}_{kind}_logprobs"] for kind in ("token", "top", "token_ids")]
        assert found == [own, top, listed]


def test_a_prompt_can_be_scored_alone(tiny):
    asked = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    reply = generate(tiny, {"max_new_tokens": 0}, **asked)
    assert (reply["text"], reply["output_ids"]) == ("", [])
    assert "".join(text for *_, text in reply["meta_info"]["input_token_logprobs"]) == f"<s> {TEXT}"


def test_what_ended_it_is_named(tiny):
    forced = {"logit_bias": {ID["on"]: 100}, "ignore_eos": False}
    for params, text, matched in (
        ({"stop": "no"}, "o", "no"),
        ({"stop": ["no"], "no_stop_trim": True}, "ono", "no"),
        ({"stop_token_ids": [ID["on"]]}, "", ID["on"]),
        ({"logit_bias": {299: 100}}, "", 299),
    ):
        reply = generate(tiny, forced | params)
        finish = reply["meta_info"]["finish_reason"]
        assert (reply["text"], finish) == (text, {"type": "stop", "matched": matched})


def test_repetition_counts_the_output_only(tiny):
    ids = [*range(3, 300)]
    plain = generate(tiny, input_ids=ids)["output_ids"]
    penalized = generate(tiny, {"repetition_penalty": 1e5}, input_ids=ids)["output_ids"]
    assert penalized[0] == plain[0] and len(set(penalized)) == 16
    assert tiny.tokens(prompt=ids, repetition_penalty=1e5, ignore_eos=True) != penalized


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": "[a-c]{3}"}, "[a-c]{3}"),
        ({"ebnf": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json_schema": '{"enum": ["x", 7]}'}, '"x"|7'),
        ({"choice": ["up", "down"]}, "up|down"),
    ],
)
def test_constraints(tiny, params, pattern):
    assert re.fullmatch(pattern, generate(tiny, params | {"ignore_eos": False})["text"])


def test_a_structural_tag(tiny):
    tag = {"structures": [{"begin": "<a", "schema": {"const": 1}, "end": ">"}], "triggers": ["<"]}
    params = {"structural_tag": json.dumps(tag), "logit_bias": {ID["<0x3C>"]: 100}}
    assert re.match(r"<a\s*1\s*>", generate(tiny, params | {"ignore_eos": False})["text"])
    assert tiny.fetch("/generate", body(params | {"ebnf": 'root ::= "a"'}))[0] == 400


def test_a_stream_is_cumulative_unless_the_server_says_otherwise(tiny):
    fields = {"text": [TEXT, "on a"], "return_logprob": True, "logprob_start_len": 0}
    params, lists = {"max_new_tokens": 200}, ("input_token_logprobs", "output_token_logprobs")
    wholes, growing = generate(tiny, params, **fields), stream(tiny, params, **fields)
    with tiny.listen(incremental_streaming=True) as other:
        parts = stream(other, params, **fields)
    for index, whole in enumerate(wholes):
        *earlier, last = [event for event in growing if event["index"] == index]
        assert earlier and all(event["meta_info"]["finish_reason"] is None for event in earlier)
        assert all(whole["text"].startswith(event["text"]) for event in earlier)
        assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
        own = [event for event in parts if event["index"] == index]
        assert "".join(event["text"] for event in own) == whole["text"]
        assert [token for event in own for token in event["output_ids"]] == whole["output_ids"]
        assert own[-1]["meta_info"]["completion_tokens"] == 200
        for name in lists:
            tokens = [token for _, token, _ in whole["meta_info"][name]]
            assert [token for _, token, _ in last["meta_info"][name]] == tokens
            assert [token for each in own for _, token, _ in each["meta_info"][name]] == tokens
    assert "index" not in stream(tiny)[0]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"lora_path": "absent", "stream": True}, 404, "absent"),
        ({"lora_path": "nan"}, 424, "finite"),
        ({"lora_path": ["a", "a"]}, 400, "lora_path has 2 entries"),
        ({"inputs": "x"}, 400, "either"),
        ({"text": None}, 400, "either"),
        ({"text": "x", "input_ids": [1]}, 400, "either"),
        ({"text": []}, 400, "no prompt"),
        ({"text": ["x"] * 3000}, 400, "--max-prompts"),
        ({"input_ids": [1, [2]]}, 400, "mixes"),
        ({"input_ids": [300]}, 400, "vocabulary"),
        ({"params": {"seed": 1}}, 400, "unknown field `seed`"),
        ({"params": {"max_new_tokens": 4095}}, 400, "context length"),
        ({"params": {"stop_regex": "a"}}, 400, "stop_regex"),
        ({"params": {"regex": "a", "ebnf": "b"}}, 400, "not both"),
        ({"sampling_params": 3}, 400, "sampling_params"),
        ({"return_logprob": True, "logprob_start_len": 99}, 400, "logprob_start_len is 99"),
        ({"return_logprob": True, "token_ids_logprob": [2**63]}, 400, "token id"),
        ({"return_logprob": True, "token_ids_logprob": [300]}, 400, "vocabulary"),
        ({"custom_logit_processor": "gASV"}, 400, "no code from a request"),
        ({"image_data": ["cat.png"]}, 400, "image_data"),
        ({"adapters": {"a": 1}}, 400, "adapters"),
    ],
)
def test_refusals(tiny, fields, status, cause):
    found, reply = tiny.fetch("/generate", body(**fields))
    assert (found, cause in reply["error"]["message"]) == (status, True), reply


def test_abort_and_flush(tiny):
    def cached():
        return generate(tiny, input_ids=prompt(64))["meta_info"]["cached_tokens"]

    def finishes(running):
        return [each["meta_info"]["finish_reason"]["type"] for each in running.result(TIMEOUT)]

    with ThreadPoolExecutor() as pool:
        many = {"text": ["x"] * 8, "params": ENDLESS}
        mine, other = (pool.submit(generate, tiny, rid=rid, **many) for rid in ("one", "one2"))
        wait_until(lambda: (stats := tiny.stats()).running + stats.waiting == 16)
        assert tiny.fetch("/flush_cache")[0] == 400
        for rid in ("unknown", "one2_3", "one"):
            assert tiny.fetch("/abort_request", {"rid": rid}) == (200, "")
        assert finishes(mine) == ["abort"] * 8 and not other.done()
        assert tiny.fetch("/abort_request", {})[0] == 400
        flush = pool.submit(tiny.fetch, "/flush_cache?timeout=300", b"")
        tiny.fetch("/abort_request", {"abort_all": True})
        assert finishes(other)[3] == "abort"
        assert flush.result(TIMEOUT) == (200, "Cache flushed.\n")
    assert [cached() > 0, cached() > 0] == [False, True]
    assert (tiny.fetch("/flush_cache?timeout=300")[0], cached()) == (200, 0)
    assert tiny.fetch("/flush_cache?timeout=nan")[0] == 400


def test_an_aborted_stream_ends_properly(tiny):
    sent = body(ENDLESS, stream=True, rid="s", text=["x"] * 8)
    with open_url(tiny.url + "/generate", sent) as response:
        response.readline()
        tiny.fetch("/abort_request", {"rid": "s"})
        *_, last, done = response.read().decode().split("data: ")
    assert (json.loads(last)["meta_info"]["finish_reason"]["type"], done) == ("abort", "[DONE]\n\n")


def test_load_and_unload(tiny):
    load = {"lora_name": "late", "lora_path": str(tiny.files / "head"), "pinned": True}
    status, reply = tiny.fetch("/load_lora_adapter", load)
    assert (status, reply["success"], reply["error_message"]) == (200, True, "")
    assert reply["loaded_adapters"]["late"] == load["lora_path"]
    assert tiny.frontend.registry.get("late").pinned
    assert generate(tiny, lora_path="late")["text"] == generate(tiny, lora_path="head")["text"]
    for wrong, cause in (
        (load, "already been loaded"),
        ({"lora_name": "x", "lora_path": str(tiny.files)}, "adapter_config.json"),
        ({"lora_name": "x"}, "lora_path"),
    ):
        status, reply = tiny.fetch("/load_lora_adapter", wrong)
        assert (status, reply["success"], cause in reply["error_message"]) == (400, False, True)
        assert "late" in reply["loaded_adapters"]
    for expected in (200, 400):
        status, reply = tiny.fetch("/unload_lora_adapter", {"lora_name": "late"})
        assert (status, "late" in reply["loaded_adapters"]) == (expected, False)
    assert tiny.fetch("/generate", body(lora_path="late"))[0] == 404


def send_tensors(tiny, *payloads, **fields):
    sent = {
        "lora_name": "sent",
        "config_dict": json.loads((tiny.files / "a" / "adapter_config.json").read_text()),
        "serialized_named_tensors": [base64.encodebytes(each).decode() for each in payloads],
    }
    return tiny.fetch("/load_lora_adapter_from_tensors", sent | fields)


def test_tensors_come_as_safetensors(tiny):
    data = save(tensors := load_file(tiny.files / "a" / WEIGHTS))
    sums = {key: hashlib.sha256(t.numpy().tobytes()).hexdigest() for key, t in tensors.items()}
    for payloads, fields, cause in (
        ([data], {"expected_checksums": sums | {min(sums): "0"}}, min(sums)),
        ([data[:-1]], {"expected_checksums": sums}, "broken"),
        ([data[:-1]], {}, "not a valid safetensors"),
        ([data, save({"x": torch.ones(1)})], {}, "one whole adapter"),
        ([data], {"load_format": "flattened_bucket"}, "load_format"),
        ([], {"serialized_named_tensors": ["é"]}, "base64"),
    ):
        status, reply = send_tensors(tiny, *payloads, **fields)
        assert (status, cause in reply["error_message"]) == (400, True), reply
    status, reply = send_tensors(tiny, data, data, expected_checksums=sums)
    assert (status, reply["loaded_adapters"]["sent"]) == (200, "__tensor__")
    assert generate(tiny, lora_path="sent")["text"] == generate(tiny, lora_path="a")["text"]
    assert tiny.fetch("/unload_lora_adapter", {"lora_name": "sent"})[0] == 200


def test_a_pickle_is_never_read(tiny, tmp_path):
    class Marker:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "unpickled",)

    status, reply = send_tensors(tiny, data := pickle.dumps({"x": Marker()}))
    assert (status, "pickle" in reply["error_message"]) == (400, True)
    assert not (tmp_path / "unpickled").exists()
    pickle.loads(data)  # which shows that the marker works
    assert (tmp_path / "unpickled").exists()


def test_info_hides_the_keys(tiny):
    with tiny.listen(api_keys=("secret-1",), admin_api_key="secret-2") as other:
        key = {"Authorization": "Bearer secret-1"}
        assert other.fetch("/ready") == (200, "") and other.fetch("/server_info")[0] == 401
        server, model = (other.fetch(f"/get_{x}_info", None, key)[1] for x in ("server", "model"))
    assert "secret" not in json.dumps(server)
    assert (server["admin_api_key"], server["tp_size"], server["dtype"]) == ("***", 1, "float32")
    assert (server["context_length"], server["max_total_num_tokens"]) == (4096, 300 * 16)
    assert (model["served_model_name"], model["architectures"]) == ("tiny", ["LlamaForCausalLM"])
    assert tiny.fetch("/model_info") == (200, model)
