"""Runs the app of `batchscope serve` as replicas on Ray Serve. See configs/ray-serve.yaml."""

import asyncio
import math
import socket
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from batchscope.api.http.access_control import is_loopback, validate_authentication_settings
from batchscope.api.server import HttpServer, create_listen_socket, get_client_address, load_service
from batchscope.ray_router import LeastRequestsRouter
from batchscope.settings import Settings, load_settings
from batchscope.utils.errors import SetupError

if TYPE_CHECKING:
    from fastapi import FastAPI

# A replica accepts more requests than its batch holds, so that a free batch entry is filled from
# the replica's own queue, without waiting for Ray's router.
ONGOING_REQUESTS_PER_BATCH_ENTRY = 2
# The autoscaler adds a replica before the batches are full, because a replica is slow to load.
TARGET_BATCH_UTILIZATION = 0.75


@serve.ingress()
class Replica:
    """One inference service with its own engine process, inside a Ray actor."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it
        self.service = await load_service(settings)
        self.supervisor_task = asyncio.create_task(self.service.supervisor.run(self.service))

        from batchscope.api.app import create_app

        # Not `app`, which is a read-only property of the class that `serve.ingress` adds.
        self.fastapi_app = create_app(self.service)
        self.fastapi_app.add_api_route(
            "/replicas", self.list_replica_targets, include_in_schema=False
        )
        # Ray's proxy routes to any replica, so each replica also listens on a port of its own,
        # which Prometheus scrapes.
        self.listen_socket: socket.socket = create_listen_socket(settings.host, port=0)
        self.direct_server_task = asyncio.create_task(
            HttpServer(self.fastapi_app, settings).serve([self.listen_socket])
        )

    def __serve_build_asgi_app__(self) -> "FastAPI":
        return self.fastapi_app

    async def check_health(self) -> None:
        """Raises once the supervisor has stopped restarting the engine. Ray then replaces the
        replica."""
        if self.supervisor_task.done():
            raise RuntimeError(self.service.rejection_reason)

    async def get_address(self) -> str:
        """Returns the host:port at which this replica is reached without the proxy."""
        if is_loopback(self.service.settings.host):
            return get_client_address(self.listen_socket)
        return get_client_address(self.listen_socket, host=ray.util.get_node_ip_address())

    async def list_replica_targets(self) -> list[dict[str, list[str]]]:
        """Lists the replicas that respond, in the format of Prometheus's HTTP service discovery."""
        deployment_handle = serve.get_deployment_handle(serve.get_replica_context().deployment)
        results = await deployment_handle.broadcast("get_address").results_async(
            timeout_s=5, return_exceptions=True
        )
        addresses = [result for result in results if isinstance(result, str)]
        return [{"targets": sorted(addresses)}]


def build_deployment_options(
    settings: Settings, min_replicas: int, max_replicas: int
) -> dict[str, Any]:
    """Returns the keyword arguments for `serve.deployment`.

    Ray's defaults allow a replica only a few ongoing requests, which would keep its batch small.
    """
    if settings.device == "auto" or (settings.device == "cpu" and not settings.threads):
        raise SetupError("Ray has to know what to reserve. Give device: cuda, or cpu and threads.")
    max_ongoing_requests = ONGOING_REQUESTS_PER_BATCH_ENTRY * settings.max_batch_size
    target_ongoing_requests = math.ceil(TARGET_BATCH_UTILIZATION * settings.max_batch_size)
    return {
        "max_ongoing_requests": min(max_ongoing_requests, settings.max_queue),
        "max_queued_requests": settings.max_queue,
        "request_router_config": RequestRouterConfig(request_router_class=LeastRequestsRouter),
        "autoscaling_config": {
            "min_replicas": min_replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": target_ongoing_requests,
        },
        "ray_actor_options": {
            "num_cpus": settings.threads or 2,
            "num_gpus": 1 if settings.device == "cuda" else 0,
        },
        "graceful_shutdown_timeout_s": settings.drain_seconds,
    }


def build(args: dict[str, Any]) -> "serve.Application":
    """Ray Serve's entry point. `args` holds `min_replicas`, `max_replicas` and any settings."""
    flags = dict(args)
    min_replicas = int(flags.pop("min_replicas", 1))
    max_replicas = int(flags.pop("max_replicas", min_replicas))
    settings = load_settings(**flags)
    validate_authentication_settings(settings)
    options = build_deployment_options(settings, min_replicas, max_replicas)
    return serve.deployment(Replica, **options).bind(settings)
