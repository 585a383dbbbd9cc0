"""The page's views of tenants, usage, versions and splits, in headless Chromium."""

import re
import shutil
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from manylora.adapters.storage.adapter_files import CONFIG, HEAD_FILES, OPTIONAL_FILES, WEIGHTS
from tests.server import test_page
from tests.server.hosting import conftest as hosting_fixtures
from tests.server.test_page import MARKUP, enter_key, named, poll_now, run, visit, wait_until
from tests.support.hosting import Client

browser = test_page.browser
# Naming the fixture here starts a second server, so the page lists nothing that other tests left.
hosted = hosting_fixtures.hosted
admin = hosting_fixtures.admin
PHONE = {"width": 360, "height": 700}


@pytest.fixture
def tenant(admin):
    return admin.new_tenant(f"t{uuid.uuid4().hex[:8]}", limits={"max_adapters": 2})


@pytest.fixture
def folders(tiny):
    return [tiny.files / name for name in ("a", "head", "big")]


@contextmanager
def visit_as(browser, client, **options):
    with visit(browser, client, **options) as page:
        enter_key(page, "api" if client.id else "admin", client.key)
        expect(page.locator("#role")).to_have_text(f"Tenant {client.id}" if client.id else "Admin")
        yield page


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def follow(page, text):
    page.get_by_role("link", name=text, exact=True).click()


def questions_of(page):
    """The list to which the page's confirmations are added from now on."""
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    return questions


def cells(row):
    return row.locator("th, td:not(.buttons)")


def expect_outcome(page, text):
    expect(page.locator("#outcome")).to_contain_text(text)


def choose_files(page, folder):
    page.set_input_files("[name=files]", [folder / CONFIG, folder / WEIGHTS[0]])


def everything_on(page):
    """The page's markup with its hidden parts, what its fields hold, and its address."""
    values = "[...document.querySelectorAll('input:not([type=password]), textarea')]"
    return page.content() + page.evaluate(f"{values}.map(field => field.value).join()") + page.url


def fits_the_window(page):
    wide = "[document.documentElement, ...document.querySelectorAll('dialog[open], .scroll')]"
    return page.evaluate(f"{wide}.every(each => each.scrollWidth <= each.clientWidth)")


def test_the_page_sends_every_file_that_an_upload_takes():
    script = (files("manylora.server.page") / "adapters/upload.js").read_text()
    listed = re.search(r"OPTIONAL_FILES = \[(.*?)\]", script, re.DOTALL)[1]
    assert set(re.findall(r'"(.+)"', listed)) == {*OPTIONAL_FILES, *HEAD_FILES}


def test_a_tenant_uploads_runs_and_rolls_back(browser, admin, tenant, folders, tmp_path):
    admin.upload("common", folders[2], shared=True).ok()
    folder = shutil.copytree(folders[0], tmp_path / "sql")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "optimizer.pt").write_text("not for serving")
    with visit_as(browser, tenant) as page:
        expect(page.locator("#rows .name")).to_have_text(["common"])
        expect(page.locator("#rows .requests")).to_have_text("\N{EN DASH}")
        expect(page.locator(":is(#pool, #tenants-tab, #rows button):visible")).to_have_count(0)

        press(page, "Upload…")
        admins_fields = "#load :is([name=source], [name=from], [type=checkbox]):visible"
        expect(page.locator(admins_fields)).to_have_count(0)
        page.fill("[name=adapter]", "sql")
        page.set_input_files("[name=files]", folder / CONFIG)
        page.click("[name=go]")
        expect(page.locator("#load .error")).to_contain_text(f"Choose {CONFIG} and {WEIGHTS[0]}")
        page.set_input_files("[name=folder]", folder)
        expect(page.locator("#load-files p")).to_contain_text(re.compile("3 files.*optimizer.pt"))
        page.click("[name=go]")
        expect(page.locator("#limits dd").first).to_have_text("1 of 2")
        old = tenant.digest("sql")
        chat = {"model": "sql", "messages": [{"role": "user", "content": "in"}]}
        counts = [tenant.call("POST", "/tokenize", chat | {"model": m}).ok() for m in ("sql", "")]
        assert counts[0]["count"] < counts[1]["count"]  # so the template has arrived

        admin.put(f"{tenant.id}/sql", version=old, pinned=True).ok()
        poll_now(page)
        expect(named(page, "#rows tr", "sql").locator(".place")).to_have_text("Pinned")
        follow(page, "sql")
        press(page, "Replace… sql")
        expect(page.locator("#load .note")).to_contain_text("unpins it")
        choose_files(page, folders[1])
        page.click("[name=go]")
        versions = page.locator("#versions tbody .name")
        expect(versions).to_have_count(2)
        new = tenant.digest("sql")
        expect(versions).to_have_text([new[:12], old[:12]])

        press(page, f"Compare sql@{old[:12]}")
        expect(page.locator("[name=prompt]")).to_be_focused()
        run(page, "in the night")
        replies = {
            model: tenant.complete(model, max_tokens=8, temperature=0, ignore_eos=False).ok()
            for model in ("sql", f"sql@{old[:12]}")
        }
        texts = {model: reply["choices"][0]["text"] for model, reply in replies.items()}
        assert len(set(texts.values())) == 2
        for model, text in texts.items():
            expect(named(page, "article", model).locator(".content")).to_have_text(text)

        press(page, f"Roll back to sql@{old[:12]}")
        expect(versions).to_have_text([old[:12], new[:12]])
        assert tenant.digest("sql") == old
        press(page, f"Delete sql@{new[:12]}")
        expect(versions).to_have_count(1)
        assert tenant.versions("sql") == [old]

        follow(page, "Usage")
        totals = [f"{count:,}" for count in tenant.used()]
        expect(cells(page.locator("#totals tfoot"))).to_have_text(["Total", *totals])
        expect(page.locator("[name=tenant]")).to_be_hidden()
        follow(page, "Adapters")
        follow(page, "common")
        expect(page.locator("#versions .hint")).to_contain_text("not change it")
        expect(page.locator("#adapter-view button:visible")).to_have_text(["Refresh", "Compare"])
    admin.delete("common").ok()


@pytest.mark.slow
def test_the_admin_manages_a_tenant_and_its_keys_on_a_phone(browser, admin, folders):
    options = {"viewport": PHONE, "permissions": ["clipboard-read", "clipboard-write"]}
    with visit_as(browser, admin, **options) as page:
        questions, error = questions_of(page), page.locator("#tenant .error")
        follow(page, "Tenants")
        press(page, "New tenant…")
        page.fill("[name=tenantId]", "..")
        press(page, "Create")
        expect(error).to_contain_text("An id has only")
        page.fill("[name=tenantId]", "acme")
        page.fill("[name=requests_per_minute]", "600")
        page.fill("[name=max_bytes]", "1.5")
        assert fits_the_window(page)
        page.press("[name=max_bytes]", "Enter")
        row = named(page, "#tenants-view tbody tr", "acme")
        shown = ["acme", "0", "0 B of 1.5 GiB", "600", "No limit", "No limit", "1", "0"]
        expect(cells(row)).to_have_text(shown)
        assert fits_the_window(page)

        limits = admin.get("/v1/tenants/acme")["limits"] | {"max_bytes": 10**9 + 1}
        admin.call("PUT", "/v1/tenants/acme", {"limits": limits}).ok()
        press(page, "New tenant…")
        page.fill("[name=tenantId]", "acme")
        press(page, "Create")
        expect(error).to_contain_text("exists already")
        page.keyboard.press("Escape")
        press(page, "Refresh")
        expect(row).to_contain_text("953.7 MiB")
        press(page, "Change acme")
        page.keyboard.press("Control+A")
        page.keyboard.type("2.5\n")
        expect(cells(row).nth(6)).to_have_text("2.5")
        assert admin.get("/v1/tenants/acme")["limits"] == limits
        expect(page.get_by_label("Change acme")).to_be_focused()

        press(page, "Keys of acme")
        page.get_by_label("Make a key for acme").dblclick()
        press(page, "Copy")
        expect(page.locator("#copied")).to_have_text("Copied.")
        assert fits_the_window(page)
        acme = Client(admin.url, page.evaluate("navigator.clipboard.readText()"))
        acme.upload("sql", folders[0]).ok()
        [key] = admin.get("/v1/tenants/acme")["keys"]
        page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP
        press(page, "Copy")
        expect(page.locator("#copied")).to_contain_text("The key is selected")
        assert page.evaluate("getSelection().toString()") == acme.key
        press(page, "Close")
        expect(cells(row).last).to_have_text("1")
        press(page, "Keys of acme")
        assert acme.key not in everything_on(page)
        press(page, f"Revoke {key['id']}")
        expect(page.locator("#tenant-keys .hint")).to_be_visible()
        assert acme.complete("sql").status == 401

        press(page, "Close")
        press(page, "Delete acme")
        expect_outcome(page, "Deleted the tenant “acme” and 1 adapter.")
        expect(row).to_have_count(0)
        assert "All its adapters" in questions[-1] and "acme/sql" not in admin.names()


def test_splits_and_versions_need_no_key_and_are_not_polled(browser, short, folders):
    # On the shared server, other tests' usage could push this one's off the table's first page.
    local, name = Client(short.url, None), f"{MARKUP}/?#%&=+"
    old, new = (local.upload("sql", folder).ok()["digest"] for folder in folders[:2])
    with visit(browser, short, viewport=PHONE) as page:
        arms = page.locator("#arms tbody tr")
        follow(page, "sql")
        press(page, "Split… sql")
        expect(page.locator(".arm output")).to_have_text(["90%", "10%"])
        assert fits_the_window(page)
        press(page, "Save")
        expect(arms).to_have_count(2)
        split = local.get("/v1/adapters/sql")["split"]
        assert {arm["digest"]: arm["weight"] for arm in split} == {old: 90, new: 10}

        press(page, "Change split… sql")
        page.locator(".arm-weight").first.fill("0")
        press(page, "Save")
        expect(cells(arms.last).nth(1)).to_have_text("100%")
        prompt_tokens = local.complete("sql").ok()["usage"]["prompt_tokens"]
        press(page, "Refresh")
        counted = [f"sql@{new[:12]}", "100%", "1", str(prompt_tokens), "2"]
        expect(cells(arms.last)).to_have_text(counted)
        assert fits_the_window(page)
        press(page, f"Delete sql@{old[:12]}")
        expect_outcome(page, 'the split "sql" uses it')
        press(page, f"Promote sql@{old[:12]}")
        expect(arms).to_have_count(0)
        assert (local.digest("sql"), local.get("/v1/adapters/sql")["split"]) == (old, None)

        follow(page, "Adapters")
        press(page, "New split…")
        page.fill("[name=splitName]", name)
        for field in page.locator(".arm-adapter").all():
            field.fill("sql")
        press(page, "Save")
        expect(page.locator("#split .error")).to_contain_text("Two arms are the same")
        page.locator(".arm select").last.select_option(new)
        press(page, "Save")
        expect(page.locator("#adapter-title")).to_have_text(name)
        press(page, f"Promote sql@{new[:12]}")
        expect(arms).to_have_count(1)
        assert local.digest(name) == new and page.evaluate("window.ran") is None

        urls = []
        page.on("request", lambda request: urls.append(request.url.removeprefix(short.url)))
        follow(page, "Usage")
        expect(named(page, "#totals tbody tr", name)).to_be_visible()
        for _ in range(2):
            with page.expect_response("**/v1/adapters"):
                poll_now(page)
        costly = [url for url in urls if url.startswith("/v1/") and url != "/v1/adapters"]
        assert [url.partition("?")[0] for url in costly] == ["/v1/usage"]
        follow(page, "Adapters")
        press(page, f"Unload {name}")
        expect_outcome(page, "Unloaded")
    local.delete("sql").ok()


@pytest.mark.slow
def test_a_replace_keeps_the_pin_and_the_sharing(browser, admin, tenant, folders):
    first = admin.upload("base-sql", folders[0], pinned=True).ok()["digest"]
    tenant.upload("own", folders[0]).ok()

    def state():
        card = admin.get("/v1/adapters/base-sql")
        return card["pinned"], card["shared"], card["digest"] == first

    with visit_as(browser, admin) as page:
        follow(page, f"{tenant.id}/own")
        expect(page.locator("#adapter-buttons button")).to_have_text(["Replace…", "Split…"])
        page.go_back()
        follow(page, "base-sql")
        press(page, "Share base-sql")
        expect(page.locator("#is-shared")).to_be_visible()
        assert tenant.digest("base-sql") == first

        press(page, "Replace… base-sql")
        page.select_option("[name=from]", "files")
        choose_files(page, folders[1])
        page.click("[name=go]")
        expect(page.locator("#versions tbody tr")).to_have_count(2)
        assert state() == (True, True, False)
        press(page, f"Roll back to base-sql@{first[:12]}")
        expect_outcome(page, "now answers")
        assert state() == (True, True, True)

        press(page, "Replace… base-sql")
        page.fill("[name=source]", str(folders[1]))
        page.uncheck("[name=shared]")
        expect(page.locator("#load .note")).to_contain_text("stops sharing it")
        page.click("[name=go]")
        expect(page.locator("#is-shared")).to_be_hidden()
        expect_outcome(page, "Loaded")
        assert state() == (True, False, False)
    admin.delete("base-sql").ok()


def test_usage_is_summed_filtered_and_drawn_to_scale(browser, admin):
    now = datetime(2026, 3, 10, 15, 30, tzinfo=UTC)
    hour = int(now.timestamp()) // 3600 * 3600

    def row(hours_ago, tenant, adapter, *counts):
        names = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
        about = {"hour": hour - 3600 * hours_ago, "tenant": tenant, "adapter": adapter}
        return about | dict(zip(names, counts, strict=True))

    rows = [
        row(20, "gone", f"gone/{MARKUP}", 1, 400, 100, 100),
        row(2, "gone", None, 2, 700, 0, 300),
        row(2, None, None, 4, 800, 500, 200),
    ]
    asked = []

    def answer(route):
        asked.append(route.request.url.partition("?")[2])
        route.fulfill(json={"data": rows})

    def prepare(page):
        page.clock.install(time=now)
        page.route("**/v1/usage?*", answer)

    with visit_as(browser, admin, prepare=prepare, timezone_id="Asia/Kolkata") as page:
        total, bars = cells(page.locator("#totals tfoot")), page.locator("#plot .column")
        follow(page, "Usage")
        expect(total).to_have_text(["Total", "7", "1,900", "600", "600"])
        assert asked == [f"start={hour - 23 * 3600}&end=&tenant="]
        expect(page.locator("#plot .axis")).to_have_text(["Tokens per hour", "Time (UTC)"])
        expect(page.locator("#plot .y-tick")).to_have_text(["0", "500", "1K", "1.5K", "2K"])
        zero, *_, top = (float(y.get_attribute("y")) for y in page.locator(".y-tick").all())
        heights = [float(part.get_attribute("height")) for part in bars.locator("rect").all()]
        tokens = [2000 * height / (zero - top) for height in heights]
        assert tokens == pytest.approx([300, 100, 100, 1000, 500, 500])
        tick = page.locator(".x-tick", has_text="20:00").bounding_box()
        assert bars.first.bounding_box()["x"] < tick["x"] < bars.last.bounding_box()["x"]

        page.select_option("[name=step]", "day")
        page.select_option("[name=measure]", "requests")
        page.select_option("#totals-by", "time")
        expect(bars.locator("title")).to_have_text(
            ["2026-03-09 Requests: 1", "2026-03-10 Requests: 6"]
        )
        expect(page.locator("#totals tbody th")).to_have_text(["2026-03-10", "2026-03-09"])
        page.select_option("[name=usedAdapter]", label="Base model")
        expect(total.nth(1)).to_have_text("6")
        page.select_option("[name=tenant]", label="gone")
        expect(total.nth(1)).to_have_text("3")
        page.select_option("[name=usedAdapter]", label=f"gone/{MARKUP}")
        expect(total.nth(1)).to_have_text("1")
        page.set_viewport_size(PHONE)
        # The plot is drawn again, so a bar must be found and measured in one go.
        last_bar_x = "bars => bars.at(-1).getBoundingClientRect().x"
        wait_until(page, lambda: bars.evaluate_all(last_bar_x) < PHONE["width"])
        assert fits_the_window(page) and page.evaluate("window.ran") is None

        rows.clear()
        page.select_option("[name=period]", "last month")
        expect(page.locator("#plot .empty")).to_have_text("No requests in this period.")
        start, end = (int(datetime(2026, month, 1, tzinfo=UTC).timestamp()) for month in (2, 3))
        assert asked[-1] == f"start={start}&end={end}&tenant=gone"

        hung = []
        page.route("**/v1/usage?*", lambda route: hung.append(route))
        press(page, "Refresh")
        wait_until(page, lambda: hung)
        page.clock.fast_forward(30_000)
        expect(page.locator("#usage-view .error")).to_contain_text("not answered for 30 seconds")
        expect(page.locator("#plot")).to_be_hidden()


def test_another_key_sees_and_finishes_nothing_of_the_former(browser, admin, tenant, folders):
    other = admin.new_tenant(f"o{uuid.uuid4().hex[:8]}")
    digest = tenant.upload("secret-plan", folders[0]).ok()["digest"]
    for client in (tenant, other):
        client.upload("sql", folders[2]).ok()
    tenant.complete("secret-plan").ok()

    def expect_only_the_other(page):
        expect(page.locator("#role")).to_have_text(f"Tenant {other.id}")
        expect(page.locator("#rows .name")).to_have_text(["sql"])
        everything = everything_on(page)
        assert [word for word in ("secret", tenant.id, digest[:12]) if word in everything] == []

    with visit_as(browser, admin) as page:
        follow(page, "Tenants")
        press(page, f"Change {tenant.id}")
        page.keyboard.press("Escape")
        follow(page, "Usage")
        page.select_option("[name=usedAdapter]", label=f"{tenant.id}/secret-plan")
        follow(page, "Adapters")
        page.fill("#filter", "secret")
        follow(page, f"{tenant.id}/secret-plan")
        for button in ("Replace…", "Split…"):
            press(page, f"{button} {tenant.id}/secret-plan")
            page.keyboard.press("Escape")
        press(page, f"Compare {tenant.id}/secret-plan@{digest[:12]}")
        run(page, "a secret")
        expect(page.locator("#run")).to_be_visible()
        hung = []
        page.route("**/v1/adapters/*", lambda route: hung.append(route), times=1)
        press(page, "Refresh")
        wait_until(page, lambda: hung)
        page.click("#open-keys")
        with page.expect_event("requestfailed", lambda request: request == hung[0].request):
            enter_key(page, "api", other.key)
        expect_only_the_other(page)

        # A change that is refused for its key must not be made with another tenant's.
        page.click("#open-keys")
        enter_key(page, "api", tenant.key)
        expect(page.locator("#rows .name")).to_have_text(["secret-plan", "sql"])
        refusal = {"error": {"message": "Unauthorized"}}
        page.route("**/v1/adapters/sql", lambda r: r.fulfill(status=401, json=refusal), times=1)
        press(page, "Unload sql")
        expect(page.locator("#keys .error")).to_have_text("The server refused that key.")
        enter_key(page, "api", other.key)
        expect_only_the_other(page)
        assert "sql" in other.names()

        page.click("#open-keys")
        press(page, "Forget them")
        expect(page.locator("#keys .error")).to_have_text("This needs the API key.")
        assert other.id not in everything_on(page) and page.locator("#rows tr").count() == 0
        enter_key(page, "api", "plain")
        expect(named(page, "#rows tr", "a")).to_be_visible()
        expect(page.locator(":is(#role, #tenants-tab):visible")).to_have_count(0)
