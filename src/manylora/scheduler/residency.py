"""Where each adapter is: at its source, in the host cache, on its way to the pool, or there."""

from collections import Counter
from collections.abc import Iterable

from manylora.scheduler.mirror import Mirror
from manylora.scheduler.pool import Block, Pool, Worth
from manylora.spec.plan import Footprint, Load

_FETCHES = 8  # adapters read again at once; more could push each other out of the host cache


class Residency:
    def __init__(self, pools: list[Pool], host_pages: int) -> None:
        self.pool, self.host = Mirror(pools, self._count_eviction), Pool(host_pages)
        self.footprints: dict[str, Footprint] = {}
        self.loads = self.evictions = 0
        self.loads_of: Counter[str] = Counter()
        self.evictions_of: Counter[str] = Counter()
        self._evicted: list[str] = []
        self._requests: Counter[str] = Counter()
        self._forgotten: set[str] = set()
        self._asked: dict[str, bool] = {}  # and whether to hold it in the host cache when it comes
        self.pins: dict[str, Block | None] = {}  # None until the pool has room
        self._to_fetch: list[str] = []
        self._to_load: list[Load] = []
        self._fetched: dict[str, Block] = {}  # held in the host cache until their load starts
        self._loading: dict[str, tuple[Block, Block]] = {}  # from, to

    # Requests

    def want(self, digest: str) -> None:
        self._requests[digest] += 1

    def unwant(self, digest: str) -> None:
        self._requests[digest] -= 1
        if not self._requests[digest]:
            del self._requests[digest]
            self._drop_fetched(digest)
            if digest in self._forgotten:
                self.forget(digest)

    def pin(self, digest: str) -> bool:
        """False if pinned adapters would take more than half of the pool."""
        if digest not in self.pins:
            if self.pinned_pages() + self.footprints[digest].pages > self.pool.size // 2:
                return False
            self.pins[digest] = None
            self.want(digest)
        return True

    def unpin(self, digest: str) -> None:
        if digest in self.pins:
            if block := self.pins.pop(digest):
                self.pool.release(block)
            self.unwant(digest)

    def pinned_pages(self) -> int:
        return sum(self.footprints[digest].pages for digest in self.pins)

    def room(self, digests: list[str]) -> int:
        """The pages that one request on these adapters can have for its KV."""
        taken = (self.footprints.get(digest) for digest in {*digests, *self.pins})
        return max(self.pool.size - sum(each.pages for each in taken if each), 0)

    def place_pins(self) -> bool:
        """False while a pinned adapter waits for pages, which requests must then leave to it."""
        for digest, block in self.pins.items():
            self.ask([digest])
            if not block and self.at_hand(digest):
                if self.cost(digest) > self.pool.available:
                    return False
                self.pins[digest] = self.hold(digest)
        return True

    def forget(self, digest: str) -> None:
        self.unpin(digest)
        if digest in self._requests or digest in self._loading:
            self._forgotten.add(digest)
            return
        self._forgotten.discard(digest)
        self.footprints.pop(digest, None)
        del self.loads_of[digest], self.evictions_of[digest]
        for tier in (self.pool, self.host):
            if block := tier.find(digest):
                tier.withdraw(block)

    # From the source to the host cache

    def at_hand(self, digest: str) -> bool:
        return bool(self.pool.find(digest) or self.host.find(digest))

    def ask(self, digests: list[str]) -> None:
        """Have those of one request's adapters read again that are not at hand.

        One alone is then held until its load starts. The members of a mix are not, since what
        they held could keep out all other adapters while the last one is awaited.
        """
        alone = len(digests) == 1
        for digest in digests:
            if not alone and (block := self.host.find(digest)):
                self.host.hold(block)  # only to make it the youngest
                self.host.release(block)
                self._drop_fetched(digest)
            elif not self.at_hand(digest) and digest not in self._asked:
                awaited = sum(each in self._requests for each in self._asked)
                if awaited + len(self._fetched) < _FETCHES:
                    self._asked[digest] = alone
                    self._to_fetch.append(digest)

    def take_fetches(self) -> list[str]:
        fetches, self._to_fetch = self._to_fetch, []
        return fetches

    def unavailable(self, digest: str) -> None:
        self._asked.pop(digest, None)
        if not self.pins.get(digest):
            self.unpin(digest)

    def reserve(self, footprint: Footprint) -> Block | None:
        """Host pages to pack an adapter into, or None if they have to be waited for."""
        if self.host.available < footprint.pages:
            return None
        return self.host.allocate(footprint.pages, Worth.ADAPTER)

    def staged(self, digest: str, footprint: Footprint, block: Block) -> None:
        """`block` holds the adapter now, and the caller's hold on it ends."""
        self.footprints[digest] = footprint
        self.host.publish(block, digest)
        awaited = digest in self._asked and digest in self._requests
        if not awaited:
            self._forgotten.discard(digest)  # it was loaded anew
        if self._asked.pop(digest, False) and awaited and block.key and not self.pool.find(digest):
            self._fetched[digest] = block
        else:
            self.host.release(block)

    # From the host cache to the pool

    def cost(self, digest: str) -> int:
        """The available pages that `hold` would use up."""
        block = self.pool.find(digest)
        return 0 if block and block.users else self.footprints[digest].pages

    def hold(self, digest: str) -> Block:
        """Keep an adapter that is at hand in the pool, and start its load if it is not there."""
        if block := self.pool.find(digest):
            self.pool.hold(block)
            return block
        source = self.host.find(digest)
        assert source, "not at hand"
        block = self.pool.allocate(len(source.pages), Worth.ADAPTER)
        self.pool.publish(block, digest)
        self.pool.hold(block)  # the copy is a user at both ends
        self.host.hold(source)
        self._drop_fetched(digest)
        self._loading[digest] = source, block
        pages = [page for each in (block, *block.twins) for page in each.pages]
        self._to_load.append(Load(digest, list(source.pages), pages))
        self.loads += 1
        self.loads_of[digest] += 1
        return block

    def take_loads(self) -> list[Load]:
        loads, self._to_load = self._to_load, []
        return loads

    def loading(self, adapters: Iterable[tuple[str, float]]) -> bool:
        return bool(self._loading) and any(digest in self._loading for digest, _ in adapters)

    def loaded(self, digest: str) -> None:
        source, block = self._loading.pop(digest)
        self.host.release(source)
        self.pool.release(block)
        if digest in self._forgotten:
            self.forget(digest)

    def take_evictions(self) -> list[str]:
        evicted, self._evicted = self._evicted, []
        return evicted

    def _count_eviction(self, digest: str) -> None:
        self.evictions += 1
        self.evictions_of[digest] += 1
        self._evicted.append(digest)

    def _drop_fetched(self, digest: str) -> None:
        if block := self._fetched.pop(digest, None):
            self.host.release(block)
