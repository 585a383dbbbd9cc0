"""Which part of each matrix one rank holds under tensor parallelism.

A *site* is one linear layer as the engine runs it. It may fuse several of the checkpoint's modules,
such as q_proj, k_proj and v_proj; each of those is a *slice* of its output. Base weights are loaded
and adapters are packed by the same sites, so the two cannot disagree. An adapter's *directory* is
its table of contents in device memory, with an entry for each site and norm.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from math import gcd
from typing import NamedTuple

# An MLP's width is divided at multiples of one of these. The first suits the kernels' tiles best,
# and no quantized group straddles it.
_WIDTH_UNITS = (128, 64, 32, 16)


@dataclass(frozen=True)
class Run:
    """A matrix's rows or columns from `start` to `stop`, padded with zeros to a length of `size`.

    All ranks' parts have the same size, so where a matrix does not divide evenly some are padded.
    """

    start: int
    stop: int
    size: int

    @classmethod
    def whole(cls, size: int) -> "Run":
        return cls(0, size, size)

    def __len__(self) -> int:
        return self.size

    def at(self, start: int) -> "Run":
        """The same run, moved to another start."""
        return Run(start, start + self.stop - self.start, self.size)

    def times(self, unit: int) -> "Run":
        """From a run of heads, say, to the run of their dimensions."""
        return Run(self.start * unit, self.stop * unit, self.size * unit)


class Cut(NamedTuple):
    """One dimension of a matrix, and this rank's part of it."""

    total: int
    mine: Run

    def times(self, unit: int) -> "Cut":
        return Cut(self.total * unit, self.mine.times(unit))


@dataclass(frozen=True)
class Shard:
    """One of the ranks that a model's matrices are divided over."""

    rank: int = 0
    size: int = 1
    # With data-parallel attention, the ranks form so many DP groups. Each has its own requests, and
    # its own copy of all weights but the routed experts.
    dp_groups: int = 1
    # With expert parallelism, the ranks divide the experts and not each expert's width.
    whole_experts: bool = False

    @property
    def dp_group(self) -> int:
        """The DP group that this rank is in."""
        return self.rank * self.dp_groups // self.size

    @property
    def in_dp_group(self) -> "Shard":
        """This rank's number and the number of ranks, both counted within its DP group."""
        group_size = self.size // self.dp_groups
        return Shard(self.rank % group_size, group_size)

    def part(self, total: int, unit: int = 1) -> Run:
        """This rank's part of `total` rows, which are cut only at multiples of `unit`."""
        units_per_rank = -(-total // (unit * self.size))
        size = units_per_rank * unit
        start = min(self.rank * size, total)
        return Run(start, min(start + size, total), size)

    def heads(self, heads: int, kv_heads: int) -> tuple[Run, Run]:
        """This rank's query heads and KV heads.

        A KV head stays with all its query heads. With at least twice as many ranks as KV heads,
        several ranks hold a copy of one, and divide its query heads.
        """
        queries_per_kv = heads // kv_heads
        copies = self.kv_copies(kv_heads)
        if copies == 1:
            my_kv_heads = self.part(kv_heads)
            return my_kv_heads.times(queries_per_kv), my_kv_heads
        kv_head, copy = divmod(self.rank, copies)
        queries = Shard(copy, copies).part(queries_per_kv)
        if kv_head >= kv_heads:  # a rank that is left over holds only padding
            return Run(0, 0, len(queries)), Run(0, 0, 1)
        return queries.at(kv_head * queries_per_kv + queries.start), Run(kv_head, kv_head + 1, 1)

    def kv_copies(self, kv_heads: int) -> int:
        """How many neighbouring ranks hold the same KV head."""
        return max(self.size // kv_heads, 1)


@dataclass(frozen=True)
class Slice:
    """This rank's outputs of one checkpoint module.

    Where the site is padded beyond the module's `shape`, the weights are zeros.
    """

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    outputs: Run
    # A module may give several things, as Mamba-2's in_proj does, with a run of each on every rank.
    # Those runs are gathered side by side, each with its padding, and `outputs` spans the result.
    gathered: tuple[Run, ...] = ()

    @property
    def runs(self) -> tuple[Run, ...]:
        """This rank's outputs, counted within the whole module."""
        return self.gathered or (self.outputs,)


@dataclass(frozen=True)
class Site:
    """One matrix product, whose output is its slices side by side.

    The embedding counts as one: its inputs are the vocabulary, and its outputs the hidden state.
    """

    index: int  # its entry in each adapter's directory
    slices: tuple[Slice, ...]
    inputs: Run
    bias: bool = False  # whether the base model has one here
    # Whether this rank adds biases, the base's or an adapter's. Before an all-reduce only one does.
    shifts: bool = True
    experts: Run | None = None  # at a site of routed experts, those of which this rank has a matrix

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """Where each slice starts in the output, and where the last one ends."""
        return (0, *accumulate(len(part.outputs) for part in self.slices))

    def reordered(self, *order: int) -> "Site":
        """The same site with its slices in another order, where the kernels need that."""
        return replace(self, slices=tuple(self.slices[index] for index in order))


#: Sites by the short names under which a layer looks them up, such as "qkv" and "down".
Roles = dict[str, Site]


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, whose weight an adapter may replace."""

    index: int  # its entry in each adapter's directory
    size: int


class SiteMaker:
    """Makes one rank's sites and norms, and numbers them in the order of the calls."""

    def __init__(self, world: Shard, has_scale_groups: bool) -> None:
        """`has_scale_groups` says that weights are quantized in groups, which no cut may split."""
        self.world = world  # this rank among all, over which routed experts are divided
        self.shard = world.in_dp_group  # this rank in its DP group, over which the rest is divided
        self._width_units = _WIDTH_UNITS[:1] if has_scale_groups else _WIDTH_UNITS
        self._indices = count()

    def mlp_width(self, total: int, over: Shard | None = None) -> Cut:
        """Divide an MLP's width in the largest unit that pads it by at most a 32nd.

        If none does, the smallest is used. With scale groups only the largest unit is allowed,
        however much it pads. `over` are the ranks that divide the width, by default `shard`.
        """
        shard = over or self.shard
        for unit in self._width_units:
            mine = shard.part(total, gcd(total, unit))
            if len(mine) * shard.size <= total + total // 32:
                break
        return Cut(total, mine)

    def column_parallel(
        self,
        inputs: int,
        outputs: dict[str, Cut] | list[tuple[str, Cut]],
        bias: bool = False,
        fused: str | None = None,
    ) -> Site:
        """One site for modules with the same input, whose outputs are divided over the ranks.

        A list of `outputs` may name a module twice, as where k_proj gives the values too. `fused`
        names the one module that holds them all, if the checkpoint stores them so.
        """
        cuts = list(outputs.items()) if isinstance(outputs, dict) else outputs
        all_outputs = sum(cut.total for _, cut in cuts)
        slices = []
        offset = 0
        for module, cut in cuts:
            if fused is None:
                slices.append(Slice(module, (cut.total, inputs), cut.mine))
            else:
                mine = cut.mine.at(offset + cut.mine.start)
                slices.append(Slice(fused, (all_outputs, inputs), mine))
            offset += cut.total
        return Site(next(self._indices), tuple(slices), Run.whole(inputs), bias)

    def gathered(self, module: str, inputs: int, outputs: list[Cut], bias: bool = False) -> Site:
        """A site with one slice, of a module whose `outputs` are each divided over the ranks."""
        all_outputs = sum(cut.total for cut in outputs)
        if self.shard.size == 1:
            return self.replicated(module, inputs, all_outputs, bias)
        runs = []
        offset = 0
        for cut in outputs:
            runs.append(cut.mine.at(offset + cut.mine.start))
            offset += cut.total
        # Kernels need aligned rows to be fast, so the last run fills the output up.
        filling = -sum(map(len, runs)) % _WIDTH_UNITS[-1]
        runs[-1] = replace(runs[-1], size=len(runs[-1]) + filling)
        part = Slice(module, (all_outputs, inputs), Run.whole(sum(map(len, runs))), tuple(runs))
        return Site(next(self._indices), (part,), Run.whole(inputs), bias)

    def row_parallel(self, module: str, inputs: Cut, outputs: int, bias: bool = False) -> Site:
        """A site whose inputs are divided over the ranks. Its output needs an all-reduce."""
        whole = Slice(module, (outputs, inputs.total), Run.whole(outputs))
        return Site(next(self._indices), (whole,), inputs.mine, bias, shifts=self.shard.rank == 0)

    def replicated(self, module: str, inputs: int, outputs: int, bias: bool = False) -> Site:
        """A site of which every rank holds all."""
        return self.column_parallel(inputs, {module: Cut(outputs, Run.whole(outputs))}, bias)

    def norm(self, size: int) -> Norm:
        return Norm(next(self._indices), size)
