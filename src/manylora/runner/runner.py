"""Carries out a step's plan on one rank, in three calls.

`forward` launches the layers and the LM head. `sample` launches the sampler, once the grammars'
masks are known. `result` waits for the device. The first two never wait, so the loop can launch the
next step before it reads this one's result.

A *chunk* is the tokens of one sequence in one step, and a *slot* is that sequence's row in the
sampler's state. A chunk's *targets* are the prompt tokens whose log-probabilities it reports, and
its *drafts* are tokens that are guessed to follow it. With
data-parallel attention the ranks form several *DP groups*, each with its own sequences and its own
*pool*, the paged memory for KV and adapters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from manylora.models.interface import TextModel
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch, GraphKey
from manylora.parallel.group import Group
from manylora.runner.batches import BatchBuilder, by_adapters, in_row_order
from manylora.runner.drafts import accepted_samples, with_draft_rows
from manylora.runner.graph_keys import Adapters, DeterministicGraphKeys, GraphKeys
from manylora.runner.graphs import Graphs
from manylora.runner.host_cache import HostCache
from manylora.runner.image_encoder import ImageEncoder
from manylora.runner.logprobs import LogprobsWanted, PendingLogprobs
from manylora.runner.pooler import PendingVectors, Pooler
from manylora.runner.route_log import PendingRoutes, RouteLog
from manylora.runner.sampler import Masks, Sampler
from manylora.runner.samples import PendingSamples
from manylora.runner.transfers import download, upload
from manylora.spec.model import ModelSpec
from manylora.spec.model.sites import VOCAB_STEP
from manylora.spec.plan import Chunk, Load, StepPlan, StepResult

#: A chunk, and its first row in the step's hidden states.
PlacedChunk = tuple[Chunk, int]


class LoadedModel(NamedTuple):
    text: TextModel
    images: ImageEncoder | None
    use_graphs: bool


@dataclass
class Step:
    """A plan in flight. The tensors that `result` reads are on their way to the host."""

    plan: StepPlan
    sampling_chunks: list[Chunk] = field(default_factory=list)  # in the order of the logits' rows
    logits: Tensor | None = None  # from `forward` until `sample`
    samples: PendingSamples | None = None
    prompt_logprobs: dict[int, PendingLogprobs] = field(default_factory=dict)  # by slot
    pooled: list[PendingVectors] = field(default_factory=list)
    routes: PendingRoutes | None = None
    prompt_chunks: list[PlacedChunk] = field(default_factory=list)  # those of several tokens
    row_sums: Tensor | None = None  # of the hidden states, which show whether those are finite
    done: torch.cuda.Event | None = None


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        ops: Backend,
        group: Group | None,
        read_model: Callable[[], LoadedModel],
        routes: RouteLog | None,
    ) -> None:
        """`read_model` reads the weights, now and after a sleep that has dropped them.

        `routes` records each token's experts for `--return-routed-experts`. Only rank 0 uses it.
        """
        config = ops.config
        self.ops = ops
        self.group = group
        self.on_gpu = config.device.type == "cuda"
        keys = DeterministicGraphKeys if config.deterministic and self.on_gpu else GraphKeys
        self.graph_keys = keys(config.limits, self.on_gpu, spec.experts is not None)
        self.graphs: Graphs | None = None  # made by the first `capture`
        self.host_cache = HostCache(config.layout.page_bytes, config.device)
        self._routes = routes if config.sites.shard.rank == 0 else None
        self._device = config.device
        self._sites = config.sites
        self._shard = config.sites.shard
        self._batches = BatchBuilder(self.ops)
        self._sampler = Sampler(self.ops, self.group)
        self._pooler = Pooler(self.ops, spec.hidden) if self._shard.rank == 0 else None
        # The last step's final hidden states. With data-parallel attention it has the rows of all
        # DP groups, so that every rank runs the head on all of them and sampling needs no groups.
        rows = self._shard.dp_groups * config.limits.tokens
        self._hidden = torch.zeros(rows, spec.hidden, dtype=config.dtype, device=self._device)
        # Plans name an adapter by its first page in DP group 0's pool. This maps that to ours.
        self._adapter_pages: dict[int, int] = {}
        # The weights come last. A buffer that was allocated after them could share one of torch's
        # memory segments with them, and a sleep could then not give that segment back.
        self._read_model = read_model
        self.model, self.images, self._use_graphs = read_model()

    def capture(self, key: GraphKey) -> None:
        """Capture the CUDA graph for this key. Without graphs, only compile its kernels."""
        empty_batch = self._batches.for_step(key, [])
        if not self._use_graphs:
            self._run_layers(empty_batch)
            return
        if self.graphs is None:
            self.graphs = Graphs(self._run_layers, self._device)
        self.graphs.capture(empty_batch)

    def drop_graphs_and_features(self) -> None:
        """Free the CUDA graphs and the cached image features when the engine goes to sleep.

        After it wakes, each graph is captured again by the first step that needs it.
        """
        if self.graphs is not None:
            self.graphs = Graphs(self._run_layers, self._device)
        if self.images is not None:
            self.images.clear_cache()

    def drop_model(self) -> None:
        """Let go of all weights. No step may run until `read_model_again`."""
        vars(self).pop("model", None)
        self.images = None

    def read_model_again(self) -> None:
        self.model, self.images, _ = self._read_model()

    def forward(self, plan: StepPlan) -> Step:
        for load in plan.loads:
            self._start_load(load)
        for copy in plan.prefix_copies:
            if copy.dp_group != self._shard.dp_group:  # this rank only reports its end
                copy = replace(copy, pool_pages=[], host_pages=[])
            self.host_cache.copy_prefix(copy, self.ops.pool.pages)
        for start in plan.starts:
            self._sampler.start(start)
        step = Step(plan)
        if not plan.chunks:
            return step

        placed = self._launch_layers(with_draft_rows(plan.chunks, self.ops.config.layout.groups))
        sampling = [(chunk, row, _head_adapters(chunk)) for chunk, row in placed if chunk.sample]
        if sampling:
            sampling = by_adapters(sampling, itemgetter(2))
            step.sampling_chunks = [chunk for chunk, _, _ in sampling]
            last_rows = [row + chunk.count - 1 for chunk, row, _ in sampling]
            step.logits = self.logits(last_rows, [adapters for _, _, adapters in sampling])
        for chunk, row in placed:
            if chunk.targets:
                step.prompt_logprobs[chunk.slot] = self._score_prompt(chunk, row)
        step.pooled = self.pool(placed)
        if self._routes is not None:
            step.routes = self._routes.launch(placed)

        # A chunk that does not sample shows a NaN in no logits, yet its blocks would be cached and
        # shared. So every row of a prompt is checked.
        step.prompt_chunks = [(chunk, row) for chunk, row in placed if chunk.count > 1]
        if step.prompt_chunks:
            last_chunk, last_row = step.prompt_chunks[-1]
            hidden = self._hidden[: last_row + last_chunk.count]
            step.row_sums = download(hidden.sum(1, dtype=torch.float32))
        return step

    def sample(self, step: Step, masks: Masks) -> None:
        if step.logits is not None:
            step.samples = self._sampler.sample(step.logits, step.sampling_chunks, masks)
            step.logits = None  # frees them before the next step allocates its own
        if self.on_gpu:
            step.done = torch.cuda.current_stream(self._device).record_event()

    def result(self, step: Step) -> StepResult:
        """Wait for the step and read it. Slots whose numbers are not finite go into `broken`."""
        if step.done is not None:
            step.done.synchronize()
        result = StepResult()
        if step.samples is not None:
            result.samples = accepted_samples(step.sampling_chunks, step.samples.read())
            for slot, samples in result.samples.items():
                if samples[0].token < 0:  # the sampler's sign that the logits are not finite
                    result.broken.add(slot)
                elif len(samples) > 1:  # drafts were accepted, and penalties must count them too
                    self._sampler.count(slot, [sample.token for sample in samples[1:]])
        if step.row_sums is not None:
            is_finite = np.isfinite(step.row_sums.numpy())
            for chunk, row in step.prompt_chunks:
                if not is_finite[row : row + chunk.count].all():
                    result.broken.add(chunk.slot)
        for slot, logprobs in step.prompt_logprobs.items():
            result.scores[slot] = logprobs.read()
            if logprobs.has_nan:
                result.broken.add(slot)
        for vectors in step.pooled:
            vectors.read(result)
        if step.routes is not None:
            result.routes = step.routes.read()
        return result

    def pool(self, placed: Sequence[PlacedChunk]) -> list[PendingVectors]:
        """Launch the pooling of the last step's hidden states, for embeddings and classifiers.

        Only rank 0 returns any vectors. Warm-up calls this too, without a step.
        """
        return self._pooler.launch(placed, self._hidden) if self._pooler else []

    def logits(self, rows: Sequence[int], adapters: Sequence[Adapters]) -> Tensor:
        """Run the LM head on some rows of the last step: [rows, vocabulary].

        `adapters` has each row's. Rows with equal adapters are neighbours, and those without come
        last.
        """
        key = self.graph_keys.fit_head(adapters)
        if list(rows) == list(range(len(rows))):  # as in most decode steps
            hidden = self._hidden[: key.rows]
        else:
            padded_rows = np.zeros(key.rows, np.int32)
            padded_rows[: len(rows)] = rows
            hidden = self._hidden.index_select(0, upload(padded_rows, self._device))
        batch = self._batches.for_head(key, adapters)
        logits = self.model.logits(hidden, batch)[: len(rows)]
        if self.group and self.group.needs_all_reduce:
            # Each rank has a part of the vocabulary, followed by padding.
            part = len(self._shard.in_dp_group.part(self._sites.vocab, VOCAB_STEP))
            logits = self.group.join_columns(logits[:, :part])[:, : self._sites.vocab]
        return self._without_unknown_tokens(logits, adapters)

    def _start_load(self, load: Load) -> None:
        """Start copying an adapter from the host cache to this rank's pool."""
        count = len(load.source)
        first = self._shard.dp_group * count
        pages = load.pages[first : first + count]
        self._adapter_pages[load.pages[0]] = pages[0]
        self.host_cache.load(load, pages, self.ops.pool.pages)

    def _launch_layers(self, chunks: list[Chunk]) -> list[PlacedChunk]:
        """Launch the model up to its final norm. Returns the chunks in the order of their rows."""
        if self._shard.dp_group > 0:
            chunks = [self._with_our_adapter_pages(chunk) for chunk in chunks]
        cache_groups = self.ops.config.layout.groups
        by_dp_group = [
            in_row_order([chunk for chunk in chunks if chunk.dp_group == dp_group], cache_groups)
            for dp_group in range(self._shard.dp_groups)
        ]
        # All DP groups pad to one size, idle ones too, so that their collectives match.
        most_rows = max(sum(chunk.count for chunk in group) for group in by_dp_group)
        # Row order puts decode before prefill, so a group's last chunk shows whether it has any.
        has_prefill = any(group[-1].count > 1 for group in by_dp_group if group)
        has_drafts = any(chunk.drafts for chunk in chunks)
        adapters = [chunk.adapters for chunk in chunks]
        key = self.graph_keys.fit(most_rows, has_prefill, adapters, has_drafts)

        if self.graphs is not None and key not in self.graphs:  # it was dropped in a sleep
            self.capture(key)
        if self.images is not None:
            self.images.prepare(by_dp_group[self._shard.dp_group], self._sampler.requests, key.rows)
        batch = self._batches.for_step(key, *by_dp_group)
        if self.graphs is not None:
            self.graphs.replay(batch)
        else:
            self._run_layers(batch)

        placed = []
        for dp_group, group in enumerate(by_dp_group):
            row = dp_group * key.rows
            for chunk in group:
                placed.append((chunk, row))
                row += chunk.count
        return placed

    def _run_layers(self, batch: Batch) -> None:
        """This is what a CUDA graph captures. It leaves its result in `_hidden`."""
        # A negative token, ~slot, stands for the one that this slot sampled last.
        slots = (~batch.tokens).clamp(0)
        sampled = self._sampler.last_tokens.index_select(0, slots)
        tokens = batch.tokens.where(batch.tokens >= 0, sampled)
        insert_images = None if self.images is None else self.images.insert
        hidden = self.model.hidden_states(tokens, batch, insert_images)
        if self.group is not None:
            hidden = self.group.gather_rows(hidden)
        self._hidden[: len(hidden)] = hidden

    def _with_our_adapter_pages(self, chunk: Chunk) -> Chunk:
        adapters = [replace(each, page=self._adapter_pages[each.page]) for each in chunk.adapters]
        return replace(chunk, adapters=tuple(adapters))

    def _without_unknown_tokens(self, logits: Tensor, adapters: Sequence[Adapters]) -> Tensor:
        """The head has a reserve for tokens that adapters add. Keep each row to its vocabulary."""
        base_vocab = self.model.spec.vocab
        # An adapter that adds tokens is never mixed with others, and `vocab` is 0 if it adds none.
        sizes = [(mix[0].footprint.vocab or base_vocab) if mix else base_vocab for mix in adapters]
        # The logits' width sets the order of a softmax's sum, and so must not depend on the batch.
        if set(sizes) == {base_vocab} and not self.ops.config.deterministic:
            return logits[:, :base_vocab]
        token_ids = torch.arange(logits.shape[1], device=self._device)
        is_unknown = token_ids >= upload(np.array(sizes), self._device)[:, None]
        return logits.masked_fill_(is_unknown, -torch.inf)

    def _score_prompt(self, chunk: Chunk, first_row: int) -> PendingLogprobs:
        """Launch the log-probabilities of a chunk's targets.

        The head runs on a few rows at a time, since a whole chunk's logits would not fit.
        """
        sampling = self._sampler.requests[chunk.slot].sampling
        wanted = LogprobsWanted(sampling.prompt_logprobs or 0, sampling.logprob_token_ids)
        rows = range(first_row, first_row + len(chunk.targets))
        size = self.graph_keys.head_rows
        pieces = [rows[start : start + size] for start in range(0, len(rows), size)]
        adapters = _head_adapters(chunk)
        logits = (self.logits(piece, [adapters] * len(piece)) for piece in pieces)
        targets = upload(np.array(chunk.targets), self._device)
        return PendingLogprobs(logits, targets, [wanted] * len(rows))


def _head_adapters(chunk: Chunk) -> Adapters:
    """Those of a chunk's adapters that change the LM head. Most do not."""
    if not chunk.adapters:
        return ()
    return tuple([adapter for adapter in chunk.adapters if adapter.footprint.head])
