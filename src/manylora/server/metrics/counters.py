"""What all requests have added up to. These are plain numbers, since each token updates them."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from aiohttp import web

#: The upper bounds of a latency histogram's buckets, in seconds.
BOUNDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class LatencyHistogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # for each bucket, and then for all that is longer
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds


class Usage:
    """How much one adapter, the base model or the whole server has been used.

    Each sequence counts as a request, from its first token on. A prompt's tokens count once,
    however many samples it has, as in a reply's `usage`.
    """

    def __init__(self) -> None:
        self.requests = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.time_to_first_token = LatencyHistogram()
        self.request_latency = LatencyHistogram()


class ServerCounters:
    """The totals since the server started, for `/metrics` and `/v1/adapters`."""

    def __init__(self) -> None:
        self.total = Usage()
        self.base = Usage()  # of the requests without an adapter
        # By name. The latest used is last, since `/metrics` shows only the most recently used.
        self.adapters: OrderedDict[str, Usage] = OrderedDict()
        self.queue_time = LatencyHistogram()
        self.inter_token_latency = LatencyHistogram()
        self.finish_reasons: Counter[str] = Counter(stop=0, length=0, abort=0, error=0)
        self.http_requests: Counter[tuple[str, int]] = Counter()  # by route and status

    def usages_for(self, names: Sequence[str]) -> list[Usage]:
        """All that a sequence with these adapters adds to. It counts in full for each one."""
        if not names:
            return [self.total, self.base]
        usages = [self.total]
        for name in names:
            if name not in self.adapters:
                self.adapters[name] = Usage()
            self.adapters.move_to_end(name)
            usages.append(self.adapters[name])
        return usages

    def keep_only(self, names: Iterable[str]) -> None:
        """Drop the usage of every adapter but these. `/metrics` passes those that still exist."""
        for name in self.adapters.keys() - names:
            del self.adapters[name]


COUNTERS = web.AppKey("counters", ServerCounters)
