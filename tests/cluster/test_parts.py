"""Headers, the config, routing and the supervisor."""

import select
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from manylora import cluster
from manylora.cluster.config import read_config
from manylora.cluster.messages import relayed_headers
from manylora.cluster.router import order_replicas
from manylora.server.app import ROUTES
from manylora.server.routes import ADAPTER_FIELDS
from manylora.spec.errors import ModelError
from tests.support.deadlines import wait_until
from tests.support.launcher import has_ended

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_a_client_cannot_send_the_clusters_headers():
    headers = [("x-manylora-ACCESS-check", "1"), ("Connection", "close"), ("Host", "example.com")]
    assert relayed_headers(headers) == [("Host", "example.com")]


def test_the_cluster_names_no_route_and_no_field():
    source = "".join(path.read_text() for path in Path(cluster.__file__).parent.rglob("*.py"))
    paths = {route.path.partition("{")[0] for route in ROUTES} - {"/"}
    assert [word for word in (*paths, *ADAPTER_FIELDS) if f'"{word}' in source] == []
    assert "sqlite" not in source


def test_adapters_spread_evenly_and_stay_when_a_replica_is_added():
    before, after = (
        [order_replicas(f"user/{n}", dict.fromkeys(replicas, 0))[0] for n in range(4000)]
        for replicas in ("abcd", "abcde")
    )
    assert all(850 < count < 1150 for count in Counter(before).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"e"}


@pytest.mark.parametrize(("requests", "homes"), [(4, 1), (400, 4)])
def test_a_hot_adapter_takes_more_replicas_as_its_load_grows(requests, homes):
    loads = dict.fromkeys("abcd", 0)
    for _ in range(requests):
        loads[order_replicas("hot", loads)[0]] += 1
    assert sum(map(bool, loads.values())) == homes
    assert max(loads.values()) <= 1.25 * requests / 4 + 5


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
def test_the_supervisor_ends_its_command_and_removes_its_folder(tmp_path, killed):
    (folder := tmp_path / "replica").mkdir()
    sleeper = "sh", "-c", "echo $$; exec sleep 1000"
    command = [sys.executable, "-m", "manylora.cluster.supervisor", folder, *sleeper]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        try:
            assert select.select([supervisor.stdout], [], [], 60)[0]
            child = psutil.Process(int(supervisor.stdout.readline()))
            if not killed:
                supervisor.stdin.close()
                supervisor.wait(60)
        finally:
            supervisor.kill()  # as Ray does to a worker's children
    wait_until(lambda: has_ended(child) and not folder.exists())
