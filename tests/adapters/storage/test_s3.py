"""s3fs's real client against a bucket on this machine."""

import hashlib
import os
import sys
import tempfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from manylora.adapters.registry.registry import Registry
from manylora.adapters.storage import s3
from manylora.adapters.storage.adapter_files import CONFIG
from manylora.adapters.storage.blobs import list_files
from manylora.spec.errors import AdapterError, AdapterNotFoundError
from tests.support.registry import Store, digest_of, in_a_loop


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        url, objects = urlsplit(self.path), self.server.objects
        bucket, _, key = url.path[1:].partition("/")
        status, body = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        if bucket == "private":
            status, body = 403, b"<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>"
        elif not key:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            items = "".join(
                f"<CommonPrefixes><Prefix>{name[: end + 1]}</Prefix></CommonPrefixes>"
                if (end := name.find("/", len(prefix))) >= 0
                else f"<Contents><Key>{name}</Key><Size>{len(content)}</Size></Contents>"
                for name, content in objects.items()
                if name.startswith(prefix)
            )
            status, body = 200, f"<ListBucketResult>{items}</ListBucketResult>".encode()
        elif key in objects:
            self.server.asked.add(key)
            status, body = 200, objects[key]
        self.send_response(status)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects, server.asked = {}, set()
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "none"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def put(bucket, folder):
    bucket.objects |= {f"team/sql/{file.name}": file.read_bytes() for file in folder.iterdir()}


@in_a_loop
async def test_load_replace_and_restart(bucket, llama, plain, edit, tmp_path):
    def opened():
        return closing(Registry(Store(), llama.read, None, [], state_dir=tmp_path / "state"))

    bucket.objects["team/sql/optimizer.pt"] = b"not needed"
    with opened() as registry:
        for folder in (plain, other := edit(lora_alpha=1)):
            put(bucket, folder)
            entry = await registry.load("a", "s3://loras/team/sql/", replace=True)
            assert entry.digest == llama.read(folder).digest
    assert len(bucket.asked) == 2
    bucket.objects.clear()
    with opened() as registry:
        assert await digest_of(registry, "a") == llama.read(other).digest


@in_a_loop
async def test_the_template_for_tools_comes_along(bucket, llama, plain, tmp_path):
    put(bucket, plain)
    name = "additional_chat_templates/tool_use.jinja"
    for template in (b"one", b"two"):
        bucket.objects[f"team/sql/{name}"] = template
        with closing(
            Registry(Store(), llama.read, None, [], state_dir=tmp_path / "state")
        ) as registry:
            await registry.load(template.decode(), "s3://loras/team/sql")
    with closing(Registry(Store(), llama.read, None, [], state_dir=tmp_path / "state")) as registry:
        for template in (b"one", b"two"):
            assert (await registry.resolve(template.decode())).text == {name: template}


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", "CAUSAL_LM"])
def test_only_an_adapter_with_a_head_brings_that_head_s_files(bucket, tmp_path, task):
    own = {CONFIG: b'{"task_type": "%s"}' % task.encode(), "adapter_model.safetensors": b"weights"}
    of_head = {
        "modules.json": b"[]",
        "1_Pooling/config.json": b"{}",
        "2_Dense/model.safetensors": b"x",
    }
    bucket.objects |= {f"team/sql/{name}": content for name, content in (own | of_head).items()}
    s3.download("s3://loras/team/sql", tmp_path)
    copied = {name: (tmp_path / name).read_bytes() for name in list_files(tmp_path)}
    assert copied == (own if task == "CAUSAL_LM" else own | of_head)


def test_one_look_leaves_no_copy(bucket, llama, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    put(bucket, plain)
    assert llama.read("s3://loras/team/sql").digest == llama.read(plain).digest
    assert not list(tmp_path.iterdir())


@in_a_loop
async def test_refusals(bucket, llama, monkeypatch):
    bucket.objects[f"half/{CONFIG}"] = b"{}"
    with closing(Registry(Store(), llama.read, None, [])) as registry:
        for url, kind, cause in [
            ("s3://loras/none", AdapterNotFoundError, f"has no {CONFIG}"),
            ("s3://", AdapterNotFoundError, "no bucket"),
            ("s3://loras/half", AdapterError, "neither"),
            ("s3://private/a", AdapterError, "cannot download .*Denied"),
        ]:
            with pytest.raises(kind, match=cause):
                await registry.load("a", url)
        monkeypatch.setitem(sys.modules, "s3fs", None)
        with pytest.raises(AdapterError, match=r"manylora\[s3\]"):
            await registry.load("a", "s3://loras/half")
