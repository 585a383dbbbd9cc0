"""Chooses the replica for a request: the usual one for its adapter, unless that is too busy.

Any replica can serve any adapter. Keeping an adapter on few replicas only spares downloads and
cache space. A replica's *load* is the number of its open requests.
"""

import hashlib
from collections.abc import Mapping

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# A replica is too busy at `_BUSY_FACTOR` times the mean load plus `_BUSY_SLACK` requests. So few
# requests cost a batch next to nothing, while a second replica for the adapter costs a download.
_BUSY_FACTOR = 1.25
_BUSY_SLACK = 4


def order_replicas(adapter: str, loads: Mapping[str, int]) -> list[str]:
    """The replicas' ids in this adapter's order of preference, with the busy ones last.

    The order comes from rendezvous hashing. So every ingress agrees on it, and when a replica
    comes or goes, only the adapters that prefer that replica move.
    """
    mean_load = sum(loads.values()) / max(len(loads), 1)
    busy_load = _BUSY_FACTOR * mean_load + _BUSY_SLACK

    def sort_key(replica: str) -> tuple[bool, bytes]:
        is_busy = loads[replica] >= busy_load
        return is_busy, hashlib.sha256(f"{replica} {adapter}".encode()).digest()

    return sorted(loads, key=sort_key)


class AdapterRouter(RequestRouter):  # type: ignore[misc]
    """Takes the place of Ray's router for multiplexed models.

    That one would have each replica publish every name that it holds, and would move an adapter's
    requests to a second replica only once the first is full.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Groups of replicas. Ray tries them in order, and takes the least busy of a group."""
        if pending_request is None:
            return [candidate_replicas]
        # If all replicas are full, Ray should pause before it asks again.
        pending_request.routing_context.should_backoff = True
        adapter = pending_request.metadata.multiplexed_model_id
        if not adapter:
            return [candidate_replicas]
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        known_loads = self.replica_queue_len_cache
        loads = {id: known_loads.get(each.replica_id) or 0 for id, each in replicas.items()}
        return [[replicas[id]] for id in order_replicas(adapter, loads)]
