"""Wires the daemon's parts together, and supervises them until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from devplugin import kube
from devplugin.daemon.commands import Commands
from devplugin.daemon.history import History
from devplugin.daemon.host_files import HostFiles
from devplugin.daemon.metrics import Metrics
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.shadow import Shadow
from devplugin.daemon.state_reporter import report_change
from devplugin.daemon.view import View
from devplugin.frontends.deviceplugin.plugin import DevicePlugin
from devplugin.hardware import HardwareTimeouts, Monitor, Roots
from devplugin.kube.objects import Mirrored, NodeObject
from devplugin.kube.podresources import PodResources
from devplugin.model import InputError, Snapshot
from devplugin.node.config_origin import config_origin
from devplugin.node.config_source import ConfigSource, LoadedConfig
from devplugin.node.idle_gate import IdleGate
from devplugin.node.mps import watch_mps
from devplugin.node.nvml_release import NvmlRelease
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node
from devplugin.node.state_store import StateStore
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.publish.publishing import Publishing, PublishOptions
from devplugin.system import control, http
from devplugin.system.jobs import Supervisor
from devplugin.topology.nccl import NcclTree

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """What `devplugin serve` was told."""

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
    publish: PublishOptions = field(default_factory=PublishOptions)
    timeouts: NodeTimeouts = field(default_factory=NodeTimeouts)
    hardware_timeouts: HardwareTimeouts = field(default_factory=HardwareTimeouts)


async def serve(options: ServeOptions) -> None:
    """Returns on SIGTERM or SIGINT. Raises InputError only before it has offered anything."""
    api = kube.connect(options.kubeconfig, options.node_name)
    if options.publish.anything and not api:
        raise InputError("--publish-* needs the API server; give --kubeconfig, or run in a pod")
    if not api:
        log.warning("No API server, so what else a container wants has to be guessed")
    if options.shadow:
        log.info("In shadow mode: nothing is registered with the kubelet, or published")

    # The jobs stop first: calls that are under way still need what `parts` closes.
    async with contextlib.AsyncExitStack() as parts, Supervisor() as jobs:
        if api:
            parts.push_async_callback(api.close)
        if events := kube.Events(api) if api and not options.shadow else None:
            jobs.start("the posting of Events", events.run)
        try:
            await _start(options, api, events, parts, jobs)
            stop = asyncio.Event()
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()
        finally:
            if events:  # the last one may say why we could not start
                await events.drain(options.timeouts.source_seconds)
    log.info("Stopped")


async def _start(
    options: ServeOptions,
    api: kube.Api | None,
    events: kube.Events | None,
    parts: contextlib.AsyncExitStack,
    jobs: Supervisor,
) -> None:
    hardware, state_dir, timeouts = options.hardware, options.state_dir, options.timeouts
    publishes = options.publish.anything and not options.shadow

    # The config, and the watches that it and the rest need.
    pods, node_object = (kube.Pods(api), kube.follow_node(api)) if api else (None, None)
    origin = config_origin(options.config, api, node_object, options.config_map)
    source = ConfigSource(origin, state_dir, timeouts.config_seconds, events)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, source.reload)
    if pods:
        jobs.start("the watch of the pods", pods.run)
    if node_object:
        jobs.start("the watch of the Node", node_object.watch.run)
    if origin:
        jobs.start("the watch of the ConfigMap", origin.run)
    await source.start()

    # The node's state.
    pod_resources = await parts.enter_async_context(PodResources(options.kubelet_dir))
    store = await parts.enter_async_context(
        AllocationStore(state_dir, pod_resources, pods, timeouts, read_only=options.shadow)
    )
    state_store = await parts.enter_async_context(StateStore(state_dir))
    sandbox = await parts.enter_async_context(Sandbox(timeouts.source_seconds))
    node = Node(source.current, store, state_store, timeouts, options.nccl_tree)
    monitor, release = None, None
    if isinstance(hardware, Roots):
        monitor = Monitor(
            hardware, state_store.machine(), options.hardware_timeouts, state_store.vitals()
        )
        release = NvmlRelease(monitor, state_dir, state_store.boot_id, timeouts.tick_seconds)
        parts.callback(release.close)
        await release.follow()

    # Those who act on it.
    metrics, idle_gate = Metrics(), IdleGate()
    history = await parts.enter_async_context(History(node, state_dir, idle_gate))
    reporter = Reporter(node, metrics, history, events)
    node.subscribe(partial(report_change, events))
    front_end: DevicePlugin | Shadow
    if options.shadow:
        front_end = Shadow(node, store, sandbox)
    else:
        front_end = DevicePlugin(
            options.kubelet_dir, node, store, pods, sandbox, reporter, idle_gate, timeouts
        )
    host_files = HostFiles(node, options.cdi_dirs, options.devinfo_dir, read_only=options.shadow)
    publishing = None
    if api and pods and node_object and publishes:
        publishing = Publishing(
            options.publish,
            api,
            node_object,
            pods,
            pod_resources,
            node,
            store,
            idle_gate,
            metrics.writes,
            options.kubelet_dir,
        )
    view = View(node, store, front_end, source, jobs, publishing)
    commands = Commands(view, history, monitor, release)
    metrics.add_gauges(view.status, options.expose_pod_names)
    if options.listen:
        routes = http.monitoring(metrics.registry, view.not_ready)
        await parts.enter_async_context(http.listening(options.listen, routes))

    starting = [sandbox.load(source.current), store.start()]
    if node_object:
        jobs.start("the following of the Node", partial(_follow_node, node_object, node))
        starting.append(node_object.watch.until_tried(timeouts.first_list_seconds))
    await asyncio.gather(*starting)
    if isinstance(hardware, Snapshot):
        node.observe(hardware)
    gc.freeze()  # or a full collection would walk every module while the kubelet waits

    jobs.start("the device plugin", front_end.run)
    jobs.start("the health check", node.run)
    jobs.start("the watch of MPS", partial(watch_mps, node, timeouts))
    jobs.start("the reconciling of allocations", partial(store.keep_reconciled, idle_gate))
    jobs.start("the saving of allocations", store.keep_saved)
    jobs.start("the saving of decisions", history.run)
    jobs.start("the reloading of the config", partial(_follow_config, source, sandbox, node))
    jobs.start("the writing of CDI and Multus files", host_files.run)
    jobs.start("the control socket", partial(control.serve, state_dir, commands.answer))
    if monitor and release:
        jobs.start("the hardware monitor", partial(monitor.run, node.observe))
        jobs.start("the release of NVML", release.run)
    if publishing:
        jobs.start("the publishing", partial(publishing.run, state_dir))


async def _follow_config(source: ConfigSource, sandbox: Sandbox, node: Node) -> None:
    async def apply(loaded: LoadedConfig) -> None:
        await sandbox.load(loaded)
        node.configure(loaded)

    await source.follow(apply, node.observe_config_error)


async def _follow_node(node_object: Mirrored[NodeObject], node: Node) -> None:
    """While there is no Node to read, the cordons stay as they were last seen."""
    seen = None
    while await node_object.changes.until(lambda: node_object.latest is not seen):
        if seen := node_object.latest:
            node.observe_annotations(seen.metadata.annotations)
            node.observe_kubelet_version(seen.status.node_info.kubelet_version)
