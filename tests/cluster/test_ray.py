"""A real Ray cluster on this machine, with two replicas. The tests run in order, on one cluster."""

import gzip
import http.client
import json
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.rig import running
from tests.support import hosting
from tests.support.launcher import has_ended

pytestmark = pytest.mark.slow


DEADLINE = 240  # seconds


class Client:
    def __init__(self, cluster, files, store):
        self.cluster, self.files, self.store = cluster, files, store

    def connect(self):
        address = self.cluster.url.removeprefix("http://")
        return http.client.HTTPConnection(address, timeout=DEADLINE)

    def open(self, method, path, body=None, key="user", headers=()):
        connection = self.connect()
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        given = {"Authorization": f"Bearer {key}", "Connection": "close", **dict(headers)}
        connection.request(method, path, data, given)
        return connection.getresponse()

    def ask(self, *request, **options):
        with self.open(*request, **options) as response:
            data, kind = response.read(), response.headers.get_content_type()
            return response.status, json.loads(data) if kind == "application/json" else data

    def put(self, name, adapter):
        body = {"source": str(self.files.root / adapter)}
        status, card = self.ask("PUT", f"/v1/adapters/{name}", body, key="admin")
        assert status == 200, card

    def answers(self, model, count=1, **fields):
        question = self.files.question(model, **fields)
        with ThreadPoolExecutor(count) as pool:
            replies = [
                *pool.map(self.ask, *([x] * count for x in ("POST", "/v1/completions", question)))
            ]
        return {self.files.author(body) if status == 200 else status for status, body in replies}

    def on_both(self, model):
        """Who answers, in bursts that go on until both replicas have served this name."""

        def served():
            return self.metric("vllm:request_success_total")

        before, found = served(), set()
        deadline = time.monotonic() + DEADLINE
        while True:
            assert time.monotonic() < deadline
            found |= self.answers(model, 24, max_tokens=48)
            if sum(count > before.get(replica, 0) for replica, count in served().items()) == 2:
                return found

    def metric(self, name):
        """By replica."""
        status, text = self.ask("GET", "/metrics", key="")
        sums = {}
        for family in text_string_to_metric_families(text.decode() if status == 200 else ""):
            for sample in (each for each in family.samples if each.name == name):
                sums[sample.labels["replica"]] = (
                    sums.get(sample.labels["replica"], 0) + sample.value
                )
        return sums

    def running(self):
        return self.metric("vllm:num_requests_running")

    def wait(self, condition):
        deadline = time.monotonic() + DEADLINE
        while True:
            assert time.monotonic() < deadline
            self.cluster.check()
            with suppress(ConnectionError):
                if condition():
                    return
            time.sleep(0.2)

    def wait_for_two(self, without=()):
        self.wait(lambda: len(self.running().keys() - without) == 2)

    def endless(self):
        """A stream that has begun."""
        question = self.files.question("tiny", stream=True, max_tokens=8000, n=4)
        response = self.open("POST", "/v1/completions", question)
        assert response.readline().startswith(b"data: ")
        return response


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    args = {"serve": files.flags, "store": store.as_uri(), "max_body_size": "32KiB"}
    keys = {"MANYLORA_API_KEY": "user", "MANYLORA_ADMIN_API_KEY": "admin"}
    with running(args | {"max_upload_size": "1MiB"}, keys) as cluster:
        client = Client(cluster, files, store)
        client.wait_for_two()
        yield client


def test_it_listens_on_loopback_alone(client):
    sockets = [each for process in client.cluster.processes() for each in process.net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert hosts
    assert all(ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts


def test_both_replicas_give_pefts_answers_and_follow_a_replace(client):
    assert client.answers("tiny") == {None}
    assert client.answers("team/a") == {404}
    for adapter in ("one", "two"):
        client.put("team/a", adapter)
        assert client.on_both("team/a") == {adapter}
    assert [each["id"] for each in client.ask("GET", "/v1/models")[1]["data"]] == ["tiny", "team/a"]
    assert len([*(client.store / "blobs").iterdir()]) == 2  # it keeps the earlier version


def test_routes_that_only_the_servers_know_work(client):
    body = {"policy": "novel", "folder": str(client.files.root / "two")}
    assert client.ask("POST", "/policies", body)[0] == 401
    assert client.ask("POST", "/policies", body, key="admin")[0] == 200
    assert client.on_both("novel") == {"two"}
    status, reply = client.ask("POST", "/rollout", {"policy": "novel", "ids": client.files.prompt})
    assert (status, client.files.author(reply)) == (200, "two")


def test_an_adapter_with_little_traffic_stays_on_one_replica(client):
    client.put("quiet", "three")
    before = client.metric("vllm:request_success_total")
    assert [client.answers("quiet") for _ in range(12)] == [{"three"}] * 12
    after = client.metric("vllm:request_success_total")
    assert sorted(after[replica] - before.get(replica, 0) for replica in after) == [0, 12]


def test_a_stream_is_pefts_answer(client):
    client.put("streamed", "two")
    question = client.files.question("streamed", stream=True, max_tokens=32)
    *events, done, _ = client.ask("POST", "/v1/completions", question)[1].split(b"\n\n")
    assert done == b"data: [DONE]"
    assert client.files.author(*(json.loads(event[6:]) for event in events)) == "two"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_its_request(client, stream):
    before = sum(client.metric("vllm:generation_tokens_total").values())
    with closing(client.connect()) as link:
        question = client.files.question("tiny", stream=stream, max_tokens=8000)
        link.request(
            "POST", "/v1/completions", json.dumps(question), {"Authorization": "Bearer user"}
        )
        client.wait(lambda: any(client.running().values()))
    client.wait(lambda: not any(client.running().values()))
    assert sum(client.metric("vllm:generation_tokens_total").values()) - before < 8000


def test_an_abort_reaches_whichever_replica_has_the_request(client):
    with client.endless() as response:
        assert client.ask("POST", "/abort_request", {"abort_all": True})[0] == 401
        assert client.ask("POST", "/abort_request", {"abort_all": True}, key="admin")[0] == 200
        assert b'"abort"' in response.read()
    assert client.ask("POST", "/flush_cache?timeout=60", key="admin")[0] == 200


def test_keys_and_limits_hold_at_the_ingress(client):
    question, source = client.files.question("tiny"), {"source": str(client.files.root / "one")}
    assert client.ask("GET", "/health", key="")[0] == 200
    assert client.ask("GET", "/", key="")[0] == 200
    assert client.ask("POST", "/v1/completions", question, key="wrong")[0] == 401
    assert client.ask("PUT", "/v1/adapters/x", source)[0] == 401
    assert client.ask("PUT", "/v1%2Fadapters/x", source, key="admin")[0] == 200
    assert client.on_both("x") == {"one"}
    assert client.ask("POST", "/v1/completions", b"{")[0] == 400
    assert client.ask("POST", "/v1/completions", question | {"user": "x" * 2**15})[0] == 413
    packed = gzip.compress(json.dumps(question).encode())
    assert client.ask("POST", "/generate", packed, headers={"Content-Encoding": "gzip"})[0] == 415


def test_a_large_upload_goes_by_the_store(client):
    parts = {"config": "adapter_config.json", "weights": "adapter_model.safetensors"}
    body = b"".join(
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
        % (part.encode(), (client.files.root / "three" / name).read_bytes())
        for part, name in parts.items()
    )
    assert len(body) > 2**15
    blobs, headers = (
        {*(client.store / "blobs").iterdir()},
        {"Content-Type": "multipart/form-data; boundary=edge"},
    )
    request = "PUT", "/v1/adapters/uploaded", body + b"--edge--\r\n"
    assert client.ask(*request, headers=headers)[0] == 401
    assert client.ask(*request[:2], bytes(2**20 + 1), key="admin", headers=headers)[0] == 413
    assert client.ask(*request, key="admin", headers=headers)[0] == 200
    assert client.answers("uploaded") == {"three"}
    assert len({*(client.store / "blobs").iterdir()} - blobs) == 1


def test_a_full_cluster_says_so_and_recovers(client):
    question = json.dumps(client.files.question("tiny", max_tokens=8000))
    with ExitStack() as stack:
        links = {}
        for _ in range(4 * 24 + 8):  # two replicas, and the queues of two ingresses
            link = client.connect()
            stack.callback(link.close)
            link.request("POST", "/v1/completions", question, {"Authorization": "Bearer user"})
            links[link.sock] = link
        [first, *_], _, _ = select.select(links, [], [], DEADLINE)
        with links[first].getresponse() as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
    client.wait(lambda: list(client.running().values()) == [0, 0])
    assert client.answers("tiny") == {None}


def test_names_outlive_their_actor(client):
    client.put("lasting", "one")
    client.put("deleted", "one")
    assert client.on_both("deleted") == {"one"}
    assert client.ask("DELETE", "/v1/adapters/deleted", key="admin")[0] == 200
    [actor] = client.cluster.processes("ServeReplica:manylora:names")
    actor.kill()
    assert client.answers("tiny") == {None}
    assert client.on_both("lasting") == {"one"}
    assert client.answers("deleted", 24) == {404}
    client.put("lasting", "two")
    assert client.on_both("lasting") == {"two"}


@pytest.mark.parametrize("victim", ["replica", "server"])
def test_a_killed_replica_fails_only_its_own_and_comes_back_up_to_date(client, victim):
    client.put("survivor", "one")
    assert client.on_both("survivor") == {"one"}
    with client.endless() as response:
        [busy] = [replica for replica, count in client.running().items() if count]
        actors = client.cluster.processes("ServeReplica:manylora:server")
        [actor] = [each for each in actors if any(busy in file.path for file in each.open_files())]
        family = actor.children(recursive=True)
        [server] = [each for each in family if each.cmdline()[2:4] == ["manylora", "serve"]]
        (actor if victim == "replica" else server).kill()
        *_, error, done, _ = response.read().split(b"\n\n")
    assert (json.loads(error[6:])["code"], done) == (503, b"data: [DONE]")
    client.wait(lambda: all(map(has_ended, [actor, *family])))
    client.put("survivor", "three")
    assert client.answers("survivor", 8) == {"three"}
    client.wait_for_two(without=[busy])
    assert client.on_both("survivor") == {"three"}


def test_a_tenants_usage_and_rates_cover_both_replicas(client):
    """It is the last test, since the first tenant changes who may call the cluster."""
    admin = hosting.Client(client.cluster.url, "admin")
    tenant = admin.new_tenant("acme")
    tenant.upload("sql", client.files.root / "one").ok()
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda _: tenant.complete("tiny").ok(), range(24)))
    assert tenant.used()[::3] == [24, sum(each["usage"]["completion_tokens"] for each in replies)]

    time.sleep(3)  # for each replica to hear of the other's calls so far
    admin.call("PUT", "/v1/tenants/acme", {"limits": {"tokens_per_minute": 1}}).ok()
    question = client.files.question("sql")
    assert client.files.author(tenant.call("POST", "/v1/completions", question).ok()) == "one"
    time.sleep(4)
    assert {tenant.complete("tiny").status for _ in range(16)} == {429}
