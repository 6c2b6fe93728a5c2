"""The routes for Prometheus and the probes."""

from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from devplugin.system.http import Response, Routes


def routes(
    registry: CollectorRegistry,
    not_ready: Callable[[], str | None],
    before_scrape: Callable[[], None] = lambda: None,
) -> Routes:
    """`not_ready` gives the reason, or None if ready."""

    async def metrics(_: bytes) -> Response:
        before_scrape()
        return Response(generate_latest(registry), kind=CONTENT_TYPE_PLAIN_0_0_4)

    async def alive(_: bytes) -> Response:
        return Response(b"ok\n")

    async def ready(_: bytes) -> Response:
        if reason := not_ready():
            return Response(f"{reason}\n".encode(), HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(b"ok\n")

    return {("GET", "/metrics"): metrics, ("GET", "/healthz"): alive, ("GET", "/readyz"): ready}
