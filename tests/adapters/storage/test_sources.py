"""Folders, and huggingface_hub's real client against a hub on this machine."""

import asyncio
import hashlib
import threading
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest

from manylora.adapters.registry.loader import SourceReader
from manylora.adapters.storage import hub as hub_client
from manylora.adapters.storage.adapter_files import CONFIG, NEW_EMBEDDINGS, WEIGHTS
from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.records import StoredFiles
from manylora.adapters.storage.sources import locate, pin
from manylora.spec.errors import AdapterError, AdapterNotFoundError

SAFE, BIN = WEIGHTS[:2]
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        _, org, name, _, revision, file = self.path.split("/", 5)
        commit = hub.branches.get(revision, revision)
        status, headers, content = 404, {}, b""
        hub.asked.append(file)
        if hub.is_blocked:
            status = 403  # as a proxy answers
        elif f"{org}/{name}" != "org/lora":
            status, code = (403, "GatedRepo") if name == "gated" else (404, "RepoNotFound")
            headers["X-Error-Code"] = code
        elif commit not in hub.commits:
            headers["X-Error-Code"] = "RevisionNotFound"
        elif file not in hub.commits[commit]:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            status, content = 200, hub.commits[commit][file]
            headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.server.downloads.append(self.path.rpartition("/")[2])
        content = self.do_HEAD()
        self.server.branches["main"] = NEW  # someone pushes after the first file
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.branches, server.downloads = {"main": OLD, "v1": OLD}, []
    server.asked, server.is_blocked = [], False
    server.commits = {
        OLD: {CONFIG: b"old config", SAFE: b"old", BIN: b"pickle", "optimizer.pt": b"state"},
        NEW: {CONFIG: b"new config", BIN: b"new"},
    }
    download = partial(
        huggingface_hub.hf_hub_download,
        endpoint=f"http://127.0.0.1:{server.server_port}",
        cache_dir=tmp_path / "cache",
        token=False,
    )
    monkeypatch.setattr(hub_client, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def contents(source):
    files = locate(source)
    return files.config.read_bytes(), files.weights.read_bytes()


def test_both_files_come_from_one_commit_and_no_others_come(hub):
    assert contents("org/lora") == (b"old config", b"old")
    assert hub.downloads == [CONFIG, SAFE]
    assert contents("org/lora") == (b"new config", b"new")
    assert contents("org/lora@v1") == (b"old config", b"old")


def test_pinned_source_outlives_the_branch_and_the_hub(hub):
    assert (pinned := pin("org/lora")) == f"org/lora@{OLD}"
    hub.commits.clear()
    assert contents(pinned) == (b"old config", b"old")


def test_offline(monkeypatch):
    contents("org/lora@v1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert contents("org/lora@v1") == (b"old config", b"old")
    with pytest.raises(AdapterError, match=r"cannot be downloaded.*offline") as caught:
        locate("org/other")
    assert caught.type is AdapterError


@pytest.fixture
def cached_by_peft(hub):
    """The source of an adapter with a template, of which the cache has only what PEFT fetches."""
    hub.commits[OLD] |= {"chat_template.jinja": b"template", "tokenizer.json": b"{}"}
    for name in (CONFIG, SAFE):
        hub_client.hf_hub_download("org/lora", name, revision="v1")
    return "org/lora@v1"


def cached_names(source):
    return {path.name for path in locate(source).config.parent.iterdir()}


def test_a_cache_that_peft_filled_is_completed_once(hub, cached_by_peft, monkeypatch, caplog):
    everything = {CONFIG, SAFE, "chat_template.jinja", "tokenizer.json"}
    assert cached_names(cached_by_peft) == everything
    assert hub.downloads.count(SAFE) == 1
    hub.asked.clear()
    assert cached_names(f"org/lora@{OLD}") == everything and hub.asked == []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert cached_names(cached_by_peft) == everything
    assert "HF_HUB_OFFLINE" not in caplog.text


def test_a_name_that_was_saved_from_an_incomplete_cache_gets_its_files(cached_by_peft):
    def read_saved(weights):
        hashes = {SAFE: hashlib.sha256(weights).hexdigest(), "chat_template.jinja": None}
        saved = StoredFiles(f"org/lora@{OLD}", None, hashes)
        with closing(SourceReader(cached_names, None, BlobStore())) as reader:
            return asyncio.run(reader.reader(saved, verify=True))()

    assert "chat_template.jinja" in read_saved(b"old")
    with pytest.raises(AdapterError, match="has changed since it was loaded"):
        read_saved(b"other weights")


def test_a_cache_of_unknown_completeness_is_never_used_silently(
    hub, cached_by_peft, monkeypatch, caplog
):
    hub.is_blocked = True
    with pytest.raises(AdapterError, match=r"(?s)chat template belongs.*HF_HUB_OFFLINE=1"):
        locate(cached_by_peft)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert cached_names(cached_by_peft) == {CONFIG, SAFE}
    assert "org/lora" in caplog.text and "chat_template.jinja" in caplog.text


def test_a_tower_that_ms_swift_trained_is_not_left_behind(hub, tmp_path):
    hub.commits[OLD]["vit.safetensors"] = b"tower"
    for name, content in hub.commits[OLD].items():
        (tmp_path / name).write_bytes(content)
    for source in ("org/lora@v1", "org/lora@v1", str(tmp_path)):
        with pytest.raises(AdapterError, match=r"vit\.safetensors.*swift export"):
            locate(source)
    assert hub.downloads == [CONFIG]


def test_torchtunes_internal_format_is_named(tmp_path):
    (tmp_path / "adapter_model.pt").touch()
    with pytest.raises(AdapterError, match=r"torchtune.*FullModelHFCheckpointer"):
        locate(str(tmp_path))


@pytest.mark.parametrize(
    ("source", "remove", "kind", "message"),
    [
        ("org/none", None, AdapterNotFoundError, "neither a folder nor a hub repository"),
        ("org/lora@v9", None, AdapterNotFoundError, "no branch, tag or commit 'v9'"),
        (f"org/lora@{NEW}", CONFIG, AdapterNotFoundError, f"no {CONFIG}"),
        (f"org/lora@{NEW}", BIN, AdapterError, f"neither {SAFE}"),
        ("org/gated", None, AdapterError, "gated.*HF_TOKEN"),
    ],
)
def test_what_the_hub_lacks(hub, source, remove, kind, message):
    hub.commits[NEW].pop(remove, None)
    with pytest.raises(kind, match=message) as caught:
        locate(source)
    assert caught.type is kind


def test_large_file_is_not_downloaded(hub, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8))
    with pytest.raises(AdapterError, match=r"takes 3 B, but .* 2 B"):
        locate("org/lora")
    assert hub.downloads == [CONFIG]


def test_added_tokens_are_not_left_behind(hub):
    beside = {NEW_EMBEDDINGS: b"rows", "tokenizer.json": b"{}"}
    hub.commits[OLD] |= beside | {"tokenization_mine.py": b"code"}
    folder = locate("org/lora").config.parent
    assert {path.name for path in folder.iterdir()} == {CONFIG, SAFE, *beside}


def test_only_an_adapter_with_a_head_is_asked_for_that_head_s_files(hub):
    of_head = {"config.json": b"{}", "modules.json": b"[]", "1_Pooling/config.json": b"{}"}
    hub.commits[OLD] |= of_head | {CONFIG: b'{"task_type": "CAUSAL_LM"}'}
    hub.commits[NEW] |= of_head | {CONFIG: b'{"task_type": "SEQ_CLS"}'}
    assert cached_names(f"org/lora@{OLD}") == {CONFIG, SAFE}
    folder = locate(f"org/lora@{NEW}").config.parent
    assert {name: (folder / name).read_bytes() for name in of_head} == of_head


@pytest.mark.parametrize("source", ["", "none", "./a/b", "a/b/c", "a\0", "x" * 5000, "a/b--c"])
def test_nothing_there(source):
    with pytest.raises(AdapterNotFoundError, match="neither a folder nor a hub"):
        locate(pin(source))


def test_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "org/lora").mkdir(parents=True)
    (folder / CONFIG).write_bytes(b"local config")
    with pytest.raises(AdapterError, match=f"neither {SAFE}"):
        locate("org/lora")
    for name in (BIN, SAFE, "optimizer.pt"):
        (folder / name).write_text(name)
    assert contents("org/lora") == (b"local config", SAFE.encode())
    with pytest.raises(AdapterNotFoundError, match=r"subfolders \(lora\)"):
        locate("org")
    with pytest.raises(AdapterError, match="give the folder"):
        locate(f"org/lora/{SAFE}")
