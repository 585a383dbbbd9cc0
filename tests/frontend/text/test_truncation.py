"""A truncated text has the tokens of the whole text, cut, although little of it is tokenized."""

import random
from contextlib import closing

import pytest
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from manylora import RequestError, Sampling
from manylora.frontend.query import Chat, Query
from manylora.frontend.text import prompts as prompts_module
from manylora.frontend.text import truncation
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import Prompts
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.options import TextOptions
from tests.support.deadlines import run_async
from tests.support.text import SMOL, TEMPLATE, byte_level_backend, make_backend


def wrap(backend):
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE))


def pick(words, size, seed=0):
    return "".join(random.Random(seed).choices(words, k=size))[:size]


def repeat(unit, size):
    return unit * (size // len(unit))


def hard_texts(size):
    """Texts in which a token can depend on characters far away."""
    yield pick(["the ", "in", " word", "aaa", "12", "1", "é", "語", "\n", "  ", "<|end|>"], size)
    yield pick("12", size)
    for unit in ("a", "ab", "1", " "):
        yield "x" + repeat(unit, size) + unit[0]
    yield "<|end|>" + "\n" * size + "word"
    yield "word" + "\n" * size + "<|end|>"
    yield pick(["in ", "word "], size) + "<|end|>" + "\n" * 4300


def assert_exact(tokenizer, text, counts):
    whole = tokenizer.encode(text, True, len(text))
    for count in counts:
        first = tokenizer.encode_end(text, True, len(text), "first", count)
        last = tokenizer.encode_end(text, True, len(text), "last", count)
        assert (first, last) == (whole[:count], whole[-count:]), (text[:20], len(text), count)


@pytest.fixture
def short_texts_too(monkeypatch):
    monkeypatch.setattr(truncation, "_MIN_SAVING", 0)


@pytest.mark.parametrize("make", [make_backend, byte_level_backend])
def test_both_ends_are_those_of_the_whole_text(make, short_texts_too):
    backend = make()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = wrap(backend)
    for text in hard_texts(40_001):
        assert_exact(tokenizer, text, [100])


@pytest.mark.slow
def test_both_ends_with_a_real_tokenizer(short_texts_too):
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(SMOL))
    for size in (60_000, 60_003):
        runs = [repeat(unit, size) for unit in ("x", "-", "=-", "ha", "\n ", "語", "😀", "word ")]
        for text in (*hard_texts(size), *runs):
            assert_exact(tokenizer, text, [1, 1000])


@pytest.fixture
def counted(monkeypatch):
    """A tokenizer, and the length of every text that it has tokenized."""
    tokenizer = wrap(byte_level_backend())
    lengths = []
    encode_batch = tokenizer._encode_batch

    def counting(texts, *args):
        lengths.extend(map(len, texts))
        return encode_batch(texts, *args)

    monkeypatch.setattr(tokenizer, "_encode_batch", counting)
    return tokenizer, lengths


def encode(tokenizer, query, **options):
    with closing(Prompts(128, options=TextOptions(**options))) as prompts:
        return run_async(prompts.encode(query, TokenizerInfo(tokenizer, 300)))[0]


@pytest.mark.parametrize("unit", ["word ", "a", "1", " "])
def test_15_mb_are_truncated_from_a_small_part(counted, unit):
    tokenizer, lengths = counted
    # Both lengths are multiples of 60, so the tokens at the ends are in the same step.
    whole = tokenizer.encode("<" + repeat(unit, 6000) + ">", True, 6000)
    text = "<" + repeat(unit, 15_000_000) + ">"
    four = Sampling(max_tokens=4)
    for fields, options, expected in [
        ({"truncate": 100}, {}, whole[-100:]),
        ({"truncate": 100, "truncate_side": "right"}, {}, whole[:100]),
        ({}, {"truncate_prompts": True}, whole[:124]),
    ]:
        lengths.clear()
        assert encode(tokenizer, Query(text, four, **fields), **options) == expected
        assert sum(lengths) < 300_000


@pytest.mark.slow
def test_a_huge_chat_and_an_echo_are_truncated_from_a_small_part(counted):
    tokenizer, lengths = counted
    text = repeat("word ", 15_000_000)
    chat = Chat([{"role": "user", "content": text}])
    ids = encode(tokenizer, Query(chat, Sampling(), truncate=13))
    assert tokenizer.decode(ids, False) == " word assistant:"
    query = Query(text, Sampling(), truncate=3)
    with closing(Prompts(128)) as prompts:
        echo = run_async(prompts.echo(query, encode(tokenizer, query), tokenizer))
    assert echo == (" word ", [0, 4, 5])
    assert sum(lengths) < 300_000


def test_a_length_beyond_the_context_is_refused_or_cut_again(counted):
    tokenizer, lengths = counted
    text = pick(["word ", "in ", "12 "], 100_000)
    whole = tokenizer.encode(text, True, len(text))
    query = Query(text, Sampling(max_tokens=4), truncate=1000)
    assert encode(tokenizer, query, truncate_prompts=True) == whole[-1000:][:124]
    lengths.clear()
    with pytest.raises(RequestError, match="more than 256 tokens"):
        encode(tokenizer, query)
    assert sum(lengths) < 10_000


def test_a_text_with_no_stable_cut_is_refused_in_little_memory(counted, monkeypatch):
    """Digits are grouped from the number's start, so the last group depends on all of them."""
    monkeypatch.setattr(prompts_module, "MAX_TOKENS", 1000)
    tokenizer, lengths = counted
    with pytest.raises(RequestError, match="to truncate this prompt exactly, more than 2000"):
        encode(tokenizer, Query(pick("12", 200_000), Sampling(), truncate=100))
    assert max(lengths) < 20_000
