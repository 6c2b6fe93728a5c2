"""Starts the parts, and runs them until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path

from devplugin import cluster, hardware
from devplugin.daemon import http
from devplugin.daemon.allocator import Allocator
from devplugin.daemon.config_source import ConfigSource
from devplugin.daemon.node import Node
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.sandbox import Sandbox
from devplugin.kubelet import Plugins, PodResources
from devplugin.model import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    hardware: hardware.Roots | Snapshot
    """Where to discover the machine, or a described one."""
    kubelet_dir: Path
    state_dir: Path
    config: Path | None = None
    listen: tuple[str, int] | None = None
    kubeconfig: Path | None = None
    node_name: str | None = None


async def serve(options: Options) -> None:
    """Returns on SIGTERM or SIGINT. Raises InputError only before it has offered anything."""
    source = ConfigSource(options.config, options.state_dir)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGHUP, source.reload)

    async with contextlib.AsyncExitStack() as cleanup:
        if api := cluster.connect(options.kubeconfig, options.node_name):
            cleanup.push_async_callback(api.close)
        else:
            log.warning("No API server, so what else a container wants has to be guessed")
        pods = cluster.Pods(api) if api else None
        pod_resources = PodResources(options.kubelet_dir)
        cleanup.push_async_callback(pod_resources.close)
        sandbox = await cleanup.enter_async_context(Sandbox())
        node = Node(source.current)
        reporter = Reporter(node)
        plugins = Plugins(
            options.kubelet_dir, Allocator(node, pod_resources, pods, sandbox, reporter)
        )
        node.on_change(lambda: plugins.advertise(node.lists()))
        if options.listen:
            await cleanup.enter_async_context(http.listening(options.listen, reporter, plugins))

        async def follow_config() -> None:
            async for loaded in source.changes():
                await sandbox.load(loaded)
                node.configure(loaded)

        async def follow_hardware() -> None:
            await sandbox.load(source.current)
            if isinstance(options.hardware, Snapshot):
                node.observe(options.hardware)
            else:
                node.observe(await hardware.discover(options.hardware))
            gc.freeze()  # or a full collection would walk every module while the kubelet waits

        jobs = [plugins.run(), follow_config(), follow_hardware(), *([pods.run()] if pods else [])]
        await _run_until(stop, jobs)
    log.info("Stopped")


async def _run_until(stop: asyncio.Event, jobs: list[Coroutine[None, None, None]]) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        await stop.wait()
        for task in tasks:
            task.cancel()
