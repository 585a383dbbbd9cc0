"""A tenant's text files run on a shared server, and so may do less than the admin's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from manylora.frontend.sandbox import Sandbox
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from tests.support.deadlines import TIMEOUT, wait_until

GROWING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.fixture
def base_tokenizer(tiny):
    return json.loads((tiny.files / "base/tokenizer.json").read_text())


def test_it_may_add_tokens_but_not_change_the_pipeline(admin, new_tenant, folders, base_tokenizer):
    tenant = new_tenant()

    def upload(client, name, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        return client.upload("own-tokenizer", folders[0], files={name: data})

    upload(tenant, "tokenizer.json", base_tokenizer).ok()
    upload(tenant, "tokenizer_config.json", {"chat_template": "{{ messages }}" + " " * 2000}).ok()
    for name, content, cause in (
        ("tokenizer.json", base_tokenizer | {"normalizer": GROWING}, "normalizer"),
        ("tokenizer.json", base_tokenizer | {"decoder": GROWING}, "decoder"),
        ("added_tokens.json", {"x" * 2000: 299}, "1024 characters"),
        ("tokenizer.model", b"other", "tokenizer.model"),
    ):
        refused = upload(tenant, name, content)
        assert refused.status == 403 and cause in refused.text
    assert upload(tenant, "tokenizer.json", b"{").status == 400
    upload(admin, "tokenizer.json", base_tokenizer | {"normalizer": GROWING}).ok()
    admin.delete("own-tokenizer").ok()


def test_its_slow_template_leaves_a_process_to_the_others(hosted, new_tenant, folders, monkeypatch):
    slow, other = new_tenant(), new_tenant()
    for tenant in (slow, other):
        template = f"{tenant.id} {{{{ messages[0].content }}}}".encode()
        tenant.upload("chat", folders[0], files={"chat_template.jinja": template}).ok()
    go, run = threading.Event(), Sandbox.run

    def held_for_the_slow_one(sandbox, job):
        if slow.id in str(job):
            go.wait(TIMEOUT)
        return run(sandbox, job)

    monkeypatch.setattr(Sandbox, "run", held_for_the_slow_one)
    body = {"model": "chat", "messages": [{"role": "user", "content": "in the night"}]}
    with ThreadPoolExecutor(4) as threads:
        held = [threads.submit(slow.call, "POST", "/tokenize", body) for _ in range(4)]
        try:
            wait_until(lambda: hosted.app[OPEN_REQUESTS].handlers == 4)
            other.call("POST", "/tokenize", body).ok()
            assert not any(call.done() for call in held)
        finally:
            go.set()
    assert [call.result().status for call in held] == [200] * 4


def test_it_is_not_told_the_servers_paths(hosted, new_tenant):
    tenant = new_tenant()
    for path in ("/v1/models", "/server_info", "/model_info", "/info"):
        assert str(hosted.files) not in str(tenant.get(path)), path
