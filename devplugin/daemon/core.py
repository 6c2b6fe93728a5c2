"""Wires the parts that answer the kubelet, and the sources that they follow."""

import asyncio
import contextlib
import signal
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from devplugin import kube
from devplugin.config import Config
from devplugin.config.dra import for_dra
from devplugin.daemon.front_ends import FrontEnds
from devplugin.daemon.host_files import HostFiles
from devplugin.daemon.shadow import Shadow
from devplugin.daemon.state_reporter import report_change
from devplugin.frontends import Answers
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.deviceplugin.plugin import DevicePlugin
from devplugin.hardware import HardwareTimeouts, Roots
from devplugin.kube.objects import Mirrored, NodeObject
from devplugin.kube.podresources import PodResources
from devplugin.model import Snapshot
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
from devplugin.publish.options import PublishOptions
from devplugin.system.jobs import Supervisor
from devplugin.topology.nccl import NcclTree

if TYPE_CHECKING:
    from devplugin.frontends.dra.driver import Driver
    from devplugin.frontends.nri.plugin import NriPlugin
    from devplugin.hardware import Monitor

DEVINFO_DIR = Path("/var/run/k8s.cni.cncf.io/devinfo/dp")


class ServeOptions(Struct, frozen=True, kw_only=True):
    """What `devplugin serve` was told."""

    hardware: Roots | Snapshot
    """Where to discover the machine, or a described one."""
    nccl_tree: NcclTree | None = None
    node_cpus: Mapping[int, frozenset[int]] = {}
    """The host's CPUs by NUMA node, under a described machine too."""
    kubelet_dir: Path
    state_dir: Path
    cdi_dirs: tuple[Path, ...] = (Path("/var/run/cdi"),)
    devinfo_dir: Path = DEVINFO_DIR
    nri_socket: Path | None = None
    config: Path | None = None
    config_map: tuple[str, str] | None = None
    """Its namespace and name."""
    listen: tuple[str, int] | None = None
    expose_pod_names: bool = False
    shadow: bool = False
    dra: bool = False
    kubeconfig: Path | None = None
    node_name: str | None = None
    publish: PublishOptions = field(default_factory=PublishOptions)
    timeouts: NodeTimeouts = field(default_factory=NodeTimeouts)
    hardware_timeouts: HardwareTimeouts = field(default_factory=HardwareTimeouts)


class Core:
    """The node's state and the front end. `main` calls the steps, in the order that a start needs.

    Background work goes to `jobs`, and what must be closed to `parts`.
    """

    def __init__(
        self,
        options: ServeOptions,
        api: kube.Api | None,
        events: kube.Events | None,
        parts: contextlib.AsyncExitStack,
        jobs: Supervisor,
    ) -> None:
        self.options, self.parts, self.jobs = options, parts, jobs
        self.api, self.events = api, events
        state_dir, timeouts, shadow = options.state_dir, options.timeouts, options.shadow

        self.pods = pods = kube.Pods(api) if api else None
        self.node_object = kube.follow_node(api) if api else None
        self._origin = config_origin(options.config, api, self.node_object, options.config_map)
        self.source = ConfigSource(
            self._origin, state_dir, timeouts.config_seconds, events, self._adapted
        )
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.source.reload)

        self.pod_resources = PodResources(options.kubelet_dir)
        self.store = store = AllocationStore(state_dir, self.pod_resources, pods, timeouts, shadow)
        self._saved, self._sandbox = StateStore(state_dir), Sandbox(timeouts.source_seconds)
        self.node = node = Node(
            self.source.current,
            store,
            self._saved,
            timeouts,
            options.nccl_tree,
            options.node_cpus,
            options.dra and not shadow,
        )
        node.subscribe(partial(report_change, events))
        self._host_files = HostFiles(node, options.cdi_dirs, options.devinfo_dir, shadow)
        self.monitor: Monitor | None = None
        self.release: NvmlRelease | None = None
        self.nri: NriPlugin | None = None

        self.answers, self.idle_gate = Answers(), IdleGate()
        self.front_end: FrontEnds | Shadow
        if shadow:
            self.front_end = Shadow(node, store, self._sandbox)
        else:
            device_plugin = DevicePlugin(
                options.kubelet_dir,
                node,
                store,
                pods,
                self._sandbox,
                self.answers,
                self.idle_gate,
                timeouts,
                for_nri=options.nri_socket is not None,
            )
            make_driver = self._driver if api else None
            self.front_end = FrontEnds(
                device_plugin, make_driver, node, store, options.kubelet_dir, state_dir
            )

    async def open(self) -> None:
        for part in self.pod_resources, self.store, self._saved, self._sandbox:
            await self.parts.enter_async_context(part)

    def remembered(self) -> Snapshot | None:
        """The hardware as the last instance left it. None if too little was saved to offer it."""
        hardware = self.options.hardware
        snapshot = hardware if isinstance(hardware, Snapshot) else self._saved.snapshot()
        if snapshot and self.store.was_reconciled:
            return replace(snapshot, remembered=True)
        return None

    async def resume_config(self) -> bool:
        """Takes up the config without the API server. False if `catch_up` must come first."""
        # An outdated config could take a resource from another plugin, which would never notice.
        if Folder(self.options.kubelet_dir).foreign() or not await self.source.resume():
            return False
        await self._apply_if_changed(wait=False)
        return True

    async def catch_up(self) -> None:
        """Hears the API server, the config and the kubelet's list, waiting briefly for each."""
        jobs, node, seconds = self.jobs, self.node, self.options.timeouts.first_list_seconds
        if self.pods and self.node_object:
            jobs.start("the watch of the pods", self.pods.watch.run)
            jobs.start("the watch of the Node", self.node_object.watch.run)
            jobs.start("the following of the Node", partial(_follow_node, self.node_object, node))
        if self._origin:
            jobs.start("the watch of the ConfigMap", self._origin.run)
        await self.source.start()
        watches = (each.watch for each in (self.pods, self.node_object) if each)
        await asyncio.gather(
            self._apply_if_changed(),
            self.store.start(),
            *(watch.until_tried(seconds) for watch in watches),
        )
        follow_config = partial(self.source.follow, self._apply, node.observe_config_error)
        jobs.start("the reloading of the config", follow_config)
        jobs.start(
            "the reconciling of allocations", partial(self.store.keep_reconciled, self.idle_gate)
        )

    async def watch_hardware(self) -> None:
        """Looks at the machine, and goes on looking."""
        options, saved = self.options, self._saved
        if isinstance(options.hardware, Snapshot):
            self.node.observe(options.hardware)
            return
        from devplugin.hardware import Monitor

        self.monitor = monitor = Monitor(
            options.hardware, saved.machine, options.hardware_timeouts, saved.vitals()
        )
        self.release = release = NvmlRelease(
            monitor, options.state_dir, saved.boot_id, options.timeouts.tick_seconds
        )
        self.parts.callback(release.close)
        await release.follow()
        self.jobs.start("the hardware monitor", partial(monitor.run, self.node.observe))
        self.jobs.start("the release of NVML", release.run)

    async def offer(self) -> None:
        """Starts to serve the kubelet, and gives it a moment to ask for the devices."""
        jobs, timeouts = self.jobs, self.options.timeouts
        jobs.start(
            "the DRA driver" if self.options.dra else "the device plugin", self.front_end.run
        )
        jobs.start("the health check", self.node.run)
        jobs.start("the watch of MPS", partial(watch_mps, self.node, timeouts))
        jobs.start("the saving of allocations", self.store.keep_saved)
        jobs.start("the writing of CDI and Multus files", self._host_files.run)
        if isinstance(self.front_end, FrontEnds):
            await self.front_end.until_watched(timeouts.first_list_seconds)

    def join_runtime(self) -> None:
        """Starts the NRI plugin, if it is asked for."""
        if self.options.nri_socket and not self.options.shadow:
            from devplugin.frontends.nri.plugin import NriPlugin

            self.nri = NriPlugin(self.options.nri_socket, self.node, self.events)
            self.jobs.start("the NRI plugin", self.nri.run)

    def _adapted(self, config: Config) -> Config:
        described = isinstance(self.options.hardware, Snapshot)
        return for_dra(config, described) if self.options.dra else config

    def _driver(self) -> "Driver":
        """Most nodes never need one, and a start has no time for needless imports."""
        from devplugin.frontends.dra.driver import Driver
        from devplugin.frontends.dra.preparer import Preparer
        from devplugin.frontends.dra.records import ClaimRecords
        from devplugin.frontends.dra.slices import Slices

        api, node, options = self.api, self.node, self.options
        assert api and self.node_object
        state_dir, timeouts = options.state_dir, options.timeouts
        records = ClaimRecords(api, node, self.store, timeouts, state_dir, options.cdi_dirs[-1])
        preparer = Preparer(api, node, records, self._sandbox, self.answers, timeouts)
        slices = Slices(api, node, self.node_object)
        return Driver(
            options.kubelet_dir, state_dir, api.node_name, node, records, preparer, slices
        )

    async def _apply_if_changed(self, wait: bool = True) -> None:
        if self.source.current.text != self.node.config.text:
            await self._apply(self.source.current, wait)

    async def _apply(self, loaded: LoadedConfig, wait: bool = True) -> None:
        await self._sandbox.load(loaded, wait)
        self.node.configure(loaded)


async def _follow_node(node_object: Mirrored[NodeObject], node: Node) -> None:
    """While there is no Node to read, the cordons stay as they were last seen."""
    seen = None
    while await node_object.changes.until(lambda: node_object.latest is not seen):
        if seen := node_object.latest:
            node.observe_annotations(seen.metadata.annotations)
            node.observe_kubelet_version(seen.status.node_info.kubelet_version)
