"""Two replicas with real servers and one names actor, in this process and without Ray."""

import asyncio
import base64
import json
import shutil
import threading

import pytest

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.calls import RELAY_HEADER, Call, with_names
from manylora.cluster.child import Child
from manylora.cluster.names import Names
from manylora.cluster.replica import Replica
from manylora.cluster.store import Store
from manylora.spec.errors import EngineError

USER, ADMIN = [("Authorization", "Bearer user")], [("Authorization", "Bearer admin")]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def make_call(method, path, body=None, headers=ADMIN):
    data = b"" if body is None else json.dumps(body).encode()
    return with_names(Call(method, path, "", headers, data))


class Pair:
    def __init__(self, files, folder, run):
        self.files, self.folder, self.run = files, folder, run
        self.store = Store(str(folder / "store"))
        shutil.copytree(files.root / "one", folder / "dir/sub")
        flags = [
            *(*files.flags, "--api-key", "user", "--admin-api-key", "admin"),
            *("--lora", f"own={files.root}/one", "--lora", f"default={files.root}/one"),
            *("--lora-dir", str(folder / "dir"), "--fetch-adapters"),
            *("--default-adapter", "default"),
        ]
        size = sum(file.stat().st_size for file in (files.root / "one").iterdir())
        names = Names(self.store)
        self.replicas = [Replica(Child(flags), names, self.store, 3 * size) for _ in range(2)]

    def both(self, work):
        async def gathered():
            return await asyncio.gather(*map(work, self.replicas))

        return self.run(gathered())

    async def send(self, replica, *call, **options):
        [reply] = [part async for part in replica.relay(make_call(*call, **options))]
        return reply

    def ask(self, *call, at=0, **options):
        return self.run(self.send(self.replicas[at], *call, **options))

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
        self.run(self.replicas[0].mirror.refresh())
        return self.replicas[0].mirror.table.live(name)

    def in_child(self, at):
        cards = self.run(self.replicas[at].child.order("GET", "/v1/adapters")).json()["data"]
        return {card["id"]: card for card in cards}


@pytest.fixture(scope="module")
def pair(files, tmp_path_factory):
    with asyncio.Runner() as runner:
        pair = Pair(files, tmp_path_factory.mktemp("pair"), runner.run)
        pair.both(lambda replica: replica.child.start())
        yield pair
        pair.both(lambda replica: replica.child.close())
    assert not any(replica.child.folder.exists() for replica in pair.replicas)


def test_a_load_a_replace_and_a_delete_hold_at_once_on_both(pair):
    name = 'team/é "x" 100%2F?#'
    assert pair.authors(name) == [404, 404]
    assert pair.put(name, "one")["id"] == name
    assert name not in pair.in_child(1)  # until its first use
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


def test_every_management_route_answers_as_a_single_server_does(pair):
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
        varying = {"created", "place", "bytes", "pool", "base"}
        return {key: key in varying or plain(each) for key, each in value.items()}

    def shown(reply):
        kind = dict(reply.headers)["Content-Type"]
        return reply.status, kind, plain(reply.json()) if "json" in kind else reply.body

    alone = [pair.run(pair.replicas[0].child.ask(make_call(*step))) for step in steps]
    assert {reply.status for reply in alone} == {200, 400, 404}
    for index, (step, expected) in enumerate(zip(steps, alone, strict=True)):
        assert shown(pair.ask(*step, at=index % 2)) == shown(expected), step[:2]


def test_a_source_is_fixed_at_its_load(pair):
    shutil.copytree(pair.files.root / "one", moving := pair.files.root / "moving")
    digest = pair.put("fixed", "moving")["digest"]
    shutil.copy(pair.files.root / "two" / WEIGHTS, moving)
    assert pair.authors("fixed") == ["one", "one"]
    assert [pair.in_child(at)["fixed"]["digest"] for at in (0, 1)] == [digest, digest]


def test_a_refused_load_changes_nothing(pair, monkeypatch):
    pair.put("kept", "one")
    shutil.copytree(pair.files.root / "two", broken := pair.files.root / "broken")
    (broken / WEIGHTS).write_bytes(b"cut off")
    blobs, good = pair.store.blobs(), {"source": str(pair.files.root / "two")}
    refusal = pair.ask("PUT", "/v1/adapters/kept", {"source": str(broken)})
    assert (refusal.status, refusal.json()["message"][:15]) == (400, 'adapter "kept":')
    real = Store.publish

    def full(*arguments):
        real(*arguments)
        raise StorageError("no space left")

    monkeypatch.setattr(Store, "publish", full)
    assert pair.ask("PUT", "/v1/adapters/kept", good).status == 507
    assert pair.authors("kept") == ["one", "one"]
    assert pair.store.blobs() == blobs
    assert not any(name.startswith("trial") for name in pair.in_child(0))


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
        for headers in ([], USER, [(RELAY_HEADER, "")]):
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
    assert "guarded" not in pair.in_child(0)  # a stranger has started no download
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
    pair.both(lambda replica: replica.mirror.settle())
    for index in range(5):
        pair.put(f"many/{index}", "one")
        assert pair.authors(f"many/{index}") == ["one", "one"]
    held = pair.in_child(1)
    assert (held["pinned"]["pinned"], held["pinned"]["place"]) == (True, "device")
    assert [name for name in held if name.startswith("many/")] == ["many/3", "many/4"]
    assert len([*(pair.replicas[1].child.folder / "copies").iterdir()]) == 3
    assert pair.authors("many/0") == ["one", "one"]
    pair.ask("DELETE", "/v1/adapters/pinned")
    pair.both(lambda replica: replica.mirror.settle())
    assert "pinned" not in pair.in_child(1)


def test_a_damaged_blob_is_refused(pair):
    pair.put("damaged", "one")
    shutil.copy(
        pair.files.root / "two" / WEIGHTS, pair.folder / "store/blobs" / pair.record("damaged").id
    )
    assert pair.authors("damaged") == [400, 400]


def test_a_replace_during_a_fetch_fails_nobody(pair, monkeypatch):
    pair.put("raced", "one")
    fetching, replaced, real = threading.Event(), threading.Event(), Store.fetch

    def slow(*arguments):
        fetching.set()
        replaced.wait()
        return real(*arguments)

    async def race():
        question = ("POST", "/v1/completions", pair.files.question("raced"))
        asking = asyncio.create_task(pair.send(pair.replicas[1], *question))
        await asyncio.to_thread(fetching.wait)
        source = {"source": str(pair.files.root / "two")}
        await pair.send(pair.replicas[0], "PUT", "/v1/adapters/raced", source)
        replaced.set()
        return await asking

    monkeypatch.setattr(Store, "fetch", slow)
    assert pair.files.author(pair.run(race()).json()) == "two"


def test_a_stream_ends_on_its_version_whose_files_stay_until_then(pair):
    pair.put("streamed", "one")
    copies, replica = pair.replicas[0].child.folder / "copies", pair.replicas[0]
    question = pair.files.question("streamed", stream=True, max_tokens=40)
    parts = replica.relay(make_call("POST", "/v1/completions", question))

    async def take(rest):
        return [part async for part in parts] if rest else await anext(parts)

    assert pair.run(take(rest=False)).streams
    folder = max(copies.iterdir(), key=lambda each: each.stat().st_mtime_ns)
    pair.put("streamed", "two", at=1)
    assert pair.authors("streamed") == ["two", "two"]
    assert folder.exists()
    *events, done, _ = b"".join(pair.run(take(rest=True))).split(b"\n\n")
    assert done == b"data: [DONE]"
    assert pair.files.author(*(json.loads(event[6:]) for event in events)) == "one"
    assert not folder.exists()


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


def test_a_server_that_cannot_start_says_why(files):
    async def start():
        await Child([*files.flags, "--no-such-flag"]).start()

    with pytest.raises(EngineError, match="no-such-flag"):
        asyncio.run(start())


def test_a_flood_of_names_is_refused(pair):
    refusal = pair.ask("POST", "/generate", {"lora_path": [*map(str, range(10**5))]})
    assert (refusal.status, "8192 adapters" in refusal.json()["message"]) == (400, True)
