"""Reading calls and the config, routing, metrics and the tether."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from ray.serve.schema import ServeDeploySchema

from manylora.cluster.calls import Call, relayed, with_names
from manylora.cluster.config import read_config
from manylora.cluster.router import rank
from manylora.server.app import ROUTES
from manylora.server.metrics.joining import join_pages
from manylora.spec.errors import ModelError
from tests.support.launcher import has_ended, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"model": "a", "prompt": "x"}, ("a",)),
        ({"model": "base", "lora_path": "a"}, ("a", "base")),
        ({"text": ["x", "y", "z"], "lora_path": ["a", None, "b", "a"]}, ("a", "b")),
        ({"adapters": {"a": 0.5, "b": 1}}, ("a", "b")),
        ({"inputs": "x", "parameters": {"adapter_id": "a"}}, ("a",)),
        ({"inputs": "x", "parameters": {"merged_adapters": {"ids": ["a", "b"]}}}, ("a", "b")),
        ({"model": 3, "lora_path": [[1], {}], "parameters": [], "adapters": None}, ()),
        (b'\xef\xbb\xbf{"model": "a", "mod\\u0065l": "b"}\r\n', ("b",)),
        *((bad, ()) for bad in (b"", b"[]", b'{"model": "\xff"}', b'{"a":' + b"[" * 10**5)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_names_are_found_in_every_dialect(body, named):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    assert with_names(Call("POST", "/", body=data)).named == named


def test_every_route_that_changes_adapters_is_taken_for_one():
    for route in ROUTES:
        call = Call(route.method, route.path.replace("{name:.+}", "a/b"))
        assert (call.loads is not None) == (route.access == "admin"), route.path


def test_a_client_cannot_pass_for_the_replica():
    headers = [("x-manylora-RELAY", "guess"), ("Connection", "close"), ("Host", "example.com")]
    assert relayed(headers) == [("Host", "example.com")]


def test_adapters_spread_evenly_and_stay_when_a_replica_is_added():
    before, after = (
        [rank(f"user/{n}", dict.fromkeys(replicas, 0))[0] for n in range(4000)]
        for replicas in ("abcd", "abcde")
    )
    assert all(850 < count < 1150 for count in Counter(before).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"e"}


@pytest.mark.parametrize(("requests", "homes"), [(4, 1), (400, 4)])
def test_a_hot_adapter_takes_more_replicas_as_its_load_grows(requests, homes):
    loads = dict.fromkeys("abcd", 0)
    for _ in range(requests):
        loads[rank("hot", loads)[0]] += 1
    assert sum(map(bool, loads.values())) == homes
    assert max(loads.values()) <= 1.25 * requests / 4 + 5


def test_metrics_of_replicas_are_told_apart():
    page = b'# HELP x:n_total N\n# TYPE x:n_total counter\nx:n_total{adapter="a\\"b"} %d\n'
    text = join_pages({"one": page % 1, "two": page % 2}).decode()
    [family] = text_string_to_metric_families(text)
    assert [(each.name, each.labels, each.value) for each in family.samples] == [
        ("x:n_total", {"adapter": 'a"b', "replica": "one"}, 1),
        ("x:n_total", {"adapter": 'a"b', "replica": "two"}, 2),
    ]


def test_the_config_takes_numbers_and_sizes():
    config = read_config({"serve": ["m", "--tp", 2], "store": "s3://b/p", "cache_size": "1GiB"})
    assert (config.serve, config.cache_size) == (["m", "--tp", "2"], 2**30)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"serve": "m --tp 2"}, "serve"),
        ({"serve": ["m", "--port=1"]}, "remove --port"),
        ({"serve": ["m", "--state_dir", "x"]}, "remove --state-dir"),
        ({"store": "here"}, "absolute path"),
        ({"cache_size": "much"}, "much"),
        ({"replicas": 2}, "replicas"),
    ],
)
def test_a_wrong_config_names_its_cause(change, said):
    with pytest.raises(ModelError, match=said):
        read_config({"serve": ["m"], "store": "/s"} | change)


def test_the_examples_hold_valid_configs():
    service = yaml.safe_load((DEPLOY / "kubernetes/rayservice.yaml").read_text())
    for text in ((DEPLOY / "ray.yaml").read_text(), service["spec"]["serveConfigV2"]):
        [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
        assert read_config(application.args).serve


@pytest.mark.parametrize("killed", [False, True])
def test_the_tether_ends_its_command_and_removes_its_folder(tmp_path, killed):
    (folder := tmp_path / "replica").mkdir()
    sleeper = "sh", "-c", "echo $$; exec sleep 1000"
    command = [sys.executable, "-m", "manylora.cluster.tether", folder, *sleeper]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tether:
        child = psutil.Process(int(tether.stdout.readline()))
        if killed:  # as Ray does to a worker's children
            tether.kill()
    wait_until(lambda: has_ended(child) and not folder.exists())
