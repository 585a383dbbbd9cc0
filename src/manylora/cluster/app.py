"""The three deployments, and `build`, which Ray Serve's config file names."""

import asyncio
import logging
import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from manylora.cluster.calls import Call, Reply
from manylora.cluster.child import Child
from manylora.cluster.config import Config, read_config
from manylora.cluster.ingress import Ingress
from manylora.cluster.names import Names
from manylora.cluster.replica import Replica
from manylora.cluster.router import AdapterRouter
from manylora.cluster.store import Store
from manylora.cluster.table import Changes, Record
from manylora.spec.errors import EngineError

logger = logging.getLogger("ray.serve")
_NAMES_SECONDS = 60  # that a request waits for the names actor to be restarted


def build(args: Mapping[str, Any]) -> serve.Application:
    """The config file's `deployments` override these options, by name."""
    config = read_config(args)
    shared = {
        "health_check_period_s": 2,
        "logging_config": {"enable_access_log": False},  # the server logs each request
    }
    light = shared | {"max_ongoing_requests": 8192, "ray_actor_options": {"num_cpus": 0}}
    names = serve.deployment(NamesActor, name="names", **light).bind(config)
    replicas = serve.deployment(
        ReplicaActor,
        name="server",
        max_ongoing_requests=1024,
        max_queued_requests=4096,
        graceful_shutdown_timeout_s=60,
        request_router_config=RequestRouterConfig(request_router_class=AdapterRouter),
        **shared,
    ).bind(config, names)
    return serve.deployment(Ingress, name="ingress", **light).bind(config, replicas)


class NamesActor(Names):
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        super().__init__(Store(config.store))
        await self.follow()
        self._maintaining = asyncio.create_task(self.maintain())


class ReplicaActor(Replica):
    async def __init__(self, config: Config, names: DeploymentHandle) -> None:  # type: ignore[misc]
        store, child = Store(config.store), Child(config.serve)
        super().__init__(child, _RemoteNames(names), store, config.cache_size)
        await child.start()
        await self.mirror.settle()
        child.ended.add_done_callback(_exit)
        self._maintaining = asyncio.create_task(self.maintain())

    async def __del__(self) -> None:
        if hasattr(self, "_maintaining"):
            self._maintaining.cancel()
            self.child.ended.remove_done_callback(_exit)
            await self.child.close()

    async def check_health(self) -> None:
        if not await self.child.is_healthy():
            raise EngineError("the replica's server is not healthy.")

    async def ask(self, call: Call) -> tuple[str, Reply]:
        return serve.get_replica_context().replica_id.unique_id, await self.child.ask(call)


def _exit(ended: asyncio.Task[str]) -> None:
    """Ray stops routing to a dead replica at once, but to a sick one only after three checks."""
    logger.error("`manylora serve` has ended: %s", ended.result())
    os._exit(1)


class _RemoteNames:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def changes(self, since: int) -> Changes:
        try:
            async with asyncio.timeout(_NAMES_SECONDS):
                while True:
                    try:
                        return await self._handle.changes.remote(since)
                    except RayActorError:
                        await asyncio.sleep(0.1)
        except (TimeoutError, DeploymentUnavailableError, RayTaskError) as error:
            raise EngineError("the cluster's names cannot be reached.") from error

    async def commit(self, record: Record, exists: bool | None) -> bool:
        try:
            return await self._handle.commit.remote(record, exists)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, DeploymentUnavailableError) as error:
            raise EngineError(
                "the cluster's names actor ended during this change, which holds everywhere or "
                "nowhere. Look the name up, or try again."
            ) from error
