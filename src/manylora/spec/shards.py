"""Which part of a matrix one rank holds."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from math import gcd

_BLOCK = 128  # an MLP is divided at multiples of this, which suits tiles and quantized groups


@dataclass(frozen=True)
class Run:
    """A matrix's rows or columns from `start` to `stop`, and zeros up to a length of `size`."""

    start: int
    stop: int
    size: int

    @classmethod
    def whole(cls, size: int) -> "Run":
        return cls(0, size, size)

    def __len__(self) -> int:
        return self.size

    def at(self, start: int) -> "Run":
        return Run(start, start + self.stop - self.start, self.size)

    def times(self, unit: int) -> "Run":
        return Run(self.start * unit, self.stop * unit, self.size * unit)


Cut = tuple[int, Run]


@dataclass(frozen=True)
class Shard:
    """One of the ranks that a model's matrices are divided over. All get parts of one size."""

    rank: int = 0
    size: int = 1
    groups: int = 1  # each has its own requests, and a copy of all but the routed experts
    whole_experts: bool = False  # ranks divide the experts, and not each one's width

    @property
    def group(self) -> int:
        return self.rank * self.groups // self.size

    @property
    def in_group(self) -> "Shard":
        return Shard(self.rank % (size := self.size // self.groups), size)

    def part(self, total: int, unit: int = 1) -> Run:
        each = -(-total // (unit * self.size)) * unit
        return Run(min(self.rank * each, total), min((self.rank + 1) * each, total), each)

    def heads(self, heads: int, kv_heads: int) -> tuple[Run, Run]:
        """Whole groups of query heads. With more ranks than groups, several ranks divide one."""
        group, sharing = heads // kv_heads, max(self.size // kv_heads, 1)
        if sharing == 1:
            keys = self.part(kv_heads)
            return keys.times(group), keys
        index, place = divmod(self.rank, sharing)
        queries = Shard(place, sharing).part(group)
        if index >= kv_heads:
            return Run(0, 0, len(queries)), Run(0, 0, 1)
        return queries.at(index * group + queries.start), Run(index, index + 1, 1)


@dataclass(frozen=True)
class Slice:
    """A run of one checkpoint module's outputs. Outputs and inputs past its shape are zeros."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    outputs: Run


@dataclass(frozen=True)
class Site:
    """One matrix product, whose output is its slices side by side.

    The embedding counts as one: its inputs are the vocabulary, its outputs the hidden state.
    """

    index: int  # its entry in each adapter's directory
    slices: tuple[Slice, ...]
    inputs: Run
    bias: bool = False
    shifts: bool = True  # whether biases, adapters' too, apply: to a sum, only one rank adds them
    experts: Run | None = None  # then each of these has such a matrix, under the same names

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """Where each slice starts in the output, and where the last one ends."""
        return (0, *accumulate(len(part.outputs) for part in self.slices))


@dataclass(frozen=True)
class Norm:
    index: int  # its entry in each adapter's directory
    size: int


class Cutter:
    """Makes sites and norms, and numbers them. A `Cut` is a whole size and a rank's part of it."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self._indices = shard, count()

    def inner(self, size: int, shard: Shard | None = None) -> Cut:
        return size, (shard or self.shard).part(size, gcd(size, _BLOCK))

    def column(
        self, inputs: int, parts: dict[str, Cut], bias: bool = False, fused: str = ""
    ) -> Site:
        """Modules with the same inputs. If they are `fused`, that one module holds them all."""
        slices, before, whole = [], 0, sum(size for size, _ in parts.values())
        for module, (size, run) in parts.items():
            if fused:
                slices.append(Slice(fused, (whole, inputs), run.at(before + run.start)))
            else:
                slices.append(Slice(module, (size, inputs), run))
            before += size
        return Site(next(self._indices), tuple(slices), Run.whole(inputs), bias)

    def row(self, module: str, inputs: Cut, outputs: int, bias: bool = False) -> Site:
        """Its output is still to be summed over the ranks."""
        whole = Slice(module, (outputs, inputs[0]), Run.whole(outputs))
        return Site(next(self._indices), (whole,), inputs[1], bias, self.shard.rank == 0)

    def whole(self, module: str, inputs: int, outputs: int, bias: bool = False) -> Site:
        """Every rank holds all of it."""
        return self.column(inputs, {module: (outputs, Run.whole(outputs))}, bias)

    def norm(self, size: int) -> Norm:
        return Norm(next(self._indices), size)
