"""Launches a step and reads its result. Launching never waits for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from manylora.models.decoder import Decoder
from manylora.ops.batch import Batch, GraphKey
from manylora.runner.batches import (
    Adapters,
    BatchBuilder,
    GraphKeys,
    by_adapters,
    in_row_order,
    upload,
)
from manylora.runner.graphs import Graphs
from manylora.runner.host_cache import HostCache
from manylora.runner.images import Images
from manylora.runner.sampler import Logprobs, Sampler, download
from manylora.spec.plan import Chunk, StepPlan, StepResult
from manylora.spec.sites import VOCAB_STEP


@dataclass
class Step:
    """A plan in flight."""

    plan: StepPlan
    sampled: list[Chunk] = field(default_factory=list)  # in the order of the logits' rows
    logits: Tensor | None = None
    tokens: Tensor | None = None
    logprobs: tuple[list[int], Logprobs] | None = None  # with each row's slot
    scores: list[tuple[int, Logprobs]] = field(default_factory=list)  # by slot
    prompts: list[tuple[int, Chunk]] = field(default_factory=list)  # of several tokens, by end
    sums: Tensor | None = None  # of the hidden states, to see whether these are finite
    done: torch.cuda.Event | None = None


class Runner:
    def __init__(self, model: Decoder, images: Images | None = None, graphs: bool = True) -> None:
        self.model, self.ops, self.images, self._records = model, (ops := model.ops), images, graphs
        self.group = model.group
        self.on_gpu, self._shard = ops.config.device.type == "cuda", ops.config.sites.shard
        self.graph_keys = GraphKeys(ops.config.limits, padded=self.on_gpu)
        self.host_cache = HostCache(ops.config.layout.page_bytes, ops.config.device)
        self.graphs: Graphs | None = None
        self._batches = BatchBuilder(ops)
        self._sampler = Sampler(ops, self.group, ops.config.sites.vocab)
        # Every attention group's rows: each group runs the head for all, and so samples alike.
        shape = self._shard.groups * ops.config.limits.tokens, model.spec.hidden
        self._hidden = torch.zeros(shape, dtype=ops.config.dtype, device=ops.config.device)
        self._first_pages: dict[
            int, int
        ] = {}  # of adapters: in the first group's pool, and in ours

    def capture(self, shape: GraphKey) -> None:
        """Without graphs, this only compiles the shape's kernels."""
        if not self._records:
            return self._layers(self._batches.for_step(shape, []))
        self.graphs = self.graphs or Graphs(self._layers, self.ops.config.device)
        self.graphs.capture(self._batches.for_step(shape, []))

    def forward(self, plan: StepPlan) -> Step:
        for load in plan.loads:
            pages = load.pages[self._shard.group * len(load.source) :][: len(load.source)]
            self._first_pages[load.pages[0]] = pages[0]
            self.host_cache.load(load, pages, self.ops.pool.pages)
        for start in plan.starts:
            self._sampler.start(start)
        step = Step(plan)
        if not plan.chunks:
            return step
        # All groups take one shape, idle ones too, so that their exchanges have one size.
        groups = [
            in_row_order([c for c in plan.chunks if c.group == g])
            for g in range(self._shard.groups)
        ]
        groups = (
            [list(map(self._in_our_pool, each)) for each in groups] if self._shard.group else groups
        )
        most = max(sum(chunk.count for chunk in each) for each in groups)
        prefill = any(each[-1].count > 1 for each in groups if each)
        shape = self.graph_keys.fit(most, prefill, [chunk.adapters for chunk in plan.chunks])
        if self.images:
            self.images.fill(groups[self._shard.group], self._sampler.requests, shape.rows)
        (self.graphs.replay if self.graphs else self._layers)(
            self._batches.for_step(shape, *groups)
        )

        placed = [
            (end, chunk)
            for index, each in enumerate(groups)
            for end, chunk in zip(_ends(each, index * shape.rows), each, strict=True)
        ]
        last = by_adapters(
            [pair for pair in placed if pair[1].sample], lambda pair: _of_head(pair[1])
        )
        if last:
            step.sampled = [chunk for _, chunk in last]
            step.logits = self.logits(
                [end - 1 for end, _ in last], list(map(_of_head, step.sampled))
            )
        for end, chunk in placed:
            if chunk.targets:
                self._score(step, chunk, end - chunk.count)
        if shape.has_prefill:
            # A NaN spreads to the tokens before it in a chunk, whose pages others might share.
            step.prompts = [(end, chunk) for end, chunk in placed if chunk.count > 1]
            step.sums = download(self._hidden[: placed[-1][0]].sum(1, dtype=torch.float32))
        return step

    def sample(self, step: Step, masks: Mapping[int, bytes]) -> None:
        """`masks` are by slot, and have a bit for each token that may be chosen."""
        if (logits := step.logits) is not None:
            tokens = self._sampler.sample(logits, step.sampled, masks)
            step.tokens, step.logits = download(tokens), None
            samplings = (self._sampler.requests[chunk.slot].sampling for chunk in step.sampled)
            asked = {
                row: (sampling.logprobs, sampling.logprob_token_ids)
                for row, sampling in enumerate(samplings)
                if sampling.logprobs is not None
            }
            if asked:
                rows = upload(np.array(list(asked)), self.ops.config.device)
                found = Logprobs.of([logits[rows]], tokens[rows].clamp(0), list(asked.values()))
                step.logprobs = [step.sampled[row].slot for row in asked], found
        if self.on_gpu:
            step.done = torch.cuda.current_stream().record_event()

    def result(self, step: Step) -> StepResult:
        """Waits for the step."""
        if step.done:
            step.done.synchronize()
        result = StepResult()
        if step.tokens is not None:
            sampled = (chunk.slot for chunk in step.sampled)
            result.tokens = dict(zip(sampled, step.tokens.tolist(), strict=True))
            result.broken = {slot for slot, token in result.tokens.items() if token < 0}
        if step.sums is not None:
            finite = np.isfinite(step.sums.numpy())
            result.broken.update(
                c.slot for end, c in step.prompts if not finite[end - c.count : end].all()
            )
        if step.logprobs:
            asking, found = step.logprobs
            result.logprobs = dict(zip(asking, found.read(), strict=True))
        for slot, found in step.scores:
            result.scores[slot] = found.read()
            if found.values.isnan().any():
                result.broken.add(slot)
        return result

    def logits(self, rows: Sequence[int], adapters: Sequence[Adapters]) -> Tensor:
        """The head, on some rows of the last step. Those with an adapter come first, grouped."""
        shape = self.graph_keys.fit(len(rows), False, adapters)
        padded = np.zeros(shape.rows, np.int32)
        padded[: len(rows)] = rows
        hidden = self._hidden.index_select(0, upload(padded, self.ops.config.device))
        batch = self._batches.for_head(shape, adapters if shape.has_adapters else ())
        logits = self.model.logits(hidden, batch)[: len(rows)]
        if (group := self.group) and group.needs_all_reduce:
            each = len(group.shard.in_group.part(self.ops.config.sites.vocab, VOCAB_STEP))
            logits = group.join_columns(logits[:, :each])[:, : self.ops.config.sites.vocab]
        vocab = self.ops.config.sites.head.slices[0].shape[0]
        sizes = [(each and each[0].footprint.vocab) or vocab for each in adapters]
        if set(sizes) == {vocab}:
            return logits[:, :vocab]
        ids = torch.arange(logits.shape[1], device=logits.device)
        return logits.masked_fill_(ids >= upload(np.array(sizes), ids.device)[:, None], -torch.inf)

    def _layers(self, batch: Batch) -> None:
        sampled = self._sampler.last.index_select(0, (~batch.tokens).clamp(0))
        x = self.model.embed(batch.tokens.where(batch.tokens >= 0, sampled), batch)
        if self.images:
            x, batch = self.images.insert(x, batch)
        hidden = self.model(x, batch)
        hidden = self.group.gather_rows(hidden) if self.group else hidden
        self._hidden[: len(hidden)] = hidden

    def _in_our_pool(self, chunk: Chunk) -> Chunk:
        moved = tuple(replace(each, page=self._first_pages[each.page]) for each in chunk.adapters)
        return replace(chunk, adapters=moved)

    def _score(self, step: Step, chunk: Chunk, row: int) -> None:
        """In pieces, since a whole chunk's logits would not fit."""
        sampling, size = self._sampler.requests[chunk.slot].sampling, self.graph_keys.head_rows
        asked = sampling.prompt_logprobs or 0, sampling.logprob_token_ids
        rows = range(row, row + len(chunk.targets))
        pieces = (rows[at : at + size] for at in range(0, len(rows), size))
        logits = (self.logits(piece, [_of_head(chunk)] * len(piece)) for piece in pieces)
        targets = upload(np.array(chunk.targets), self.ops.config.device)
        step.scores.append((chunk.slot, Logprobs.of(logits, targets, [asked] * len(rows))))


def _ends(chunks: Sequence[Chunk], first: int) -> list[int]:
    return [*accumulate((chunk.count for chunk in chunks), initial=first)][1:]


def _of_head(chunk: Chunk) -> Adapters:
    return chunk.adapters and tuple(each for each in chunk.adapters if each.footprint.head)
