"""Which tokens are guessed, and how much is remembered."""

from contextlib import closing
from itertools import islice

from manylora.scheduler.sequence import Sequence
from manylora.scheduler.speculation import history as history_module
from manylora.scheduler.speculation.guesser import Guesser
from manylora.scheduler.speculation.history import Histories, History, as_text
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling
from tests.scheduler.world import World


def request(prompt="", **fields):
    return Request(id=0, prompt=[*map(ord, prompt)], sampling=Sampling(), **fields)


def guess(history, prompt, answer, count):
    """Each character is a token."""
    sequence = Sequence(request(prompt), 1000, 0)
    sequence.tokens += map(ord, answer)
    return as_text(token for token, _ in islice(Guesser(sequence, history).guess(sequence), count))


def test_a_sequence_goes_on_as_it_did_after_the_longest_match():
    assert guess(History(), "abcd xbce ", "abc", 3) == "d x"
    assert guess(History(), "abcd", "z", 3) == ""


def test_a_format_is_filled_from_the_new_prompt():
    history = History()
    for city in "12":
        history.add(f"in@{city}?", f"CTY={city};")
    history.add("in@3?", "CTY=3;")
    assert guess(history, "at@7?", "C", 4) == "TY=7"


def test_what_an_answer_copied_is_guessed_only_for_a_prompt_that_has_it():
    history = History()
    history.add("in@1?", "CTY=1;")
    assert guess(history, "at@7?", "C", 4) == "TY=7"
    assert guess(history, "1@7?", "C", 4) == "TY=1"


def test_guesses_that_keep_missing_lose_their_chance():
    sequence = Sequence(request("a0"), 1000, 0)
    guesser = Guesser(sequence, History())
    chances = []
    for token in range(200, 240):  # "a" is followed by something new each time
        sequence.tokens.append(ord("a"))
        chances.append(next(guesser.guess(sequence))[1])
        sequence.tokens.append(token)
    assert chances[0] > 0.2 and chances[-1] < 0.02


def test_histories_stay_within_their_memory(monkeypatch):
    monkeypatch.setattr(history_module, "_HISTORY_TOKENS", 50)
    monkeypatch.setattr(history_module, "_ALL_TOKENS", 120)
    histories = Histories()
    users = [request(salt=str(number)) for number in range(4)]
    for user in users:
        for _ in range(3):
            histories.add_answer(user, histories.of(user), "prompt", "x" * 30)
    assert histories.tokens == 100
    assert [len(histories.of(user).answers) for user in users] == [0, 0, 50, 50]


def test_an_answer_that_is_computed_again_gets_no_drafts_before_its_end():
    """LongRoPE's switch makes it start over, and a state's snapshots cut it into small chunks."""
    for tokens in range(4, 24):
        sizes = {"tokens": tokens, "long_after": 40, "cache": "hybrid", "ahead": False}
        with closing(World(pages=30, host_pages=9, drafts=True, **sizes)) as world:
            for _ in range(2):
                world.add(None, 20, max_tokens=30, constrained=True)
                world.settle()
            assert world.seen["length"] == 2 and sum(world.engine.stats().accepted_drafts) > 0
