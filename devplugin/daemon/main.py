"""Starts the parts, and runs them until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from dataclasses import dataclass, field
from pathlib import Path

from devplugin import kube
from devplugin.daemon.commands import Commands
from devplugin.daemon.host_files import HostFiles
from devplugin.daemon.metrics import Counts
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.shadow import Shadow
from devplugin.daemon.view import View
from devplugin.frontends.deviceplugin import Plugins
from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.frontends.deviceplugin.allocator import Allocator
from devplugin.hardware import HardwareTimeouts, Monitor, Roots, gpus_on_bus
from devplugin.kube.podresources import PodResources
from devplugin.model import InputError, Snapshot
from devplugin.node.config_origin import origin
from devplugin.node.config_source import ConfigSource
from devplugin.node.node import Node
from devplugin.node.sandbox import Sandbox
from devplugin.node.state_store import StateStore
from devplugin.publish import IdleGate, Publish, Publishing
from devplugin.system import control, http
from devplugin.topology.nccl_tree import NcclTree

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    hardware: Roots | Snapshot
    """Where to discover the machine, or a described one."""
    nccl_tree: NcclTree | None = None
    kubelet_dir: Path
    state_dir: Path
    cdi_dirs: tuple[Path, ...] = (Path("/var/run/cdi"),)
    devinfo_dir: Path = Path("/var/run/k8s.cni.cncf.io/devinfo/dp")
    config: Path | None = None
    config_map: tuple[str, str] | None = None
    """Its namespace and name."""
    listen: tuple[str, int] | None = None
    expose_pod_names: bool = False
    shadow: bool = False
    kubeconfig: Path | None = None
    node_name: str | None = None
    publish: Publish = field(default_factory=Publish)
    timeouts: HardwareTimeouts = field(default_factory=HardwareTimeouts)


async def serve(options: Options) -> None:
    """Returns on SIGTERM or SIGINT. Raises InputError only before it has offered anything."""
    api = kube.connect(options.kubeconfig, options.node_name)
    if options.publish.anything and not api:
        raise InputError("--publish-* needs the API server; give --kubeconfig, or run in a pod")
    source = ConfigSource(origin(options.config, api, options.config_map), options.state_dir)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGHUP, source.reload)

    async with contextlib.AsyncExitStack() as cleanup:
        pods, events, monitor = None, None, None
        if api:
            cleanup.push_async_callback(api.close)
            pods, events = kube.Pods(api), None if options.shadow else kube.Events(api)
        else:
            log.warning("No API server, so what else a container wants has to be guessed")
        if options.shadow:
            log.info("In shadow mode: nothing is registered with the kubelet, or published")
        cleanup.push_async_callback(source.close)
        await source.start()
        pod_resources = PodResources(options.kubelet_dir)
        cleanup.push_async_callback(pod_resources.close)
        sandbox = await cleanup.enter_async_context(Sandbox())
        memory = cleanup.enter_context(StateStore(options.state_dir))
        if isinstance(options.hardware, Roots):
            monitor = Monitor(options.hardware, memory.machine(), options.timeouts, memory.vitals())
        has_gpus = isinstance(options.hardware, Roots) and gpus_on_bus(options.hardware)

        admissions, counts = Admissions(pod_resources, pods, memory.ledger()), Counts()
        cleanup.callback(admissions.close)
        cleanup.callback(memory.keep_ledger, admissions.holdings.ledger)
        node = Node(source.current, admissions.holdings, memory, has_gpus, options.nccl_tree)
        reporter = Reporter(node, counts, events)
        lulls = IdleGate(Allocator(node, admissions, sandbox, reporter))
        plugins = Plugins(options.kubelet_dir, lulls)
        node.on_lists, node.on_health = plugins.advertise, reporter.health_changed
        shadow = Shadow(node, admissions, sandbox) if options.shadow else None
        publishing = None
        if api and pods and options.publish.anything and not options.shadow:
            publishing = Publishing(
                options.publish,
                api,
                node,
                admissions,
                pods,
                lulls,
                counts,
                options.kubelet_dir,
                options.state_dir,
                has_gpus,
            )
        warnings = publishing.warnings if publishing else tuple
        view = View(node, admissions.holdings, plugins, source, shadow, warnings)
        counts.add_gauges(view.status, options.expose_pod_names)
        commands = Commands(view, admissions, reporter, monitor, memory)
        await commands.restore_release()
        if options.listen:
            routes = http.monitoring(counts.registry, view.not_ready)
            await cleanup.enter_async_context(http.listening(options.listen, routes))
        await asyncio.gather(sandbox.load(source.current), admissions.start())
        if isinstance(options.hardware, Snapshot):
            node.observe(options.hardware)
        gc.freeze()  # or a full collection would walk every module while the kubelet waits

        async def follow_config() -> None:
            async for loaded in source.changes():
                await sandbox.load(loaded)
                node.configure(loaded)

        jobs = [node.run(), admissions.poll(), follow_config()]
        files = HostFiles(node, options.cdi_dirs, options.devinfo_dir, read_only=options.shadow)
        jobs += [files.run(), (shadow or plugins).run()]
        jobs += [control.serve(options.state_dir, commands.answer)]
        jobs += [part.run() for part in (pods, events, publishing) if part]
        jobs += [monitor.run(node.observe)] if monitor else []
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            await stop.wait()
            for task in tasks:
                task.cancel()
    log.info("Stopped")
