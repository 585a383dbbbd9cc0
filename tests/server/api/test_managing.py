"""`/v1/adapters` on real servers."""

import http.client
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle
from unittest.mock import ANY
from urllib.parse import quote

import psutil
import pytest

from manylora.adapters.storage.adapter_files import CONFIG, NEW_EMBEDDINGS, WEIGHTS
from manylora.spec.options import Quotas
from tests.support.deadlines import wait_until
from tests.support.launcher import COMPLETIONS_ARE_FINE, fetch, serving
from tests.support.tiny import save_adapter

pytestmark = COMPLETIONS_ARE_FINE
MULTIPART = {"Content-Type": "multipart/form-data; boundary=frontier"}


def call(server, method, name, body=None, headers=()):
    data = json.dumps(body) if isinstance(body, dict) else body
    with closing(
        http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    ) as connection:
        connection.request(method, f"/v1/adapters/{quote(name)}", data, dict(headers))
        response = connection.getresponse()
        return response.status, json.load(response)


def form(*parts):
    head = b'--frontier\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % (name.encode(), data) for name, data in parts) + b"--frontier--\r\n"


def parts(folder):
    return ("config", (folder / CONFIG).read_bytes()), (
        "weights",
        (folder / WEIGHTS[0]).read_bytes(),
    )


def upload(server, name, folder, *more):
    return call(server, "PUT", name, form(*parts(folder), *more), MULTIPART)


def answer(server, name, tokens=6):
    body = {"model": name, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": tokens}
    body |= {"ignore_eos": True, "return_token_ids": True}
    status, reply = fetch(f"{server.url}/v1/completions", body)
    assert status == 200, reply
    return reply["adapter_digest"], reply["choices"][0]["token_ids"]


def test_put_get_and_delete(tiny, tmp_path):
    # New weights, which no other test can have brought onto the device.
    name, folder = "org/é x", save_adapter(tmp_path / "new", tiny.files / "base", seed=77)
    status, card = call(tiny, "PUT", name, {"source": str(folder)})
    assert (status, card["source"], card["rank"], card["place"]) == (200, str(folder), 8, "host")
    assert card["bytes"] >= (folder / WEIGHTS[0]).stat().st_size * 0.9
    assert answer(tiny, name)[0] == card["digest"]
    assert call(tiny, "GET", name) == (200, card | {"place": "device"})
    status, card = upload(tiny, name, tiny.files / "head", ("pinned", b"true"))
    assert (status, card["source"], card["pinned"]) == (200, "<upload>", True)
    assert answer(tiny, name) == answer(tiny, "head") != answer(tiny, "a")
    del card["versions"]  # which the list leaves out
    assert card | {"place": "device", "traffic": ANY} in tiny.fetch("/v1/adapters")[1]["data"]
    assert call(tiny, "DELETE", name) == (200, {"id": name, "object": "adapter", "deleted": True})
    assert call(tiny, "GET", name)[0] == call(tiny, "DELETE", name)[0] == 404


def test_an_upload_carries_a_tokenizer_and_a_template(tiny, tmp_path):
    folder = shutil.copytree(tiny.files / "a", tmp_path / "with-text")
    text = {
        "tokenizer.json": (tiny.files / "base/tokenizer.json").read_bytes(),
        "chat_template.jinja": b"mine: {{ messages[0].content }}",
    }
    for name, content in text.items():
        (folder / name).write_bytes(content)
    digest = call(tiny, "PUT", "texts", {"source": str(folder)})[1]["digest"]
    assert call(tiny, "DELETE", "texts")[0] == 200
    assert upload(tiny, "texts", folder, *text.items())[1]["digest"] == digest
    chat = {"model": "texts", "messages": [{"role": "user", "content": "hi"}]}
    plain = {"model": "texts", "prompt": "mine: hi", "add_special_tokens": False}
    assert tiny.fetch("/tokenize", chat)[1]["tokens"] == tiny.fetch("/tokenize", plain)[1]["tokens"]
    assert call(tiny, "DELETE", "texts")[0] == 200


def test_bad_puts_change_nothing(tiny, monkeypatch):
    before, (config, weights) = answer(tiny, "a"), parts(tiny.files / "head")
    monkeypatch.setattr(tiny.frontend, "quotas", Quotas(max_upload_size=len(weights[1])))
    monkeypatch.setattr("manylora.server.api.uploads.MAX_TEXT_BYTES", 100)
    two_halves = ("vocab.json", bytes(51)), ("merges.txt", bytes(51))
    for body, headers, status, cause in [
        ({}, {}, 400, "source"),
        ({"source": str(tiny.files / "head"), "pin": True}, {}, 400, "pin"),
        ({"source": "/none/here/at/all"}, {}, 404, "neither a folder"),
        (form(config), MULTIPART, 400, "one part"),
        (form(config, config, weights), MULTIPART, 400, "one part"),
        (form(config, weights, ("other", b"")), MULTIPART, 400, "one part"),
        (form(config, weights, ("pinned", b"maybe")), MULTIPART, 400, "true or false"),
        (form(config, ("weights", weights[1][:-9])), MULTIPART, 400, "upload/adapter_model"),
        (form(config, ("weights", b"PK\3\4 as torch.save begins")), MULTIPART, 400, "safetensors"),
        (form(("config", b"{"), weights), MULTIPART, 400, "JSON"),
        (form(config, ("weights", weights[1] + b" ")), MULTIPART, 413, "limit"),
        (form(config, weights, (NEW_EMBEDDINGS, b" ")), MULTIPART, 413, "--max-upload-size"),
        (form(config, weights, *two_halves), MULTIPART, 413, "files together"),
        (form(config, weights, ("../tokenizer.json", b"{}")), MULTIPART, 400, "one part"),
        (form(config, weights, ("tokenizer.json", b"")), MULTIPART, 400, "its tokenizer"),
        (form(config, weights, ("chat_template.jinja", b"{% if")), MULTIPART, 400, "template"),
        (form(config, weights)[:-500], MULTIPART, 400, "malformed"),
        (b"rubbish", MULTIPART, 400, "malformed"),
        (b"rubbish", {"Content-Type": "multipart/form-data"}, 400, "malformed"),
        ({"source": str(tiny.files / "head")}, {"Origin": "https://page.example"}, 403, "origin"),
    ]:
        found, reply = call(tiny, "PUT", "a", body, headers)
        assert (found, cause in reply["message"]) == (status, True), reply
    assert call(tiny, "DELETE", "a", headers={"Host": "page.example"})[0] == 403
    assert answer(tiny, "a") == before


def test_replacing_under_traffic_gives_each_answer_one_version(tiny):
    solo = dict(answer(tiny, name, 40) for name in ("a", "head"))
    upload(tiny, "live", tiny.files / "a")
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(answer, tiny, "live", 40) for _ in range(24)]
        for version in cycle(("head", "a")):
            assert upload(tiny, "live", tiny.files / version)[0] == 200
            if all(each.done() for each in answers):
                break
    assert all(solo[digest] == tokens for digest, tokens in (each.result(120) for each in answers))
    assert call(tiny, "DELETE", "live")[0] == 200


def test_what_was_acknowledged_survives_a_full_disk_and_kill(tiny, tmp_path):
    files, state, loras = tiny.files, tmp_path / "state", tmp_path / "loras"
    loras.mkdir()
    flags = files / "base", "--state-dir", state, "--lora-dir", loras, "--pool-size", "8MiB"
    flags += "--lora", f"flag={files / 'a'}", "--dtype", "float32"
    acknowledged = {}

    def keep_uploading(server):
        with suppress(OSError, http.client.HTTPException):
            for number, version in enumerate(cycle(("a", "head"))):
                assert upload(server, f"n{number}", files / version)[0] == 200
                acknowledged[f"n{number}"] = version

    with serving(*flags) as server, ThreadPoolExecutor(1) as pool:
        shutil.copytree(files / "head", loras / "late")
        assert fetch(f"{server.url}/v1/models")[1]["data"][-1]["id"] == "late"
        assert call(server, "GET", "late")[1]["digest"] is None
        assert answer(server, "late") == answer(tiny, "head")
        assert call(server, "DELETE", "late")[1]["deleted"] is False
        call(server, "PUT", "pinned", {"source": str(files / "big"), "pinned": True})
        upload(server, "gone", files / "nan")
        call(server, "DELETE", "gone")
        limit = resource.RLIMIT_FSIZE
        before = resource.prlimit(server.process.pid, limit, (2000, resource.RLIM_INFINITY))
        assert upload(server, "pinned", files / "a")[0] == 507
        resource.prlimit(server.process.pid, limit, before)
        uploading = pool.submit(keep_uploading, server)
        wait_until(lambda: len(acknowledged) > 5 or uploading.done())
        server.process.kill()
        uploading.result(120)
    with serving(*flags) as server:
        wait_until(lambda: call(server, "GET", "pinned")[1]["place"] == "device")
        assert call(server, "GET", "gone")[0] == 404
        for name, version in (acknowledged | {"pinned": "big", "flag": "a"}).items():
            assert answer(server, name) == answer(tiny, version)
        wait_until(lambda: len(list(state.glob("*/*"))) == 2)


def footprint(server):
    processes = psutil.Process(server.process.pid), server.engine
    return [(each.memory_info().rss, each.num_fds()) for each in processes]


def assert_level(before, after, allowance):
    print("bytes and open files, front and engine:", before, after)
    for (memory, files), (later_memory, later_files) in zip(before, after, strict=True):
        assert later_memory - memory < allowance and later_files <= files + 2


def variant(folder, number):
    """Another digest, through the scale."""
    return json.dumps(json.loads((folder / CONFIG).read_text()) | {"lora_alpha": number + 1})


@pytest.mark.slow
def test_500_rounds_of_replace_and_generate_stay_level(tiny, tmp_path):
    folder, state = tiny.files / "big", tmp_path / "state"  # leaking each would take 260 MB
    _, weights = parts(folder)
    with serving(tiny.files / "base", "--state-dir", state, "--pool-size", "4MiB") as server:
        for number in range(550):
            if number == 50:
                before = footprint(server)
            body = form(("config", variant(folder, number).encode()), weights)
            digest = call(server, "PUT", "a", body, MULTIPART)[1]["digest"]
            assert answer(server, "a", 2)[0] == digest
        assert_level(before, footprint(server), 16 * 2**20)
        wait_until(lambda: len(list(state.glob("*/*"))) == 6)  # with five earlier versions


@pytest.mark.slow
def test_many_adapters_pass_through_small_caches(tiny, tmp_path):
    folder = save_adapter(tmp_path / "one", tiny.files / "base", r=128, lora_alpha=1)  # 1 MB
    for number in range(10_000):
        (each := tmp_path / "loras" / str(number)).mkdir(parents=True)
        if number < 400:
            (each / CONFIG).write_text(variant(folder, number))
            os.link(folder / WEIGHTS[0], each / WEIGHTS[0])
    sizes = "--pool-size", "8MiB", "--host-cache", "8MiB", "--dtype", "float32"
    with (
        serving(tiny.files / "base", "--lora-dir", tmp_path / "loras", *sizes) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        first = [answer(server, str(number), 2) for number in range(2)]
        before = footprint(server)
        names = [str(number) for number in range(400)] * 2
        answers = list(pool.map(lambda name: answer(server, name, 2), names))
        assert len({digest for digest, _ in answers}) == 400 and answers[400:402] == first
        cards = fetch(f"{server.url}/v1/adapters")[1]["data"]
        assert len(cards) == 10_000 and sum(card["place"] != "source" for card in cards) <= 16
        assert_level(before, footprint(server), (8 + 8 + 96) * 2**20)
        evicted = next(c["id"] for c in cards if c["digest"] and c["place"] == "source")
        (tmp_path / "loras" / evicted / CONFIG).write_text(variant(folder, 999))
        _, reply = fetch(f"{server.url}/v1/completions", {"model": evicted, "prompt": "a"})
        assert "has changed since it was loaded" in reply["message"]
