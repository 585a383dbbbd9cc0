"""A tenant's limits on rates and on storage."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import pytest

from manylora.server.hosting import rates
from tests.support.deadlines import TIMEOUT


@pytest.fixture
def clock(monkeypatch):
    """The buckets' time, which stands still unless a test moves it."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(rates, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_requests_per_minute(new_tenant, clock):
    tenant, neighbour = (new_tenant(limits={"requests_per_minute": 3}) for _ in range(2))
    replies = [tenant.complete("tiny", n=4) for _ in range(4)]
    assert [each.status for each in replies] == [200, 200, 200, 429]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in replies] == [*"2100"]
    refused = replies[-1].headers
    assert (refused["Retry-After"], refused["x-ratelimit-limit-requests"]) == ("20", "3")
    assert refused["x-ratelimit-reset-requests"] == "60.000s"
    assert tenant.call("POST", "/generate", {"inputs": "in the night"}).status == 429
    assert tenant.call("POST", "/tokenize", {"prompt": "in the night"}).status == 429
    neighbour.complete("tiny").ok()
    tenant.get("/v1/models")
    clock.now += 20.1
    assert [tenant.complete("tiny").status for _ in range(2)] == [200, 429]
    assert tenant.used()[0] == 4


def test_tokens_per_minute_count_prompts_and_answers(admin, new_tenant, clock):
    tenant = new_tenant(limits={"tokens_per_minute": 60})
    tenant.complete("tiny", prompt=[5] * 10, max_tokens=20).ok()
    second = tenant.complete("tiny", prompt=[5] * 10, max_tokens=20, n=2)
    assert (second.status, second.headers["x-ratelimit-remaining-tokens"]) == (200, "30")
    refused = tenant.complete("tiny")
    assert (refused.status, refused.headers["Retry-After"]) == (429, "21")  # 80 of 60 are used
    assert "tokens_per_minute" in refused.text
    admin.call("PUT", f"/v1/tenants/{tenant.id}", {"limits": {}}).ok()
    tenant.complete("tiny").ok()


def test_max_concurrent(admin, new_tenant):
    tenant = new_tenant(limits={"max_concurrent": 1})
    admin.call("POST", "/pause?mode=keep").ok()
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(tenant.complete, "tiny") for _ in range(2)]
        try:
            refused = next(as_completed(calls, TIMEOUT)).result()
        finally:
            admin.call("POST", "/resume").ok()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert sorted(call.result().status for call in calls) == [200, 429]
    tenant.complete("tiny").ok()


def test_max_adapters(new_tenant, folders):
    tenant = new_tenant(limits={"max_adapters": 1})
    tenant.upload("first", folders[0]).ok()
    tenant.upload("first", folders[1]).ok()
    for refused in (tenant.upload("second", folders[0]), tenant.put("second", split={"first": 1})):
        assert refused.status == 403 and "max_adapters" in refused.text
    tenant.delete("first").ok()
    tenant.upload("second", folders[0]).ok()


def test_max_bytes_count_the_versions(admin, new_tenant, folders):
    size = new_tenant().upload("sql", folders[0]).ok()["versions"][0]["bytes"]
    assert new_tenant(limits={"max_bytes": size // 2}).upload("sql", folders[0]).status == 403
    tenant = new_tenant(limits={"max_bytes": int(2.5 * size)})
    old, new = (tenant.upload("sql", folder).ok()["digest"] for folder in folders[:2])
    refused = tenant.upload("sql", folders[2])
    assert refused.status == 403 and "max_bytes" in refused.text
    assert tenant.digest("sql") == new
    assert tenant.get("/v1/adapters")["tenant"]["bytes"] == pytest.approx(2 * size, rel=0.01)
    admin.call("PUT", f"/v1/tenants/{tenant.id}", {"limits": {"max_bytes": int(2.1 * size)}}).ok()
    tenant.put("sql", version=old).ok()
    tenant.delete(f"sql@{new}").ok()
    tenant.upload("sql", folders[2]).ok()
