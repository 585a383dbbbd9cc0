"""Runs once what requests will run, to load every kernel and to see how much memory it takes."""

from itertools import product

import torch

from manylora.runner.runner import Runner, Step
from manylora.spec.messages import Request
from manylora.spec.options import Quotas
from manylora.spec.pages import ENTRY_WORDS, GAINS, RANK_STEP
from manylora.spec.plan import Chunk, Footprint, Resident, Start, StepPlan
from manylora.spec.sampling import Sampling

_MARGIN = 512 * 2**20  # for the allocator's rounding, and kernels that torch loads late
_MOST_PER_GRAPH = 64 * 2**20  # more than this was taken by another process meanwhile


def warm_up(runner: Runner) -> None:
    """Use the head and the sampler in each of their forms. Page 0 must be free."""
    directory = runner.ops.pool.words[: runner.ops.config.sites.entries * ENTRY_WORDS].view(
        -1, ENTRY_WORDS
    )
    directory[:, :GAINS], directory[:, GAINS:] = 0, -1  # of an adapter that changes nothing
    plain = Resident(0, Footprint(1, RANK_STEP, True))
    special = Resident(0, Footprint(1, RANK_STEP, True, True, runner.ops.config.sites.vocab))
    everything = Sampling(
        top_k=2,
        top_p=0.5,
        presence_penalty=1,
        logit_bias={0: 1},
        logprobs=Quotas().max_logprobs,
        logprob_token_ids=[0],
    )
    for rows in reversed(runner.graph_keys.decode_sizes or [1]):
        slots = range(min(rows, runner.ops.config.limits.sequences))
        for sampling, adapters in product((everything, Sampling()), ((special,), (plain,), ())):
            request = Request(id=0, prompt=[0], sampling=sampling)
            chunks = [Chunk(slot, 0, 1, [0], (), (), False, True, []) for slot in slots]
            plan = StepPlan(starts=[Start(slot, request, 0, []) for slot in slots])
            runner.forward(plan)
            step = Step(plan, chunks, runner.logits([0] * rows, [adapters] * rows)[: len(slots)])
            runner.sample(step, dict.fromkeys(slots, b"\xff") if sampling is everything else {})
            runner.result(step)


def room_for_pool(runner: Runner) -> int:
    """The GPU's free memory, less what the largest step, all graphs and the logits will take."""

    def free() -> int:
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    largest, *others = runner.graph_keys.all()
    torch.cuda.empty_cache()
    runner.capture(largest)
    warm_up(runner)
    if runner.images:
        runner.images.rehearse()
    # Kernels take memory when they are first loaded, so a graph's own is measured on a repeat.
    kept, runner.graphs = runner.graphs, None
    left, reserved = free(), torch.cuda.memory_reserved()
    runner.capture(largest)
    per_graph = left - free() - (torch.cuda.memory_reserved() - reserved)
    runner.graphs = None
    del kept
    torch.cuda.empty_cache()
    return left - min(max(per_graph, 0), _MOST_PER_GRAPH) * len(others) - _MARGIN
