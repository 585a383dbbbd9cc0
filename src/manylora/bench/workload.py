"""Which requests a benchmark sends, and when."""

import random
from enum import StrEnum
from itertools import accumulate

import msgspec

from manylora.spec.sampling import Sampling

MIXED_RANKS = (8, 16, 8, 16, 32, 8, 16, 8, 16, 64)


class Popularity(StrEnum):
    ZIPF = "zipf"  # adapter i is drawn with weight 1 / (i + 1)
    UNIFORM = "uniform"
    CYCLE = "cycle"  # each in turn


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    requests: int
    input_len: int
    output_len: int
    concurrency: int | None = None  # the most requests that are open at once
    rate: float | None = None  # Poisson arrivals a second; None: as soon as there is room
    adapters: int = 0
    popularity: Popularity = Popularity.ZIPF
    ranks: tuple[int, ...] = (16,)  # of generated adapters, in a cycle
    dora: bool = False  # generated adapters have a gain on each output too
    replacements: int = 0  # of the one adapter that all requests then run on
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.output_len,
            temperature=self.temperature,
            top_p=self.top_p,
            ignore_eos=True,
        )

    def rank(self, adapter: int) -> int:
        return self.ranks[adapter % len(self.ranks)]

    def draws(self) -> list[int]:
        """The index of each request's adapter. Empty if there are none."""
        if not self.adapters:
            return []
        if self.popularity is Popularity.CYCLE:
            return [i % self.adapters for i in range(self.requests)]
        zipf = self.popularity is Popularity.ZIPF
        weights = [1 / (i + 1) for i in range(self.adapters)] if zipf else None
        return random.Random(self.seed).choices(range(self.adapters), weights, k=self.requests)

    def arrivals(self) -> list[float]:
        """When each request is due, in seconds after the first."""
        if self.rate is None:
            return [0.0] * self.requests
        stream = random.Random(f"arrivals {self.seed}")
        return [0.0, *accumulate(stream.expovariate(self.rate) for _ in range(self.requests - 1))]

    def prompts(self, vocab: int) -> list[list[int]]:
        """New on every call, whatever the seed, or a second run would hit the prefix cache."""
        stream = random.Random()
        return [stream.choices(range(vocab), k=self.input_len) for _ in range(self.requests)]

    def warm_up(self) -> "Workload":
        """A few short requests of the same kind, to send before the clock starts."""
        return msgspec.structs.replace(
            self,
            requests=min(self.requests, self.concurrency or self.requests, 4),
            input_len=min(self.input_len, 512),
            output_len=min(self.output_len, 8),
            rate=None,
            replacements=0,
            adapters=min(self.adapters, 1),
        )
