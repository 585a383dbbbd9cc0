"""How one call's sequences reach their reader, with outputs made by hand."""

from types import SimpleNamespace

import pytest

from manylora import GenerationError, Sampling
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.frontend.text.detokenizer import TokenBytes
from manylora.spec.messages import Failure, Output
from tests.support.deadlines import run_async
from tests.support.text import ID, make_backend


def start(**sampling):
    query, cancelled = Query([1], Sampling(n=2, **sampling)), []
    tokenizer = SimpleNamespace(token_bytes=TokenBytes(make_backend()))
    choices = {10 + i: Choice(i, query, [1], tokenizer) for i in range(2)}
    return Generation(choices, cancelled.append), cancelled


def test_a_slow_reader_gets_longer_deltas():
    async def read():
        generation, _ = start()
        for output in (Output(10, ID["a"]), Output(11, ID["x"]), Output(10, ID["b"], "length")):
            generation.receive(output)
        early = [await anext(generation), await anext(generation)]
        generation.receive(Output(11, ID["y"], "length"))
        return early + [delta async for delta in generation]

    deltas = [(delta.index, delta.text, delta.finish_reason) for delta in run_async(read())]
    assert deltas == [(0, "ab", "length"), (1, "x", None), (1, "y", "length")]


def test_a_stop_string_cancels_its_sequence_although_nobody_reads():
    generation, cancelled = start(stop="b")
    generation.receive(Output(11, ID["a"]))
    assert cancelled == []
    generation.receive(Output(11, ID["b"]))
    assert (cancelled, generation.finished) == ([11], 1)


def test_a_failure_ends_the_other_sequences_and_comes_after_the_text_so_far():
    async def read():
        generation, cancelled = start()
        generation.receive(Output(10, ID["a"]))
        generation.receive(Output(11, failure=Failure("generation", "NaN")))
        assert cancelled == [10]
        assert (await anext(generation)).text == "a"
        with pytest.raises(GenerationError, match="sequence 1: NaN"):
            await anext(generation)

    run_async(read())
