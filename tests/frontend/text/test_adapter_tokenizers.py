"""An adapter's own tokenizer, template and end tokens, with no engine."""

import asyncio
import json
import sys

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from manylora import AdapterError, RequestError
from manylora.adapters.registry.registry import Entry
from manylora.frontend.query import Chat
from manylora.frontend.text import adapter_tokenizers
from manylora.frontend.text.adapter_tokenizers import AdapterTokenizers
from manylora.frontend.text.tokenizer import load_tokenizer
from tests.support.deadlines import run_async
from tests.support.text import TEMPLATE, TOKENS, save_tokenizer

HELLO = Chat([{"role": "user", "content": "hello"}])
JINJA, CONFIG = "chat_template.jinja", "tokenizer_config.json"
NEW = len(TOKENS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def tokenizers(base):
    made = AdapterTokenizers(base, load_tokenizer(base), 300, {9})
    yield made
    made.close()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def grown(base, folder, token="<go>"):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([AddedToken(token, normalized=False)])
    tokenizer.save_pretrained(folder)
    return files_in(folder)


def entry(files, vocab=None):
    return Entry("x", "", "digest", 8, 0, vocab=vocab, text=files)


def find(tokenizers, files, vocab=None):
    return run_async(tokenizers.find(entry(files, vocab)))


def as_json(**fields):
    return json.dumps(fields).encode()


def test_files_that_change_nothing_give_the_base_tokenizer(tokenizers, base, tmp_path):
    AutoTokenizer.from_pretrained(base, pad_token="</s>").save_pretrained(tmp_path)
    assert files_in(tmp_path) != files_in(base)
    for files in (files_in(base), files_in(tmp_path), {JINJA: TEMPLATE.encode()}):
        assert find(tokenizers, files) == tokenizers.base


@pytest.mark.parametrize(
    "files",
    [
        {JINJA: b"{{ bos_token }}own"},
        {"chat_template.json": as_json(chat_template="{{ bos_token }}own")},
        {CONFIG: as_json(bos_token="<s>", chat_template="{{ bos_token }}own")},
        {CONFIG: as_json(chat_template=[{"name": "default", "template": "<s>own"}])},
        {CONFIG: as_json(chat_template="older"), JINJA: b"<s>own"},
    ],
)
def test_an_own_template_wins_wherever_it_is(tokenizers, files):
    own = find(tokenizers, files).tokenizer
    assert own.render(HELLO) == "<s>own"
    assert own.encode("in the", True, 99) == tokenizers.base.tokenizer.encode("in the", True, 99)


@pytest.mark.parametrize(
    "files",
    [
        {JINJA: b"own", "additional_chat_templates/tool_use.jinja": b"tools"},
        {CONFIG: as_json(chat_template={"default": "own", "tool_use": "tools"})},
    ],
)
def test_an_own_template_for_tools(tokenizers, files):
    own = find(tokenizers, files).tokenizer
    chat = Chat(HELLO.messages, tools=[{"function": {"name": "f"}}])
    assert (own.render(HELLO), own.render(chat)) == ("own", "tools")


def test_a_lone_vocabulary_gets_the_rest_from_the_base(tokenizers, base, tmp_path):
    own = find(tokenizers, {"tokenizer.json": grown(base, tmp_path)["tokenizer.json"]})
    assert own.tokenizer.encode("<go>", False, 99)[-1] == NEW
    assert NEW not in tokenizers.base.tokenizer.encode("<go>", False, 99)
    assert own.end_tokens == {2, 9}
    ending = [*HELLO.messages, {"role": "assistant", "content": "é so"}]
    for chat in (HELLO, Chat(ending, False, True, {"preamble": "!"})):
        assert own.tokenizer.render(chat) == tokenizers.base.tokenizer.render(chat)


def test_end_tokens_come_from_its_files_and_lie_in_its_vocabulary(tokenizers):
    files = {"generation_config.json": as_json(eos_token_id=[5, 301])}
    assert find(tokenizers, files).end_tokens == {2, 5}
    assert find(tokenizers, files, vocab=302).end_tokens == {2, 5, 301}
    older = {"special_tokens_map.json": as_json(eos_token="<unk>")}
    assert find(tokenizers, older).end_tokens == {0, 9}


def test_equal_files_are_loaded_once_and_the_cache_is_bounded(base, tmp_path, monkeypatch):
    loads = []
    monkeypatch.setattr(adapter_tokenizers, "MAX_TOKENIZERS", 2)
    monkeypatch.setattr(
        adapter_tokenizers, "load_tokenizer", lambda f: loads.append(f) or load_tokenizer(f)
    )
    tokenizers = AdapterTokenizers(base, load_tokenizer(base), 300, ())
    a, b, c = (entry(grown(base, tmp_path, f"<{name}>")) for name in "abc")

    async def use(*entries):
        found = await asyncio.gather(*map(tokenizers.find, entries))
        return found[0].tokenizer.token_bytes[NEW], len(loads)

    assert run_async(use(a, entry(dict(a.text)), a)) == (b"<a>", 1)
    assert [run_async(use(each)) for each in (b, a, c, a, b)] == [
        (b"<b>", 2), (b"<a>", 2), (b"<c>", 3), (b"<a>", 3), (b"<b>", 4),
    ]  # fmt: skip
    tokenizers.close()


def test_settings_name_neither_code_nor_files_elsewhere(tokenizers, base, tmp_path):
    grown(base, tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((base / CONFIG).read_text()) | {
        "tokenizer_file": str(tmp_path / "tokenizer.json"),
        "auto_map": {"AutoTokenizer": [f"{tmp_path}--own.Own", f"{tmp_path}--own.Own"]},
    }
    own = find(tokenizers, {CONFIG: as_json(**config)})
    assert NEW not in own.tokenizer.encode("<go>", False, 99)
    assert not (tmp_path / "ran").exists()


LOOP = b"{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": b"{"}, "cannot read its tokenizer"),
        ({CONFIG: b"[]"}, "must hold a JSON object"),
        ({"generation_config.json": as_json(eos_token_id="</s>")}, "must hold token ids"),
        ({CONFIG: as_json(chat_template=7)}, "is no text"),
        ({JINJA: b"\xff"}, "not UTF-8"),
        ({JINJA: b"{% if %}"}, "template is broken"),
        ({JINJA: b"{{ 'x' * 2000000 }}"}, "wrote more than"),
        pytest.param(
            {JINJA: b"{{ (messages[0].role * 10**9)[:1] }}"},
            "more than 512 MiB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"),
        ),
    ],
)
def test_broken_files_are_refused_at_load(tokenizers, files, cause):
    with pytest.raises(AdapterError, match=cause):
        tokenizers.check(files)


def test_a_template_that_hangs_or_raises_fails_only_that_request(tokenizers):
    picky = b"{% if not mode %}{{ raise_exception('no mode') }}{% elif mode == 'hang' %}"
    files = {JINJA: picky + LOOP + b"{% endif %}fine"}
    tokenizers.check(files)
    own = find(tokenizers, files).tokenizer
    for mode, cause in ((None, "no mode"), ("hang", "more than 2 seconds"), (object(), "JSON")):
        with pytest.raises(RequestError, match=cause):
            own.render(Chat(HELLO.messages, variables={"mode": mode}))
    assert own.render(Chat(HELLO.messages, variables={"mode": "calm"})) == "fine"


@pytest.mark.parametrize("place", ["init_inputs", "special_tokens_map.json", "tokenizer.json"])
def test_no_file_makes_another_one_the_vocabulary(tokenizers, base, tmp_path, place):
    note = tmp_path / "note.txt"
    note.write_text("[UNK]\nprivate\n")
    config = {"tokenizer_class": "BertTokenizer"}
    files = {"vocab.json": b"{}"}
    if place == "init_inputs":
        config[place] = [str(note)]
    elif place == "special_tokens_map.json":
        files[place] = as_json(vocab=str(note))
    else:
        model = {"type": "WordPiece", "vocab": str(note), "unk_token": "[UNK]"}
        model |= {"max_input_chars_per_word": 9, "continuing_subword_prefix": "##"}
        files[place] = as_json(**json.loads((base / place).read_text()) | {"model": model})
    try:
        seen = find(tokenizers, files | {CONFIG: as_json(**config)}).tokenizer.to_json()
    except AdapterError as error:
        seen = str(error)
    assert "private" not in seen


def test_a_tokenizer_that_panics_while_it_loads_is_refused(tokenizers, base):
    fields = json.loads((base / "tokenizer.json").read_text())
    fields["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": "AA=="}
    with pytest.raises(AdapterError, match="cannot read its tokenizer"):
        tokenizers.check({"tokenizer.json": as_json(**fields)})
