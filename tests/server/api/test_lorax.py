"""LoRAX's routes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from manylora.server.metrics.counters import COUNTERS
from tests.support.checks import TOLERANCE
from tests.support.deadlines import TIMEOUT, wait_until
from tests.support.events import read_events
from tests.support.launcher import open_url
from tests.support.text import ID
from tests.support.tiny import WEIGHTS, Oracle, save_adapter

TEXT = "in the night"
STRATEGIES = ("linear", "ties", "dare_linear", "dare_ties")


def body(**parameters):
    usual = {"max_new_tokens": 16, "ignore_eos_token": True, "details": True}
    return {"inputs": TEXT, "parameters": usual | parameters}


def generate(server, **parameters):
    status, reply = server.fetch("/generate", body(**parameters))
    assert status == 200, reply
    return reply


def ids(server, **parameters):
    return [token["id"] for token in generate(server, **parameters)["details"]["tokens"]]


def error(reply, oracle):
    """How far a reply's logprobs are from the oracle's."""
    tokens = reply["details"]["prefill"] + reply["details"]["tokens"]
    scores = oracle.score([token["id"] for token in tokens]).tolist()
    return max(abs(token["logprob"] - s) for token, s in zip(tokens[1:], scores, strict=True))


def test_details_are_pefts(tiny):
    reply = generate(tiny, adapter_id="head", decoder_input_details=True, return_k_alternatives=2)
    base, details = tiny.files / "base", reply["details"]
    assert error(reply, Oracle(base, tiny.files / "head")) < TOLERANCE
    assert error(reply, Oracle(base)) > 20 * TOLERANCE
    assert details["prefill"][0] == {"id": 1, "text": "<s>", "logprob": None}
    counts = {"prompt_tokens": len(details["prefill"]), "generated_tokens": 16, "skipped_tokens": 0}
    assert (counts | {"finish_reason": "length", "seed": None}).items() <= details.items()
    for token in details["tokens"]:
        assert [each["id"] == token["id"] for each in token["alternative_tokens"]] == [True, False]


def test_the_three_routes_agree(tiny):
    sent = body(adapter_id="a", max_new_tokens=200, return_full_text=True, top_k=None)
    with open_url(tiny.url + "/", sent) as response:
        [reply], headers = json.load(response), response.headers
    assert tiny.fetch("/generate", sent)[1]["generated_text"] == reply["generated_text"]
    names = "model-id", "adapter-id", "prompt-tokens", "generated-tokens", "total-tokens"
    assert [headers[f"x-{name}"] for name in names] == ["tiny", "a", "9", "200", "209"]
    tokens = reply["details"]["tokens"]
    assert TEXT + "".join(t["text"] for t in tokens if not t["special"]) == reply["generated_text"]
    for path, more in ("/", {"stream": True}), ("/generate_stream", {}):
        *earlier, last = events = read_events(tiny.url + path, sent | more)
        assert [event["token"]["text"] for event in events] == [token["text"] for token in tokens]
        assert {(event["generated_text"], event["details"]) for event in earlier} == {(None, None)}
        assert last["generated_text"] == reply["generated_text"]
        assert last["details"].items() <= reply["details"].items()
    assert generate(tiny, details=False).keys() == {"generated_text"}


def test_it_is_greedy_unless_asked_and_names_its_seed(tiny):
    greedy = tiny.tokens(ignore_eos=True)
    for same in ({}, {"temperature": 1, "seed": 3}, {"do_sample": True, "temperature": 0}):
        assert ids(tiny, **same) == greedy
    for asked in ({"do_sample": True}, {"temperature": 2}, {"top_k": 99}, {"top_p": 0.9}):
        details = generate(tiny, **asked)["details"]
        sampled = [token["id"] for token in details["tokens"]]
        assert greedy != sampled == ids(tiny, seed=details["seed"], **asked)


def test_best_of_gives_the_likeliest(tiny):
    details = generate(tiny, do_sample=True, best_of=4, seed=2**64 - 1)["details"]
    every = [details, *details["best_of_sequences"]]
    sums = [sum(token["logprob"] for token in each["tokens"]) for each in every]
    assert sums == sorted(set(sums), reverse=True) and len(sums) == 4


def test_stops_truncation_and_schemas(tiny):
    schema = {"type": "json_object", "schema": {"const": "stop here"}}
    whole = generate(tiny, response_format=schema, ignore_eos_token=False, max_new_tokens=30)
    assert whole["details"]["finish_reason"] == "eos_token"
    assert json.loads(whole["generated_text"]) == "stop here"
    cut = generate(tiny, response_format=schema, ignore_eos_token=False, stop=["op"])
    assert (cut["generated_text"], cut["details"]["finish_reason"]) == ('"stop', "stop_sequence")
    prefill = generate(tiny, truncate=2, decoder_input_details=True)["details"]["prefill"]
    assert [token["id"] for token in prefill] == [ID["h"], ID["t"]]


def merge(ids=("a", "head"), weights=(1, 1), **more):
    return {"merged_adapters": {"ids": ids, "weights": weights} | more}


@pytest.mark.parametrize(
    ("parameters", "status", "kind", "cause"),
    [
        ({"adapter_id": "absent"}, 404, "not_found", "absent"),
        ({"adapter_id": "nan"}, 424, "generation", "finite"),
        ({"max_new_tokens": 0}, 422, "validation", "max_new_tokens"),
        ({"max_new_tokens": 4090}, 422, "validation", "context length"),
        ({"temperature": -1}, 422, "validation", "temperature"),
        ({"typical_p": 0.5}, 422, "validation", "typical_p"),
        ({"watermark": True}, 422, "validation", "watermark"),
        ({"best_of": 2}, 422, "validation", "best_of"),
        (merge() | {"adapter_id": "a"}, 422, "validation", "not both"),
        (merge([], []), 422, "validation", "ids"),
        (merge(weights=[1]), 422, "validation", "as many weights"),
        (merge(weights=[1, "nan"]), 422, "validation", "weights"),
        (merge(merge_strategy="svd"), 422, "validation", "merge_strategy"),
        (merge(density=2), 422, "validation", "density"),
        (merge(["a", ""]), 422, "validation", "base model"),
        (merge(["a", "absent"]), 404, "not_found", "absent"),
        (merge(["a", "big"]), 424, "generation", "rank is 64"),
    ],
)
def test_refusals(tiny, parameters, status, kind, cause):
    for path in ("/", "/generate", "/generate_stream"):
        found, reply = tiny.fetch(path, body(**parameters))
        assert (found, reply["error_type"], cause in reply["error"]) == (status, kind, True), reply


def test_a_merge_is_peft_on_the_summed_factors_and_follows_a_replace(tiny, tmp_path):
    base, first = tiny.files / "base", tiny.files / "a"
    registry, parameters = tiny.frontend.registry, merge(["a", "second"], [0.8, -0.6])
    for seed in (7, 8):
        second = save_adapter(tmp_path / f"second{seed}", base, seed, lora_alpha=64)
        tiny.background.run(registry.load("second", str(second), replace=True))
        summed = shutil.copytree(first, tmp_path / f"summed{seed}")
        ours, theirs = load_file(first / WEIGHTS), load_file(second / WEIGHTS)
        save_file({key: 0.8 * ours[key] - 0.6 * theirs[key] for key in ours}, summed / WEIGHTS)
        reply = generate(tiny, decoder_input_details=True, **parameters)
        assert error(reply, Oracle(base, summed)) < TOLERANCE
        assert error(reply, Oracle(base, first)) > 20 * TOLERANCE
    tiny.background.run(registry.remove("second"))
    for path in ("/v1/models", "/v1/adapters", "/metrics"):
        assert "<merge" not in str(tiny.fetch(path)[1])
    assert not any("<merge" in name for name in tiny.app[COUNTERS].adapters)


def test_every_strategy_repeats_and_one_id_ignores_its_weight(tiny):
    asked = [merge(merge_strategy=name, density=0.5) for name in STRATEGIES]
    answers = [tuple(ids(tiny, **each)) for each in asked * 2]
    assert answers[:4] == answers[4:] and len(set(answers)) == 4
    assert ids(tiny, **merge(["a"], [0.01])) == ids(tiny, adapter_id="a")


def test_a_merge_that_left_the_engine_is_made_again(tiny):
    sent = body(**merge(merge_strategy="dare_ties", density=0.7))
    with open_url(tiny.url + "/generate", sent) as response:
        first, digest = json.load(response), response.headers["x-adapter-digest"]
    engine = tiny.frontend.engine

    async def evict():
        engine.forget(digest)
        return await engine.places()

    wait_until(lambda: digest not in tiny.background.run(evict()))
    assert tiny.fetch("/generate", sent)[1]["generated_text"] == first["generated_text"]


def test_the_default_adapter(tiny):
    with tiny.listen(default_adapter="a") as other:
        assert ids(other) == ids(other, adapter_id="") == ids(tiny, adapter_id="a")
        assert ids(other, adapter_id="tiny") == ids(tiny) != ids(other)


def test_a_folder_is_fetched_only_if_allowed_and_in_a_root(tiny, tmp_path):
    inside = str(shutil.copytree(tiny.files / "head", tmp_path / "é %"))
    assert tiny.fetch("/", body(adapter_id=inside))[0] == 404
    with tiny.listen(fetch_adapters=True) as other:
        status, reply = other.fetch("/", body(adapter_id=inside))
        assert (status, "--lora-root" in reply["error"]) == (403, True)
        assert "loopback" not in reply["error"]
    with tiny.listen(fetch_adapters=True, lora_roots=(str(tmp_path),)) as other:
        for given, source, status in (
            (str(tiny.files / "a"), "local", 403),
            (str(tmp_path / "absent"), "local", 404),
            ("name/1", "pbase", 422),
        ):
            assert other.fetch("/", body(adapter_id=given, adapter_source=source))[0] == status
        with ThreadPoolExecutor(8) as pool:
            answers = [
                *pool.map(lambda _: ids(other, adapter_id=inside), range(8), timeout=TIMEOUT)
            ]
        assert answers == [ids(tiny, adapter_id="head")] * 8
        with open_url(other.url + "/", body(adapter_id=inside)) as response:
            assert response.headers["x-adapter-id"].endswith("/%C3%A9 %25")
    tiny.background.run(tiny.frontend.unload(inside))


def test_fetched_names_give_way_to_newer_ones(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("manylora.server.api.lorax.selection.MAX_FETCHED", 2)
    a, b, c, d = names = [str(shutil.copytree(tiny.files / "a", tmp_path / n)) for n in "abcd"]

    def after(*used):
        for name in used:
            generate(other, adapter_id=name, max_new_tokens=1)
        return [name for name in names if name in tiny.frontend.registry]

    with tiny.listen(fetch_adapters=True, lora_roots=(str(tmp_path),)) as other:
        assert after(a, b, a, c) == [a, c]
        tiny.background.run(tiny.frontend.load(a, d, replace=True))
        assert after(b, d) == [a, b, d]
    for name in (a, b, d):
        tiny.background.run(tiny.frontend.unload(name))


def test_info(tiny):
    expected = {"model_id": "tiny", "max_input_length": 4095, "max_total_tokens": 4096}
    assert expected.items() <= tiny.fetch("/info")[1].items()
