"""A published model with experts, and an adapter on all of it, through the `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from manylora.checkpoint.source import locate
from tests.support.launcher import serving
from tests.support.tiny import Oracle, save_adapter

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_answers_as_peft_does(tmp_path):
    base, parameters = locate(GRANITE, weights=True), ["gate_up_proj", "down_proj", "router.weight"]
    save_adapter(
        tmp_path,
        base,
        strength=0.2,
        target_modules=["q_proj", "o_proj"],
        target_parameters=parameters,
    )

    def ask(model):
        return client.chat.completions.create(
            model=model,
            messages=CHAT,
            temperature=0,
            max_completion_tokens=12,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )

    flags = f"--lora=tuned={tmp_path}", "--dtype", "float32", "--pool-size", "512MiB"
    with (
        serving(GRANITE, *flags) as server,
        server.openai_client() as client,
        ThreadPoolExecutor() as threads,
    ):
        replies = list(threads.map(ask, (GRANITE, "tuned")))
    assert "Paris" in replies[0].choices[0].message.content

    tokenizer, scores = AutoTokenizer.from_pretrained(base), []
    given = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for reply, adapter in zip(replies, (None, tmp_path), strict=True):
        [choice] = reply.choices
        assert reply.prompt_token_ids == given
        rows = Oracle(base, adapter).distributions(given + choice.token_ids[:-1])[len(given) - 1 :]
        assert choice.token_ids == rows.argmax(1).tolist()
        logprobs = torch.tensor([at.logprob for at in choice.logprobs.content])
        torch.testing.assert_close(logprobs, rows.amax(1), atol=1e-3, rtol=0)
        scores.append(logprobs)
    assert max(abs(x - y) for x, y in zip(*scores, strict=False)) > 0.02
