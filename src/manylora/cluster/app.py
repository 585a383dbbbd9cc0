"""`build`, which Ray Serve's config file names. It makes the application's three deployments.

ingress   takes HTTP and chooses a replica (`ingress.py`, `router.py`)
server    the replicas, each with an ordinary server (`replica.py`)
names     the one coordinator of the adapters' names (`names/coordinator.py`)
"""

from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from manylora.cluster.actors import CoordinatorActor, ReplicaActor
from manylora.cluster.config import read_config
from manylora.cluster.ingress import Ingress
from manylora.cluster.router import AdapterRouter


def build(args: Mapping[str, Any]) -> serve.Application:
    """Make the application. The config file's `deployments` override these options, by name."""
    config = read_config(args)
    common = {
        "health_check_period_s": 2,
        "logging_config": {"enable_access_log": False},  # the server logs each request
    }
    lightweight = common | {"max_ongoing_requests": 8192, "ray_actor_options": {"num_cpus": 0}}
    coordinator = serve.deployment(CoordinatorActor, name="names", **lightweight).bind(config)
    replicas = serve.deployment(
        ReplicaActor,
        name="server",
        max_ongoing_requests=1024,
        max_queued_requests=4096,
        graceful_shutdown_timeout_s=60,
        request_router_config=RequestRouterConfig(request_router_class=AdapterRouter),
        **common,
    ).bind(config, coordinator)
    return serve.deployment(Ingress, name="ingress", **lightweight).bind(config, replicas)
