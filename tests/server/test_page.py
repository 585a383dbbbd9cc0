"""The page at `/`, in headless Chromium."""

import asyncio
import json
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from manylora.server.api import adapters as adapter_routes
from manylora.spec.settings import format_size
from tests.support.heads import save_with_head, write_json
from tests.support.launcher import open_url

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def visit(browser, server, listing=None, prepare=None, **options):
    """The page may ask nothing of another origin, throw nothing and break no policy."""
    with browser.new_context(**options) as context:
        page, problems, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        if listing:
            page.route("**/v1/adapters", lambda route: route.fulfill(body=json.dumps(listing)))
        if prepare:
            prepare(page)
        page.goto(server.url)
        yield page
        assert problems == [] and all(url.startswith(f"{server.url}/") for url in urls)


def wait_until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(10)


def named(page, selector, name):
    return page.locator(selector).filter(has=page.get_by_text(name, exact=True))


def run(page, prompt, mode="text", tokens=8):
    page.select_option("[name=mode]", mode)
    page.fill("[name=tokens]", str(tokens))
    page.fill("[name=prompt]", prompt)
    page.press("[name=prompt]", "Enter")


def load(page, name, source):
    page.click("#open-load")
    page.fill("[name=adapter]", name)
    page.fill("[name=source]", str(source))
    page.click("[name=go]")


def enter_key(page, field, key):
    page.fill(f"#keys [name={field}]", key)
    page.press(f"#keys [name={field}]", "Enter")


def test_only_the_pages_files_are_served_and_they_need_no_key(tiny):
    with tiny.listen(api_keys=("k",)) as server:
        scripts = dict.fromkeys(("/page/main.js", "/page/hosting/plot.js"), "text/javascript")
        for path, kind in ({"/": "text/html"} | scripts).items():
            with open_url(server.url + path) as response:
                assert (response.status, response.headers.get_content_type()) == (200, kind)
                policy = response.headers["Content-Security-Policy"]
                assert "default-src 'none'" in policy and "unsafe" not in policy
        in_folders = ("hosting", "hosting/main.js", "main.js/main.js", "..%2Fpage/main.js")
        for name in ("__init__.py", "..%2Fapp.py", "absent.js", "%00.js", *in_folders):
            assert server.fetch(f"/page/{name}")[0] == 404


def test_each_column_has_its_own_models_answer_and_the_figures_follow(browser, tiny):
    with tiny.listen() as server, visit(browser, server) as page:
        for name in ("a", "head", "nan"):
            page.get_by_label(f"Compare {name}", exact=True).check()
        run(page, "in the night")
        expect(named(page, "article", "nan").locator(".error")).to_contain_text("not finite")
        expect(page.locator("#run")).to_be_visible()
        expect(named(page, "tbody tr", "a").locator(".requests")).to_have_text("1")
        listing = server.fetch("/v1/adapters")[1]
        [card] = [each for each in listing["data"] if each["id"] == "a"]
        cells = ["rank", "bytes", "place", "tokens"]
        shown = [named(page, "tbody tr", "a").locator(f".{cell}").inner_text() for cell in cells]
        assert shown == [str(card["rank"]), format_size(card["bytes"]), "In the pool", "8"]
        pool = format_size(listing["pool"]["adapters"])
        expect(page.locator("#pool .adapters dd")).to_have_text(pool)

        def answers():
            titles = "Base model", "a", "head"
            return [named(page, "article", t).locator(".content").text_content() for t in titles]

        replies = [server.complete(model=model, max_tokens=8) for model in ("", "a", "head")]
        assert answers() == [reply["choices"][0]["text"] for reply in replies]
        assert len(set(answers())) == 3
        run(page, "on", "chat")
        expect(page.locator("#run")).to_be_visible()
        body = {"messages": [{"role": "user", "content": "on"}], "max_tokens": 8, "temperature": 0}
        reply = server.fetch("/v1/chat/completions", body | {"model": "a"})[1]
        assert answers()[1] == reply["choices"][0]["message"]["content"]


@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters_with_heads_show_their_kind_and_their_result(browser, tiny, tmp_path):
    tasks = {"topic": "SEQ_CLS", "tags": "TOKEN_CLS", "search": "FEATURE_EXTRACTION"}
    for name, task in tasks.items():
        save_with_head(tmp_path / name, tiny.files / "base", task, 2, target_modules=["v_proj"])
    write_json(tmp_path / "topic/config.json", {"id2label": {"0": MARKUP, "1": f"no {MARKUP}"}})
    with ExitStack() as stack:
        for name in tasks:
            tiny.background.run(tiny.frontend.load(name, tmp_path / name))
            stack.callback(lambda name=name: tiny.background.run(tiny.frontend.unload(name)))
        page = stack.enter_context(visit(browser, tiny))
        kinds = {"a": "Text", "topic": "Classifier", "tags": "Token classifier"}
        for name, kind in (kinds | {"search": "Embedding"}).items():
            expect(named(page, "tbody tr", name).locator(".kind")).to_have_text(kind)
        while page.locator("tbody input:checked").count():
            page.locator("tbody input:checked").first.click()
        for name in tasks:
            page.get_by_label(f"Compare {name}", exact=True).check()
        run(page, "in the night", "chat")

        def result(model, path):
            return tiny.fetch(path, {"model": model, "input": "in the night"})[1]["data"][0]

        classes = [row.index(max(row)) for row in result("tags", "/pooling")["data"]]
        shown = {
            "topic": result("topic", "/classify")["label"],
            "tags": " ".join(map(str, classes)),
            "search": f"{result('search', '/v1/embeddings')['embedding'][0]:.3f}, ",
        }
        for name, text in shown.items():
            expect(named(page, "article", name).locator(".content")).to_contain_text(text)
        assert page.evaluate("window.ran") is None


def change_requests(page, **fields):
    def changed(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/completions", changed)


def test_answers_show_while_they_stream_and_stop_cancels_them(browser, tiny):
    with tiny.listen() as server, visit(browser, server) as page:
        expect(page.locator("article")).to_have_count(4)
        # They run for long, and have little to show.
        change_requests(page, ignore_eos=True, n=16, echo=True, logit_bias={"2": 100})
        run(page, "in", tokens=4000)
        expect(page.locator("article[aria-busy=true] .content").first).not_to_be_empty()
        page.click("#stop")
        expect(page.locator("#run")).to_be_visible()
        wait_until(page, lambda: not tiny.stats().running)
        expect(page.locator("article .error:visible")).to_have_count(0)
        made = server.fetch("/v1/adapters")[1]["base"]["traffic"]["generated_tokens"]
        assert 0 < made < 16 * 4000


def test_keys_and_markup_in_a_name_an_error_and_an_answer(browser, tiny):
    name = f"{MARKUP}/?#%"
    with tiny.listen(api_keys=("clé",), admin_api_key="root") as server:  # noqa: SIM117
        with visit(browser, server) as page:
            expect(page.locator("#keys .error")).to_have_text("This needs the API key.")
            enter_key(page, "api", "wrong")
            expect(page.locator("#keys .error")).to_have_text("The server refused that key.")
            enter_key(page, "api", "clé")
            expect(page.locator("#base")).to_have_text("tiny")

            load(page, name, MARKUP)
            expect(page.locator("#keys .error")).to_have_text("This needs the admin key.")
            enter_key(page, "admin", "root")
            expect(page.locator("#load .error")).to_contain_text(MARKUP)
            page.click("#load .close")
            load(page, name, tiny.files / "a")
            expect(named(page, "tbody tr", name)).to_be_visible()
            assert name in tiny.frontend.registry

            change_requests(page, echo=True)  # the only way to make a random model say it
            run(page, MARKUP)
            expect(named(page, "article", name).locator(".content")).to_contain_text(MARKUP)
            expect(page.locator("#run")).to_be_visible()
            assert page.locator("main :is(script, img), dialog :is(script, img)").count() == 0

            page.get_by_label(f"Unload {name}").click()
            expect(page.locator("#outcome")).to_contain_text(f"Unloaded “{name}”")
            expect(named(page, "tbody tr, article", name)).to_have_count(0)
            assert name not in tiny.frontend.registry
            assert page.evaluate("window.ran") is None


def test_ten_thousand_adapters_on_a_phone(browser, tiny):
    listing = tiny.fetch("/v1/adapters")[1]
    card = listing["data"][0]
    listing["data"] = [
        card | {"id": f"user-{i}", "traffic": card["traffic"] | {"requests": int(i == 7777)}}
        for i in range(9999)
    ] + [card | {"id": "a" * 256, "rank": None, "bytes": None, "place": "source"}]
    listing["data"][-1]["traffic"] = card["traffic"] | {"requests": 0}
    with visit(browser, tiny, listing, viewport={"width": 360, "height": 700}) as page:
        names = page.locator("tbody .name")
        expect(page.locator("#range")).to_contain_text("25 of 10,000")
        assert names.count() == 25 and page.evaluate("document.documentElement.scrollWidth") == 360
        page.get_by_label("Compare user-5", exact=True).check()
        expect(page.get_by_label("Compare user-6", exact=True)).to_be_disabled()
        page.click("#next")
        expect(names.first).to_have_text("user-24")
        page.click("[data-sort=requests]")
        expect(names.first).to_have_text("user-7777")
        page.fill("#filter", "USER-999")
        expect(names).to_have_count(10)


@pytest.fixture
def listing(tiny):
    """What a mocked `/v1/adapters` answers: 22 adapters, of which "user-20" is pinned."""
    reply = tiny.fetch("/v1/adapters")[1]
    card = reply["data"][0]
    cards = [card | {"id": f"user-{i}", "pinned": i == 20} for i in range(22)]
    return reply | {"data": cards}


def poll_now(page):
    page.evaluate("document.onvisibilitychange()")


def test_replace_keeps_a_pin_and_failures_come_in_plain_words(browser, tiny, listing):
    with visit(browser, tiny, listing) as page:
        puts, error = [], page.locator("#load .error")
        page.route("**/v1/adapters/*", lambda route: puts.append(route))
        expect(page.locator("tbody tr")).to_have_count(22)
        load(page, "user-20", "folder")
        wait_until(page, lambda: puts)
        assert puts[0].request.post_data_json == {"source": "folder", "pinned": True}
        puts.pop().abort()
        expect(error).to_have_text("The server cannot be reached.")
        page.uncheck("[name=pinned]")
        expect(page.locator("#load .note")).to_contain_text("unpins it")

        page.click("[name=go]")
        wait_until(page, lambda: puts)
        assert puts[0].request.post_data_json["pinned"] is False
        puts.pop().fulfill(status=404, json={"error": {"message": "404: Not Found"}})
        expect(error).to_have_text("The server, or a proxy before it, refused with status 404.")
        for name, words in ((".", "the name “.”"), ("..", "the name “..”"), (" ", "needs a name")):
            page.fill("[name=adapter]", name)
            page.click("[name=go]")
            expect(error).to_contain_text(words)
        assert not puts


def test_double_clicks_stopped_answers_and_closed_cards(browser, tiny, listing):
    with visit(browser, tiny, listing) as page:
        asked, cards = [], page.locator("article")
        page.route("**/v1/chat/completions", lambda route: asked.append(route))  # never answered
        expect(cards).to_have_count(4)
        page.get_by_label("Close user-0").dblclick()
        expect(cards.locator("h3")).to_have_text(["Base model", "user-1", "user-2"])
        expect(page.get_by_label("Compare user-0", exact=True)).not_to_be_checked()
        page.get_by_label("Close Base model").click()
        expect(cards).to_have_count(2)
        page.check("[name=base]")
        expect(cards.locator("h3").first).to_have_text("Base model")

        page.fill("[name=prompt]", "in")
        page.dblclick("#run", delay=30)
        wait_until(page, lambda: len(asked) == 3)
        expect(page.locator("article[aria-busy=true]")).to_have_count(3)
        asked[0].fulfill(body='data: {"choices": [{"delta": {"content": "half"}}]}\n\n')
        expect(page.locator("article .error:visible")).to_contain_text("broke before the answer")
        page.dblclick("#stop", delay=30)
        expect(page.locator("article .stopped:visible")).to_have_count(2)
        assert page.is_visible("#run") and len(asked) == 3
        for route in asked[1:]:
            route.abort()


def test_a_short_answer_shows_that_it_ended_early_beside_a_long_one(browser, tiny, listing):
    with visit(browser, tiny, listing, viewport={"width": 1200, "height": 700}) as page:
        asked = []
        page.route("**/v1/completions", lambda route: asked.append(route))
        expect(page.locator("article")).to_have_count(4)
        run(page, "in")
        wait_until(page, lambda: len(asked) == 4)
        long_answer = json.dumps({"choices": [{"text": "line\n" * 100}]})
        asked[0].fulfill(body=f"data: {long_answer}\n\ndata: [DONE]\n\n")
        asked[1].abort()
        expect(page.locator("article[aria-busy=true]")).to_have_count(2)
        page.click("#stop")
        marks = page.locator("article .stopped:visible, article .error:visible")
        expect(marks).to_have_count(3)
        assert all(mark.bounding_box()["y"] < 700 for mark in marks.all())
        for route in asked[2:]:
            route.abort()


def test_cancel_drops_a_load_on_the_server_and_spares_the_next_form(browser, tiny, monkeypatch):
    reading, release, ended = threading.Event(), threading.Event(), threading.Event()
    read, load_adapter = tiny.frontend.base.read_adapter, adapter_routes.load_adapter
    handlers = []

    def read_slowly(*arguments):
        reading.set()
        assert release.wait(60)
        return read(*arguments)

    async def watched(*arguments, **options):
        handlers.append(asyncio.current_task())
        try:
            return await load_adapter(*arguments, **options)
        finally:
            ended.set()

    monkeypatch.setattr(tiny.frontend.base, "read_adapter", read_slowly)
    monkeypatch.setattr(adapter_routes, "load_adapter", watched)
    with visit(browser, tiny) as page:
        try:
            load(page, "cancelled", tiny.files / "a")
            wait_until(page, reading.is_set)
            page.click("#load .close")
            wait_until(page, handlers[0].cancelling)
            page.click("#open-load")
            page.fill("[name=adapter]", "next")
        finally:
            release.set()
        wait_until(page, ended.is_set)
        assert "cancelled" not in tiny.frontend.registry
        expect(page.locator("#outcome")).to_contain_text("Cancelled the load")
        expect(page.locator("[name=adapter]")).to_have_value("next")
        expect(page.locator("[name=go]")).to_be_enabled()


def test_the_view_stays_put_and_trouble_shows_wherever_it_is(browser, tiny, listing):
    size = {"width": 1000, "height": 500}
    with visit(browser, tiny, listing, lambda page: page.clock.install(), viewport=size) as page:
        rows, row = page.locator("tbody tr"), named(page, "tbody tr", "user-18")
        expect(rows).to_have_count(22)
        row.scroll_into_view_if_needed()
        top = pytest.approx(row.bounding_box()["y"], abs=1)
        cards = listing["data"]
        more = [cards[0] | {"id": f"new-{i}"} for i in range(3)]
        for changed in (cards + more, cards[4:], cards[4:19]):  # above it, then below it
            listing["data"] = changed
            poll_now(page)
            expect(rows).to_have_count(len(changed))
            assert row.bounding_box()["y"] == top

        refusal = {"error": {"message": "not from here."}}
        page.route("**/v1/adapters/*", lambda route: route.fulfill(status=403, json=refusal))
        row.get_by_role("button").click()
        expect(page.locator("#outcome")).to_contain_text("not from here.")
        expect(page.locator("#outcome")).to_be_in_viewport(ratio=1)

        hung = []
        page.route("**/v1/adapters", lambda route: hung.append(route))
        poll_now(page)
        wait_until(page, lambda: hung)
        page.clock.fast_forward(10_000)
        expect(page.locator("#trouble")).to_contain_text("not answered for 10 seconds")
        expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)
        assert row.bounding_box()["y"] == top
        page.route("**/v1/adapters", lambda route: route.fulfill(json=listing))
        page.clock.fast_forward(13_000)
        expect(page.locator("#trouble")).to_be_hidden()


def test_the_device_shows_and_so_does_the_reason_for_it(browser, tiny, listing):
    info = tiny.fetch("/server_info")[1]
    info["device_warning"] = "The driver is too old."

    def prepare(page):
        page.route("**/server_info", lambda route: route.fulfill(json=info))

    with visit(browser, tiny, listing, prepare) as page:
        expect(page.locator("#device")).to_contain_text("CPU")
        expect(page.locator("#device-warning")).to_have_text("The driver is too old.")
        info.update(device="cuda:0", device_name="NVIDIA H100", device_warning=None)
        page.reload()
        expect(page.locator("#device")).to_have_text("GPU: NVIDIA H100")
        expect(page.locator("#device-warning")).to_be_hidden()
