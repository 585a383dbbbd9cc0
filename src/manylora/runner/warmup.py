"""Runs once what requests will run, to load every kernel and to see how much memory it takes.

The *pool* is the paged device memory for KV and adapters. An adapter's *directory* is its table of
contents there, and its *extras* are all that it has besides A and B.
"""

from itertools import product

import torch

from manylora.runner.graph_keys import Adapters
from manylora.runner.runner import Runner, Step
from manylora.spec.messages import Request
from manylora.spec.options import Quotas
from manylora.spec.pages import ENTRY_WORDS, GAINS, RANK_STEP, TASK_ROWS
from manylora.spec.plan import Chunk, Footprint, Resident, Start, StepPlan
from manylora.spec.pooling import Pooling
from manylora.spec.sampling import Sampling

_MARGIN_BYTES = 512 * 2**20  # for the allocator's rounding, and kernels that torch loads late
# If a graph seems to take more than this, another process has taken memory meanwhile.
_MAX_GRAPH_BYTES = 64 * 2**20

_ALL_OPTIONS = Sampling(
    top_k=2,
    top_p=0.5,
    presence_penalty=1,
    logit_bias={0: 1},
    logprobs=Quotas().max_logprobs,
    logprob_token_ids=[0],
    return_sampling_mask=True,
)


def warm_up(runner: Runner) -> None:
    """Run the LM head, the sampler and the pooler, which no graph holds, in each of their forms.

    The pool's page 0 must be free.
    """
    _write_empty_adapter(runner)
    vocab = runner.ops.config.sites.vocab
    # Both stand for the empty adapter in page 0. They differ in the kernels that they select.
    plain = Resident(0, Footprint(1, RANK_STEP, head=True))
    with_extras = Resident(0, Footprint(1, RANK_STEP, head=True, has_extras=True, vocab=vocab))
    for rows in reversed(runner.graph_keys.decode_sizes or [1]):
        for sampling, adapters in product(
            (_ALL_OPTIONS, Sampling()), ((with_extras,), (plain,), ())
        ):
            _sample_once(runner, rows, sampling, adapters)
    _pool_once(runner)


def measure_pool_bytes(runner: Runner) -> int:
    """The GPU's free memory, less what the largest step, all graphs and the logits will take."""
    largest, *others = runner.graph_keys.all()
    torch.cuda.empty_cache()
    runner.capture(largest)
    warm_up(runner)
    if runner.images is not None:
        runner.images.use_peak_memory()
    free_at_peak = _free_bytes()

    # The driver takes memory for each graph, outside torch's allocator. It also takes some when a
    # kernel is first loaded, so a graph's share is measured on a second capture.
    # The first graph is kept meanwhile, or the memory that it frees would hide the second's.
    first_graphs = runner.graphs
    runner.graphs = None
    reserved_before = torch.cuda.memory_reserved()
    runner.capture(largest)
    taken = free_at_peak - _free_bytes()
    taken_by_torch = torch.cuda.memory_reserved() - reserved_before
    graph_bytes = min(max(taken - taken_by_torch, 0), _MAX_GRAPH_BYTES)

    # These graphs point into a placeholder of the pool, and are of no further use.
    runner.graphs = None
    del first_graphs
    torch.cuda.empty_cache()
    return free_at_peak - graph_bytes * len(others) - _MARGIN_BYTES


def _free_bytes() -> int:
    torch.cuda.synchronize()
    free, _ = torch.cuda.mem_get_info()
    return free


def _write_empty_adapter(runner: Runner) -> None:
    """Put into page 0 the directory of an adapter that changes nothing (see `spec/pages.py`)."""
    entries = runner.ops.config.sites.entries
    directory = runner.ops.pool.words[: entries * ENTRY_WORDS].view(entries, ENTRY_WORDS)
    directory[:, :GAINS] = 0  # every rank is 0
    directory[:, GAINS:] = -1  # there are no extras


def _pool_once(runner: Runner) -> None:
    """Run the pooler, which makes embeddings and class scores, on a full step in each way.

    A full step shows its peak memory. That is not measured on a CPU, where one token will do.
    """
    config = runner.ops.config
    count = config.limits.tokens if runner.on_gpu else 1
    # TASK_ROWS points at a list of the addresses of a classifier's rows. The word at address 0 is
    # 0 too, so the directory's own bytes serve as the one row of a dummy classifier.
    runner.ops.pool.words[config.sites.head.index * ENTRY_WORDS + TASK_ROWS] = 0
    classifier = Resident(0, Footprint(1, RANK_STEP, head=False, task_outputs=1))
    for pooling in (Pooling(0, count), Pooling(0, count, "max"), Pooling(0, count, "none")):
        chunk = Chunk(0, 0, count, [], (), (classifier,), pooling=pooling)
        runner.pool([(chunk, 0)])


def _sample_once(runner: Runner, rows: int, sampling: Sampling, adapters: Adapters) -> None:
    """Run the LM head on `rows` dummy rows and sample. `_ALL_OPTIONS` adds a grammar mask too."""
    slots = range(min(rows, runner.ops.config.limits.sequences))
    request = Request(id=0, prompt=[0], sampling=sampling)
    plan = StepPlan(starts=[Start(slot, request, seed=0, output=[]) for slot in slots])
    runner.forward(plan)  # it has no chunks, so this only sets up the sampler's slots
    chunks = [Chunk(slot, start=0, count=1, tokens=[0], block_tables=()) for slot in slots]
    logits = runner.logits([0] * rows, [adapters] * rows)[: len(slots)]
    step = Step(plan, chunks, logits)
    masks = dict.fromkeys(slots, (b"\xff",)) if sampling is _ALL_OPTIONS else {}
    runner.sample(step, masks)
    runner.result(step)
