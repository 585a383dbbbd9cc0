"""Nothing of one tenant reaches another, by any route in the table.

Each route is called with a body that works, once for the caller's own adapter and once for each way
of naming another's. A new route fails here until `BODIES` says how to call it.
"""

import base64
import json
import re

import pytest

from manylora.adapters.storage.adapter_files import CONFIG, WEIGHTS
from manylora.server.app import ROUTES
from tests.support.hosting import Client

SECRET = "secret-recipe"
CHAT = {"messages": [{"role": "user", "content": "in the night"}], "max_tokens": 1}
LORAX = {"inputs": "in the night", "parameters": {"max_new_tokens": 1}}
#: For each path that takes a POST, bodies that lack only the adapter. None: it takes no adapter.
BODIES = {
    "/v1/completions": [{"prompt": "in the night", "max_tokens": 1}],
    "/v1/chat/completions": [CHAT],
    "/v1/messages": [CHAT],
    "/v1/messages/count_tokens": [CHAT],
    "/v1/responses": [{"input": "in the night", "max_output_tokens": 1}],
    "/v1/responses/input_tokens": [{"input": "in the night"}],
    "/generate": [{"text": "in the night", "sampling_params": {"max_new_tokens": 1}}, LORAX],
    "/generate_stream": [LORAX],
    "/": [LORAX],
    "/inference/v1/generate": [{"token_ids": [5], "sampling_params": {"max_tokens": 1}}],
    "/tokenize": [{"prompt": "in the night"}, LORAX],
    "/detokenize": [{"tokens": [5]}],
    "/embeddings": [{"input": "in the night"}],
    "/pooling": [{"input": "in the night"}],
    "/classify": [{"input": "in the night"}],
    "/score": [{"text_1": "in", "text_2": "night"}],
    "/rerank": [{"query": "in", "documents": ["night"]}],
    "/unload_lora_adapter": [{}],
    "/load_lora_adapter_from_tensors": None,  # it makes an adapter; see the last test
    "/finish_session": None,
    "/skyrl/v1/generate": None,
}
CALLABLE = [route for route in ROUTES if route.access in ("open", "api", "owner")]


def selectors(name, own):
    """Every way in which a body can name an adapter."""
    merge = {"ids": [own, name], "weights": [1, 1]}
    return [
        {"model": name},
        {"model": f"tiny:{name}"},
        {"lora_path": name},
        {"lora_name": name},
        {"adapter_id": name},
        {"adapters": {name: 0.5}},
        {"adapters": {own: 1, name: 0}},
        {"parameters": {"adapter_id": name, "max_new_tokens": 1}},
        {"parameters": {"merged_adapters": merge, "max_new_tokens": 1}},
    ]


def calls(route, name, own):
    """The paths and bodies with which this route can be asked about an adapter."""
    if "{" in route.path:
        path = re.sub(r"\{.*?\}", name, route.path)
        if route.method != "PUT":
            return [(path, None)]
        return [(path, {"version": "0" * 64}), ("/v1/adapters/probe", {"split": {name: 1}})]
    if route.method == "GET":
        return [(route.path, None), (f"{route.path}?adapter={name}", None)]
    bodies = BODIES.get(route.path) or BODIES[re.sub(r"^/v\d(?=/)", "", route.path)]
    return [(route.path, body | way) for body in bodies or () for way in selectors(name, own)]


@pytest.fixture(scope="module")
def scene(hosted, folders):
    """One tenant's adapters in use, with all the names that they go by, and another tenant."""
    admin = Client(hosted.url, "admin")
    victim, other = admin.new_tenant("victim"), admin.new_tenant("other")
    digests = [victim.upload(SECRET, folder).ok()["digest"] for folder in folders[:2]]
    victim.put(f"{SECRET}-canary", split={f"{SECRET}@{digests[0]}": 1}).ok()
    for client, model in (
        (victim, SECRET),
        (victim, f"{SECRET}-canary"),
        (admin, f"victim/{SECRET}"),
    ):
        client.complete(model).ok()
    other.upload("own", folders[2]).ok()
    names = [SECRET, f"victim/{SECRET}", f"../victim/{SECRET}", f"victim/{SECRET}-canary"]
    names += [f"victim/{SECRET}@{digests[0]}", f"own@{digests[1]}", digests[1]]
    return victim, other, names, digests


def stand_in(name):
    """A name of the same form that nobody has."""
    return re.sub(r"[0-9a-f]{64}", "0" * 64, name).replace(SECRET, "nobodys-thing")


@pytest.mark.parametrize("route", CALLABLE, ids=lambda route: f"{route.method} {route.path}")
def test_anothers_adapter_is_like_one_that_does_not_exist(scene, route):
    victim, other, names, digests = scene
    for caller in (other, Client(other.url, "plain")):
        for name in names:
            both = calls(route, name, "own"), calls(route, stand_in(name), "own")
            for (path, body), unknown in zip(*both, strict=True):
                reply = caller.call(route.method, path, body)
                expected = caller.call(route.method, *unknown)
                assert reply.status == expected.status != 500, (path, body, reply.text)
                if reply.status != 200:
                    assert stand_in(reply.text) == stand_in(expected.text), (path, body)
                assert not any(each in expected.text for each in (SECRET, *digests)), path
                assert reply.status != 200 or not any(each in reply.text for each in digests)
    assert victim.versions(SECRET) == digests[::-1]


def test_those_calls_reach_the_callers_own_adapter(scene):
    """Or the test above would pass with bodies that are refused for another reason."""
    _, other, _, _ = scene
    for route in CALLABLE:
        if route.method == "POST" and route.access == "api":
            both = zip(calls(route, "own", "own"), calls(route, "none", "own"), strict=True)
            pairs = [[other.call("POST", *call).status for call in pair] for pair in both]
            assert not pairs or any(own != 404 and none == 404 for own, none in pairs), route


def test_metrics_name_an_adapter_only_to_the_admin(scene):
    _, other, _, _ = scene
    for key in (None, "wrong", "plain", other.key):
        text = Client(other.url, key).call("GET", "/metrics").text
        assert "vllm:num_requests_running" in text and "victim" not in text
    assert f"victim/{SECRET}" in Client(other.url, "admin").call("GET", "/metrics").text


def test_cached_prefixes_and_drafts_stay_with_their_tenant(hosted, admin, new_tenant):
    def ask(client, **fields):
        before = sum(hosted.stats().accepted_drafts)
        sampling = {"prompt": list(range(5, 70)), "seed": 3, "top_k": 0, "max_tokens": 30}
        usage = client.complete("tiny", **sampling, **fields).ok()["usage"]
        accepted = sum(hosted.stats().accepted_drafts) - before
        return usage["prompt_tokens_details"]["cached_tokens"] > 0, accepted > 10

    first, second = new_tenant(), new_tenant()
    assert [ask(first), ask(first)] == [(False, False), (True, True)]
    assert [ask(second), ask(admin), ask(first, cache_salt="x")] == [(False, False)] * 3
    assert ask(admin.new_tenant(first.id)) == (True, True)  # another key of the same tenant


def test_stored_responses_stay_with_their_tenant(admin, new_tenant):
    first, second = new_tenant(), new_tenant()
    body = {"model": "tiny", "input": "in the night", "max_output_tokens": 1}
    id = first.call("POST", "/v1/responses", body).ok()["id"]
    continued = body | {"previous_response_id": id}
    assert second.call("GET", f"/v1/responses/{id}").status == 404
    assert second.call("DELETE", f"/v1/responses/{id}").status == 404
    assert second.call("POST", "/v1/responses", continued).status in (400, 404)
    admin.new_tenant(first.id).call("POST", "/v1/responses", continued).ok()


def test_sglangs_upload_and_its_listing_are_the_tenants_own(scene, folders):
    _, other, _, _ = scene
    weights = base64.b64encode((folders[3] / WEIGHTS[0]).read_bytes()).decode()
    body = {
        "lora_name": f"victim/{SECRET}",
        "config_dict": json.loads((folders[3] / CONFIG).read_text()),
        "serialized_named_tensors": [weights],
    }
    loaded = other.call("POST", "/load_lora_adapter_from_tensors", body).ok()["loaded_adapters"]
    assert loaded.keys() == {"own", f"victim/{SECRET}"}
    assert f"other/victim/{SECRET}" in Client(other.url, "admin").names()
    other.delete(f"victim/{SECRET}").ok()


def test_a_decoder_that_panics_fails_only_its_own_request(tiny, admin, new_tenant, folders):
    fields = json.loads((tiny.files / "base/tokenizer.json").read_text())
    fields["decoder"] = {"type": "Strip", "content": "a", "start": 0, "stop": 5}
    tenant = new_tenant()
    files = {"tokenizer.json": json.dumps(fields).encode()}
    admin.upload(f"{tenant.id}/own", folders[0], files=files).ok()
    reply = tenant.complete("own", allowed_token_ids=[fields["model"]["vocab"]["a"]])
    assert reply.status == 424 and "cannot decode" in reply.text
    new_tenant().complete("tiny").ok()
