"""Which requests a benchmark sends, and when."""

import random
from enum import StrEnum
from itertools import accumulate

import msgspec

from manylora.spec.sampling import Sampling

MIXED_RANKS = (8, 16, 8, 16, 32, 8, 16, 8, 16, 64)  # what `--rank mixed` stands for


class Popularity(StrEnum):
    """How requests draw their adapters."""

    ZIPF = "zipf"  # adapter i is drawn with weight 1 / (i + 1)
    UNIFORM = "uniform"
    CYCLE = "cycle"  # each in turn


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    """Requests of equal length, with random prompts. Lengths are in tokens."""

    requests: int
    input_len: int
    output_len: int
    concurrency: int | None = None  # the most requests that are open at once
    rate: float | None = None  # Poisson arrivals a second; None: all are due at once
    adapters: int = 0  # how many there are to draw from; 0: the base model
    popularity: Popularity = Popularity.ZIPF
    ranks: tuple[int, ...] = (16,)  # generated adapters take these in turn
    dora: bool = False  # whether generated adapters are DoRA
    routed_experts: bool = True  # whether generated adapters also target an MoE's routed experts
    replacements: int = 0  # if not 0, all requests run on one adapter, replaced so many times
    n: int = 1  # answers to each prompt
    logprobs: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.output_len,
            n=self.n,
            logprobs=self.logprobs,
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
        weights = None
        if self.popularity is Popularity.ZIPF:
            weights = [1 / (i + 1) for i in range(self.adapters)]
        return random.Random(self.seed).choices(range(self.adapters), weights, k=self.requests)

    def arrivals(self) -> list[float]:
        """When each request is due, in seconds after the first."""
        if self.rate is None:
            return [0.0] * self.requests
        rng = random.Random(f"arrivals {self.seed}")
        pauses = [rng.expovariate(self.rate) for _ in range(self.requests - 1)]
        return [0.0, *accumulate(pauses)]

    def prompts(self, vocab: int) -> list[list[int]]:
        """Random prompts. They ignore the seed, so that a second run misses the prefix cache."""
        rng = random.Random()
        return [rng.choices(range(vocab), k=self.input_len) for _ in range(self.requests)]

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
