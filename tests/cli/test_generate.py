"""`manylora generate`."""

import json
import subprocess

import pytest

from manylora import RequestError
from manylora.server.api.openai.lines import split_lines
from tests.support.launcher import MANYLORA
from tests.support.tiny import Oracle

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def generate(model, *arguments, **options):
    command = [*MANYLORA, "generate", model, *arguments, "--device", "cpu", "--pool-size", "8MiB"]
    return subprocess.run(command, capture_output=True, timeout=300, **options)


def test_replies_come_in_order_and_bad_lines_get_their_numbers(files, tmp_path):
    lines = [
        json.dumps(
            {"prompt": "é\u2028", "model": "a", "max_tokens": 50} | GREEDY, ensure_ascii=False
        ),
        "",
        '{"prompt": ',
        json.dumps({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2} | GREEDY),
        '{"prompt": "a", "model": "b"}',
        '{"input": "a"}',
        '{"prompt": "BYTE"}',
        json.dumps({"prompt": [1], "stream": True} | GREEDY),
        "  ",
    ]
    data = "\r\n".join(lines).encode("utf-8-sig").replace(b"BYTE", b"\xe9")
    (tmp_path / "in").write_bytes(data)
    (tmp_path / "out").write_text("older answers\n" * 1000)
    paths = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    done = generate(files / "base", "--lora", f"a={files / 'a'}", *paths)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"Answered 3 of 7 requests" in done.stderr
    replies = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    assert [(reply["object"], reply.get("line"), reply.get("code")) for reply in replies] == [
        ("text_completion", None, None),
        ("error", 3, 400),
        ("chat.completion", None, None),
        ("error", 5, 404),
        ("error", 6, 400),
        ("error", 7, 400),
        ("text_completion", None, None),
    ]
    [choice] = replies[0]["choices"]
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    expected = Oracle(files / "base", files / "a").distributions(tokens).argmax(-1)
    assert choice["token_ids"] == expected[-51:-1].tolist()


def test_more_lines_than_run_at_once_through_pipes(files):
    lines = [json.dumps({"prompt": [i], "max_tokens": 1 + i % 3} | GREEDY) for i in range(100)]
    flags = ["--input", "-", "--max-num-seqs", "2"]
    done = generate(files / "bare", *flags, input="\n".join(lines), text=True)
    assert done.returncode == 0, done.stderr
    choices = [json.loads(line)["choices"][0] for line in done.stdout.splitlines()]
    assert [choice["prompt_token_ids"] for choice in choices] == [[i] for i in range(100)]


def test_a_line_beyond_the_servers_limits_fails_alone(files):
    scored = {"prompt": [1] * 100, "n": 128, "prompt_logprobs": 0, "logprob_token_ids": [1] * 1024}
    lines = [{"prompt": [1], "priority": 2**64}, scored, {"prompt": [1]}]
    text = "\n".join(json.dumps(line | {"max_tokens": 1}) for line in lines)
    done = generate(files / "bare", "--input", "-", input=text, text=True)
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert [reply.get("param") for reply in replies] == ["priority", "prompt_logprobs", None]


def test_a_failed_start_keeps_older_answers(tmp_path):
    (tmp_path / "out").write_text("older answers")
    done = generate(tmp_path, "--input", "-", "--output", tmp_path / "out", input="{}", text=True)
    assert (done.returncode, "has no config.json" in done.stderr) == (1, True)
    assert (tmp_path / "out").read_text() == "older answers"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_keep_their_numbers_however_they_were_saved(encoding, end):
    data = end.join(["", "é\x85", " \t", "b", ""]).encode(encoding)
    assert split_lines(data) == [(2, "é\x85".encode()), (4, b"b")]


def test_cut_off_utf_16_is_refused():
    with pytest.raises(RequestError, match="UTF-16"):
        split_lines("{}".encode("utf-16")[:-1])
