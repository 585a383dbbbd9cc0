"""Registries on a cluster's names, in one process and with a stand-in for the engine."""

import asyncio
import hashlib
import json
import shutil
import tempfile
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from manylora.adapters.canonical import Adapter
from manylora.adapters.registry.registry import Registry, Unread
from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.adapter_files import CONFIG, WEIGHTS
from manylora.cluster.names import service
from manylora.cluster.names.client import ClusterNameStore
from manylora.cluster.names.coordinator import NameCoordinator
from manylora.cluster.names.service import NameService
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.wire import ReplicaSettings
from manylora.spec.errors import AdapterError, AdapterNotFoundError
from tests.support.registry import Store, digest_of, in_a_loop


def read(source):
    """An adapter whose digest is the text of its weights' file."""
    return Adapter(Path(source, WEIGHTS[0]).read_text(), {})


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.storage = SharedStorage(str(folder / "store"))
        self.coordinator = NameCoordinator(self.storage)

    def adapter(self, digest):
        (folder := self.folder / digest).mkdir(exist_ok=True)
        (folder / CONFIG).write_text("{}")
        (folder / WEIGHTS[0]).write_text(digest)
        return str(folder)

    async def server(self, read=read, cache_size=2**20, **options):
        """A started registry, with its `engine` and `folder`."""
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))  # a short path
        listener = await NameService(self.coordinator, self.storage).listen(folder)
        self._stack.callback(listener.close)
        store = ClusterNameStore(ReplicaSettings(str(folder), cache_size))
        registry = Registry(engine := Store(), read, None, ["base"], name_store=store, **options)
        registry.engine, registry.folder = engine, folder
        self._stack.callback(registry.close)
        await registry.start()
        return registry


@asynccontextmanager
async def cluster_in(folder):
    async with AsyncExitStack() as stack:
        cluster = Cluster(folder, stack)
        await cluster.coordinator.follow()
        yield cluster


async def served(registry, name):
    """The digest that a request gets which arrives now."""
    await registry.refresh()
    return await digest_of(registry, name)


@in_a_loop
async def test_a_request_keeps_its_version_and_its_files(tmp_path):
    async with cluster_in(tmp_path) as cluster:
        here, there = await cluster.server(), await cluster.server()
        await here.load("a", cluster.adapter("one"))
        running = await here.resolve("a")
        [copy] = here.folder.glob("*/blobs/*")
        await there.load("a", cluster.adapter("two"), replace=True)
        assert await served(here, "a") == "two"
        assert (await here.fetch("one")).digest == "one"
        here.release(running)
        assert here.engine.digests == {"two"}
        while copy.exists():
            await asyncio.sleep(0.01)


@in_a_loop
async def test_a_replace_during_a_read_neither_starves_nor_serves_the_old(tmp_path):
    reading, go = threading.Event(), threading.Event()

    def slow(source):
        reading.set()
        go.wait(60)
        return read(source)

    async with cluster_in(tmp_path) as cluster:
        here, there = await cluster.server(slow), await cluster.server()
        await there.load("a", cluster.adapter("one"))
        early = asyncio.create_task(served(here, "a"))
        assert await asyncio.to_thread(reading.wait, 60)
        await there.load("a", cluster.adapter("two"), replace=True)
        await here.refresh()
        late = asyncio.create_task(digest_of(here, "a"))
        await asyncio.sleep(0)
        go.set()
        assert (await early, await late) == ("one", "two")
        assert here.engine.digests == {"two"}


@in_a_loop
async def test_of_two_servers_only_one_gets_a_new_name_or_removes_it(tmp_path):
    async with cluster_in(tmp_path) as cluster:
        servers = [await cluster.server(), await cluster.server()]
        loads = (each.load("a", cluster.adapter(str(n))) for n, each in enumerate(servers))
        results = await asyncio.gather(*loads, return_exceptions=True)
        [refusal] = [each for each in results if isinstance(each, AdapterError)]
        assert "has already been loaded" in str(refusal)
        winner = str(1 - results.index(refusal))
        assert [await served(each, "a") for each in servers] == [winner, winner]
        results = await asyncio.gather(*(x.remove("a") for x in servers), return_exceptions=True)
        assert {type(each) for each in results} == {type(None), AdapterNotFoundError}
        assert cluster.storage.blobs() == []
        assert [each.engine.digests for each in servers] == [set(), set()]


@in_a_loop
async def test_files_that_change_before_they_are_copied_are_refused(tmp_path, monkeypatch):
    real = SharedStorage.publish

    def late(storage, blob, folder, names):
        (folder / WEIGHTS[0]).write_text("other")
        return real(storage, blob, folder, names)

    monkeypatch.setattr(SharedStorage, "publish", late)
    async with cluster_in(tmp_path) as cluster:
        server = await cluster.server()
        with pytest.raises(AdapterError, match=r'^adapter "a": its files changed'):
            await server.load("a", cluster.adapter("one"))
        assert ("a" in server, cluster.storage.blobs(), server.engine.digests) == (False, [], set())


@in_a_loop
async def test_a_new_server_has_the_pins_and_not_the_deleted_names_of_its_flags(tmp_path):
    async with cluster_in(tmp_path) as cluster:
        first = await cluster.server()
        await first.preload("flag", cluster.adapter("one"))
        await first.remove("flag")
        await first.load("pinned", cluster.adapter("two"), pinned=True)
        later = await cluster.server()
        assert later.engine.pins == {"two"}
        await later.preload("flag", cluster.adapter("one"))
        assert [each.name for each in await later.listing()] == ["pinned"]


@in_a_loop
async def test_a_snapshot_drops_only_what_has_changed(tmp_path, monkeypatch):
    async def always_whole(names, since):
        return names._table.snapshot()

    monkeypatch.setattr(NameCoordinator, "changes", always_whole)
    async with cluster_in(tmp_path) as cluster:
        here, there = await cluster.server(), await cluster.server()
        for name in ("kept", "replaced", "removed"):
            await there.load(name, cluster.adapter(name))
            await served(here, name)
        kept = here.get("kept")
        await there.load("replaced", cluster.adapter("new"), replace=True)
        await there.remove("removed")
        await here.refresh()
        assert (here.entries(), "removed" in here) == ([kept], False)
        assert await served(here, "replaced") == "new"


@in_a_loop
async def test_a_full_disk_cache_spares_what_is_in_use(tmp_path):
    async with cluster_in(tmp_path) as cluster:
        server = await cluster.server(cache_size=2 * len("{}x"))
        for name in "abcd":
            await server.load(name, cluster.adapter(name))
        running = await server.resolve("a")
        for name in "bcd":
            assert await served(server, name) == name
        assert server.engine.digests == {"a", "d"}
        server.release(running)
        await served(server, "a")
        await served(server, "b")
        assert server.engine.digests == {"a", "b"}


@in_a_loop
async def test_a_silent_coordinator_is_asked_once_and_the_log_is_read(tmp_path, monkeypatch):
    questions, back = [], asyncio.Event()

    async def silent(since):
        questions.append(since)
        await back.wait()

    async with cluster_in(tmp_path) as cluster:
        here, there = await cluster.server(), await cluster.server()
        monkeypatch.setattr(service, "_COORDINATOR_SECONDS", 0.01)
        monkeypatch.setattr(cluster.coordinator, "changes", silent)
        for digest in ("one", "two"):
            await there.load("a", cluster.adapter(digest), replace=True)
            assert await served(here, "a") == digest
        assert len(questions) == 2  # one from each server
        back.set()


def write_store_of_0_1_0(root):
    """Frozen: stores like this one are out there."""

    def load(name, digest, **more):
        files = {CONFIG: "{}", WEIGHTS[0]: digest, "additional_chat_templates/tool_use.jinja": "t"}
        blob = f"1700000000-{hashlib.md5(digest.encode()).hexdigest()}"
        (root / "blobs" / blob).mkdir(parents=True)
        listing = ""
        for file, text in sorted(files.items()):
            (root / "blobs" / blob / quote(file, safe="")).write_text(text)
            listing += f"{hashlib.sha256(text.encode()).hexdigest()}  {file}\n"
        checksum = hashlib.sha256(listing.encode()).hexdigest()
        facts = {"source": "org/x", "created": 1700000000, "digest": digest, "rank": 8}
        return {"name": name, "id": blob, "checksum": checksum} | facts | more

    snapshot = [load("old", "one", pinned=True), load("gone", "two")]
    log = {
        "000000001000.all.json": {"head": 1000, "records": snapshot, "whole": True},
        "000000001000.json": snapshot[-1],
        "000000001001.json": {"name": "gone", "id": "1700000001-" + "0" * 32},
        "000000001002.json": load("org/fetched", "three", fetched=True),
        "000000001003.json": {"name": "flag", "id": "1700000002-" + "0" * 32, "masks": True},
    }
    shutil.rmtree(root / "blobs" / snapshot[-1]["id"])
    (root / "names").mkdir()
    for name, content in log.items():
        (root / "names" / name).write_text(json.dumps(content))


@in_a_loop
async def test_a_store_of_release_0_1_0_opens_whole(tmp_path):
    write_store_of_0_1_0(tmp_path / "store")
    async with cluster_in(tmp_path) as cluster:
        server = await cluster.server()
        await server.preload("flag", cluster.adapter("four"))
        assert server.engine.pins == server.engine.digests == {"one"}
        assert server.get("org/fetched") == Unread(
            "org/fetched", "org/x", 1700000000, False, "three", 8, "generate"
        )
        names = [each.name for each in await server.listing()]
        assert [await served(server, name) for name in names] == ["one", "three"]
        await server.load("new", cluster.adapter("five"))
        written = json.loads((tmp_path / "store/names/000000001004.json").read_text())
        assert written.keys() - {"record"} == {
            "name",
            "id",
            "checksum",
            "source",
            "created",
            "digest",
        }


@in_a_loop
async def test_racing_replaces_lose_no_version_and_leave_no_blob(tmp_path):
    async with cluster_in(tmp_path) as cluster:
        servers = [await cluster.server(keep_versions=3) for _ in range(3)]
        loads = [
            servers[number % 3].load("a", cluster.adapter(f"{number:012}"), replace=True)
            for number in range(9)
        ]
        await asyncio.gather(*loads)
        await servers[0].refresh()
        record = servers[0].catalog.records["a"]
        assert len(record.versions) == 4 and sorted(record.blobs) == cluster.storage.blobs()
        for version in record.versions:
            entry = await AdapterView(servers[0]).resolve(f"a@{version.digests[0]}")
            assert (entry.digest,) == version.digests

        new = [server.load("b", cluster.adapter("new")) for server in servers]
        outcomes = await asyncio.gather(*new, return_exceptions=True)
        assert sum(isinstance(each, AdapterError) for each in outcomes) == 2
        await servers[1].remove("a")
        assert len(cluster.storage.blobs()) == 1
