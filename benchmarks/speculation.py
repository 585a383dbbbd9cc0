"""What speculation gains on the example adapters, and what its steps cost on a model's shapes.

    python -m benchmarks.speculation examples
    python -m benchmarks.speculation cost llama-3.1-8b qwen3-30b-a3b qwen3.5-9b

`examples` answers ten sets of eight different prompts with each adapter, one after the other. Each
set starts with no earlier answers. `cost` times one stream whose drafts are all accepted, four in
a step, and streams that sample uniformly, so that none is. Runs with and without drafts take turns
on one engine.
"""

import argparse
import random
import select
import statistics
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from examples.adapters import train
from manylora.adapters.canonical import encode
from manylora.adapters.formats.peft import read_adapter
from manylora.bench.shapes import SHAPES, with_shape
from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import locate
from manylora.engine.loop import Engine
from manylora.engine.ranks.follower_process import tune_interpreter
from manylora.runner.model_impl import read_spec
from manylora.runner.startup import start_runner
from manylora.scheduler.speculation.drafter import Drafter
from manylora.spec import messages
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings

PROMPTS = 8
PROMPT_SETS = 10
REPEATS = 3
DRAFTS = 4


class Run(NamedTuple):
    answers: list[list[int]]
    steps: int
    seconds: float

    @property
    def tokens(self):
        return sum(map(len, self.answers))

    @classmethod
    def total(cls, runs):
        answers = [answer for run in runs for answer in run.answers]
        return cls(answers, sum(run.steps for run in runs), sum(run.seconds for run in runs))


class Bench:
    """An engine in this process. It has no prefix cache, so that every run does the same work."""

    def __init__(self, settings):
        settings = replace(settings, speculation="auto", prefix_caching=False, max_model_len=1024)
        folder = locate(settings.model, weights=settings.load_format != "dummy")
        self.model = read_spec(settings, folder)
        runner, self.info = start_runner(settings, self.model, folder)
        self.engine = Engine(runner, self.info, None, settings)
        tune_interpreter()
        self.costs = self.engine.scheduler.limits.drafts
        self._ids = count()
        self._folder = folder

    def load(self, folder):
        base_weight = Checkpoint.of(self.model, self._folder).module_weight
        adapter = read_adapter(str(folder), self.model, self.info.dtype, base_weight)
        self.engine.loader.offer(encode(adapter))
        while not any(isinstance(news, messages.Staged) for news in self.engine.take_news()):
            select.select([self.engine.doorbell], [], [], 0.1)
            self.engine.step()
        return ((adapter.digest, 1.0),)

    def start_over(self, costs):
        """Forget all answers. `costs` of None turns speculation off."""
        scheduler = self.engine.scheduler
        limits = replace(scheduler.limits, drafts=costs)
        scheduler.drafter = Drafter(limits, scheduler.kv_cache, limits.length)

    def run(self, batches, sampling, **fields):
        """Answer each batch of prompts when the last has ended."""
        answers = {}
        steps = self.engine.stats().steps
        began = time.perf_counter()
        for prompts in batches:
            for index, prompt in enumerate(prompts):
                request = messages.Request(
                    id=next(self._ids), prompt=prompt, sampling=sampling, sample=index, **fields
                )
                answers[request.id] = []
                self.engine.scheduler.add(request)
            while self.engine.step():
                for output in self.engine.scheduler.take_outputs():
                    assert output.failure is None, output.failure
                    answers[output.id].append(output.token)
        seconds = time.perf_counter() - began
        return Run(list(answers.values()), self.engine.stats().steps - steps, seconds)


def examples(settings):
    bench = Bench(settings)
    tokenizer = AutoTokenizer.from_pretrained(train.BASE)
    print(f"{bench.info.device_name}, {bench.info.dtype}; prompts' steps and times are included")
    print("adapter  temperature  tokens/step  by set     tokens/s  without  same tokens")
    for name in ("json", "sql"):
        adapters = bench.load(Path(train.__file__).parent / name)
        for temperature in (0, 0.7):
            sampling = Sampling(temperature=temperature, seed=1, max_tokens=64)
            fields = {"adapters": adapters, "end_tokens": (tokenizer.eos_token_id,)}
            runs = {bench.costs: [], None: []}
            for seed in range(PROMPT_SETS):
                texts = train.draw_examples(name, PROMPTS, seed)
                batches = [[train.prompt_ids(tokenizer, text)] for text in texts]
                for costs, kept in runs.items():
                    bench.start_over(costs)
                    kept.append(bench.run(batches, sampling, **fields))
            by_set = [run.tokens / run.steps for run in runs[bench.costs]]
            on, off = map(Run.total, runs.values())
            print(
                f"{name:<9}{temperature:<13}{on.tokens / on.steps:<13.2f}"
                f"{min(by_set):.2f}-{max(by_set):<6.2f}"
                f"{on.tokens / on.seconds:<10.1f}{off.tokens / off.seconds:<9.1f}"
                f"{on.answers == off.answers}"
            )


def cost(settings):
    name = settings.model
    with with_shape(settings) as shaped:
        bench = Bench(shaped)
    rng = random.Random(0)
    prompts = [rng.choices(range(bench.model.vocab), k=128) for _ in range(bench.info.max_num_seqs)]
    uniform = Sampling(temperature=1e6, seed=1, max_tokens=256, ignore_eos=True)
    # Rows seem free, so that every step has as many drafts as it may.
    eager = replace(bench.costs, most_rows=1 + DRAFTS, wait=0, row=0, key=0)

    def one_stream(costs, rehearse=False):
        batch = prompts[:1]
        bench.start_over(costs)
        if rehearse:
            bench.run([batch], uniform)
        prompt_seconds = bench.run([batch], replace(uniform, max_tokens=1), salt="other").seconds
        run = bench.run([batch], uniform)
        return run._replace(seconds=run.seconds - prompt_seconds)

    def full_batch_seconds(costs):
        bench.start_over(costs)
        return bench.run([prompts], replace(uniform, max_tokens=64)).seconds

    full_batch_seconds(None)  # the first takes longer, whichever it is
    ratios = {"a step with drafts": [], "none accepted": [], "a full batch": []}
    for _ in range(REPEATS):
        plain = one_stream(None)
        drafted = one_stream(eager, rehearse=True)
        plain_step = plain.seconds / (plain.steps - 1)
        ratios["a step with drafts"].append(drafted.seconds / (drafted.steps - 1) / plain_step)
        ratios["none accepted"].append(one_stream(bench.costs).seconds / plain.seconds)
        ratios["a full batch"].append(full_batch_seconds(bench.costs) / full_batch_seconds(None))
    print(f"{name} on {bench.info.device_name}: a plain step takes {1000 * plain_step:.2f} ms")
    print(f"  {drafted.tokens / drafted.steps:.2f} tokens a step with {DRAFTS} drafts")
    for what, values in ratios.items():
        print(f"  {what}: {statistics.median(values):.3f} times the time without")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["examples", "cost"])
    parser.add_argument("shapes", nargs="*", help=f"for cost, of: {', '.join(SHAPES)}")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    if args.what == "cost" and not (args.shapes and set(args.shapes) <= SHAPES.keys()):
        parser.error(f"cost takes one or more of these shapes: {', '.join(SHAPES)}")
    torch.set_grad_enabled(False)
    if args.what == "examples":
        examples(Settings(model=train.BASE, dtype=args.dtype))
    for shape in args.shapes:
        cost(Settings(model=shape, dtype=args.dtype))


if __name__ == "__main__":
    main()
