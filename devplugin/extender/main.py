"""Starts the extender, and runs it until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from pathlib import Path

import msgspec

from devplugin import kube
from devplugin.extender import protocol
from devplugin.extender.extender import Extender
from devplugin.extender.fleet import Fleet
from devplugin.extender.in_flight import InFlight
from devplugin.kube.pods import get_pod
from devplugin.model import InputError, PodSpec
from devplugin.system import http

log = logging.getLogger(__name__)

_GET_SECONDS = 0.5


def connect(kubeconfig: Path | None) -> kube.Api:
    if api := kube.connect(kubeconfig, None, for_node=False):
        return api
    raise InputError("this needs the API server; give --kubeconfig, or run it in a pod")


async def serve(listen: tuple[str, int], kubeconfig: Path | None) -> None:
    api, fleet, stop = connect(kubeconfig), Fleet(), asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    watches = fleet.watches(api)

    def not_ready() -> str | None:
        watching = all(watch.current for watch in watches)
        return None if watching else "the nodes and pods are not being watched"

    async def exists(pod: PodSpec) -> bool:
        try:
            found = (await get_pod(api, pod.name, _GET_SECONDS)).to_model()
        except (kube.ApiError, msgspec.DecodeError):
            return False
        return found.uid == pod.uid and not found.finished

    extender = Extender(fleet, InFlight(fleet, exists), not_ready)
    routes = {**extender.routes, **http.monitoring(extender.registry, not_ready)}
    gc.freeze()  # or each full collection would walk every module
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(api.close)
        await cleanup.enter_async_context(http.listening(listen, routes, protocol.MAX_BYTES))
        group = await cleanup.enter_async_context(asyncio.TaskGroup())
        tasks = [group.create_task(watch.run()) for watch in watches]
        await stop.wait()
        for task in tasks:
            task.cancel()
    log.info("Stopped")
