"""Which replica takes a request: its adapter's own, unless that is busier than the rest."""

import hashlib
from collections.abc import Mapping

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# A replica is passed over at this share of the mean load, plus a few requests: that few cost a
# batch next to nothing, while a second home costs a download.
_SHARE, _FEW = 1.25, 4


def rank(adapter: str, loads: Mapping[str, int]) -> list[str]:
    """Rendezvous hashing: every ingress agrees, and a replica that comes or goes moves its own."""
    bound = _SHARE * sum(loads.values()) / max(len(loads), 1) + _FEW

    def order(replica: str) -> tuple[bool, bytes]:
        return loads[replica] >= bound, hashlib.sha256(f"{replica} {adapter}".encode()).digest()

    return sorted(loads, key=order)


class AdapterRouter(RequestRouter):  # type: ignore[misc]
    """Ray's multiplexing publishes every held name, and leaves a replica only once it is full."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # if all are full
        if pending_request is None or not pending_request.metadata.multiplexed_model_id:
            return [candidate_replicas]  # the least busy
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        known = self.replica_queue_len_cache
        loads = {id: known.get(each.replica_id) or 0 for id, each in replicas.items()}
        return [[replicas[id]] for id in rank(pending_request.metadata.multiplexed_model_id, loads)]
