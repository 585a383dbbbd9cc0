"""The requests under way, and what all requests have added up to. Plain numbers, to be cheap."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from time import monotonic

from aiohttp import web

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.query import Query
from manylora.spec.messages import Output

BOUNDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # up to each bound, and beyond the last
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds


class Usage:
    """Each sequence counts as a request, from its first token on."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token, self.whole = Durations(), Durations()


class Traffic:
    def __init__(self) -> None:
        self.draining = False
        self.handlers = 0  # that run now, on any route
        self.flights: set[Flight] = set()
        self.queued = 0  # sequences that wait for their first token
        self.total, self.base = Usage(), Usage()
        self.adapters: OrderedDict[str, Usage] = OrderedDict()  # the one used last is last
        self.queue_time, self.gaps = Durations(), Durations()
        self.finishes: Counter[str] = Counter(stop=0, length=0, abort=0, error=0)
        self.replies: Counter[tuple[str, int]] = Counter()  # by route and status

    def usages(self, names: Sequence[str]) -> list[Usage]:
        """Those that a query counts for. A mix counts for each member."""
        for name in names:
            self.adapters[name] = self.adapters.get(name) or Usage()
            self.adapters.move_to_end(name)
        return [self.total, *([self.adapters[name] for name in names] or [self.base])]

    def keep(self, names: Iterable[str]) -> None:
        for name in self.adapters.keys() - names:
            del self.adapters[name]


class Flight:
    """One request's sequences, from their admission to `close`."""

    def __init__(
        self, traffic: Traffic, queries: Sequence[Query], ids: Sequence[str], members: Sequence[str]
    ) -> None:
        self._traffic, self._ids = traffic, ids
        self._names = [[*dict.fromkeys(members)] or query.names for query in queries]
        self._arrived = monotonic()
        self._owners = [i for i, query in enumerate(queries) for _ in range(query.sampling.n)]
        self._latest: dict[int, float] = {}  # when each sequence had its last token
        self._aborted: set[int] = set()
        self._generation: Generation | None = None
        self._usages: list[list[Usage]] = []
        self.summary = ""  # for the log, once it is closed
        traffic.flights.add(self)
        traffic.queued += len(self._owners)

    def follow(self, generation: Generation) -> None:
        usages = [*map(self._traffic.usages, self._names)]
        self._usages = [usages[owner] for owner in self._owners]
        self._generation, generation.watch = generation, self._note
        generation.abort(self._aborted)

    def abort(self, id: str | None) -> None:
        """As in SGLang, "x" also stands for the "x_0", "x_1", ... of a batch."""
        hit = {at for at, own in enumerate(self._ids) if id == own or own == f"{id}_{at}"}
        if id is None or hit:
            whole = id is None or len(self._ids) != len(self._names)
            self._aborted |= {i for i, owner in enumerate(self._owners) if whole or owner in hit}
            if self._generation:
                self._generation.abort(self._aborted)

    def close(self) -> None:
        self._traffic.flights.remove(self)
        self._traffic.queued -= len(self._owners) - len(self._latest)
        if generation := self._generation:
            generation.watch = None  # or the two would wait for the collector
            choices, otherwise = generation.choices, "error" if generation.failed else "abort"
            finishes = Counter(choice.finish_reason or otherwise for choice in choices)
            self._traffic.finishes.update(finishes)
            names = [*dict.fromkeys(name for names in self._names for name in names)]
            self.summary = (
                f"{f' id={self._ids[0]!r:.100}' if self._ids else ''} adapters={names!r:.300}"
                f" prompt_tokens={sum(len(choice.prompt) for choice in choices)}"
                f" generated_tokens={sum(len(choice.token_ids) for choice in choices)}"
                f" finish={','.join(finishes)}"
            )
            self._generation = None

    def _note(self, choice: Choice, output: Output) -> None:
        now, usages = monotonic(), self._usages[choice.index]
        if latest := self._latest.get(choice.index):
            self._traffic.gaps.add(now - latest)
        else:
            self._traffic.queued -= 1
            self._traffic.queue_time.add(output.queued or 0)
            for usage in usages:
                usage.requests += 1
                usage.prompt_tokens += len(choice.prompt)
                usage.cached_tokens += choice.cached_tokens
                usage.first_token.add(now - self._arrived)
        self._latest[choice.index] = now
        for usage in usages:
            usage.generated_tokens += output.token is not None
            if choice.finish_reason:
                usage.whole.add(now - self._arrived)


TRAFFIC = web.AppKey("traffic", Traffic)
FLIGHT = web.RequestKey("flight", Flight)
