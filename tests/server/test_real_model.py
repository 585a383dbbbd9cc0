"""`manylora serve` with a real model and real adapters, through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.launcher import COMPLETIONS_ARE_FINE, serving
from tests.support.text import SMOL

pytestmark = COMPLETIONS_ARE_FINE
ADAPTERS = Path(__file__).parents[2] / "examples/adapters"
EXPECTED = json.loads((ADAPTERS / "expected.json").read_text())["cases"]
CASES = [(SMOL if name == "base" else name, case) for name in EXPECTED for case in EXPECTED[name]]
TRAIN = [{"role": "user", "content": "The train is late."}]


@pytest.fixture(scope="module")
def client():
    loras = [f"--lora={name}={ADAPTERS / name}" for name in ("sql", "json", "shout", "sentiment")]
    with (
        serving(SMOL, *loras, "--dtype", "float32", "--pool-size", "512MiB") as server,
        server.openai_client() as client,
    ):
        yield client


def all_at_once(ask):
    with ThreadPoolExecutor(len(CASES)) as threads:
        list(threads.map(ask, *zip(*CASES, strict=True)))


def test_all_chats_at_once_give_the_answers_of_peft(client):
    def ask(model, case):
        reply = client.chat.completions.create(
            model=model,
            messages=case["messages"],
            temperature=0,
            max_completion_tokens=32,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
        [choice] = reply.choices
        assert reply.prompt_token_ids == case["prompt_token_ids"]
        assert choice.token_ids == case["token_ids"]
        assert [at.logprob for at in choice.logprobs.content] == pytest.approx(
            case["logprobs"], abs=1e-3
        )
        assert choice.message.content == case["text"]
        assert (reply.model, choice.finish_reason) == (model, case["finish_reason"])
        assert reply.usage.total_tokens == len(case["prompt_token_ids"] + case["token_ids"])

    all_at_once(ask)


def test_the_sample_classifier_gives_the_logits_of_peft(client):
    expected = json.loads((ADAPTERS / "sentiment/expected.json").read_text())["logits"]
    body = {"model": "sentiment", "input": list(expected), "use_activation": False}
    url = str(client.base_url.join("../classify"))
    data = client.post(url, body=body, cast_to=object)["data"]
    assert [item["label"] for item in data] == ["negative", "neutral", "positive"]
    for item, logits in zip(data, expected.values(), strict=True):
        assert item["probs"] == pytest.approx(logits, abs=1e-4)


def test_all_streamed_completions_at_once_give_them_too(client):
    def ask(model, case):
        stream = client.completions.create(
            model=model,
            prompt=case["prompt_token_ids"],
            temperature=0,
            max_tokens=32,
            logprobs=0,
            stream=True,
        )
        choices = [chunk.choices[0] for chunk in stream]
        assert "".join(choice.text for choice in choices) == case["text"]
        logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
        assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)

    all_at_once(ask)


@pytest.mark.parametrize(
    ("stop", "text", "matched"),
    [("AIN IS L", "THE TR", "AIN IS L"), ("LATE.!", "THE TRAIN IS LATE.", None)],
)
def test_a_stop_string_never_shows_and_a_false_start_does(client, stop, text, matched):
    stream = client.chat.completions.create(
        model="shout", messages=TRAIN, temperature=0, stop=stop, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == text
    assert choices[-1].finish_reason == "stop"
    assert choices[-1].stop_reason == choices[-1].matched_stop == matched


def test_an_emoji_split_over_tokens_streams_whole_or_ends_as_a_replacement(client):
    request = {"model": SMOL, "prompt": "🦩" * 8, "temperature": 0, "logprobs": 0}
    whole = client.completions.create(**request, max_tokens=7).choices[0]
    assert whole.text.startswith("🦩") and whole.text.endswith("\ufffd")
    assert all(token.startswith("bytes:") for token in whole.logprobs.tokens)
    stream = client.completions.create(**request, max_tokens=7, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == whole.text


def test_echo_offsets_point_at_their_tokens(client):
    reply = client.completions.create(
        model="sql", prompt="Où  est le train?", echo=True, logprobs=1, max_tokens=4, temperature=0
    )
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    assert text.startswith("Où  est le train?")
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or text[offset:].startswith(token)


def test_models_and_an_unknown_one(client):
    assert [(card.id, card.parent) for card in client.models.list()] == [
        (SMOL, None),
        *((name, SMOL) for name in ("sql", "json", "shout", "sentiment")),
    ]
    assert client.models.retrieve(SMOL).max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match=f"'sqll' does not exist.*{SMOL}"):
        client.chat.completions.create(model="sqll", messages=TRAIN, stream=True)


def test_a_schema_and_a_choice_on_a_real_vocabulary(client):
    def ask(question, **constraint):
        messages = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(
            model=SMOL, messages=messages, temperature=0, max_tokens=60, extra_body=constraint
        )
        return reply.choices[0].message.content

    city = {"properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    schema = city | {"type": "object", "additionalProperties": False}
    answer = ask("What is the capital of France? Answer in JSON.", guided_json=schema)
    assert json.loads(answer) == {"capital": "Paris"}
    assert ask("Smile!", guided_choice=["🦩 é"]) == "🦩 é"
