"""Answers the front's questions about the engine from the scheduler's state.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests.

A *pool* is the device memory that the KV cache and adapters share. `footprints` has the size of
each known adapter by its *digest*, a hash of its content.
"""

from collections import defaultdict
from typing import Literal

from manylora.scheduler.cache.adapter_residency import AdapterResidency
from manylora.scheduler.cache.pool import EvictionPriority
from manylora.scheduler.scheduler import Scheduler
from manylora.spec.messages import Activity, Place, Places, Stats


def collect_stats(scheduler: Scheduler, steps: int, late_compiles: int) -> Stats:
    """Count requests, pages and adapters. `late_compiles` is kernels compiled since the start.

    Pages are summed over the pools, of which data-parallel attention has several.
    """
    pools = scheduler.pools
    adapters = scheduler.adapters
    in_pool = [digest for digest in adapters.footprints if adapters.pool.find(digest)]
    on_host = [digest for digest in adapters.footprints if adapters.host.find(digest)]
    cached_pages = 0  # those that no request uses, apart from adapters'
    for pool in pools:
        for block in pool.idle():
            if block.priority is not EvictionPriority.ADAPTER:
                cached_pages += len(block.pages)
    return Stats(
        pool_pages=sum(pool.size for pool in pools),
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        free_pages=sum(pool.free for pool in pools),
        cached_pages=cached_pages,
        adapter_pages=len(pools) * sum(adapters.footprints[digest].pages for digest in in_pool),
        resident_adapters=len(in_pool),
        host_adapters=len(on_host),
        steps=steps,
        preemptions=scheduler.preemptions,
        adapter_loads=adapters.loads,
        adapter_evictions=adapters.evictions,
        late_compiles=late_compiles,
        restored_tokens=scheduler.host_prefixes.restored_tokens if scheduler.host_prefixes else 0,
        draft_chunks=scheduler.drafter.counts.chunks,
        drafts=scheduler.drafter.counts.drafts,
        accepted_drafts=tuple(scheduler.drafter.counts.accepted),
        adapters=_activity_by_digest(scheduler),
    )


def adapter_places(adapters: AdapterResidency, page_bytes: int) -> Places:
    """For each adapter, the nearest place that holds it, and its size.

    "source" means that the engine has dropped it, so the front would have to read it again.
    """
    places = {}
    for digest, footprint in adapters.footprints.items():
        tier: Literal["device", "host", "source"] = "source"
        if adapters.pool.find(digest):
            tier = "device"
        elif adapters.host.find(digest):
            tier = "host"
        places[digest] = Place(tier, footprint.pages * page_bytes)
    return Places(places)


def _activity_by_digest(scheduler: Scheduler) -> dict[str, Activity]:
    activity: dict[str, Activity] = defaultdict(Activity)
    for digest, loads in scheduler.adapters.loads_of.items():
        activity[digest].loads = loads
        activity[digest].evictions = scheduler.adapters.evictions_of[digest]
    for sequence in scheduler.open.values():
        for digest in sequence.digests:
            if sequence.is_running:
                activity[digest].running += 1
            else:
                activity[digest].waiting += 1
    return dict(activity)
