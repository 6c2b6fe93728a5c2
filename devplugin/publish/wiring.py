"""Builds the parts that are switched on, and runs them once the node is known."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from devplugin import kube
from devplugin.daemon.metrics import Counts
from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.kube import objects
from devplugin.kube.writes import NODES, TOPOLOGIES
from devplugin.node.idle_gate import IdleGate
from devplugin.node.node import Node
from devplugin.publish.annotation import Report
from devplugin.publish.label_part import Labels
from devplugin.publish.publisher import Part, Publisher
from devplugin.publish.topology import Topology
from devplugin.publish.topology_manager import ManagerSource
from devplugin.publish.zone_source import ZoneSource
from devplugin.system.locks import taking_turn

_POLL_SECONDS = 0.05
_PODS_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Publish:
    report: bool = False
    labels: bool = False
    topology: bool = False
    sysfs: Path = Path("/sys")
    """Where the NUMA nodes are read, even for a described machine."""
    kubelet_config: Path | None = None
    policy: str | None = None
    scope: str | None = None

    @property
    def anything(self) -> bool:
        return self.report or self.labels or self.topology


class Publishing:
    def __init__(
        self,
        wanted: Publish,
        api: kube.Api,
        node: Node,
        admissions: Admissions,
        pods: kube.Pods,
        lulls: IdleGate,
        counts: Counts,
        kubelet_dir: Path,
        state_dir: Path,
        gpus_on_bus: bool,
    ) -> None:
        self._node, self._pods, self._state_dir = node, pods, state_dir
        self._blank = node.snapshot
        mirror = objects.Mirrored(api, NODES, api.node_name, objects.Node)
        managers = ManagerSource(kubelet_dir, wanted.kubelet_config, wanted.policy, wanted.scope)
        self._watches = [mirror.watch.run]
        parts: list[Part] = []
        if wanted.report:
            parts.append(Report(mirror, node, admissions, pods, managers))
        if wanted.labels:
            parts.append(Labels(mirror, node, gpus_on_bus))
        if wanted.topology:
            own = objects.Mirrored(api, TOPOLOGIES, api.node_name, objects.NodeResourceTopology)
            self._watches.append(own.watch.run)
            source = ZoneSource(node, admissions, lulls, managers, kubelet_dir, wanted.sysfs)
            parts.append(Topology(own, mirror, source))
        self._publishers = [Publisher(part, api, lulls, counts.writes) for part in parts]

    def warnings(self) -> list[str]:
        return [each.warning for each in self._publishers if each.warning]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as watches:
            for watch in self._watches:
                watches.create_task(watch())
            await self._until_known()
            with taking_turn(self._state_dir / "publishers") as is_ours:
                await asyncio.gather(*(each.run(is_ours) for each in self._publishers))

    async def _until_known(self) -> None:
        """Or each restart would publish an empty machine, and then holders without their UIDs."""
        deadline = time.monotonic() + _PODS_SECONDS
        while True:
            has_pods = self._pods.watching or time.monotonic() > deadline
            if has_pods and self._node.snapshot is not self._blank:
                return
            await asyncio.sleep(_POLL_SECONDS)
