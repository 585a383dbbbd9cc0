"""`manylora serve` on a GPU, with a real model and real adapters."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.launcher import fetch, serving
from tests.support.text import SMOL

ADAPTERS = Path(__file__).parents[2] / "examples/adapters"
EXPECTED = json.loads((ADAPTERS / "expected.json").read_text())["cases"]
CASES = [(SMOL if name == "base" else name, case) for name in EXPECTED for case in EXPECTED[name]]


def answers_in_one_batch(dtype):
    loras = [f"--lora={name}={ADAPTERS / name}" for name in ("sql", "json", "shout")]
    small = "--pool-size=512MiB", "--max-num-batched-tokens=256", "--max-num-seqs=32"
    with serving(SMOL, *loras, *small, f"--dtype={dtype}", device="cuda") as server:

        def ask(model, case):
            body = {"model": model, "messages": case["messages"], "temperature": 0}
            body |= {"max_tokens": 32, "logprobs": True, "return_token_ids": True}
            status, reply = fetch(f"{server.url}/v1/chat/completions", body)
            assert status == 200, reply
            return case, reply["choices"][0]

        with ThreadPoolExecutor(len(CASES)) as threads:
            return list(threads.map(ask, *zip(*CASES, strict=True), timeout=120))


@pytest.mark.gpu
def test_float32_gives_the_answers_of_peft():
    for case, choice in answers_in_one_batch("float32"):
        assert choice["token_ids"] == case["token_ids"]
        assert choice["message"]["content"] == case["text"]
        logprobs = [at["logprob"] for at in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.gpu
def test_bfloat16_gives_them_too_where_no_two_tokens_are_close():
    answers = answers_in_one_batch("bfloat16")
    same = [choice["token_ids"] == case["token_ids"] for case, choice in answers]
    print(f"{sum(same)} of {len(same)} answers are the same in bfloat16")
    clear = [at for at, (case, _) in enumerate(answers) if case["min_top2_margin"] > 0.5]
    assert len(clear) >= len(answers) / 2
    assert all(same[at] for at in clear)
