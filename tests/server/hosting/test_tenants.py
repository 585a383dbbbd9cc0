"""Tenants, their keys, and what they may do with adapters."""

import logging
import re

import pytest

from manylora.server.app import ROUTES
from tests.support.hosting import Client


def test_a_tenant_is_made_changed_and_deleted(admin, folders):
    card = admin.call("PUT", "/v1/tenants/acme").ok()
    assert (card["id"], card["weight"], card["keys"]) == ("acme", 1, [])
    assert set(card["limits"].values()) == {None}
    acme = admin.new_tenant("acme", limits={"max_adapters": 3})
    card = admin.call("PUT", "/v1/tenants/acme", {"weight": 2}).ok()
    assert (card["weight"], card["limits"]["max_adapters"]) == (2, 3)
    assert [key["id"] for key in card["keys"]] == [acme.key_id]
    assert card == admin.get("/v1/tenants/acme") and card in admin.get("/v1/tenants")["data"]
    assert acme.key[-20:] not in str(admin.get("/v1/tenants"))

    digest = acme.upload("sql", folders[0]).ok()["digest"]
    acme.put("canary", split={f"sql@{digest}": 1}).ok()
    acme.put("sql", split={"sql": 1}).ok()
    assert acme.digest("sql") == admin.digest("acme/sql") == digest
    assert admin.call("DELETE", "/v1/tenants/acme").ok()["adapters"] == ["acme/sql", "acme/canary"]
    assert acme.complete("tiny").status == 401
    assert admin.call("GET", "/v1/tenants/acme").status == admin.complete("acme/sql").status == 404

    successor = admin.new_tenant("acme")
    assert successor.used() == [0, 0, 0, 0] and admin.used("tenant=acme")[0] == 1
    assert acme.complete("tiny").status == 401


@pytest.mark.parametrize(
    ("id", "body"),
    [
        ("a b", {}),
        ("é", {}),
        ("x" * 65, {}),
        ("ok", {"weight": 0}),
        ("ok", {"limits": {"requests_per_min": 1}}),
        ("ok", {"limits": {"max_concurrent": 0}}),
        ("ok", {"limit": {}}),
    ],
)
def test_a_bad_tenant_is_refused(admin, id, body):
    assert admin.call("PUT", f"/v1/tenants/{id}", body).status == 400
    assert admin.call("GET", f"/v1/tenants/{id}").status == 404


def test_a_new_tenant_takes_no_adapter_over(admin, folders):
    admin.upload("team/sql", folders[0]).ok()
    assert admin.call("PUT", "/v1/tenants/team").status == 409
    admin.delete("team/sql").ok()
    admin.call("PUT", "/v1/tenants/team").ok()


def test_a_key_ends_at_once_and_alone(admin, new_tenant):
    first = new_tenant()
    second = admin.new_tenant(first.id)
    path = f"/v1/tenants/{first.id}/keys/{first.key_id}"
    admin.call("DELETE", path).ok()
    assert (first.complete("tiny").status, second.complete("tiny").status) == (401, 200)
    assert admin.call("DELETE", path).status == 404
    forged = Client(admin.url, second.key.replace(first.id, new_tenant().id))
    assert forged.complete("tiny").status == 401
    anthropic = Client(admin.url, None).call("GET", "/v1/models", None, {"x-api-key": second.key})
    assert anthropic.status == 200


def test_every_route_takes_the_keys_that_it_should(hosted, new_tenant):
    tenant = new_tenant()
    takes = {"api": {tenant.key, "plain", "admin"}, "owner": {tenant.key, "admin"}}
    for route in ROUTES:
        path = re.sub(r"\{.*?\}", "nothing", route.path)
        body = b"?" if route.method in ("POST", "PUT") else None
        for key in (None, "plain", tenant.key, "admin"):
            status = Client(hosted.url, key).call(route.method, path, body).status
            admitted = route.access == "open" or key in takes.get(route.access, {"admin"})
            assert (status not in (401, 403)) == admitted and status != 500, (route, key)
    for path in ("/resume", "/wake_up"):
        Client(hosted.url, "admin").call("POST", path).ok()


def test_a_server_that_has_had_a_tenant_stays_closed_without_its_keys(hosted, new_tenant):
    tenant = new_tenant()
    with hosted.listen(open_admin=True) as keyless:
        nobody = Client(keyless.url, None)
        assert nobody.complete("tiny").status == 401
        assert nobody.delete("a").status == 403
        assert "--admin-api-key" in nobody.call("POST", "/flush_cache").text
        Client(keyless.url, tenant.key).complete("tiny").ok()


def test_tenants_need_an_admin_key(tiny):
    refused = Client(tiny.url, None).call("PUT", "/v1/tenants/acme")
    assert refused.status == 403 and "--admin-api-key" in refused.text


def test_a_tenant_only_uploads(new_tenant, folders):
    tenant = new_tenant()
    for source in (str(folders[0]), "/no/such/folder", "org/name", "s3://bucket/name"):
        refused = tenant.put("sql", source=source)
        assert refused.status == 403 and "Upload" in refused.text
        fetch = {"inputs": "in the night", "parameters": {"adapter_id": source}}
        assert tenant.call("POST", "/generate", fetch).status == 404
    assert tenant.upload("sql", folders[0], pinned=True).status == 403
    assert tenant.upload("sql", folders[0], shared=True).status == 403
    assert tenant.upload("tiny", folders[0]).status == 400
    assert "sql" not in tenant.names()


def test_a_shared_adapter_is_everyones_to_use_and_the_admins_to_change(admin, new_tenant, folders):
    tenant = new_tenant()
    private = admin.upload("common", folders[0]).ok()["digest"]
    assert tenant.complete("common").status == 404
    public = admin.upload("common", folders[1], shared=True).ok()["digest"]
    latest = admin.put("common", source=str(folders[2])).ok()["digest"]
    assert tenant.digest("common") == latest and tenant.digest(f"common@{public}") == public
    assert tenant.complete(f"common@{private}").status == 404
    assert tenant.versions("common") == [latest, public]
    [card] = [card for card in tenant.get("/v1/adapters")["data"] if card["id"] == "common"]
    assert (card["shared"], card["traffic"], card["source"]) == (True, None, "<server>")
    for refused in (tenant.delete("common"), tenant.put("common", version=public)):
        assert refused.status == 403
    assert tenant.put("mine", split={"common": 1}).status == 400

    own = tenant.upload("common", folders[3]).ok()["digest"]
    assert (tenant.digest("common"), admin.digest("common")) == (own, latest)
    assert admin.put(f"{tenant.id}/common", shared=True).status == 403
    assert tenant.delete("common").ok()["deleted"] and tenant.digest("common") == latest
    admin.put("common", shared=False).ok()
    assert tenant.complete("common").status == 404
    admin.delete("common").ok()


def test_the_log_names_the_tenant_and_the_digest(new_tenant, folders, caplog):
    tenant = new_tenant()
    digest = tenant.upload("sql", folders[0]).ok()["digest"]
    with caplog.at_level(logging.INFO, "manylora"):
        tenant.complete("sql").ok()
        tenant.get("/version")  # the line of the former request has been written by now
    fields = next(each.fields for each in caplog.records if "completions" in each.getMessage())
    assert (fields["tenant"], fields["digests"]) == (tenant.id, [digest])
    assert tenant.key not in caplog.text
