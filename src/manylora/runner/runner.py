"""Launches a step and reads its result. Launching never waits for the device."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from manylora.models.llama import Llama
from manylora.ops.plain import Ops
from manylora.ops.types import Activation, Batch, Shape
from manylora.runner.batches import Adapters, Batches, Shapes, by_adapters, in_row_order, upload
from manylora.runner.graphs import Graphs
from manylora.runner.host_cache import HostCache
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
    prompts: list[Chunk] = field(default_factory=list)  # those of several tokens
    sums: Tensor | None = None  # of their hidden states, to see whether these are finite
    done: torch.cuda.Event | None = None


class Runner:
    def __init__(self, model: Llama, ops: Ops, graphs: bool = True) -> None:
        self.model, self.ops, self._records = model, ops, graphs
        self.on_gpu = ops.device.type == "cuda"
        self.shapes = Shapes(ops.limits, padded=self.on_gpu)
        self.host_cache = HostCache(ops.layout.page_bytes, ops.device)
        self.graphs: Graphs | None = None
        self._batches = Batches(ops)
        self._sampler = Sampler(ops, ops.sites.vocab)
        width = len(ops.sites.head.inputs)
        self._hidden = torch.zeros(ops.limits.tokens, width, dtype=ops.dtype, device=ops.device)

    def capture(self, shape: Shape) -> None:
        """Without graphs, this only compiles the shape's kernels."""
        if not self._records:
            return self._layers(self._batches.step(shape, []))
        self.graphs = self.graphs or Graphs(self._layers, self.ops.device)
        self.graphs.capture(self._batches.step(shape, []))

    def forward(self, plan: StepPlan) -> Step:
        for load in plan.loads:
            self.host_cache.load(load, self.ops.pool)
        for start in plan.starts:
            self._sampler.start(start)
        step = Step(plan)
        if not (chunks := in_row_order(plan.chunks)):
            return step
        ends = np.cumsum([chunk.count for chunk in chunks]).tolist()
        shape = self.shapes.fit(ends[-1], chunks[-1].count > 1, [c.adapters for c in chunks])
        batch = self._batches.step(shape, chunks)
        (self.graphs.replay if self.graphs else self._layers)(batch)

        last = [(end - 1, chunk) for end, chunk in zip(ends, chunks, strict=True) if chunk.sample]
        last = by_adapters(last, lambda pair: _of_head(pair[1]))
        if last:
            step.sampled = [chunk for _, chunk in last]
            step.logits = self.logits([row for row, _ in last], list(map(_of_head, step.sampled)))
        for end, chunk in zip(ends, chunks, strict=True):
            if chunk.targets:
                self._score(step, chunk, end - chunk.count)
        if shape.prefill:
            # A NaN spreads to the tokens before it in a chunk, whose pages others might share.
            step.prompts = [chunk for chunk in chunks if chunk.count > 1]
            rows = self._hidden[len(chunks) - len(step.prompts) : ends[-1]]
            step.sums = download(rows.sum(1, dtype=torch.float32))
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
                rows = upload(np.array(list(asked)), self.ops.device)
                found = Logprobs.of(logits[rows], tokens[rows].clamp(0), list(asked.values()))
                step.logprobs = [step.sampled[row].slot for row in asked], found
        if self.on_gpu:
            step.done = torch.cuda.current_stream().record_event()

    def result(self, step: Step) -> StepResult:
        """Waits for the step."""
        if step.done:
            with self.ops.group.waiting() if self.ops.group else nullcontext():
                step.done.synchronize()
        result = StepResult()
        if step.tokens is not None:
            sampled = (chunk.slot for chunk in step.sampled)
            result.tokens = dict(zip(sampled, step.tokens.tolist(), strict=True))
            result.broken = {slot for slot, token in result.tokens.items() if token < 0}
        if step.sums is not None:
            slots = np.repeat([c.slot for c in step.prompts], [c.count for c in step.prompts])
            result.broken.update(slots[~np.isfinite(step.sums.numpy())].tolist())
        if step.logprobs:
            asking, found = step.logprobs
            result.logprobs = dict(zip(asking, found.read(), strict=True))
        for slot, found in step.scores:
            result.scores.setdefault(slot, []).extend(found.read())
            if found.values.isnan().any():
                result.broken.add(slot)
        return result

    def logits(self, rows: Sequence[int], adapters: Sequence[Adapters]) -> Tensor:
        """The head, on some rows of the last step. Those with an adapter come first, grouped."""
        shape = self.shapes.fit(len(rows), False, adapters)
        padded = np.zeros(shape.rows, np.int32)
        padded[: len(rows)] = rows
        hidden = self._hidden.index_select(0, upload(padded, self.ops.device))
        batch = self._batches.rows(shape, adapters if shape.adapted else ())
        logits = self.ops.resolve(self.model.head(Activation(hidden), batch))[: len(rows)]
        if group := self.ops.group:
            each = len(group.shard.part(self.ops.sites.vocab, VOCAB_STEP))
            logits = group.join_columns(logits[:, :each])[:, : self.ops.sites.vocab]
        vocab = self.ops.sites.head.slices[0].shape[0]
        sizes = [(each and each[0].footprint.vocab) or vocab for each in adapters]
        if set(sizes) == {vocab}:
            return logits[:, :vocab]
        ids = torch.arange(logits.shape[1], device=logits.device)
        return logits.masked_fill_(ids >= upload(np.array(sizes), ids.device)[:, None], -torch.inf)

    def _layers(self, batch: Batch) -> None:
        sampled = self._sampler.last.index_select(0, (~batch.tokens).clamp(0))
        tokens = batch.tokens.where(batch.tokens >= 0, sampled)
        self._hidden[: batch.shape.rows] = self.model(tokens, batch)

    def _score(self, step: Step, chunk: Chunk, row: int) -> None:
        """In pieces, since a whole chunk's logits would not fit."""
        sampling = self._sampler.requests[chunk.slot].sampling
        asked = sampling.prompt_logprobs or 0, sampling.logprob_token_ids
        for at in range(0, len(chunk.targets), self.shapes.head_rows):
            targets = np.array(chunk.targets[at : at + self.shapes.head_rows])
            rows = range(row + at, row + at + len(targets))
            logits = self.logits(rows, [_of_head(chunk)] * len(rows))
            found = Logprobs.of(logits, upload(targets, self.ops.device), [asked] * len(rows))
            step.scores.append((chunk.slot, found))


def _of_head(chunk: Chunk) -> Adapters:
    return chunk.adapters and tuple(each for each in chunk.adapters if each.footprint.head)
