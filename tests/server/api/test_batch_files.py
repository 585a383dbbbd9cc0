"""OpenAI's batch files, as `manylora generate` answers them."""

import json
from io import BytesIO

from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from manylora.server.api.openai.lines import answer_lines, split_lines

GREEDY = {"model": "a", "temperature": 0, "max_tokens": 5, "stop": None}
CHAT = GREEDY | {"messages": [{"role": "user", "content": "hello"}]}


def answers(tiny, *lines):
    """The number of failures, and the replies. A line that is not text goes as JSON."""
    text = "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    output = BytesIO()
    work = answer_lines(split_lines(text.encode("utf-8-sig")), tiny.frontend, output)
    failed = tiny.background.run(work)
    return failed, [json.loads(line) for line in output.getvalue().splitlines()]


def envelope(custom_id, body=CHAT, url="/v1/chat/completions"):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def test_each_route_gives_the_servers_answer_in_an_envelope(tiny):
    failed, replies = answers(
        tiny,
        envelope("chat"),
        envelope("é", GREEDY | {"input": "hello"}, "/v1/responses"),
        envelope(7, GREEDY | {"prompt": "in the night"}, "/completions"),
    )
    assert [(x["custom_id"], x["response"]["status_code"], x["error"]) for x in replies] == [
        (custom_id, 200, None) for custom_id in ("chat", "é", 7)
    ]
    assert failed == 0 and len({reply["id"] for reply in replies}) == 3
    chat, response, completion = (reply["response"]["body"] for reply in replies)
    expected = tiny.fetch("/v1/chat/completions", CHAT)[1]["choices"][0]["message"]["content"]
    assert ChatCompletion.model_validate(chat).choices[0].message.content == expected
    assert Response.model_validate(response).output_text == expected
    assert completion["choices"][0]["text"] == tiny.complete(**GREEDY)["choices"][0]["text"]


def test_a_bad_line_fails_alone_and_keeps_its_id(tiny):
    continued = {"input": "x", "previous_response_id": "resp_1"}
    failed, replies = answers(
        tiny,
        '{"custom_id": ',
        "",
        envelope("good"),
        envelope("good"),
        envelope("model", CHAT | {"model": "absent"}),
        envelope("url", url="/v1/moderations"),
        envelope("method") | {"method": "GET"},
        envelope("body", json.dumps(CHAT)),
        envelope("stored", continued, "/v1/responses"),
        envelope("item", {"input": [{"id": "msg_1"}]}, "/v1/responses"),
        CHAT,
    )
    assert replies.pop(1)["error"] is None
    found = [
        (x["custom_id"], x["response"]["status_code"], x["error"]["param"], x["error"]["line"])
        for x in replies
    ]
    assert found == [
        (None, 400, None, 1),
        ("good", 400, "custom_id", 4),
        ("model", 404, "model", 5),
        ("url", 400, "url", 6),
        ("method", 400, "method", 7),
        ("body", 400, "body", 8),
        ("stored", 400, "input", 9),
        ("item", 404, None, 10),
        (None, 400, "custom_id", 11),
    ]
    assert failed == len(found)


def test_a_bare_body_may_have_fields_of_an_envelope(tiny):
    _, [reply] = answers(tiny, CHAT | {"custom_id": "x", "url": "https://page.example"})
    assert reply["object"] == "chat.completion"
