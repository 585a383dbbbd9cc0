"""What the route table tells a cluster's ingress."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from manylora.server.api.trainers.weights import _FULL_WEIGHT_PATHS
from manylora.server.app import ROUTES
from manylora.server.dispatch import Dispatch, Dispatcher
from manylora.server.errors import lorax_error, sglang_error
from manylora.server.metrics.joining import join_pages
from manylora.server.routes import Route

dispatch = Dispatcher(ROUTES).dispatch


@pytest.mark.parametrize(
    ("body", "adapter"),
    [
        ({"model": "a", "prompt": "x"}, "a"),
        ({"model": "base", "lora_path": "a"}, "a"),
        ({"model": "base", "adapter_id": "a"}, "a"),
        ({"text": ["x", "y", "z"], "lora_path": [None, "a", "b", "a"]}, "a"),
        ({"adapters": {"a": 0.5, "b": 1}}, "a"),
        ({"inputs": "x", "parameters": {"adapter_id": "a"}}, "a"),
        ({"inputs": "x", "parameters": {"merged_adapters": {"ids": ["a", "b"]}}}, "a"),
        ({"model": "a" * 10**5}, "a" * 256),
        ({"model": 3, "lora_path": [[1], {}], "parameters": [], "adapters": None}, ""),
        (b'\xef\xbb\xbf{"model": "a", "mod\\u0065l": "b"}\r\n', "b"),
        *((bad, "") for bad in (b"", b"[]", b'{"model": "\xff"}', b'{"a":' + b"[" * 10**5)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_adapter_is_guessed_in_every_dialect(body, adapter):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    assert dispatch("POST", "/generate", data).adapter == adapter


def test_each_tenants_adapter_has_its_own_replica():
    key = {"Authorization": "Bearer mlt_a_b_" + "0" * 48}
    assert dispatch("POST", "/generate", b'{"model": "sql"}', key).adapter == "a_b/sql"
    assert dispatch("POST", "/generate", b"{}", key).adapter == ""


def test_every_route_is_found():
    for route in ROUTES:
        found = dispatch(route.method, route.path.replace("{name:.+}", "a/b"))
        assert found.format_error is route.format_error, route.path
        assert found.is_admin == (route.access in ("admin", "owner")), route.path
        assert found.is_probe == (route.access == "open"), route.path
    assert dispatch("POST", "/v1/completionsX", b'{"model": "a"}') == Dispatch()


def test_what_concerns_each_replicas_own_state_goes_to_all():
    for route in ROUTES:
        only_refuses = route.path in _FULL_WEIGHT_PATHS
        expected = route.access == "control" and not only_refuses
        expected |= route.path in ("/metrics", "/is_paused", "/is_sleeping", "/v1/usage")
        expected |= (route.method, route.path) == ("DELETE", "/v1/responses/{id}")
        assert dispatch(route.method, route.path).broadcast == expected, route.path
    assert dispatch("HEAD", "/metrics").join_replies is join_pages


def test_a_shared_route_has_the_errors_of_the_bodys_dialect():
    assert dispatch("POST", "/generate", b'{"text": "x"}').format_error is sglang_error
    assert dispatch("POST", "/generate", b'{"inputs": "x"}').format_error is lorax_error


def test_a_route_can_name_its_adapter_in_any_field():
    route = Route("POST", "/jobs/{id}/run", None, "api", "", adapter_fields=("job.policy",))
    body = b'{"model": "base", "job": {"policy": "a"}}'
    assert Dispatcher([route]).dispatch("POST", "/jobs/7/run", body).adapter == "a"
    assert Dispatcher([route]).dispatch("POST", "/jobs/7/8/run", body).adapter == ""


def test_metrics_of_replicas_are_told_apart():
    page = b'# HELP x:n_total N\n# TYPE x:n_total counter\nx:n_total{adapter="a\\"b"} %d\n'
    text = join_pages({"one": page % 1, "two": page % 2}).decode()
    [family] = text_string_to_metric_families(text)
    assert [(each.name, each.labels, each.value) for each in family.samples] == [
        ("x:n_total", {"adapter": 'a"b', "replica": "one"}, 1),
        ("x:n_total", {"adapter": 'a"b', "replica": "two"}, 2),
    ]
