"""What quantizing costs SmolLM2-135M-Instruct, on a CPU in float32.

    python -m benchmarks.perplexity

The text is this project's licence. Each example adapter gets its 20 held-out prompts: shown are
the perplexity of the right answers, and how many it gives exactly.
"""

import asyncio
import math
import statistics
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from examples.adapters import train
from manylora.checkpoint.source import locate
from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from tests.support.quantized import quantize_model

ROOT = Path(__file__).parents[1]
ADAPTERS = {name: ROOT / "examples/adapters" / name for name in ("sql", "json", "shout")}
SCORE = Sampling(max_tokens=0, prompt_logprobs=0)
ANSWER = Sampling(max_tokens=32, temperature=0)


def perplexity(logprobs):
    return math.exp(-statistics.fmean(each.logprob for each in logprobs))


async def score_adapter(frontend, tokenizer, adapter):
    """The perplexity of the adapter's held-out answers, and how many of them it gives exactly."""
    prompts = []
    wanted = []
    for prompt, answer in train.held_out(adapter).items():
        prompts.append(train.prompt_ids(tokenizer, prompt))
        wanted.append(tokenizer.encode(answer + tokenizer.eos_token))
    dialogues = [prompt + answer for prompt, answer in zip(prompts, wanted, strict=True)]
    scores = await frontend.generate([Query(ids, SCORE, adapter) for ids in dialogues])
    results = await frontend.generate([Query(ids, ANSWER, adapter) for ids in prompts])
    answer_logprobs = []
    right = 0
    for answer, score, result in zip(wanted, scores, results, strict=True):
        answer_logprobs += score.prompt_logprobs[-len(answer) :]
        if result.token_ids == answer:
            right += 1
    return perplexity(answer_logprobs), right


async def measure(name, model, **flags):
    """Print one row of the table."""
    settings = Settings(model=str(model), device="cpu", dtype="float32", pool_size=2**30, **flags)
    async with Frontend(settings, ADAPTERS) as frontend:
        text = " ".join((ROOT / "LICENSE").read_text().split())
        [scored] = await frontend.generate([Query(text, SCORE)])
        cells = [f"{perplexity(scored.prompt_logprobs):7.2f}"]
        tokenizer = AutoTokenizer.from_pretrained(model)
        for adapter in ADAPTERS:
            of_answers, right = await score_adapter(frontend, tokenizer, adapter)
            cells.append(f"{adapter} {of_answers:.3f}, {right} right")
    print(f"{name:24}", *cells, sep="   ", flush=True)


async def main():
    base = locate(train.BASE, weights=True)
    fp8 = {"quantization": "fp8", "emulate_rounding": True}
    await measure("16 bits", base)
    await measure("FP8", base, **fp8)
    await measure("FP8, and KV in FP8", base, **fp8, kv_cache_dtype="fp8")
    for name, recipe in (("4 bits, groups of 64", "awq"), ("NF4", "nf4-double")):
        with tempfile.TemporaryDirectory() as folder:
            await measure(name, quantize_model(base, folder, recipe, group=64)[0])


if __name__ == "__main__":
    asyncio.run(main())
