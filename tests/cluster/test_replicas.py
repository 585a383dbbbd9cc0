"""Two replicas with real servers and one coordinator, in this process and without Ray."""

import asyncio
import base64
import json
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster import ingress
from manylora.cluster.config import ClusterConfig
from manylora.cluster.messages import RelayedRequest
from manylora.cluster.names.coordinator import NameCoordinator
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.replica import Replica
from manylora.cluster.server_process import ServerProcess
from manylora.spec.errors import EngineError
from tests.cluster import new_routes
from tests.support.deadlines import run_async
from tests.support.hosting import upload_body

USER, ADMIN = [("Authorization", "Bearer user")], [("Authorization", "Bearer admin")]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DEADLINE = 240  # seconds


def make_call(method, path, body=None, headers=ADMIN):
    data = b"" if body is None else json.dumps(body).encode()
    return RelayedRequest(method, path, "", headers, data)


class Answer:
    def __init__(self, status, headers, body):
        self.status, self.headers, self.body = status, headers, body

    @classmethod
    def of(cls, response):
        return cls(response.status, response.headers, response.body)

    def json(self):
        return json.loads(self.body)


class Handle:
    """Stands in for Ray between an ingress and the replicas. Single requests go to `chosen`."""

    def __init__(self, replicas):
        self.replicas, self.chosen, self.adapters = replicas, 0, []

    def options(self, stream, multiplexed_model_id):
        self.adapters.append(multiplexed_model_id)
        return SimpleNamespace(relay=SimpleNamespace(remote=self._relay))

    def _relay(self, request):
        return Parts(self.replicas[self.chosen].relay(request))

    def broadcast(self, method, request):
        async def results_async(return_exceptions):
            return [(str(at), await r.server.send(request)) for at, r in enumerate(self.replicas)]

        return SimpleNamespace(results_async=results_async)


class Parts:
    def __init__(self, parts):
        self._parts = parts

    def __aiter__(self):
        return self

    async def __anext__(self):
        return await anext(self._parts)

    def cancel(self):
        pass


class Pair:
    def __init__(self, files, folder, runner):
        self.files, self.folder, self._runner = files, folder, runner
        self.store = SharedStorage(str(folder / "store"))
        shutil.copytree(files.root / "one", folder / "dir/sub")
        self.flags = [
            *(*files.flags, "--api-key", "user", "--admin-api-key", "admin"),
            *("--lora", f"own={files.root}/one", "--lora", f"default={files.root}/one"),
            *("--lora-dir", str(folder / "dir"), "--fetch-adapters"),
            *("--default-adapter", "default"),
        ]
        size = sum(file.stat().st_size for file in (files.root / "one").iterdir())
        self.names = NameCoordinator(self.store)
        self.replicas = [Replica(self.flags, self.names, self.store, 3 * size) for _ in range(2)]
        self.handle = Handle(self.replicas)
        config = ClusterConfig(self.flags, str(folder / "store"), max_body_size=2**15)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ingress, "ROUTES", [*ingress.ROUTES, *new_routes.ROUTES])
            self.ingress = ingress.Ingress(config, self.handle)

    def run(self, work):
        return self._runner.run(asyncio.wait_for(work, DEADLINE))

    def wait(self, condition):
        """Keep the loop running, in which the replicas answer their servers."""
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert time.monotonic() < deadline
            self.run(asyncio.sleep(0.05))

    def both(self, work):
        async def gathered():
            return await asyncio.gather(*map(work, self.replicas))

        return self.run(gathered())

    async def send(self, replica, *call, **options):
        [response] = [part async for part in replica.relay(make_call(*call, **options))]
        return Answer.of(response)

    def ask(self, *call, at=0, **options):
        return self.run(self.send(self.replicas[at], *call, **options))

    def enter(self, method, path, body, at=0, headers=ADMIN):
        """Like `ask`, but through the ingress."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        raw = [(name.lower().encode(), value.encode()) for name, value in headers]
        scope = {"type": "http", "method": method, "path": path, "query_string": b""}

        async def receive():
            return {"type": "http.request", "body": data}

        self.handle.chosen = at
        response = self.run(self.ingress(Request(scope | {"headers": raw}, receive)))
        if hasattr(response, "body_iterator"):
            return response
        return Answer(response.status_code, response.headers.items(), response.body)

    def put(self, name, adapter, at=0, **fields):
        body = {"source": str(self.files.root / adapter)} | fields
        reply = self.ask("PUT", f"/v1/adapters/{name}", body, at=at)
        assert reply.status == 200, reply.body
        return reply.json()

    def authors(self, model, **fields):
        """At each replica, the adapter that answers, or else the status."""
        body = self.files.question(model, **fields)
        replies = self.both(lambda at: self.send(at, "POST", "/v1/completions", body, headers=USER))
        return [self.files.author(r.json()) if r.status == 200 else r.status for r in replies]

    def record(self, name):
        changes = self.run(self.names.changes(0)).records
        last = {change.name: change for change in changes}.get(name)
        return None if last is None or last.is_removal else last

    def held(self, at):
        """The cards of the names whose weights a replica's engine has."""
        cards = self.ask("GET", "/v1/adapters", at=at).json()["data"]
        return {card["id"]: card for card in cards if card["place"] != "source"}

    def copies(self, at):
        return [*self.replicas[at].folder.glob("*/blobs/*")]


@pytest.fixture(scope="module")
def pair(files, tmp_path_factory):
    with asyncio.Runner() as runner:
        pair = Pair(files, folder := tmp_path_factory.mktemp("pair"), runner)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", new_routes.python_path(folder))
            pair.both(lambda replica: replica.start())
        yield pair
        pair.both(lambda replica: replica.close())
    assert not any(replica.folder.exists() for replica in pair.replicas)


@pytest.fixture
def single_server(pair, tmp_path):
    server = ServerProcess(pair.flags)
    (tmp_path / "single").mkdir()
    pair.run(server.start(tmp_path / "single", {}))
    yield server
    pair.run(server.close())


def test_new_routes_load_and_generate_across_the_cluster(pair):
    """Nothing in `cluster/` has heard of these paths, fields or replies."""

    def authors():
        body = {"policy": "novel", "ids": pair.files.prompt}
        replies = [pair.enter("POST", "/rollout", body, at, USER) for at in (0, 1)]
        return [pair.files.author(r.json()) if r.status == 200 else r.status for r in replies]

    assert authors() == [404, 404]
    for at, adapter in enumerate(("one", "two")):
        body = {"policy": "novel", "folder": str(pair.files.root / adapter)}
        assert pair.enter("POST", "/policies", body, at, USER).status == 401
        assert pair.enter("POST", "/policies", body, at).body == b"<loaded>novel</loaded>"
        assert authors() == pair.authors("novel") == [adapter, adapter]
    assert pair.handle.adapters[-1] == "novel"  # the route's row names the field
    listings = pair.enter("POST", "/census", {}).json()
    assert listings.keys() == {"0", "1"}
    assert all("novel" in names for names in listings.values())
    assert pair.enter("DELETE", "/policies/novel", b"").status == 200
    assert authors() == [404, 404]


def test_a_large_body_goes_by_the_store_once_its_key_is_accepted(pair):
    body = {"policy": "padded", "folder": str(pair.files.root / "one"), "pad": "x" * 2**15}
    blobs = {*pair.store.blobs()}
    assert pair.enter("POST", "/policies", body, headers=USER).status == 401
    assert pair.enter("POST", "/rollout", body).status == 413
    refusal = pair.enter("POST", "/generate_stream", body)
    assert (refusal.status, refusal.json()["error_type"]) == (413, "validation")
    assert pair.enter("POST", "/policies", body).status == 200
    assert pair.authors("padded") == ["one", "one"]
    assert {*pair.store.blobs()} - blobs == {pair.record("padded").id}
    # The check of the key must not run the handler, which would leave nothing to delete.
    assert pair.enter("DELETE", "/policies/padded", body).status == 200


def test_an_uploads_template_reaches_the_other_replica(pair):
    folder = pair.files.root / "one"
    parts = {
        "config": (folder / CONFIG).read_bytes(),
        "weights": (folder / WEIGHTS).read_bytes(),
        "chat_template.jinja": b"night {{ messages[0].content }}",
    }
    body = b"".join(
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name.encode(), data)
        for name, data in parts.items()
    )
    headers = [*ADMIN, ("Content-Type", "multipart/form-data; boundary=edge")]
    reply = pair.enter("PUT", "/v1/adapters/templated", body + b"--edge--\r\n", headers=headers)
    assert reply.status == 200, reply.body
    chat = {"model": "templated", "messages": [{"role": "user", "content": "in the"}]}
    plain = {"prompt": "night in the", "add_special_tokens": False}
    tokens = [pair.ask("POST", "/tokenize", each, at=1).json()["tokens"] for each in (chat, plain)]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("dialect", ["openai", "lorax"])
def test_a_stream_whose_server_dies_ends_in_its_dialect(pair, monkeypatch, dialect):
    real = ServerProcess.stream

    async def dying(server, request):
        parts = real(server, request)
        yield await anext(parts)
        await parts.aclose()
        raise EngineError("gone")

    async def read(response):
        return b"".join([part async for part in response.body_iterator])

    monkeypatch.setattr(ServerProcess, "stream", dying)
    if dialect == "openai":
        call = "/v1/completions", pair.files.question("tiny", stream=True)
    else:
        call = "/generate_stream", {"inputs": "in the", "parameters": {"max_new_tokens": 2}}
    error, *rest = pair.run(read(pair.enter("POST", *call))).split(b"\n\n")
    error = json.loads(error.removeprefix(b"data: "))
    if dialect == "openai":
        assert (error["code"], rest) == (503, [b"data: [DONE]", b""])
    else:
        assert (error["error_type"], rest) == ("incomplete_generation", [b""])


def test_a_load_goes_on_if_its_client_leaves(pair):
    body = json.dumps({"source": str(pair.files.root / "one")}).encode()
    request = RelayedRequest("PUT", "/v1/adapters/left", "", ADMIN, body, uninterrupted=True)

    async def leave():
        asking = asyncio.ensure_future(anext(pair.replicas[0].relay(request)))
        await asyncio.sleep(0)
        asking.cancel()

    pair.run(leave())
    pair.wait(lambda: pair.record("left"))
    assert pair.authors("left") == ["one", "one"]


def test_without_the_coordinator_and_the_store_only_the_base_model_goes_on(pair, monkeypatch):
    async def unreachable(*arguments):
        raise EngineError("down")

    def unreadable(*arguments):
        raise StorageError("down")

    pair.put("outage", "two")
    monkeypatch.setattr(NameCoordinator, "changes", unreachable)
    assert pair.authors("outage") == ["two", "two"]
    monkeypatch.setattr(SharedStorage, "read", unreadable)
    assert (pair.authors("outage"), pair.authors("tiny")) == ([503, 503], [None, None])
    assert pair.ask("GET", "/health").status == 200
    monkeypatch.undo()
    assert pair.authors("outage") == ["two", "two"]


def test_a_load_a_replace_and_a_delete_hold_at_once_on_both(pair):
    name = 'team/é "x" 100%2F?#'
    assert pair.authors(name) == [404, 404]
    assert pair.put(name, "one")["id"] == name
    assert name not in pair.held(1)  # until its first use
    first = pair.record(name).id
    assert pair.authors(name) == ["one", "one"]
    pair.put(name, "two", at=1)
    assert pair.authors(f"tiny:{name}") == ["two", "two"]
    second = pair.record(name).id
    pair.put(name, "three")
    assert pair.authors("tiny", lora_path=name) == ["three", "three"]
    assert pair.ask("DELETE", f"/v1/adapters/{name}", at=1).json()["deleted"]
    assert pair.authors(name) == [404, 404]
    assert pair.authors("tiny") == [None, None]
    assert not {first, second} & set(pair.store.blobs())


def test_a_pause_and_its_end_reach_every_replica(pair):
    def paused_at_each():
        return [pair.ask("GET", "/is_paused", at=at).json()["is_paused"] for at in (0, 1)]

    assert pair.enter("POST", "/pause", b"").json() == {"status": "paused"}
    try:
        assert pair.authors("own") == [503, 503]
        assert pair.enter("GET", "/is_paused", b"").json() == {"is_paused": True}
        load = {"lora_name": "policy", "lora_path": str(pair.files.root / "two")}
        assert pair.enter("POST", "/skyrl/v1/load_lora_adapter", load).status == 200
        pair.ask("POST", "/resume", at=1)  # like a replica that has started since
        assert paused_at_each() == [True, False]
        assert pair.enter("GET", "/is_paused", b"").json() == {"is_paused": False}
    finally:
        assert pair.enter("POST", "/resume", b"", at=1).status == 200
    assert pair.authors("policy") == ["two", "two"]
    assert pair.ask("DELETE", "/v1/adapters/policy").status == 200


def test_every_management_route_answers_as_a_single_server_does(pair, single_server):
    one, two = (str(pair.files.root / name) for name in ("one", "two"))
    tensors = {
        "config_dict": json.loads((pair.files.root / "two" / CONFIG).read_text()),
        "serialized_named_tensors": [
            base64.b64encode((pair.files.root / "two" / WEIGHTS).read_bytes()).decode()
        ],
    }
    name, missing = {"lora_name": 'n"é'}, {"lora_path": f"{pair.files.root}/none"}
    steps = [
        ("POST", "/v1/load_lora_adapter", name | missing),
        ("POST", "/v1/load_lora_adapter", name | {"lora_path": one}),
        ("POST", "/v1/load_lora_adapter", name | {"lora_path": two}),
        ("POST", "/v1/load_lora_adapter", name | {"lora_path": two, "load_inplace": "true"}),
        ("POST", "/load_lora_adapter", name | {"lora_path": one, "load_inplace": True}),
        ("GET", '/v1/models/tiny:n"é'),
        ("GET", '/v1/adapters/n"é'),
        *[("POST", "/v1/unload_lora_adapter", name)] * 2,
        ("POST", "/load_lora_adapter", name | missing),
        ("POST", "/load_lora_adapter_from_tensors", name | tensors),
        ("GET", "/v1/models"),
        ("GET", "/v1/adapters"),
        *[("POST", "/unload_lora_adapter", name)] * 2,
        ("PUT", '/v1/adapters/n"é', {"source": one, "pinned": True}),
        ("PUT", '/v1/adapters/n"é', {"source": one, "pined": True}),
        ("PUT", "/v1/adapters/tiny", {"source": one}),
        *[("DELETE", '/v1/adapters/n"é')] * 2,
        ("GET", '/v1/adapters/n"é'),
        *(("POST", "/v1/load_lora_adapter", {"lora_name": bad}) for bad in ("a,b", 3, "", None)),
    ]

    def plain(value):
        """Without what differs by time and replica, or is about other tests' names."""
        if isinstance(value, list):
            return [plain(each) for each in value if each["id"] in ("tiny", 'n"é')]
        if not isinstance(value, dict):
            return value
        if "loaded_adapters" in value:
            value["loaded_adapters"] = value["loaded_adapters"].get('n"é')
        varying = {"created", "place", "bytes", "pool", "base", "versions"}  # a cluster copies all
        return {key: key in varying or plain(each) for key, each in value.items()}

    def shown(reply):
        kind = dict(reply.headers)["Content-Type"]
        return reply.status, kind, plain(reply.json()) if "json" in kind else reply.body

    alone = [Answer.of(pair.run(single_server.send(make_call(*step)))) for step in steps]
    assert {reply.status for reply in alone} == {200, 400, 404}
    for index, (step, expected) in enumerate(zip(steps, alone, strict=True)):
        assert shown(pair.ask(*step, at=index % 2)) == shown(expected), step[:2]


def test_a_name_that_another_replica_deletes_loses_its_counts(pair):
    pair.put("counted", "one")
    assert pair.authors("counted") == ["one", "one"]
    assert pair.held(1)["counted"]["traffic"]["requests"] == 1
    pair.ask("DELETE", "/v1/adapters/counted")
    assert pair.authors("counted") == [404, 404]
    pair.put("counted", "two")
    assert pair.authors("counted") == ["two", "two"]
    assert pair.held(1)["counted"]["traffic"]["requests"] == 1


def test_a_source_is_fixed_at_its_load(pair):
    shutil.copytree(pair.files.root / "one", moving := pair.files.root / "moving")
    digest = pair.put("fixed", "moving")["digest"]
    shutil.copy(pair.files.root / "two" / WEIGHTS, moving)
    assert pair.authors("fixed") == ["one", "one"]
    assert [pair.held(at)["fixed"]["digest"] for at in (0, 1)] == [digest, digest]


def test_a_refused_load_changes_nothing(pair, monkeypatch):
    pair.put("kept", "one")
    shutil.copytree(pair.files.root / "two", broken := pair.files.root / "broken")
    (broken / WEIGHTS).write_bytes(b"cut off")
    blobs, good = pair.store.blobs(), {"source": str(pair.files.root / "two")}
    refusal = pair.ask("PUT", "/v1/adapters/kept", {"source": str(broken)})
    assert (refusal.status, refusal.json()["message"][:15]) == (400, 'adapter "kept":')
    real = SharedStorage.publish

    def full(*arguments):
        real(*arguments)
        raise StorageError("no space left")

    monkeypatch.setattr(SharedStorage, "publish", full)
    assert pair.ask("PUT", "/v1/adapters/kept", good).status == 507
    assert pair.authors("kept") == ["one", "one"]
    assert pair.store.blobs() == blobs


def test_keys_origins_and_roots_hold(pair):
    pair.put("guarded", "one")
    blobs, source = pair.store.blobs(), str(pair.files.root / "two")
    body = {"lora_name": "guarded", "lora_path": source, "load_inplace": True}
    for step in (
        ("PUT", "/v1/adapters/guarded", {"source": source}),
        ("DELETE", "/v1/adapters/guarded"),
        *(
            ("POST", f"{v}/{do}_lora_adapter", body)
            for v in ("", "/v1")
            for do in ("load", "unload")
        ),
    ):
        for headers in ([], USER, [("X-Manylora-Access-Check", "1")]):
            refusal = pair.ask(*step, headers=headers)
            assert refusal.status == 401
            assert b"guarded" not in refusal.body
        assert pair.ask(*step, headers=[*ADMIN, ("Origin", "http://example.com")]).status == 403
    outside = {"source": str(pair.folder / "dir/sub")}
    assert pair.ask("PUT", "/v1/adapters/guarded", outside).status == 403
    for path in ("/v1/models", "/v1/models/guarded", "/v1/adapters", "/v1/adapters/guarded"):
        assert pair.ask("GET", path, headers=[]).status == 401
    question = pair.files.question("guarded")
    assert pair.ask("POST", "/v1/completions", question, headers=[]).status == 401
    assert "guarded" not in pair.held(0)  # a stranger has started no download
    assert (pair.authors("guarded"), pair.store.blobs()) == (["one", "one"], blobs)


def test_the_other_dialects_and_mixes_find_their_adapters(pair):
    digest = pair.put("for-sglang", "two")["digest"]
    for name in ("for-lorax", "for-merge", "for-mix"):
        pair.put(name, "two")
    body = {"input_ids": pair.files.prompt, "lora_path": "for-sglang"}
    assert digest.encode() in pair.ask("POST", "/generate", body, at=1).body
    merge = {"merged_adapters": {"ids": ["for-merge"], "weights": [1]}}
    pair.put("default", "two")
    for parameters in ({"adapter_id": "for-lorax"}, merge, {}):
        body = {"inputs": "in the", "parameters": parameters | {"max_new_tokens": 1}}
        assert dict(pair.ask("POST", "/", body, at=1).headers)["x-adapter-digest"] == digest
    assert pair.authors("tiny", adapters={"for-mix": 1}) == ["two", "two"]


def test_what_lorax_fetches_is_fixed_for_all(pair):
    shutil.copytree(pair.files.root / "one", source := pair.files.root / "fetched")
    body = {"inputs": "in the", "parameters": {"adapter_id": str(source), "max_new_tokens": 1}}
    assert pair.ask("POST", "/generate", body, headers=[]).status == 401
    assert pair.record(str(source)) is None
    assert pair.ask("POST", "/generate", body, headers=USER).status == 200
    assert pair.record(str(source)).fetched
    shutil.rmtree(source)
    assert pair.authors(str(source)) == ["one", "one"]
    body["parameters"]["adapter_id"] = str(pair.folder / "dir/sub")
    assert pair.ask("POST", "/generate", body, headers=USER).status == 403


def test_names_from_flags_can_be_replaced_deleted_and_read_afresh(pair):
    load = {"lora_name": "own", "lora_path": str(pair.files.root / "two")}
    assert pair.ask("POST", "/v1/load_lora_adapter", load).status == 400
    assert pair.authors("own") == pair.authors("sub") == ["one", "one"]
    pair.put("own", "two")
    assert pair.ask("DELETE", "/v1/adapters/own").json()["deleted"]
    assert pair.authors("own") == [404, 404]
    assert pair.ask("POST", "/v1/load_lora_adapter", load, at=1).status == 200
    assert pair.authors("own") == ["two", "two"]
    shutil.copy(pair.files.root / "three" / WEIGHTS, pair.folder / "dir/sub")
    assert not pair.ask("DELETE", "/v1/adapters/sub").json()["deleted"]
    assert pair.authors("sub") == ["three", "three"]


def test_the_disk_holds_the_pinned_and_the_latest(pair):
    pair.put("pinned", "two", pinned=True)
    pair.wait(lambda: pair.held(1).get("pinned", {}).get("place") == "device")
    for index in range(5):
        pair.put(f"many/{index}", "one")
        assert pair.authors(f"many/{index}") == ["one", "one"]
    held = pair.held(1)
    assert (held["pinned"]["pinned"], held["pinned"]["place"]) == (True, "device")
    assert [name for name in held if name.startswith("many/")] == ["many/3", "many/4"]
    pair.wait(lambda: len(pair.copies(1)) == 3)
    assert pair.authors("many/0") == ["one", "one"]
    pair.ask("DELETE", "/v1/adapters/pinned")
    assert "pinned" not in pair.held(1)


def test_a_damaged_blob_is_refused(pair):
    pair.put("damaged", "one")
    shutil.copy(
        pair.files.root / "two" / WEIGHTS, pair.folder / "store/blobs" / pair.record("damaged").id
    )
    assert pair.authors("damaged") == [400, 400]


def test_a_replace_during_a_fetch_fails_nobody(pair, monkeypatch):
    former = pair.put("raced", "one")["digest"]
    fetching, replaced, real = threading.Event(), threading.Event(), SharedStorage.fetch

    def slow(*arguments):
        fetching.set()
        replaced.wait(DEADLINE)
        return real(*arguments)

    async def race():
        question = ("POST", "/v1/completions", pair.files.question("raced"))
        asking = asyncio.create_task(pair.send(pair.replicas[1], *question))
        await asyncio.to_thread(fetching.wait, DEADLINE)
        source = {"source": str(pair.files.root / "two")}
        await pair.send(pair.replicas[0], "PUT", "/v1/adapters/raced", source)
        await pair.send(pair.replicas[0], "DELETE", f"/v1/adapters/raced@{former}")
        replaced.set()
        return await asking

    monkeypatch.setattr(SharedStorage, "fetch", slow)
    assert pair.files.author(pair.run(race()).json()) == "two"


def test_a_stream_ends_on_its_version_whose_files_then_go(pair):
    pair.put("streamed", "one")
    replica = pair.replicas[0]
    question = pair.files.question("streamed", stream=True, max_tokens=40)
    parts = replica.relay(make_call("POST", "/v1/completions", question))

    async def take(rest):
        return [part async for part in parts] if rest else await anext(parts)

    assert pair.run(take(rest=False)).streams
    folder = max(pair.copies(0), key=lambda each: each.stat().st_mtime_ns)
    pair.put("streamed", "two", at=1)
    assert pair.authors("streamed") == ["two", "two"]
    *events, done, _ = b"".join(pair.run(take(rest=True))).split(b"\n\n")
    assert done == b"data: [DONE]"
    assert pair.files.author(*(json.loads(event[6:]) for event in events)) == "one"
    pair.wait(lambda: not folder.exists())


def test_under_churn_no_answer_is_older_than_the_last_acknowledgement(pair):
    """And none fails, though the disk has room for fewer names than are in use."""
    adapters, names = ("one", "two", "three"), [f"churn/{index}" for index in range(5)]
    history = {name: [pair.put(name, "one")["digest"]] for name in names}

    async def replace(name):
        for step in range(1, 3):
            body = {"source": str(pair.files.root / adapters[step])}
            reply = await pair.send(pair.replicas[step % 2], "PUT", f"/v1/adapters/{name}", body)
            history[name].append(reply.json()["digest"])

    async def use(replica, name):
        for _ in range(12):
            outdated, body = history[name][:-1], pair.files.question(name, max_tokens=1)
            reply = await pair.send(replica, "POST", "/v1/completions", body)
            assert reply.status == 200, reply.body
            assert reply.json()["adapter_digest"] not in outdated

    async def churn():
        users = (use(replica, name) for replica in pair.replicas for name in names * 2)
        await asyncio.gather(*users, *map(replace, names))

    pair.run(churn())
    assert [pair.authors(name) for name in names] == [["three", "three"]] * 5


def test_a_server_that_cannot_start_says_why(files, tmp_path):
    async def start():
        server = ServerProcess([*files.flags, "--no-such-flag"])
        await asyncio.wait_for(server.start(tmp_path, {}), DEADLINE)

    with pytest.raises(EngineError, match="no-such-flag"):
        run_async(start())


def test_tenants_versions_usage_and_rates_hold_on_both(pair):
    """It is the last test, since the first tenant changes who may call the pair."""
    pair.ask("PUT", "/v1/tenants/acme", {}, at=0)
    made = pair.ask("POST", "/v1/tenants/acme/keys", at=1).json()
    key = [("Authorization", f"Bearer {made['key']}")]

    def ask(*call, at):
        return pair.ask(*call, at=at, headers=key)

    def complete(model, at):
        return ask("POST", "/v1/completions", pair.files.question(model), at=at)

    digests = []
    for at, adapter in enumerate(("one", "two")):
        body, kind = upload_body(pair.files.root / adapter)
        reply = pair.enter("PUT", "/v1/adapters/sql", body, at, [*key, *kind.items()])
        digests.append(reply.json()["digest"])
    ask("PUT", "/v1/adapters/live", {"split": {f"sql@{digests[0]}": 1}}, at=0)
    replies = [complete(model, at).json() for model in ("live", "sql") for at in (0, 1)]
    assert [pair.files.author(each) for each in replies] == ["one", "one", "two", "two"]
    ask("PUT", "/v1/adapters/sql", {"version": digests[0]}, at=1)
    replies.append(complete("sql", at=0).json())
    assert pair.files.author(replies[-1]) == "one"
    assert pair.authors("acme/sql") == [404, 404] and complete("own", at=1).status == 404

    rows = pair.enter("GET", "/v1/usage", b"", headers=key).json()["data"]
    assert sum(row["requests"] for row in rows) == 5
    assert sum(row["completion_tokens"] for row in rows) == 30

    # What one replica admits is gone from the other's allowance too.
    pair.run(asyncio.sleep(3))  # for each to hear of the other's calls so far
    pair.ask("PUT", "/v1/tenants/acme", {"limits": {"tokens_per_minute": 1}})
    assert complete("sql", at=0).status == 200
    pair.run(asyncio.sleep(4))
    assert complete("sql", at=1).status == 429

    pair.ask("DELETE", f"/v1/tenants/acme/keys/{made['id']}", at=0)
    assert ask("GET", "/v1/models", at=1).status == 401
    blobs = len(pair.store.blobs())
    assert pair.ask("DELETE", "/v1/tenants/acme", at=1).status == 200
    assert len(pair.store.blobs()) == blobs - 2
