"""Where each adapter is, and the moves that bring it to the device.

An adapter is known by its *digest*, the hash of its content, and is in up to three places:

    its source --fetch--> the host cache --load--> the pool

A *fetch* asks the API's process to read an adapter again; once it is packed into the host cache it
is *staged*. A *load* is the copy from there to the device. An adapter in the host cache or the pool
is *cached*. This class only keeps the books: the loop takes the fetches and loads and starts them.

The *pool* is the device's pages, which adapters share with the KV cache. In either cache an adapter
is one *block*, which is not evicted while anyone *holds* it. A *mix* is several adapters, its
*members*, on one request. An adapter's *footprint* gives its size in pages and what it changes.
"""

from collections import Counter
from collections.abc import Sequence

from manylora.scheduler.cache.mirrored_pools import MirroredPools
from manylora.scheduler.cache.pool import Block, EvictionPriority, HostPool, Pool
from manylora.spec.plan import Footprint, Load

# More adapters than this, fetched at once, could push each other out of the host cache.
_MAX_FETCHES = 8


class AdapterResidency:
    def __init__(self, pools: list[Pool], host_pages: int) -> None:
        self.pool = MirroredPools(pools, self._count_eviction)
        self.host = HostPool(host_pages)
        #: Of every adapter that was staged and not forgotten, wherever it is now.
        self.footprints: dict[str, Footprint] = {}
        #: Pinned adapters, with their block in the pool, or None while they wait for pages.
        self.pins: dict[str, Block | None] = {}

        self.loads = 0
        self.evictions = 0
        self.loads_of: Counter[str] = Counter()
        self.evictions_of: Counter[str] = Counter()

        self._demand: Counter[str] = Counter()  # open requests for each adapter; a pin is one more
        self._to_forget: set[str] = set()  # unloaded by the user, but still in demand or loading
        # Fetches under way, each with whether to hold the adapter in the host cache on arrival.
        self._fetching: dict[str, bool] = {}
        self._fetched: dict[str, Block] = {}  # held in the host cache until their load starts
        self._loading: dict[str, tuple[Block, Block]] = {}  # in the host cache, and in the pool

        # What the loop has yet to take.
        self._new_fetches: list[str] = []
        self._new_loads: list[Load] = []
        self._new_evictions: list[str] = []

    # Who needs an adapter

    def add_demand(self, digest: str) -> None:
        """Note one more open request for this adapter, which delays `forget`."""
        self._demand[digest] += 1

    def remove_demand(self, digest: str) -> None:
        self._demand[digest] -= 1
        if self._demand[digest] > 0:
            return
        del self._demand[digest]
        self._release_fetched(digest)
        if digest in self._to_forget:
            self.forget(digest)

    def forget(self, digest: str) -> None:
        """Free an unloaded adapter's memory, now or when its last request and load have ended."""
        self.unpin(digest)
        if digest in self._demand or digest in self._loading:
            self._to_forget.add(digest)
            return
        self._to_forget.discard(digest)
        self.footprints.pop(digest, None)
        del self.loads_of[digest]
        del self.evictions_of[digest]
        for tier in (self.pool, self.host):
            block = tier.find(digest)
            if block is not None:
                tier.withdraw(block)

    def is_unloaded(self, digest: str) -> bool:
        """Whether an adapter is forgotten, or only stays for the requests that still use it."""
        return digest not in self.footprints or digest in self._to_forget

    def pin(self, digest: str) -> bool:
        """Keep an adapter in the pool. Returns False if pins would take over half of the pool."""
        if digest in self.pins:
            return True
        if self.pinned_pages() + self.footprints[digest].pages > self.pool.size // 2:
            return False
        self.pins[digest] = None
        self.add_demand(digest)
        return True

    def unpin(self, digest: str) -> None:
        if digest not in self.pins:
            return
        block = self.pins.pop(digest)
        if block is not None:
            self.pool.release(block)
        self.remove_demand(digest)

    def pinned_pages(self) -> int:
        return sum(self.footprints[digest].pages for digest in self.pins)

    def place_pins(self) -> bool:
        """Bring pinned adapters to the pool.

        Returns False while one waits for pages. No request may then be admitted and take them.
        """
        for digest, block in self.pins.items():
            self.fetch([digest])
            if block is None and self.is_cached(digest):
                if self.pages_to_hold(digest) > self.pool.available:
                    return False
                self.pins[digest] = self.hold(digest)
        return True

    def unplace_pins(self) -> None:
        """Let pinned adapters leave the pool before a sleep. `place_pins` brings them back."""
        for digest, block in self.pins.items():
            if block is not None:
                self.pool.release(block)
                self.pins[digest] = None

    def pages_left_for_kv(self, digests: Sequence[str]) -> int:
        """The pages that a lone request could use, beside these adapters and the pinned ones."""
        needed = {*digests, *self.pins}
        taken = sum(self.footprints[digest].pages for digest in needed if digest in self.footprints)
        return max(self.pool.size - taken, 0)

    # From the source to the host cache

    def is_cached(self, digest: str) -> bool:
        return self.pool.find(digest) is not None or self.host.find(digest) is not None

    def fetch(self, digests: Sequence[str]) -> None:
        """Ask for those of one request's adapters that are not cached or on their way.

        A single adapter is held in the host cache from its arrival until its load starts. The
        members of a mix are not: while the last one is awaited, they could keep out all others.
        Once `_MAX_FETCHES` is reached, the rest are only asked for by a later call.
        """
        is_mix = len(digests) > 1
        for digest in digests:
            on_host = self.host.find(digest)
            if is_mix and on_host is not None:
                # Make this member the last to be evicted, so that the others' arrival spares it.
                self.host.hold(on_host)
                self.host.release(on_host)
                self._release_fetched(digest)
            elif not self.is_cached(digest) and digest not in self._fetching and self._may_fetch():
                self._fetching[digest] = not is_mix
                self._new_fetches.append(digest)

    def take_fetches(self) -> list[str]:
        fetches = self._new_fetches
        self._new_fetches = []
        return fetches

    def fetch_failed(self, digest: str) -> None:
        """Give up a fetch. A pin that was waiting for it is dropped, or it would ask for ever."""
        self._fetching.pop(digest, None)
        if self.pins.get(digest) is None:
            self.unpin(digest)

    def allocate_on_host(self, footprint: Footprint) -> Block | None:
        """Host pages to pack an adapter into, or None if they have to be waited for."""
        if self.host.available < footprint.pages:
            return None
        return self.host.allocate(footprint.pages, EvictionPriority.ADAPTER)

    def staged(self, digest: str, footprint: Footprint, block: Block) -> None:
        """Note that this host block now holds the adapter. The caller's hold on it ends."""
        self.footprints[digest] = footprint
        self.host.publish(block, digest)
        is_awaited = digest in self._fetching and digest in self._demand
        if not is_awaited:
            # No request brought it here, so the user has loaded it anew since any unload.
            self._to_forget.discard(digest)
        hold_on_arrival = self._fetching.pop(digest, False)
        is_published = block.key is not None  # not if another copy was staged first
        if hold_on_arrival and is_awaited and is_published and self.pool.find(digest) is None:
            self._fetched[digest] = block
        else:
            self.host.release(block)

    def _may_fetch(self) -> bool:
        """A fetch counts until its hold on the host cache ends, unless nobody needs it now."""
        awaited = sum(digest in self._demand for digest in self._fetching)
        return awaited + len(self._fetched) < _MAX_FETCHES

    def _release_fetched(self, digest: str) -> None:
        block = self._fetched.pop(digest, None)
        if block is not None:
            self.host.release(block)

    # From the host cache to the pool

    def pages_to_hold(self, digest: str) -> int:
        """How many of the pool's available pages `hold` would use up."""
        block = self.pool.find(digest)
        if block is not None and block.users > 0:
            return 0
        return self.footprints[digest].pages

    def hold(self, digest: str) -> Block:
        """Add a user to a cached adapter in the pool. If it is not there yet, its load starts."""
        block = self.pool.find(digest)
        if block is not None:
            self.pool.hold(block)
            return block
        source = self.host.find(digest)
        assert source is not None, "the adapter is not cached"
        block = self.pool.allocate(len(source.pages), EvictionPriority.ADAPTER)
        self.pool.publish(block, digest)
        # The copy is a user of both blocks until it has ended.
        self.pool.hold(block)
        self.host.hold(source)
        self._release_fetched(digest)
        self._loading[digest] = (source, block)
        # With data-parallel attention each group of ranks has a pool, and `copies` are the
        # blocks of this adapter in the other groups' pools. The load lists the pages of all.
        pages = [page for copy in (block, *block.copies) for page in copy.pages]
        self._new_loads.append(Load(digest, list(source.pages), pages))
        self.loads += 1
        self.loads_of[digest] += 1
        return block

    def take_loads(self) -> list[Load]:
        loads = self._new_loads
        self._new_loads = []
        return loads

    def is_loading(self, digests: Sequence[str]) -> bool:
        """Whether any of these adapters is still being copied to the pool."""
        return not self._loading.keys().isdisjoint(digests)

    def loaded(self, digest: str) -> None:
        """Note that an adapter's copy to the pool has ended."""
        source, block = self._loading.pop(digest)
        self.host.release(source)
        self.pool.release(block)
        if digest in self._to_forget:
            self.forget(digest)

    def take_evictions(self) -> list[str]:
        """The adapters that have had to leave the pool since the last call.

        The API's process is told of them, so that its router knows which replica has which adapter.
        """
        evictions = self._new_evictions
        self._new_evictions = []
        return evictions

    def _count_eviction(self, digest: str) -> None:
        self.evictions += 1
        self.evictions_of[digest] += 1
        self._new_evictions.append(digest)
