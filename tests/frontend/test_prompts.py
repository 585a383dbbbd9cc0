"""Tokenizing, chat templates and a model's defaults, with no engine."""

import asyncio
import json
import threading

import pytest
from transformers import AutoConfig, AutoTokenizer

from manylora import ModelError, RequestError, Sampling
from manylora.frontend.base import Base
from manylora.frontend.lexicon import Lexicon
from manylora.frontend.prompts import Prompts
from manylora.frontend.query import Chat, Query
from manylora.frontend.tokenizer import load_tokenizer
from manylora.spec.settings import Settings
from tests.support.text import ID, make_backend, save_tokenizer

HELLO = [{"role": "user", "content": "hello there"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder)


def encode(tokenizer, prompt, context=64, special=None, **sampling):
    query = Query(prompt, Sampling(**sampling), add_special_tokens=special)
    return asyncio.run(Prompts(context).encode(query, Lexicon(tokenizer, 300)))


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
        (Chat(HELLO * 10_001), "over the limit"),
        (Chat(HELLO, variables={"chat_template": "x"}), "may not set chat_template"),
        (Chat(HELLO, variables={"messages": []}), "messages"),
    ],
)
def test_refusals_name_the_cause(tokenizer, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        encode(tokenizer, prompt)


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        encode(load_tokenizer(save_tokenizer(tmp_path, template=None)), Chat(HELLO))


def test_a_broken_tokenizer_is_an_error_and_a_missing_one_is_none(tmp_path):
    assert load_tokenizer(tmp_path) is None
    (save_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="cannot read the tokenizer"):
        load_tokenizer(tmp_path)


def test_long_texts_hold_up_neither_the_loop_nor_a_short_text():
    release = threading.Event()

    class Stuck:
        def encode(self, text, *_):
            if len(text) > 1:
                release.wait()
            return [7]

    async def race():
        prompts, stuck = Prompts(64), Lexicon(Stuck(), 300)
        huge = Query("a" * 10**6, Sampling())
        long = asyncio.gather(*(prompts.encode(huge, stuck) for _ in range(8)))
        await asyncio.sleep(0)
        assert await prompts.encode(Query("a", Sampling()), stuck) == [7]
        assert not long.done()
        release.set()
        await long

    asyncio.run(race())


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
