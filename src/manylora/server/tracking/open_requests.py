"""The requests that the server is answering now, and how each of them is counted.

A request has one or more prompts, and each prompt has `n` sequences. They are numbered through the
request, like its choices. A sequence is *waiting* until its first token, and then *running*.
A `Query` is one prompt with its adapter.
"""

from collections import Counter
from collections.abc import Sequence
from time import monotonic

from aiohttp import web

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.server.metrics.counters import ServerCounters, Usage
from manylora.server.tracking.queue_limiter import QueueLimiter, count_down
from manylora.server.tracking.request_log import RequestUsage
from manylora.server.tracking.start_queue import StartQueue
from manylora.spec.messages import Output

_MAX_LOGGED_ADAPTERS = 32  # each of a request's thousands of prompts may have another


class OpenRequests:
    """What is under way in one server."""

    def __init__(self) -> None:
        self.draining = False  # new requests are refused, as the server is shutting down
        #: The pause or sleep that keeps new requests out, in words. Only `Suspension` sets it.
        self.refusal: str | None = None
        self.handlers = 0  # HTTP requests in progress, on any route
        self.trackers: set[RequestTracker] = set()  # one for each of those that generates
        self.queue = QueueLimiter()
        self.starts = StartQueue()
        # The engine knows adapters only by their content, so their names are counted here.
        # The metrics and the adapters' cards show these counts of running sequences.
        self.running_by_name: Counter[str] = Counter()


class RequestTracker:
    """Follows one request from its admission to `close`, for the queue, metrics, log and abort."""

    def __init__(
        self,
        open_requests: OpenRequests,
        counters: ServerCounters,
        queries: Sequence[Query],
        ids: Sequence[str],
        names: Sequence[Sequence[str]],
    ) -> None:
        """`ids` are for `abort`: one for the request, or one for each query.

        `names` has the adapters under which each query is counted.
        """
        self._open_requests = open_requests
        self._counters = counters
        self._ids = ids
        self._tenant: str | None = None
        self._arrived = monotonic()
        self._generation: Generation | None = None
        # Of the sequence that starts first:
        self._queue_seconds: float | None = None
        self._first_token_seconds: float | None = None
        # By prompt:
        self._names = names
        self._usages: list[list[Usage]] = []
        self._first_sequence: list[int] = []
        self._counted_prompts: set[int] = set()
        # By sequence:
        self._prompt_of: list[int] = []
        self._waiting: set[int] = set()
        self._running: dict[int, float] = {}  # the time of its latest token
        self._aborted: set[int] = set()
        for prompt, query in enumerate(queries):
            self._first_sequence.append(len(self._prompt_of))
            self._prompt_of += [prompt] * query.sampling.n

    @property
    def is_generating(self) -> bool:
        """Whether some sequence has yet to finish. The reply may still be on its way afterwards.

        `/pause` and `/sleep` wait until this is false for all requests, except in the mode "keep".
        """
        return bool(self._waiting or self._running)

    def admit(self, max_queued: int, tenant: str | None) -> None:
        """Join the queue, or raise a 429 or a 503. After joining, `close` must follow.

        `max_queued` is the limit on waiting sequences. `tenant` is the id of the customer who sent
        the request, if any, whose sequences count together for their share of the queue.
        """
        if self._open_requests.refusal is not None:
            raise web.HTTPServiceUnavailable(
                text=f"the server is {self._open_requests.refusal}. Try again later.",
                headers={"Retry-After": "1"},
            )
        sequences = [self._names[prompt] for prompt in self._prompt_of]
        self._open_requests.queue.admit(sequences, max_queued, tenant)
        self._tenant = tenant
        self._open_requests.trackers.add(self)
        self._waiting = set(range(len(sequences)))

    def follow(self, generation: Generation) -> None:
        """Count this generation's outputs from now on."""
        self._usages = [self._counters.usages_for(names) for names in self._names]
        self._generation = generation
        generation.on_output = self._count_output
        self._apply_aborts()  # those that came while the prompts were being tokenized

    def abort(self, id: str | None) -> None:
        """Abort the sequences that have this id, or all if it is None.

        As in SGLang, "x" also stands for the ids "x_0", "x_1", ... of a batch.
        """
        matching = {index for index, each in enumerate(self._ids) if each in (id, f"{id}_{index}")}
        one_id_for_all = len(self._ids) != len(self._names)
        if id is None or (matching and one_id_for_all):
            self._aborted.update(range(len(self._prompt_of)))
        elif matching:
            self._aborted.update(
                sequence for sequence, prompt in enumerate(self._prompt_of) if prompt in matching
            )
        self._apply_aborts()

    def close(self) -> RequestUsage | None:
        """Stop counting the request as open, and return its usage if it reached the engine."""
        self._open_requests.trackers.remove(self)
        for sequence in [*self._waiting, *self._running]:
            self._count_as_ended(sequence)
        generation = self._generation
        if generation is None:
            return None
        # The two refer to each other, and would otherwise wait for the garbage collector.
        generation.on_output = None
        self._generation = None

        choices = generation.choices
        if_unfinished = "error" if generation.failed else "abort"
        finish_reasons = Counter(choice.finish_reason or if_unfinished for choice in choices)
        self._counters.finish_reasons.update(finish_reasons)
        all_names = list(dict.fromkeys(name for names in self._names for name in names))
        first_samples = [choices[first] for first in self._first_sequence]
        digests = dict.fromkeys(choice.adapter_digest for choice in first_samples)
        return RequestUsage(
            adapters=all_names[:_MAX_LOGGED_ADAPTERS],
            digests=[digest for digest in digests if digest][:_MAX_LOGGED_ADAPTERS],
            prompt_tokens=sum(len(choice.prompt) for choice in first_samples),
            cached_tokens=sum(choice.cached_tokens for choice in first_samples),
            generated_tokens=sum(len(choice.token_ids) for choice in choices),
            finish=list(finish_reasons),
            queue_seconds=self._queue_seconds,
            first_token_seconds=self._first_token_seconds,
        )

    def _apply_aborts(self) -> None:
        if self._generation is not None and self._aborted:
            self._generation.abort(self._aborted)
            for sequence in self._aborted:
                self._count_as_ended(sequence)
            self._aborted.clear()

    def _count_output(self, choice: Choice, output: Output) -> None:
        now = monotonic()
        sequence = choice.index
        usages = self._usages[self._prompt_of[sequence]]
        if sequence in self._running:
            self._counters.inter_token_latency.add(now - self._running[sequence])
        else:
            self._count_first_output(choice, output, now)
        self._running[sequence] = now
        if output.token is not None:
            for usage in usages:
                usage.generated_tokens += 1
        if choice.finish_reason:
            self._count_as_ended(sequence)
            for usage in usages:
                usage.request_latency.add(now - self._arrived)

    def _count_first_output(self, choice: Choice, output: Output, now: float) -> None:
        """Move a sequence from waiting to running, and count its prompt if no other sample has."""
        prompt = self._prompt_of[choice.index]
        self._waiting.remove(choice.index)
        self._open_requests.queue.release(self._names[prompt], self._tenant)
        self._open_requests.running_by_name.update(self._names[prompt])
        self._counters.queue_time.add(output.queued or 0)
        if self._first_token_seconds is None:
            self._queue_seconds = output.queued
            self._first_token_seconds = now - self._arrived
        for usage in self._usages[prompt]:
            usage.requests += 1  # as in vLLM's metrics, each of `n` samples counts as one
            usage.time_to_first_token.add(now - self._arrived)
            if prompt not in self._counted_prompts:
                usage.prompt_tokens += len(choice.prompt)
            # Only a prompt's first sample counts, as in the usage that the API's reply reports.
            if choice.index == self._first_sequence[prompt]:
                usage.cached_tokens += choice.cached_tokens
        self._counted_prompts.add(prompt)

    def _count_as_ended(self, sequence: int) -> None:
        names = self._names[self._prompt_of[sequence]]
        if sequence in self._waiting:
            self._waiting.remove(sequence)
            self._open_requests.queue.release(names, self._tenant)
        elif sequence in self._running:
            del self._running[sequence]
            count_down(self._open_requests.running_by_name, names)


OPEN_REQUESTS = web.AppKey("open_requests", OpenRequests)
