"""The coordinator and the replica as Ray Serve runs them: their start, health and end.

A *replica* runs one `manylora serve` as a child process. The *coordinator*, which errors call the
names actor, puts all replicas' loads and unloads of adapters in one order.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from manylora.cluster.config import ClusterConfig
from manylora.cluster.messages import RelayedRequest, RelayedResponse
from manylora.cluster.names.coordinator import NameCoordinator
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.table import ChangeBatch, NameChange
from manylora.cluster.replica import Replica
from manylora.spec.errors import EngineError

T = TypeVar("T")
logger = logging.getLogger("ray.serve")
_RESTART_SECONDS = 60  # that a call waits for Ray to restart the coordinator


class CoordinatorActor(NameCoordinator):
    # Ray Serve awaits a constructor that is async.
    async def __init__(self, config: ClusterConfig) -> None:  # type: ignore[misc]
        super().__init__(SharedStorage(config.store))
        await self.follow()  # reads the log of changes so far, and returns
        self._maintaining = asyncio.create_task(self.maintain())

    async def ping(self) -> None:
        """Returns as soon as this actor runs."""


class ReplicaActor(Replica):
    async def __init__(  # type: ignore[misc]
        self, config: ClusterConfig, coordinator: DeploymentHandle
    ) -> None:
        self._started = False  # `__del__` has nothing to close if the start fails
        storage = SharedStorage(config.store)
        super().__init__(config.serve, _RemoteCoordinator(coordinator), storage, config.cache_size)
        await self.start()
        self.server.ended.add_done_callback(_exit_with_server)
        self._started = True

    async def __del__(self) -> None:
        """Ray Serve awaits this when it stops the replica."""
        if self._started:
            self.server.ended.remove_done_callback(_exit_with_server)
            await self.close()

    async def check_health(self) -> None:
        if not await self.server.is_healthy():
            raise EngineError("the replica's server is not healthy.")

    async def send_whole(self, request: RelayedRequest) -> tuple[str, RelayedResponse]:
        """Answer a request that the ingress sends to every replica, such as /pause or /metrics.

        It returns this replica's id and its server's whole response, so the ingress can join them.
        """
        replica = serve.get_replica_context().replica_id.unique_id
        return replica, await self.server.send(request)


def _exit_with_server(ended: asyncio.Task[str]) -> None:
    """End this process too.

    Ray stops routing to a dead replica at once, but to an unhealthy one only after three checks.
    """
    logger.error("`manylora serve` has ended: %s", ended.result())
    os._exit(1)


class _RemoteCoordinator:
    """A `CoordinatorHandle` over Ray, with Ray's errors turned into manylora's."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def changes(self, since: int) -> ChangeBatch:
        return await _across_restarts(lambda: self._handle.changes.remote(since))

    async def commit(self, change: NameChange, head: int | None) -> bool:
        """Make a change, or return False if another has come after the one numbered `head`."""
        # A commit is sent only once, since a lost answer does not tell whether it was made.
        # So the wait for an actor that is known to be down comes before it.
        await _across_restarts(self._handle.ping.remote)
        try:
            return await self._handle.commit.remote(change, head)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, DeploymentUnavailableError) as error:
            raise EngineError(
                "the cluster's names actor ended during this change, which holds everywhere or "
                "nowhere. Look the name up, or try again."
            ) from error

    async def exchange_rates(self, server: str, report: bytes) -> dict[str, bytes]:
        return await _across_restarts(lambda: self._handle.exchange_rates.remote(server, report))


async def _across_restarts(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call to the coordinator until an actor that is alive answers it."""
    try:
        async with asyncio.timeout(_RESTART_SECONDS):
            while True:
                try:
                    return await call()
                except RayActorError:
                    await asyncio.sleep(0.1)
    except (TimeoutError, DeploymentUnavailableError, RayTaskError) as error:
        raise EngineError("the cluster's names actor cannot be reached.") from error
