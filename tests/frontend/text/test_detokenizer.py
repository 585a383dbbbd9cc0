"""Detokenizing and stop strings, with no engine."""

from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders

from manylora import Sampling
from manylora.frontend.choice import Choice
from manylora.frontend.query import Query
from manylora.frontend.text.detokenizer import Detokenizer, StopStrings, TokenBytes
from manylora.spec.messages import Output
from tests.support.text import ID, SMOL, byte_ids, make_backend


@pytest.fixture(scope="module")
def smol():
    backend = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    return backend, TokenBytes(backend)


def decode(pieces, ids, skip=True):
    detokenizer = Detokenizer(pieces, skip)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


def run(ids, finish="length", **sampling):
    """Feed tokens as an engine would, until the choice ends. Returns it and its deltas' texts."""
    tokenizer = SimpleNamespace(token_bytes=TokenBytes(make_backend()))
    choice = Choice(0, Query([1], Sampling(**sampling)), [1], tokenizer)
    texts = []
    for count, token in enumerate(ids, 1):
        choice.add(Output(0, token, finish if count == len(ids) else None))
        texts.append(choice.take().text)
        if choice.finish_reason:
            break
    assert "".join(texts) == choice.result().text
    return choice.result(), texts


def test_every_token_of_a_real_vocabulary_is_spelt_as_tokenizers_does(smol):
    backend, pieces = smol
    ids = range(backend.get_vocab_size())
    expected = backend.decode_batch([[i] for i in ids], skip_special_tokens=False)
    assert [pieces[i].decode(errors="replace") for i in ids] == expected


# The low ids are the special tokens and single bytes, which make broken UTF-8.
@settings(deadline=None)
@given(ids=st.lists(st.integers(0, 260) | st.integers(0, 49200)), skip=st.booleans())
def test_any_tokens_decode_as_tokenizers_does(smol, ids, skip):
    backend, pieces = smol
    assert "".join(decode(pieces, ids, skip)) == backend.decode(ids, skip_special_tokens=skip)


@settings(deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁<"), min_size=1))
def test_byte_fallback_gives_back_any_text_with_its_leading_space(text):
    backend = make_backend()
    assert "".join(decode(TokenBytes(backend), backend.encode(text).ids)) == " " + text


def test_a_first_token_keeps_its_space_under_a_metaspace_decoder():
    backend = make_backend()
    backend.decoder = decoders.Metaspace()
    assert decode(TokenBytes(backend), [ID["▁the"], ID["n"]]) == [" the", "n", ""]


def test_half_a_character_is_held_back():
    assert run(byte_ids("😀!".encode()))[1] == ["", "", "", "😀", "!"]


def test_broken_bytes_and_a_cut_off_character_become_replacements():
    assert run(byte_ids(b"a\xffb\xf0\x9f"))[1] == ["a", "\ufffd", "b", "", "\ufffd"]


def test_a_real_replacement_character_is_not_held_back():
    assert run(byte_ids("\ufffda".encode()))[1] == ["", "", "\ufffd", "a"]


WORDS = [ID["▁a"], ID["▁the"], ID["▁in"], ID["on"], ID["."]]  # " a the inon."


def test_a_stop_string_over_three_tokens_from_mid_token_never_shows():
    result, texts = run(WORDS, stop="he ino")
    assert texts == [" a", " t", "", ""]
    assert (result.finish_reason, result.stop_reason) == ("stop", "he ino")
    assert result.token_ids == WORDS[:4]


def test_a_stop_string_can_be_kept():
    assert run(WORDS, stop="he ino", include_stop_str_in_output=True)[0].text == " a the ino"


def test_a_false_start_is_released():
    result, texts = run(WORDS, stop=["the end", "on.."])
    assert texts == [" a", " ", "the in", "", "on."]
    assert result.finish_reason == "length"


def test_a_stop_string_in_the_last_token_is_a_stop():
    assert run(WORDS, stop=".")[0].finish_reason == "stop"


def test_stop_strings_wait_for_min_tokens():
    assert run(WORDS, stop=" ", min_tokens=2)[0].text == " a the"


def test_an_end_token_is_no_part_of_the_text_unless_asked_for():
    result, _ = run(WORDS, "stop", stop_token_ids=[ID["."]])
    assert (result.text, result.stop_reason, result.token_ids) == (" a the inon", ID["."], WORDS)
    assert run(WORDS, "stop", include_stop_str_in_output=True)[0].text == " a the inon."


def test_special_tokens_show_on_request():
    assert run([1, ID["a"]])[0].text == "a"
    assert run([1, ID["a"]], skip_special_tokens=False)[0].text == "<s>a"


@given(
    parts=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(parts, stops):
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    matcher, passed = StopStrings(stops, keep_match=False), ""
    for part in parts:
        passed += matcher.add(part)
        if matcher.match:
            break
    assert passed + matcher.flush() == expected
