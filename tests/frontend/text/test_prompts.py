"""Tokenizing, chat templates and a model's defaults, with no engine."""

import asyncio
import base64
import copy
import json
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from manylora import ModelError, RequestError, Sampling
from manylora.frontend.base_model import Base
from manylora.frontend.query import Chat, Query
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import Prompts
from manylora.frontend.text.tokenizer import load_tokenizer
from manylora.spec.options import Quotas, TextOptions
from manylora.spec.settings import Settings
from tests.support.deadlines import run_async
from tests.support.text import ID, byte_level_backend, make_backend, save_tokenizer

HELLO = [{"role": "user", "content": "hello there"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder)


def encode(tokenizer, prompt, context=64, special=None, **sampling):
    query = Query(prompt, Sampling(**sampling), add_special_tokens=special)
    return run_async(Prompts(context).encode(query, TokenizerInfo(tokenizer, 300)))[0]


def test_ids_equal_those_of_transformers_with_one_bos(folder, tokenizer):
    theirs = AutoTokenizer.from_pretrained(folder)
    chat = theirs.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert encode(tokenizer, Chat(HELLO)) == chat
    assert encode(tokenizer, "in the é") == theirs.encode("in the é")
    assert chat.count(1) == encode(tokenizer, "in the é").count(1) == 1
    assert 1 not in encode(tokenizer, "in the é", special=False)


def test_templates_get_parts_as_text_and_their_variables(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "so"}]
    chat = Chat(messages, False, continue_final_message=True, variables={"preamble": "!"})
    assert tokenizer.render(chat) == "<s>!user: a\nb</s>assistant: so"


def test_truncation_saved_with_a_tokenizer_is_not_applied(tmp_path):
    save_tokenizer(tmp_path)
    backend = make_backend()
    backend.enable_truncation(4)
    backend.enable_padding(length=40)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert encode(load_tokenizer(tmp_path), "a " * 9 + "a") == [1] + [ID["▁a"]] * 10


def test_a_prompt_may_fill_the_context_only_to_be_scored(tokenizer):
    assert encode(tokenizer, [5] * 63) == [5] * 63
    assert encode(tokenizer, [5] * 64, max_tokens=0) == [5] * 64
    for length, max_tokens in ((64, 1), (65, 0)):
        with pytest.raises(RequestError, match=f"has {length} tokens.* 64 tokens"):
            encode(tokenizer, [5] * length, max_tokens=max_tokens)


def test_a_huge_text_is_refused_from_its_start(tokenizer):
    with pytest.raises(RequestError, match="more than 128 tokens"):
        encode(tokenizer, "word " * 2_000_000)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("a\ud800", "lone surrogate"),
        ([1, 2.0], "2.0"),
        ([True], "True"),
        (Chat([]), "at least one message"),
        (Chat([{"content": "x"}]), r"messages\[0\]"),
        (Chat([{"role": "user"}]), r"messages\[0\].content"),
        (Chat([{"role": "user", "content": "\udfff"}]), "lone surrogate"),
        (Chat([{"role": "User", "content": "x"}]), "write 'user'"),
        (Chat(HELLO, tools=[{}] * 2049), "2049 tools"),
        (Chat(HELLO * 10_001), "over the limit"),
        (Chat(HELLO, variables={"chat_template": "x"}), "may not set chat_template"),
        (Chat(HELLO, variables={"messages": []}), "messages"),
    ],
)
def test_refusals_name_the_cause(tokenizer, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        encode(tokenizer, prompt)


def prepare(tokenizer, query, quotas=Quotas(), **options):
    with closing(Prompts(64, quotas, TextOptions(**options))) as prompts:
        return run_async(prompts.encode(query, TokenizerInfo(tokenizer, 300)))[0]


def with_templates(tokenizer, **named):
    other = copy.copy(tokenizer)
    other.templates = named
    return other


def test_prompts_are_cut_or_refused_as_query_and_options_say(tokenizer):
    ids, four, short = list(range(100)), Sampling(max_tokens=4), Quotas(max_prompt_len=10)
    assert prepare(tokenizer, Query(ids, four, truncate=3)) == ids[-3:]
    assert prepare(tokenizer, Query(ids, four, truncate=-1, truncate_side="right")) == ids[:60]
    assert len(prepare(tokenizer, Query("word " * 9999, four, truncate=5))) == 5
    assert prepare(tokenizer, Query(ids, four), truncate_prompts=True) == ids[:60]
    assert prepare(tokenizer, Query(ids, four), short, truncate_prompts=True) == ids[:10]
    tight = Query(ids[:61], four, must_fit=True)
    assert prepare(tokenizer, tight, truncate_prompts=True) == ids[:61]
    with pytest.raises(RequestError, match="61 tokens and 4 more"):
        prepare(tokenizer, tight)
    with pytest.raises(RequestError, match=r"11 tokens; .* limit is 10"):
        prepare(tokenizer, Query(ids[:11], four), short)


def test_a_request_overrides_the_default_variables(tokenizer):
    tokenizer = with_templates(tokenizer, default="{{ a }}{{ b }}")
    query = Query(Chat(HELLO, variables={"b": "n"}), Sampling())
    assert prepare(tokenizer, query, chat_template_kwargs={"a": "i", "b": "x"}) == [ID["▁in"]]


def test_tools_pick_their_template_and_earlier_calls_reach_it_as_objects(tokenizer):
    shown = "{{ tools | tojson }}{{ messages | tojson }}"
    tokenizer = with_templates(
        tokenizer, default="plain", tool_use=f"[{shown}]".replace("}{", "},{")
    )
    calls = [
        {"id": f"call_{i}", "function": {"name": "f", "arguments": text}}
        for i, text in enumerate(['{"a": 1}', "", '{"cut'])
    ]
    messages = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "1", "tool_call_id": "call_0"},
        {"role": "assistant", "content": "so", "tool_calls": []},
    ]
    assert tokenizer.render(Chat(messages)) == "plain"
    chat = Chat(messages, tools=[{"function": {"name": "f", "description": None}}])
    tools, [first, answer, last] = json.loads(tokenizer.render(chat))
    assert tools == [{"type": "function", "function": {"name": "f"}}]
    assert [call["function"]["arguments"] for call in first["tool_calls"]] == [
        {"a": 1},
        {},
        '{"cut',
    ]
    assert answer["tool_call_id"] == "call_0" and "tool_calls" not in last
    tokenizer.templates["tool_use"] += "{# [TOOL_CALLS] #}"
    _, [first, answer, _] = json.loads(tokenizer.render(chat))
    ids = [call["id"] for call in first["tool_calls"]]
    assert len(set(ids)) == 3 and all(len(i) == 9 and i.isalnum() for i in ids)
    assert answer["tool_call_id"] == ids[0]


def test_the_base_template_is_bounded_on_a_huge_chat(tokenizer):
    cubic = "{% for m in messages %}" * 3 + "{% endfor %}" * 3 + "in"
    tokenizer = with_templates(tokenizer, default=cubic)

    async def chats(prompts):
        async def encode(chat):
            return (await prompts.encode(Query(chat, Sampling()), TokenizerInfo(tokenizer, 300)))[0]

        huge = asyncio.create_task(encode(Chat(HELLO * 10_000)))
        await asyncio.sleep(0)
        assert await encode(Chat(HELLO)) == [ID["▁in"]]
        assert await encode(Chat([{"role": "user", "content": "x" * 10**6}])) == [ID["▁in"]]
        with pytest.raises(RequestError, match=r"more than 0\.5 seconds"):
            await huge

    with closing(Prompts(64, Quotas(max_template_seconds=0.5))) as prompts:
        run_async(chats(prompts), 120)


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        encode(load_tokenizer(save_tokenizer(tmp_path, template=None)), Chat(HELLO))


def test_a_broken_tokenizer_is_an_error_and_a_missing_one_is_none(tmp_path):
    assert load_tokenizer(tmp_path) is None
    (save_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="cannot read the tokenizer"):
        load_tokenizer(tmp_path)


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    backend = byte_level_backend()
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    loaded = load_tokenizer(tmp_path)
    ids = loaded.encode("Hello world", False, 99)
    assert ids == backend.encode("Hello world").ids
    assert loaded.decode_with_starts(ids)[0] == "Hello world"
    assert loaded.eos == backend.token_to_id("<|end|>")


def test_tokenizer_json_is_used_beside_a_tekken_json(tmp_path, tokenizer):
    """`make test-full` installs mistral-common, with which transformers prefers tekken.json."""
    data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    shutil.copy(min(data.glob("tekken*.json")), save_tokenizer(tmp_path) / "tekken.json")
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    assert encode(load_tokenizer(tmp_path), Chat(HELLO)) == encode(tokenizer, Chat(HELLO))


def test_a_lone_tekken_json_has_mistrals_start_and_end_tokens(tmp_path):
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": r"\s?\w+|\W", "default_num_special_tokens": len(special)},
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(special)],
        "vocab": [{"token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    letter = len(special) + ord("a")
    loaded = load_tokenizer(tmp_path)
    assert loaded.encode("a", True, 99) == [1, letter]
    assert loaded.encode("a", False, 99) == [letter]
    assert (loaded.eos, loaded.special_tokens["bos_token"]) == (2, "<s>")

    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "[INST]"}')
    loaded = load_tokenizer(tmp_path)
    assert (loaded.encode("a", True, 99), loaded.eos) == ([1, letter], 3)


def test_long_texts_hold_up_neither_the_loop_nor_a_short_text():
    release = threading.Event()

    class Stuck:
        def encode(self, text, *_):
            if len(text) > 1:
                assert release.wait(60)
            return [7]

    async def race():
        prompts, stuck = Prompts(64), TokenizerInfo(Stuck(), 300)
        huge = Query("a" * 10**6, Sampling())
        long = asyncio.gather(*(prompts.encode(huge, stuck) for _ in range(8)))
        await asyncio.sleep(0)
        assert await prompts.encode(Query("a", Sampling()), stuck) == ([7], [])
        assert not long.done()
        release.set()
        await long

    run_async(race(), 60)


@pytest.mark.parametrize(
    ("generation", "ends"),
    [(None, {9}), ({}, {9}), ({"eos_token_id": 4}, {4}), ({"eos_token_id": [4, 5]}, {4, 5})],
)
def test_end_tokens_come_from_the_generation_config_first(tmp_path, generation, ends):
    AutoConfig.for_model("llama", eos_token_id=9).save_pretrained(tmp_path)
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert Base(Settings(model=str(tmp_path))).end_tokens == ends


@pytest.mark.parametrize("wrong", [{"top_p": 7}, {"eos_token_id": "</s>"}])
def test_a_wrong_generation_config_is_refused(tmp_path, wrong):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(wrong))
    with pytest.raises(ModelError, match=f"generation_config.json: {next(iter(wrong))}"):
        Base(Settings(model=str(tmp_path)))
