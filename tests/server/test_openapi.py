"""Whatever Schemathesis derives from the OpenAPI document, the server gives no 5xx."""

import json
import socket
from collections import Counter

import pytest
import requests
import schemathesis
from huggingface_hub import constants
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from manylora.adapters.storage import s3
from manylora.server.app import ROUTES
from manylora.spec.errors import AdapterNotFoundError
from tests.support.deadlines import TIMEOUT

HELLO = [{"role": "user", "content": "hi"}]
#: Random bodies end at the first check. So each random field also goes alone into a good body.
GOOD = {
    "/v1/completions": [{"prompt": "a"}],
    "/v1/chat/completions": [{"messages": HELLO}],
    "/v1/responses": [{"input": "a"}],
    "/v1/messages": [{"messages": HELLO, "max_tokens": 2}],
    "/generate": [{"text": "a", "sampling_params": {"max_new_tokens": 2}}, {"inputs": "a"}],
    "/inference/v1/generate": [{"token_ids": [5], "sampling_params": {}}],
    "/generate_stream": [{"inputs": "a"}],
    "/": [{"inputs": "a"}],
    "/tokenize": [{"prompt": "a"}, {"messages": HELLO}, {"inputs": "a"}],
    "/detokenize": [{"tokens": [5]}],
}


@pytest.fixture
def offline(short, tmp_path, monkeypatch):
    """A server that can read no folder but an empty one, and reach nothing."""

    def no_bucket(url, folder):
        raise AdapterNotFoundError("there is no such bucket.")

    def only_loopback(host, *rest, look_up=socket.getaddrinfo, **more):
        if host != "127.0.0.1":
            strays.append(host)
            raise socket.gaierror(host)
        return look_up(host, *rest, **more)

    strays = []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(s3, "download", no_bucket)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with short.listen(lora_roots=(str(tmp_path),), priority="low_first") as server:
        yield server
    assert not strays


def variants(path, body):
    for good in GOOD.get(path, ()) if isinstance(body, dict) else ():
        for name, value in body.items():
            yield good | {name: value}
            if name.endswith(("params", "parameters")) and isinstance(value, dict):
                yield from (good | {name: {inner: value[inner]}} for inner in value)


@pytest.mark.parametrize("examples", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_no_request_gives_a_5xx(offline, examples):
    schema = schemathesis.openapi.from_dict(offline.fetch("/openapi.json")[1])
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == len(ROUTES)
    statuses, failures, sent = Counter(), [], set()

    def note(response):
        statuses[response.status_code] += 1
        if response.status_code >= 500:
            failures.append((response.request.url, response.request.body))

    def send(case):
        arguments = case.as_transport_kwargs(base_url=offline.url)
        assert arguments["url"].startswith(f"{offline.url}/")
        note(session.request(**arguments, allow_redirects=False, timeout=TIMEOUT))
        for body in variants(case.path, case.body):
            if (key := (case.path, data := json.dumps(body))) not in sent:
                sent.add(key)
                note(session.post(offline.url + case.path, data, timeout=TIMEOUT))

    bounds = {"max_examples": examples, "derandomize": True, "database": None, "deadline": None}
    bounded = settings(**bounds, phases=[Phase.generate], suppress_health_check=[*HealthCheck])
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        for operation in operations:
            for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
                bounded(given(operation.as_strategy(mode))(lambda case: send(case)))()
    print(statuses)
    assert not failures
    assert min(statuses[200], statuses[400]) > 10 * examples
    offline.complete()
