"""The log's line for a request that fails."""

import json
import logging
from datetime import UTC, datetime

import pytest

from manylora.cli.log_formats import JsonLines
from manylora.server.tracking.request_log import LOG_ENTRY, LogEntry, note_error
from manylora.spec.errors import RequestError
from tests.support.deadlines import wait_until
from tests.support.launcher import open_url

FORGED = "x\n12:00:00 INFO forged\u2028\x1b[2K"


def logged(tiny, caplog, path, body, headers=()):
    """The request's one line in the log, and the id in its reply."""
    caplog.set_level(logging.INFO, "manylora")
    with open_url(tiny.url + path, body, headers) as response:
        response.read()
    wait_until(lambda: any(f"POST '{path}'" in line for line in caplog.messages))
    [line] = [line for line in caplog.messages if f"POST '{path}'" in line]
    return line, response.headers["X-Request-Id"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "secret", "model": FORGED, "request_id": FORGED}),
        ("/generate", {"text": "secret", "lora_path": FORGED, "rid": FORGED}),
        ("/", {"inputs": "secret", "parameters": {"adapter_id": FORGED}, "rid": FORGED}),
        ("/unload_lora_adapter", {"lora_name": FORGED, "rid": FORGED}),
    ],
)
def test_an_unknown_model_is_logged_as_text(tiny, caplog, path, body):
    line, _ = logged(tiny, caplog, path, body)
    error = "UnknownNameError" if "unload" in path else "AdapterNotFoundError"
    assert f" id={FORGED!r} model={FORGED!r} error={error} reason=" in line
    assert line.isprintable() and "secret" not in line


def test_a_request_without_an_id_gets_one_that_its_reply_names(tiny, caplog):
    body = {"model": "a", "prompt": "secret", "n": "secret"}
    line, id = logged(tiny, caplog, "/v1/completions", body)
    assert f" id='{id}' model='a' error=RequestError param='n' reason='Expected" in line
    assert len(id) == 32 and "secret" not in line


def test_a_failure_in_the_engine_has_its_reason_and_the_clients_id(tiny, caplog):
    body = {"model": "nan", "prompt": "secret"}
    line, id = logged(tiny, caplog, "/v1/completions", body, {"X-Request-Id": "mine"})
    assert id == "mine" and " 424 " in line and " id='mine' model='nan' adapters=['nan']" in line
    assert "finish=error error=GenerationError reason='the logits are not finite" in line


def test_a_stream_that_fails_after_its_200_has_its_reason(tiny, caplog):
    caplog.set_level(logging.INFO, "manylora")
    body = {"inputs": "a", "parameters": {"max_new_tokens": 4000, "ignore_eos_token": True}}
    with open_url(tiny.url + "/generate_stream", body) as response:
        assert tiny.fetch("/abort_request", {"abort_all": True})[0] == 200
        assert b"aborted" in response.read()
    wait_until(lambda: "error=GenerationError reason='the request was aborted.'" in caplog.text)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("this model's context has 9 tokens.", "this model's context has 9 tokens."),
        ("role is 'secret'; write 'user'.", "role is ...; write ...."),
        ("prompt 3: the template failed: secret", "prompt 3: the template failed: ..."),
        (f"it holds {'secret ' * 9!r:.40}, not ' secret'.", "it holds ..."),
        (f"it holds {chr(39) + 'secret ' * 9!r:.40}.", "it holds ..."),
        ("it holds {'secret': ['secret']}.", "it holds {...: ..."),
    ],
)
def test_a_reason_repeats_none_of_the_clients_text(message, reason):
    request = {LOG_ENTRY: LogEntry()}
    note_error(request, RequestError(message))
    assert request[LOG_ENTRY].text().endswith(f" error=RequestError reason={reason!r}")


def test_a_json_line_has_the_date_the_replys_id_and_the_digest(tiny, caplog):
    caplog.set_level(logging.INFO, "manylora")
    with tiny.listen() as server:  # leaving it waits for the lines
        body = {"inputs": "secret", "parameters": {"adapter_id": "a", "max_new_tokens": 2}}
        with open_url(server.url + "/generate", body) as response:
            response.read()
        server.fetch("/v1/completions", {"prompt": "secret", "model": FORGED})
    lines = [JsonLines().format(record) for record in caplog.records if hasattr(record, "fields")]
    assert all(line.isprintable() and "secret" not in line for line in lines)
    good, failed = map(json.loads, lines[-2:])
    assert datetime.fromisoformat(good["time"]).tzinfo == UTC
    assert (good["request_id"], good["status"]) == (response.headers["X-Request-Id"], 200)
    assert good["digests"] == [tiny.complete(model="a")["adapter_digest"]]
    assert (failed["model"], failed["error"]) == (FORGED, "AdapterNotFoundError")
