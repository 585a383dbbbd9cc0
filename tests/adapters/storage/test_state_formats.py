"""State directories of every stored format open whole, also after a migration was cut off."""

import hashlib
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from manylora.adapters.registry.registry import Unread
from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.records import UsageFilter
from manylora.spec.errors import AdapterNotFoundError
from tests.support.deadlines import TIMEOUT
from tests.support.registry import digest_of, in_a_loop, upload

FORMAT_2_KEY = "mlt_acme_" + "0" * 48


def write_format_1(root, uploaded, folder):
    """Frozen: directories like this one are out there. A new format gets a writer beside it."""

    def hashes(source):
        names = ("adapter_config.json", "adapter_model.safetensors")
        return {name: hashlib.sha256((source / name).read_bytes()).hexdigest() for name in names}

    listing = "".join(f"{value}  {name}\n" for name, value in hashes(uploaded).items())
    blob = hashlib.sha256(listing.encode()).hexdigest()
    shutil.copytree(uploaded, root / "blobs" / blob)
    files = json.dumps(hashes(folder) | {"tokenizer.json": None})
    rows = [
        ("up", b"<upload>", None, blob, json.dumps(hashes(uploaded)), 1, 1700000000),
        ("org/dir", b"./dir", bytes(folder), None, files, 0, 1700000001),
    ]
    with closing(sqlite3.connect(root / "adapters.sqlite")) as database, database:
        database.executescript(
            """CREATE TABLE adapters (
                name TEXT PRIMARY KEY, source BLOB NOT NULL, location BLOB, blob TEXT,
                files TEXT NOT NULL, pinned INTEGER NOT NULL, created INTEGER NOT NULL,
                CHECK ((location IS NULL) != (blob IS NULL)));
            PRAGMA application_id = 1296847425; PRAGMA user_version = 1;"""
        )
        database.executemany("INSERT INTO adapters VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    return blob


@in_a_loop
async def test_format_1_opens_and_is_swept(opened, state, llama, plain, edit):
    blob = write_format_1(state, uploaded := edit(lora_alpha=1), plain)
    for leftover in ("blobs/" + "0" * 64, "drafts/cut-off"):
        shutil.copytree(plain, state / leftover)
    with opened(state_dir=state) as registry:
        assert registry.get("up") == Unread("up", "<upload>", 1700000000, True)
        assert registry.get("org/dir") == Unread("org/dir", "./dir", 1700000001, False)
        assert await digest_of(registry, "up") == llama.read(uploaded).digest
        assert await digest_of(registry, "org/dir") == llama.read(plain).digest
        await registry.load("twin", upload(uploaded))
    assert [path.name for path in state.glob("*/*")] == [blob]


@in_a_loop
async def test_a_digest_that_format_1_gave_out_names_its_version(opened, state, llama, plain, edit):
    write_format_1(state, uploaded := edit(lora_alpha=1), plain)
    digests = {"up": llama.read(uploaded).digest, "org/dir": llama.read(plain).digest}
    with opened(state_dir=state, keep_versions=1) as registry:
        await registry.load("up", upload(plain), replace=True)
        view = AdapterView(registry)
        for name, digest in digests.items():
            assert (await view.resolve(f"{name}@{digest}")).digest == digest
        with pytest.raises(AdapterNotFoundError):
            await view.resolve(f"org/dir@{digests['up']}")


# Exits as `kill -9` would, at the SQL statement or the flush with the given number.
_KILLED_MIGRATION = """
import os, sqlite3, sys
from manylora.adapters.storage import state

def step(*_):
    global left
    left -= 1
    if left == 0:
        os._exit(9)

def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # so that changes reach the file before the commit
    connection.set_trace_callback(step)
    return connection

sqlite3.connect, state.flush = connect, step
for left, directory in enumerate(sys.argv[1:], 1):
    if os.fork() == 0:
        state.StateDirectory(directory)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@in_a_loop
async def test_the_migration_survives_a_kill_at_any_point(opened, llama, plain, edit, tmp_path):
    uploaded = edit(lora_alpha=1)
    states = [tmp_path / f"state-{number}" for number in range(24)]
    for state in states:
        write_format_1(state, uploaded, plain)
    command = [sys.executable, "-c", _KILLED_MIGRATION, *states]
    statuses = subprocess.run(command, capture_output=True, timeout=TIMEOUT).stdout.split()
    assert statuses[:15] == [b"9"] * 15 and statuses[-1] == b"0"
    for state in states:
        with opened(state_dir=state) as registry:
            assert await digest_of(registry, "up") == llama.read(uploaded).digest
            assert registry.get("org/dir") == Unread("org/dir", "./dir", 1700000001, False)
            assert registry.catalog.records["up"].size > 0


def write_format_2(root, uploaded):
    """Frozen, like `write_format_1`. Its tenant has the key `FORMAT_2_KEY`."""
    names = ("adapter_config.json", "adapter_model.safetensors")
    hashes = {name: hashlib.sha256((uploaded / name).read_bytes()).hexdigest() for name in names}
    shutil.copytree(uploaded, root / "blobs/b")
    files = {"location": None, "blob": "b", "hashes": hashes, "size": 7, "checksum": ""}
    version = {"id": "v", "source": "<upload>", "created": 1, "files": files, "digests": ["d" * 64]}
    split = {"arms": [{"name": "acme/sql", "version": "v", "weight": 1.0}], "created": 2}
    key = {"id": "key_1", "sha256": hashlib.sha256(FORMAT_2_KEY.encode()).hexdigest(), "created": 3}
    tenant = {"id": "acme", "uid": "u", "created": 3, "limits": {"max_bytes": 9}, "keys": [key]}
    with closing(sqlite3.connect(root / "adapters.sqlite")) as database, database:
        database.executescript(
            """CREATE TABLE names (name TEXT PRIMARY KEY, record TEXT NOT NULL);
            CREATE TABLE tenants (id TEXT PRIMARY KEY, record TEXT NOT NULL);
            CREATE TABLE usage (
                hour INTEGER, tenant TEXT, tenant_uid TEXT, adapter TEXT, arm TEXT,
                requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER,
                completion_tokens INTEGER, PRIMARY KEY (hour, tenant, tenant_uid, adapter, arm)
            ) WITHOUT ROWID;
            INSERT INTO usage VALUES (3600, 'acme', 'u', 'acme/live', 'acme/sql,v', 1, 2, 3, 4);
            PRAGMA application_id = 1296847425; PRAGMA user_version = 2;"""
        )
        for name, record in (
            ("acme/sql", {"versions": [version]}),
            ("acme/live", {"split": split}),
        ):
            database.execute("INSERT INTO names VALUES (?, ?)", (name, json.dumps(record)))
        database.execute("INSERT INTO tenants VALUES ('acme', ?)", [json.dumps(tenant)])


@in_a_loop
async def test_format_2_opens(opened, state, llama, plain):
    write_format_2(state, plain)
    with opened(state_dir=state) as registry:
        tenant = registry.tenants.authenticate(FORMAT_2_KEY)
        assert (tenant.limits.max_bytes, registry.catalog.bytes_under("acme")) == (9, 7)
        for name in ("live", f"sql@{'d' * 64}"):
            entry = await AdapterView(registry, tenant).resolve(name)
            assert entry.digest == llama.read(plain).digest
        usage = await registry.store.read_usage(UsageFilter(0, 7200), 9)
        assert usage == {(3600, "acme", "u", "acme/live", "acme/sql,v"): (1, 2, 3, 4)}
