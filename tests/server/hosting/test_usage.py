"""`/v1/usage` against the replies' own counts, and across a crash."""

import json
import time

import pytest

from tests.support.deadlines import wait_until
from tests.support.hosting import Client
from tests.support.launcher import serving

LONG = {"prompt": "in the night", "max_tokens": 3000, "ignore_eos": True, "stream": True}


def test_rows_are_the_sums_of_the_replies(admin, new_tenant, folders):
    tenant = new_tenant()
    digest = tenant.upload("sql", folders[0]).ok()["digest"]
    tenant.upload("json", folders[1]).ok()
    long = list(range(5, 60))
    replies = [
        tenant.complete("sql", prompt=long, n=3),
        tenant.complete(f"sql@{digest}", prompt=[long, long[:20]], best_of=2),
        tenant.complete("tiny", max_tokens=0, echo=True, logprobs=1),
        tenant.complete("tiny", adapters={"sql": 1, "json": 0.5}),
        tenant.complete("tiny", prompt=["in", "the"], lora_path=["json", "sql"]),
        tenant.call("POST", "/v1/embeddings", {"model": "tiny", "input": ["in", "the night"]}),
    ]
    assert tenant.complete("sql", n=-1).status == 400
    usages = [reply.ok()["usage"] for reply in replies]
    expected = [
        len(usages),
        sum(each["prompt_tokens"] for each in usages),
        sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
        sum(each["completion_tokens"] for each in usages),
    ]
    tenant.delete("sql").ok()
    assert tenant.used() == admin.used(f"tenant={tenant.id}") == expected and all(expected)
    rows = tenant.get("/v1/usage")["data"]
    assert {row["adapter"] for row in rows} == {None, "sql", "json", "json,sql"}
    assert {row["tenant"] for row in rows} == {tenant.id}
    assert tenant.used("adapter=sql") == admin.used(f"adapter={tenant.id}/sql") != expected
    assert (tenant.used("adapter=sql")[0], tenant.used("adapter=tiny")[0]) == (2, 2)


def test_the_hours_and_the_tenant_can_be_chosen(new_tenant):
    tenant, other = new_tenant(), new_tenant()
    tenant.complete("tiny").ok()
    [row] = tenant.get("/v1/usage?tenant=&adapter=&start=&end=")["data"]
    hour = row["hour"]
    assert hour % 3600 == 0 and time.time() - 4000 < hour <= time.time()
    iso = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(hour + 3600))
    counts = [f"start={hour + 5}", f"end={iso}", f"start={iso}", f"end={hour}"]
    assert [tenant.used(query)[0] for query in counts] == [1, 1, 0, 0]
    for bad in ("start=yesterday", "end=1e400", f"start={hour}000", "tenants=x"):
        assert tenant.call("GET", f"/v1/usage?{bad}").status == 400
    assert other.call("GET", f"/v1/usage?tenant={tenant.id}").status == 403
    assert other.used() == [0, 0, 0, 0]


def test_a_cancelled_stream_counts_what_it_had_used(hosted, new_tenant):
    tenant = new_tenant()
    with tenant.open("POST", "/v1/completions", LONG | {"return_token_ids": True}) as stream:
        first = json.loads(stream.readline().removeprefix(b"data: "))
    wait_until(lambda: hosted.stats().running == 0)
    requests, prompt_tokens, _, completion_tokens = tenant.used()
    assert (requests, prompt_tokens > 0) == (1, True)
    assert len(first["choices"][0]["token_ids"]) <= completion_tokens < 3000


@pytest.mark.slow
def test_everything_outlives_a_kill_and_another_dtype(tiny, folders, tmp_path):
    flags = [tiny.files / "base", "--state-dir", tmp_path, "--pool-size", "16MiB"]
    flags += ["--admin-api-key", "admin", "--served-model-name", "tiny"]
    with serving(*flags) as server:
        admin = Client(server.url, "admin")
        tenant = admin.new_tenant("acme")
        old, new = (tenant.upload("sql", folder).ok()["digest"] for folder in folders[:2])
        tenant.put("canary", split={f"sql@{old}": 1, f"sql@{new}": 0}).ok()
        usage = tenant.complete("canary").ok()["usage"]
        with tenant.open("POST", "/v1/completions", LONG | {"n": 8}) as stream:
            stream.readline()
            admin.call("POST", "/pause?mode=keep").ok()  # the stream is still open at the kill
            time.sleep(5)  # the most that may be lost
            server.process.kill()
    assert tenant.key.encode() not in (tmp_path / "adapters.sqlite").read_bytes()

    with serving(*flags, "--dtype", "bfloat16") as server:
        tenant.url = server.url
        assert tenant.used("adapter=canary") == [1, usage["prompt_tokens"], 0, 2]
        assert tenant.used("adapter=tiny")[3] > 0
        old_in_bfloat16 = tenant.digest(f"sql@{old}")
        assert tenant.digest("canary") == old_in_bfloat16 not in (old, tenant.digest("sql"))
        assert Client(server.url, None).complete("tiny").status == 401
    with serving(*flags) as server:
        tenant.url = server.url
        assert tenant.digest(f"sql@{old_in_bfloat16}") == old
        assert tenant.used("adapter=canary")[0] == 2  # written when the last server was stopped
