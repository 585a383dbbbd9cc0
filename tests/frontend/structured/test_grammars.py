"""Constraints to grammars, with no engine: what they take, what is refused, and at what cost."""

import asyncio
import gc
import http.server
import json
import re
import threading
from contextlib import closing
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from manylora import RequestError, Sampling
from manylora.engine.grammar.matcher import make_matcher
from manylora.frontend.query import Chat, Query
from manylora.frontend.structured import grammars as module
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.grammars import Grammars
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.options import Quotas
from tests.support.deadlines import run_async
from tests.support.text import LONG_CHAIN, SMOL, make_backend

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
COUNT = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"function": {"name": "f", "parameters": COUNT}}, {"function": {"name": "fg"}}]
F, FG = '{"name": "f", "arguments": {"n": 1}}', '{"name": "fg", "arguments": {}}'
CALL = f"<tool_call>\n{F}\n</tool_call>"
# Each rule is used twice by the one before it, which the converter from GBNF is slow to follow.
SLOW = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(9000))
SLOW += 'r9000 ::= "a"'
EXHAUSTED_PATTERN = {
    "type": "object",
    "properties": {"n": {"const": 1}},
    "required": ["n"],
    "additionalProperties": False,
    "patternProperties": {"^n$": {"type": "integer"}},
}


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"const": 1}}}


def optional(count, **more):
    properties = {f"p{i}": {"type": "string"} for i in range(count)}
    return {"type": "object", "properties": properties, **more}


class Bench:
    def __init__(self, grammars, marked):
        """If `marked`, the markers are single tokens: Qwen's not special, and Mistral's special."""
        if not marked:
            loaded = AutoTokenizer.from_pretrained(SMOL)
        else:
            loaded = PreTrainedTokenizerFast(tokenizer_object=make_backend(), eos_token="</s>")
            loaded.add_tokens(MARKERS[:4])
            loaded.add_tokens(MARKERS[4:], special_tokens=True)
        self.grammars = grammars
        self.tokenizer_info = TokenizerInfo.of(Tokenizer(loaded), len(loaded), ())
        self._theirs = LLTokenizer(self.tokenizer_info.tokenizer.to_json(), eos_token=2)

    def find(self, layout=None, tools=(), **sampling):
        query = Query(Chat([], tools=tools), Sampling(**sampling))
        return run_async(
            asyncio.wait_for(self.grammars.find(query, self.tokenizer_info, layout), 60)
        )

    def takes(self, grammar, *texts):
        """Whether the masks let these texts through, each tokenized alone, and then an end."""
        matcher = LLMatcher(self._theirs, grammar.text, log_level=0)
        ids = [i for text in texts for i in self._theirs.tokenize_str(text, parse_special=True)]
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.compute_bitmask()[0] & 4 > 0

    def check(self, grammar, good, bad):
        assert [text for text in [*good, *bad] if self.takes(grammar, text)] == good


@pytest.fixture(scope="module")
def grammars():
    with closing(Grammars(Quotas())) as made:
        yield made


@pytest.fixture(scope="module")
def plain(grammars):
    return Bench(grammars, marked=False)


@pytest.fixture(scope="module")
def marked(grammars):
    return Bench(grammars, marked=True)


@pytest.fixture(params=["plain", "marked"])
def bench(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json_schema": COUNT | {"type": "object"}}, ['{\n  "n": 1\n}'], ["{}", '{"n":1} ']),
        ({"json_schema": '\ufeff{"enum": ["é", 2]}'}, ['"é"', "2"], ["3"]),
        ({"regex": r"^\d+/[a-c]$"}, ["12/a"], ["12/", "12/d"]),
        ({"choice": ['"a"\n', "😀", "a.", ""]}, ['"a"\n', "😀", ""], ["ab"]),
        ({"choice": [f"w{i}" for i in range(5000)]}, ["w4999"], ["w5000"]),
        ({"grammar": 'root ::= "(" root ")" | x\r\nx ::= [0-9]\r\n'}, ["((1))"], ["((1)"]),
        ({"grammar": 'start: "a" B\nB: /b+/'}, ["abb"], ["a"]),
    ],
)
def test_each_kind_takes_its_texts_only(plain, constraint, good, bad):
    plain.check(plain.find(**constraint), good, bad)


@pytest.mark.parametrize("layout", [None, AnswerFormat(thinking="optional")])
@pytest.mark.parametrize("own", [{}, {"x-guidance": {"whitespace_pattern": " +"}}])
def test_json_cannot_run_on_in_white_space(plain, layout, own):
    grammar = plain.find(layout, json_schema={"type": "object"} | own)
    long = " " * 33
    bad = [f"{long}{{}}", f"{{{long}}}", f'{{"a":{long}1}}', f'{{"a":[1,{long}2]}}', f"{{}}{long}"]
    plain.check(grammar, ["{" + "\n" * 32 + "}"], bad)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": {"not": {"const": 1}}}, 'cannot be enforced: \\["not"'),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf .* use anyOf"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#"}, "no text can follow it"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("[]", "must be a JSON object"),
        ({"const": object()}, "cannot be written as JSON"),
        ({"const": "\ud800"}, "cannot be written as JSON"),
        ("[" * 100_000, "recursion"),
        ('{"items":' * 121 + "{}" + "}" * 121, "limit of 120 levels"),
        (chain(3000), "more than 1,000 \\$refs"),
        (chain(140) | {"type": "integer"}, "more than 128 \\$refs"),
        (optional(1025), "more than 1,024 optional properties"),
        ({"items": optional(1025, required=["first"])}, "more than 1,024 optional properties"),
        (EXHAUSTED_PATTERN, "patternProperties '\\^n\\$' matches no name"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "into itself"),
        ({"type": "string", "pattern": "^x", "format": "date"}, "no string fits"),
        ({"type": "string", "pattern": "a", "minLength": 10**6}, "too complex"),
    ],
    ids=lambda value: repr(value)[:30].partition(" at ")[0].partition("<")[0],
)
def test_what_cannot_be_enforced_is_refused_by_name(plain, schema, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        plain.find(json_schema=schema)
    assert not re.search("Parser|[Ll]exer|NoExtension|verbose|status|start:", str(refusal.value))


def test_the_largest_and_deepest_constraints_within_the_limits_are_served(marked):
    marked.check(marked.find(json_schema=chain(999)), ["1"], ["2"])
    assert marked.find(grammar=LONG_CHAIN)
    grammar = marked.find(json_schema=optional(1024, additionalProperties=False))
    matcher = make_matcher(marked._theirs, grammar.text)
    for token in marked._theirs.greedy_tokenize('{"p0":"a", "p1023":"b"}'):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert matcher.is_accepting()


def test_a_ref_fetches_nothing(plain, tmp_path):
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            visits.append(self.client_address)

    (tmp_path / "schema.json").write_text('{"const": 1}')
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for folder in (f"http://127.0.0.1:{server.server_port}", tmp_path.as_uri()):
                with pytest.raises(RequestError, match="into the schema itself"):
                    plain.find(json_schema={"$ref": f"{folder}/schema.json"})
        finally:
            server.shutdown()
    assert not visits


def test_a_constrained_answer_may_think_first(bench):
    thought = "so < {\n</think>\n\n"
    optional = bench.find(AnswerFormat(thinking="optional"), choice=["yes"])
    bench.check(optional, ["yes", f"<think>{thought}yes"], ["<think>yes", f"<think>{thought}"])
    begun = bench.find(AnswerFormat(thinking="open"), choice=["yes"])
    bench.check(begun, [f"{thought}yes"], ["yes", f"{thought}no</think>yes"])
    assert not bench.takes(begun, "</th", "ink>no", "</think>yes")


@pytest.mark.parametrize(
    ("kind", "one", "two"),
    [
        ("hermes", CALL, f"{CALL}\n<tool_call>\n{FG}\n</tool_call>"),
        ("mistral", f"[TOOL_CALLS] [{F}]", f"[TOOL_CALLS][{F}, {FG}]"),
        ("mistral_args", '[TOOL_CALLS]f[ARGS]{"n":1}', "[TOOL_CALLS]fg[ARGS]{}" * 2),
        ("llama3", F.replace("arguments", "parameters"), None),
    ],
)
def test_calls_are_enforced_when_forced_or_strict(bench, kind, one, two):
    wrong = [one.replace("1", "true"), one.replace("f", "g"), one[:-1]]
    forced = bench.find(AnswerFormat(tool_format=kind, call_required=True), TOOLS)
    bench.check(forced, [*filter(None, [one, two])], ["", "Hi", f"Hi {one}", *wrong])
    single = bench.find(AnswerFormat(tool_format=kind, call_required=True, single_call=True), TOOLS)
    bench.check(single, [one], [two or one * 2])
    assert bench.find(AnswerFormat(tool_format=kind), TOOLS) is None
    strict = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    bench.check(bench.find(AnswerFormat(tool_format=kind), strict), ["Hi <b> [1]", one], wrong)
    either = bench.find(AnswerFormat(tool_format=kind), TOOLS, choice=["yes"])
    bench.check(either, ["yes", one], ["no"])


def test_a_structural_tag_constrains_what_follows_its_trigger(bench):
    structure = {"begin": "<tool_call>f", "schema": {"const": 1}, "end": "</tool_call>"}
    tag = json.dumps({"structures": [structure], "triggers": ["<tool_call>"]})
    good = ["free", "a <tool_call>f1</tool_call> b <tool_call>f1</tool_call>"]
    bench.check(bench.find(grammar=tag), good, ["<tool_call>g", "a <tool_call>f2</tool_call>"])


def test_a_slow_grammar_is_killed_off_the_loop_and_holds_up_no_other(marked):
    async def race(grammars):
        def find(**constraint):
            return grammars.find(Query("", Sampling(**constraint)), marked.tokenizer_info, None)

        await asyncio.gather(find(regex="a"), find(regex="b"))  # both processes are up
        slow = asyncio.create_task(find(grammar=SLOW))
        await asyncio.sleep(0.01)
        assert await find(regex="c")
        assert not slow.done()
        with pytest.raises(RequestError, match="more than 1 seconds"):
            await slow
        assert await find(regex="d")

    with closing(Grammars(Quotas(max_compile_seconds=1))) as grammars:
        run_async(race(grammars), 60)


def test_many_slow_grammars_leave_the_quick_lane_to_a_quick_one(marked, monkeypatch):
    grammars, release, tried = marked.grammars, threading.Event(), []
    run_quickly = grammars._quick.sandbox.run
    monkeypatch.setattr(
        grammars._quick.sandbox, "run", lambda job: tried.append(job["kind"]) or run_quickly(job)
    )
    monkeypatch.setattr(grammars._slow.sandbox, "run", lambda job: release.wait(60) and "slow")

    async def race():
        def find(**constraint):
            query = Query("", Sampling(**constraint))
            return asyncio.create_task(grammars.find(query, marked.tokenizer_info, None))

        await find(regex="the tokenizer's file is written")
        tried.clear()
        slow = [find(grammar=SLOW + "\n" * i) for i in range(6)]
        assert not (await find(regex="[ab]{4}")).slow
        assert tried.index("regex") <= 3  # it overtook those that were waiting
        while len(tried) < 7:
            await asyncio.sleep(0.01)
        assert await find(regex="[ab]{5}") and not any(task.done() for task in slow)
        release.set()
        assert all(grammar.slow for grammar in await asyncio.gather(*slow))

    try:
        run_async(race(), 60)
    finally:
        release.set()


def test_an_end_token_is_needed_but_may_lie_outside_the_tokenizer(marked, monkeypatch):
    tokenizer = marked.tokenizer_info.tokenizer
    monkeypatch.setattr(marked, "tokenizer_info", TokenizerInfo(tokenizer, 320, frozenset([319])))
    assert marked.find(regex="a").vocab == 320
    monkeypatch.setattr(marked, "tokenizer_info", TokenizerInfo(tokenizer, 320))
    with pytest.raises(RequestError, match="needs an end token"):
        marked.find(regex="a")


def test_a_compiler_that_died_is_replaced(marked):
    marked.find(regex="before")
    for process in marked.grammars._quick.sandbox._idle:
        process.kill()
        process.wait(30)
    assert marked.takes(marked.find(regex="after"), "after")


def test_outcomes_are_cached_and_the_cache_is_bounded(plain, monkeypatch):
    jobs = []
    monkeypatch.setattr(module, "MAX_CACHED", 2)
    with closing(Grammars(Quotas())) as grammars:
        monkeypatch.setattr(plain, "grammars", grammars)
        sandbox = grammars._quick.sandbox
        monkeypatch.setattr(sandbox, "run", lambda job: jobs.append(job["value"]) or "")
        for regex in "abacab":
            plain.find(regex=regex)
    assert jobs == [*"abcb"]


def test_a_tokenizer_has_one_private_file_for_as_long_as_it_lives(grammars, plain):
    own = Bench(grammars, marked=True)
    path = Path(own.find(regex="a").tokenizer)
    assert own.find(regex="b").tokenizer == str(path) != plain.find(regex="a").tokenizer
    assert "[ARGS]" in path.read_text() and path.parent.stat().st_mode & 0o077 == 0
    path.unlink()
    again = Path(own.find(regex="a").tokenizer)
    assert again != path and again.exists()
    del own
    gc.collect()
    assert not path.parent.exists() and not again.parent.exists()
