"""The coordinator of names and its storage, without Ray."""

import asyncio
import random
import time
from uuid import uuid4

import fsspec
import pytest
from msgspec.structs import replace

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.names import coordinator as module
from manylora.cluster.names.coordinator import NameCoordinator
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.table import ChangeBatch, NameChange, NameTable, new_id
from tests.support.registry import in_a_loop


@pytest.fixture(params=["folder", "url"])
def url(request, tmp_path):
    if request.param == "folder":
        yield str(tmp_path / "store")
    else:
        yield (url := f"memory://{uuid4().hex}")
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def publish(url, tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")

    def publish(name, hours_ago=0):
        blob = f"{int(time.time() - 3600 * hours_ago)}-{uuid4().hex}"
        return NameChange(name, blob, SharedStorage(url).publish(blob, tmp_path, ["weights"]))

    return publish


async def started(url):
    await (names := NameCoordinator(SharedStorage(url))).follow()
    return names


async def seen(names, table=None):
    table = table or NameTable()
    table.apply(await names.changes(table.head))
    return table.records


@in_a_loop
async def test_changes_outlive_the_actor_and_take_their_old_blobs_along(url, publish):
    names, first, second, other = await started(url), publish("a"), publish("a"), publish("b")
    for record in (first, other, second, NameChange("b", new_id())):
        assert await names.commit(record, None)
    assert await seen(await started(url)) == {"a": second}
    assert SharedStorage(url).blobs() == [second.id]


@in_a_loop
async def test_fetched_names_give_way_to_newer_ones(url, publish, monkeypatch):
    monkeypatch.setattr(module, "MAX_FETCHED", 2)
    names = await started(url)
    for name in "abcd":
        assert await names.commit(replace(publish(name), fetched=name != "a"), None)
    kept = await seen(await started(url))
    assert [*kept] == ["a", "c", "d"]
    assert {*SharedStorage(url).blobs()} == {record.id for record in kept.values()}


@in_a_loop
async def test_a_change_that_was_decided_on_an_older_table_is_refused(url, publish):
    names, first = await started(url), publish("a")
    assert await names.commit(first, 0)
    assert not await names.commit(NameChange("a", new_id()), 0)
    assert await seen(await started(url)) == {"a": first}
    assert SharedStorage(url).blobs() == [first.id]


@in_a_loop
async def test_of_two_actors_on_one_store_only_one_gets_a_new_name(url, publish):
    actors = [await started(url), await started(url)]
    for head, name in enumerate("abcdefgh"):
        records = [publish(name), publish(name)]
        won = await asyncio.gather(*map(NameCoordinator.commit, actors, records, [head, head]))
        assert sorted(won) == [False, True]
        assert (await seen(await started(url)))[name] == records[won.index(True)]


@in_a_loop
async def test_followers_agree_across_summaries_restarts_and_two_writers(url, monkeypatch):
    monkeypatch.setattr(module, "SNAPSHOT_EVERY", 4)
    dice, expected = random.Random(0), {}
    actors, tables = (
        [await started(url), await started(url)],
        [NameTable(), NameTable(), NameTable()],
    )
    for step in range(150):
        if dice.random() < 0.1:
            actors[0] = await started(url)
        names, name = actors[step % 19 == 18], dice.choice("abcde")  # the second lags far behind
        record = NameChange(name, new_id(), dice.choice(["", "x", "y"]))
        assert await names.commit(record, None)
        expected = {key: each for key, each in (expected | {name: record}).items() if each.checksum}
        for table, every in zip(tables, (1, 7, 60), strict=True):
            if step % every == 0:
                assert await seen(names, table) == expected
    system, root = fsspec.url_to_fs(url)
    assert len(system.ls(f"{root}/names")) <= 2 * 4 + 2


@in_a_loop
async def test_a_failed_write_changes_nothing_unless_it_has_arrived(url, publish, monkeypatch):
    names, real, record = await started(url), SharedStorage.append, publish("a")

    def fail(arrives):
        def append(*arguments):
            if arrives:
                real(*arguments)
            raise StorageError("timed out")

        monkeypatch.setattr(SharedStorage, "append", append)

    fail(arrives=False)
    with pytest.raises(StorageError):
        await names.commit(record, None)
    assert await seen(names) == {}
    fail(arrives=True)
    assert await names.commit(record, None)
    assert await seen(names) == {"a": record}


@in_a_loop
async def test_the_sweep_takes_only_old_blobs_without_a_name(url, publish, monkeypatch, tmp_path):
    names, store = await started(url), SharedStorage(url)
    named, orphan, arriving = publish("a", 3), publish("b", 3), publish("c")
    store.publish("not-ours", tmp_path, ["weights"])
    await names.sweep()  # with no names at all, they may have been lost
    assert len(store.blobs()) == 4
    store.append(1, named)
    await names.sweep()
    assert set(store.blobs()) == {named.id, arriving.id, "not-ours"}
    with pytest.raises(StorageError, match="over an hour"):
        await names.commit(orphan, None)


def test_a_blob_keeps_its_subfolders_and_cannot_write_elsewhere(url, tmp_path):
    store, name = SharedStorage(url), "templates/tool_use.jinja"
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("{{ tools }}")
    assert store.publish("good", tmp_path, [name]) == store.fetch("good", tmp_path / "copy")
    assert (tmp_path / "copy" / name).read_text() == "{{ tools }}"
    store.publish("bad", tmp_path / "copy", [f"../{name}"])
    with pytest.raises(StorageError, match="cannot fetch"):
        store.fetch("bad", tmp_path / "deeper/copy")
    assert not (tmp_path / "deeper" / name).exists()


@in_a_loop
async def test_a_gap_in_the_log_is_an_error(url, publish):
    SharedStorage(url).append(2, publish("a"))
    with pytest.raises(StorageError, match="cannot read"):
        await started(url)


@in_a_loop
async def test_a_hundred_thousand_names_are_one_file_and_a_change_is_one_record(url, publish):
    records = [NameChange(f"user/{n}", f"id{n}", "x") for n in range(100_000)]
    SharedStorage(url).compact(ChangeBatch(100_000, records, whole=True))
    names, table = await started(url), NameTable()
    assert len(await seen(names, table)) == 100_000
    assert await names.commit(record := publish("user/7"), 100_000)
    assert await names.changes(table.head) == ChangeBatch(100_001, [record])
