"""Versions, rollbacks and splits, as a tenant uses them."""

from collections import Counter

import pytest

from tests.support.hosting import Client


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()


def uploads(client, name, folders):
    return [client.upload(name, folder).ok()["digest"] for folder in folders]


def test_a_replace_keeps_five_versions_that_can_be_run(tenant, folders):
    digests = uploads(tenant, "sql", folders[:7])
    assert tenant.versions("sql") == digests[:0:-1]
    assert tenant.complete(f"sql@{digests[0]}").status == 404
    for digest in digests[1:]:
        assert tenant.digest(f"sql@{digest}") == tenant.digest(f"tiny:sql@{digest[:12]}") == digest
    assert tenant.digest("sql") == digests[-1]
    assert tenant.get(f"/v1/models/sql@{digests[1]}")["id"] == f"sql@{digests[1]}"
    uploads(tenant, "sql", folders[3:4])  # the same content again is not another version
    assert tenant.versions("sql") == [digests[i] for i in (3, 6, 5, 4, 2, 1)]


def test_an_exact_name_wins(tenant, folders):
    [digest] = uploads(tenant, "sql", folders[:1])
    [other] = uploads(tenant, f"sql@{digest}", folders[1:2])
    assert tenant.digest(f"sql@{digest}") == other
    tenant.delete(f"sql@{digest}").ok()
    assert tenant.digest(f"sql@{digest}") == digest


def test_a_rollback(tenant, folders):
    old, new = uploads(tenant, "sql", folders[:2])
    assert tenant.put("sql", version=old).ok()["digest"] == tenant.digest("sql") == old
    assert tenant.versions("sql") == [old, new]
    assert tenant.put("sql", version="f" * 64).status == 404
    assert tenant.put("none", version=old).status == 404
    assert tenant.put("sql", version=new, pinned=True).status == 403
    assert tenant.delete(f"sql@{old}").status == 409
    assert tenant.digest("sql") == old


def test_files_that_the_server_has_no_copy_of_are_kept_only_for_a_split(admin, folders):
    def load(folder):
        return admin.put("in-place", source=str(folder)).ok()["digest"]

    load(folders[0])
    second = load(folders[1])
    assert admin.versions("in-place") == [second]
    admin.put("uses-it", split={f"in-place@{second}": 1, "a": 0}).ok()
    assert [load(folders[2]), admin.digest("uses-it")] == admin.versions("in-place")
    launched = admin.digest("a")
    assert admin.digest(f"a@{launched}") == launched
    assert "--lora" in admin.put("uses-it", split={f"a@{launched}": 1}).text
    assert admin.delete("a").status == 409
    for name in ("uses-it", "in-place"):
        admin.delete(name).ok()


def test_a_split_divides_users_and_counts_each_arm(tenant, folders):
    old, new = uploads(tenant, "sql", folders[:2])

    def answers(canary):
        tenant.put("live", split={f"sql@{old}": 1 - canary, f"sql@{new}": canary}).ok()
        return [tenant.digest("live", user=f"user {i}") for i in range(60)]

    few, again, more = answers(0.2), answers(0.2), answers(0.6)
    assert few == again and 0 < few.count(new) < more.count(new) < 60
    assert all(later == new for first, later in zip(few, more, strict=True) if first == new)
    chat = {"model": "live", "messages": [{"role": "user", "content": "in"}], "max_tokens": 1}
    for i in range(6):
        body = chat | {"metadata": {"user_id": f"user {i}"}}
        assert tenant.call("POST", "/v1/messages", body).ok()["adapter_digest"] == more[i]
    anonymous = [tenant.digest("live") for _ in range(40)]
    assert set(anonymous) == {old, new}
    arms = tenant.get("/v1/adapters/live")["split"]
    served = Counter(few + again + more + more[:6] + anonymous)
    assert {arm["digest"]: arm["requests"] for arm in arms} == served
    assert tenant.used("adapter=live")[0] == served.total()


def test_a_version_in_a_split_is_not_dropped(tenant, folders):
    [oldest] = uploads(tenant, "sql", folders[:1])
    tenant.put("live", split={f"sql@{oldest}": 1}).ok()
    digests = uploads(tenant, "sql", folders[1:])
    assert tenant.versions("sql") == [*digests[:0:-1], oldest]
    assert tenant.delete("sql").status == tenant.delete(f"sql@{oldest}").status == 409
    assert tenant.digest("live") == oldest
    tenant.delete("live").ok()
    tenant.delete("sql").ok()


def test_a_name_can_split_its_own_versions_until_one_is_promoted(tenant, folders):
    old, new = uploads(tenant, "sql", folders[:2])
    tenant.put("sql", split={f"sql@{old}": 1, "sql": 0}).ok()
    assert (tenant.digest("sql"), tenant.digest(f"sql@{new}")) == (old, new)
    assert tenant.put("sql", version=new).ok()["split"] is None
    assert tenant.digest("sql") == new


@pytest.mark.parametrize(
    ("split", "status"),
    [
        ({}, 400),
        ({"sql": 0}, 400),
        ({"sql": -1, "other": 2}, 400),
        ({"sql": 1e308, "other": 1e308}, 400),
        ({"sql": "much"}, 400),
        ({"inner": 1}, 400),
        ({"tiny": 1}, 404),
        ({"sql@" + "0" * 64: 1}, 404),
    ],
)
def test_a_bad_split_changes_nothing(tenant, folders, split, status):
    for name in ("sql", "other"):
        tenant.upload(name, folders[0]).ok()
    tenant.put("inner", split={"sql": 1}).ok()
    assert tenant.put("live", split=split).status == status
    assert "live" not in tenant.names()


def test_versions_need_no_tenant(tiny, folders):
    local = Client(tiny.url, None)
    old, new = uploads(local, "versioned", folders[:2])
    local.put("versioned", version=old).ok()
    assert (local.digest("versioned"), local.digest(f"versioned@{new}")) == (old, new)
    assert local.used("adapter=versioned")[0] == 2
    local.delete("versioned").ok()


def test_the_same_content_again_keeps_a_splits_users_and_counts(tenant, folders):
    split = {f"sql@{digest}": 1 for digest in uploads(tenant, "sql", folders[:2])}

    def answers():
        tenant.put("live", split=split).ok()
        return [tenant.digest("live", user=f"user {i}") for i in range(20)]

    before = answers()
    uploads(tenant, "sql", folders[:2])
    assert answers() == before
    assert sum(arm["requests"] for arm in tenant.get("/v1/adapters/live")["split"]) == 40


def test_a_new_split_inherits_no_counts(admin, tenant, folders):
    def new_split(client):
        client.upload("sql", folders[0]).ok()
        [arm] = client.put("live", split={"sql": 1}).ok()["split"]
        client.complete("live").ok()
        return arm["requests"]

    assert new_split(tenant) == 0
    tenant.delete("live").ok()
    assert new_split(tenant) == 0
    admin.call("DELETE", f"/v1/tenants/{tenant.id}").ok()
    assert new_split(admin.new_tenant(tenant.id)) == 0
