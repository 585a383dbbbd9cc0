"""A stand-in for the runner that computes nothing, but knows what each cell of each page holds."""

import struct
import zlib
from concurrent.futures import Future
from copy import deepcopy
from itertools import cycle
from types import SimpleNamespace

from msgspec.structs import replace

from manylora.runner.drafts import accepted_samples, with_draft_rows
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.messages import Logprob
from manylora.spec.plan import Sample, StepResult

VOCAB = 50
APART = 1000  # page numbers here tell the attention groups' pools apart


def choose(request, tokens, long):
    """A token that depends on all that a real one does."""
    facts = request.adapters, request.sampling.seed, long, tokens
    return zlib.crc32(repr(facts).encode()) % VOCAB


def named_pages(chunk):
    pages = memoryview(
        b"".join((*chunk.block_tables, chunk.state_pages, *chunk.draft_state_pages))
    ).cast("i")
    return [chunk.dp_group * APART + page for page in pages if page >= 0]


class Threads:
    """An executor whose jobs run when the test says so."""

    def __init__(self):
        self.jobs = []

    def submit(self, job):
        self.jobs.append((job, future := Future()))
        return future

    def finish(self, index):
        job, future = self.jobs.pop(index)
        future.set_result(job())


class HostCache:
    def __init__(self, device):
        self._device, self._pages, self._arrived = device, {}, []
        self.copies = []
        self.prefix_copies = []

    def write(self, adapter, pages):
        assert not {page for load in self.copies for page in load.source} & set(pages)
        self._pages.update({page: (adapter.digest, i) for i, page in enumerate(pages)})

    def load(self, load):
        load = replace(
            load, pages=[i // len(load.source) * APART + p for i, p in enumerate(load.pages)]
        )
        assert not self._device.busy_pages() & set(load.pages), "a copy overwrites a page in use"
        for page in load.pages:
            self._device.pages.pop(page, None)
        self.copies.append(load)

    def finish(self):
        load = self.copies.pop(0)
        assert len(load.pages) == self._device.groups * len(load.source)
        for (i, source), page in zip(cycle(enumerate(load.source)), load.pages):
            assert self._pages[source] == (load.digest, i)
            self._device.pages[page] = load.digest, i
        self._device.tables[load.pages[0]] = load.pages
        self._arrived.append(load.digest)

    def start_prefix_copy(self, copy):
        copy = replace(copy, pool_pages=[copy.dp_group * APART + p for p in copy.pool_pages])
        if not copy.to_host:
            assert not self._device.busy_pages() & set(copy.pool_pages)
            for page in copy.pool_pages:
                self._device.pages.pop(page, None)
        self.prefix_copies.append(copy)

    def finish_prefix_copy(self, index=0):
        """It takes what the pages hold now, so one that a step has overwritten shows."""
        copy = self.prefix_copies.pop(index)
        for in_pool, on_host in zip(copy.pool_pages, copy.host_pages, strict=True):
            if copy.to_host:
                self._pages[on_host] = deepcopy(self._device.pages.get(in_pool))
            else:
                self._device.pages[in_pool] = deepcopy(self._pages[on_host])
        self._arrived.append(copy.name)

    @property
    def copying(self):
        return bool(self.copies or self.prefix_copies or self._arrived)

    def arrived(self):
        arrived, self._arrived = self._arrived, []
        return arrived


class Device:
    """A page is a list of KV cells, or the digest and index of a piece of an adapter."""

    on_gpu = True

    def __init__(self, limits, long_after, groups, cache_groups, state_pages):
        self.groups = groups
        tables = sum(group.pages_per_block for group in cache_groups)
        layout = SimpleNamespace(
            page_bytes=1024, groups=cache_groups, tables=tables, state_pages=state_pages
        )
        self._cache_groups = cache_groups
        config = SimpleNamespace(limits=limits, layout=layout, sites=None)
        self.ops = SimpleNamespace(config=config, compiled_kernels=int)
        self.host_cache = HostCache(self)
        self.pages = {}
        self.tables = {}  # an adapter's pages, by its first
        self.steps = []  # in flight
        self.computed = 0  # tokens
        self.overflowing = set()  # the requests whose next logits are NaN
        self._long_after = long_after or limits.length
        self._slots = {}  # a request, and its tokens

    def busy_pages(self):
        """Those that a step or a copy in flight names."""
        pages = {page for load in self.host_cache.copies for page in load.pages}
        for copy in self.host_cache.prefix_copies:
            pages.update(() if copy.to_host else copy.pool_pages)
        for chunk in (chunk for step in self.steps for chunk in step.plan.chunks):
            pages.update(named_pages(chunk), *(self.tables[each.page] for each in chunk.adapters))
        return pages

    def forward(self, plan):
        self._check_budgets(plan)
        for load in plan.loads:
            self.host_cache.load(load)
        for copy in plan.prefix_copies:
            self.host_cache.start_prefix_copy(copy)
        for start in plan.starts:
            assert all(c.slot != start.slot for step in self.steps for c in step.plan.chunks)
            self._slots[start.slot] = start.request, start.request.prompt + start.output
        assert not any(chunk.drafts for step in self.steps for chunk in step.plan.chunks)
        rows = with_draft_rows(plan.chunks, self._cache_groups)
        step = SimpleNamespace(plan=plan, result=StepResult(), rows=[], samples=[])
        for chunk in rows:
            self._write(chunk, plan)
            self._advance_state(chunk, plan)
            self.computed += chunk.count
        for chunk in rows:
            self._read(chunk, step)
        if plan.chunks:
            self.steps.append(step)
        return step

    def sample(self, step, masks):
        step.result.samples = accepted_samples(step.rows, step.samples)
        for chunk in step.plan.chunks:
            if chunk.sample:
                samples = step.result.samples[chunk.slot]
                self._slots[chunk.slot][1].extend(sample.token for sample in samples)

    def result(self, step):
        assert step is self.steps.pop(0)
        return step.result

    def _check_budgets(self, plan):
        limits, chunks = self.ops.config.limits, plan.chunks
        assert len(self.steps) <= 1
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        chunks = with_draft_rows(chunks, self._cache_groups)
        assert len(chunks) <= limits.chunks
        for group in range(self.groups):
            assert sum(chunk.count for chunk in chunks if chunk.dp_group == group) <= limits.tokens
        ranks = sum(c.count * each.footprint.rank for c in chunks for each in c.adapters)
        assert ranks <= limits.rank_tokens
        for chunk in chunks:
            assert 0 <= chunk.slot < limits.sequences
            assert 0 <= chunk.start < chunk.start + chunk.count <= limits.length

    def _sequence(self, chunk):
        """The chunk's request and tokens. A draft's row takes the drafts so far for true."""
        request, tokens = self._slots[chunk.slot]
        return request, [*tokens, *chunk.assumed]

    def _cell(self, chunk, position):
        request, tokens = self._sequence(chunk)
        adapted = request.adapters and position >= request.adapters_from
        adapters = (request.adapters, request.adapters_from) if adapted else None
        return adapters, request.salt, chunk.long_rope, bytes(tokens[: position + 1])

    def _write(self, chunk, plan):
        tokens, end = self._sequence(chunk)[1], chunk.start + chunk.count
        assert (chunk.tokens or tokens[-1:]) == tokens[chunk.start : end]
        assert chunk.tokens or end == len(tokens)
        assert chunk.long_rope == (len(tokens) > self._long_after)
        others = {page for load in self.host_cache.copies for page in load.pages}
        for other in (c for p in (plan, *(s.plan for s in self.steps)) for c in p.chunks):
            others.update(named_pages(other) if other.slot != chunk.slot else ())
        for layers, page, position in self._places(chunk, written=True):
            assert page not in others, "a page is written while it is shared"
            if position % BLOCK_TOKENS == 0:
                self.pages[page] = [None] * BLOCK_TOKENS
            self.pages[page][position % BLOCK_TOKENS] = layers, self._cell(chunk, position)

    def _advance_state(self, chunk, plan):
        """A state's page holds its index, and all the tokens that have gone into the state."""
        pages = [
            chunk.dp_group * APART + p if p >= 0 else None
            for p in memoryview(chunk.state_pages).cast("i")
        ]
        sources, destinations = pages[: len(pages) // 2], pages[len(pages) // 2 :]
        others = [c for p in (plan, *(s.plan for s in self.steps)) for c in p.chunks]
        shared = {page for c in others if c.slot != chunk.slot for page in named_pages(c)}
        for index, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
            if chunk.start == 0:
                assert source is None
            else:
                assert self.pages[source] == (index, self._cell(chunk, chunk.start - 1))
            assert destination not in shared, "a state is written while it is shared"
            self.pages[destination] = index, self._cell(chunk, chunk.start + chunk.count - 1)

    def _places(self, chunk, written):
        """Yields which layers a page is for, the page, and a position that it is to hold."""
        tables = zip(self._cache_groups, chunk.block_tables, strict=True)
        for number, (group, table) in enumerate(tables):
            pages = memoryview(table).cast("i")
            oldest_seen = max(chunk.start + 1 - group.window, 0) if group.window else 0
            first = chunk.start if written else oldest_seen
            for position in range(first, chunk.start + chunk.count):
                row = position // BLOCK_TOKENS - oldest_seen // BLOCK_TOKENS
                for column in range(group.pages_per_block):
                    page = chunk.dp_group * APART + pages[row * group.pages_per_block + column]
                    yield (number, column), page, position

    def _read(self, chunk, step):
        result = step.result
        (request, tokens), end = self._sequence(chunk), chunk.start + chunk.count
        for layers, page, position in self._places(chunk, written=False):
            assert self.pages[page][position % BLOCK_TOKENS] == (
                layers,
                self._cell(chunk, position),
            )
        assert not chunk.start < request.adapters_from < end
        for image in request.images:
            inside = range(image.start + 1, image.start + image.tokens)
            assert end not in inside
            assert chunk.start not in inside or chunk.start == len(tokens) - 1  # after a pause
        active = request.adapters if chunk.start >= request.adapters_from else ()
        for (digest, weight), adapter in zip(active, chunk.adapters, strict=True):
            held = [self.pages.get(page) for page in self.tables[adapter.page]]
            assert held == [(digest, i) for i in range(adapter.footprint.pages)] * self.groups
            assert adapter.weight == weight
        if chunk.sample:
            assert end == len(tokens)
            step.rows.append(chunk)
            step.samples.append(Sample(choose(request, tokens, chunk.long_rope)))
        if chunk.targets:
            rows = enumerate(chunk.targets, chunk.start + 1)
            result.scores[chunk.slot] = [
                Logprob(row, struct.pack("i", target)) for row, target in rows
            ]
        if request.id in self.overflowing and (chunk.sample or chunk.targets):
            result.broken.add(chunk.slot)
