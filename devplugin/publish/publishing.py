"""Builds the parts that are switched on, and runs them once the node is known."""

import asyncio
import time
from pathlib import Path

from prometheus_client import Counter

from devplugin import kube
from devplugin.kube.objects import TOPOLOGIES, Mirrored, NodeObject, NodeResourceTopology
from devplugin.kube.podresources import PodResources
from devplugin.node.idle_gate import IdleGate
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.publish.annotation import ReportPart
from devplugin.publish.condition import ConditionPart
from devplugin.publish.kubelet_config import ManagerSource
from devplugin.publish.labels import LabelsPart
from devplugin.publish.options import PublishOptions
from devplugin.publish.publisher import Part, Publisher
from devplugin.publish.topology import TopologyPart, ZoneSource
from devplugin.system.locks import newest_instance

_PODS_SECONDS = 5


class Publishing:
    """One publisher for each part. Of instances that overlap, only the newest writes."""

    def __init__(
        self,
        wanted: PublishOptions,
        api: kube.Api,
        node_object: Mirrored[NodeObject],
        pods: kube.Pods,
        pod_resources: PodResources,
        node: Node,
        store: AllocationStore,
        idle_gate: IdleGate,
        writes: Counter,
        kubelet_dir: Path,
    ) -> None:
        self._node, self._pods, self._timeouts = node, pods, wanted.timeouts
        self._topology: Mirrored[NodeResourceTopology] | None = None
        managers = ManagerSource(
            kubelet_dir, pod_resources.started, wanted.kubelet_config, wanted.policy, wanted.scope
        )
        parts: list[Part] = []
        if wanted.report:
            parts.append(ReportPart(node_object, node, store, managers))
        if wanted.labels:
            parts.append(LabelsPart(node_object, node))
        if wanted.condition:
            parts.append(ConditionPart(node_object, node))
        if wanted.topology:
            self._topology = Mirrored(api, TOPOLOGIES, api.node_name, NodeResourceTopology)
            source = ZoneSource(
                node, store, idle_gate, managers, pod_resources, wanted.sysfs, wanted.timeouts
            )
            parts.append(TopologyPart(self._topology, node_object, source))
        self._publishers = [
            Publisher(part, api, idle_gate, writes, wanted.timeouts) for part in parts
        ]

    def warnings(self) -> list[str]:
        return [each.warning for each in self._publishers if each.warning]

    async def run(self, state_dir: Path) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._topology:
                tasks.create_task(self._topology.watch.run())
            await self._until_known()
            with newest_instance(state_dir / "publishers") as is_newest:
                await asyncio.gather(*(each.run(is_newest) for each in self._publishers))

    async def _until_known(self) -> None:
        """Waits for the hardware and the pods.

        Or each restart would publish an empty machine, and then holders without their UIDs.
        """
        deadline = time.monotonic() + _PODS_SECONDS
        while True:
            has_pods = self._pods.watching or time.monotonic() > deadline
            if has_pods and self._node.state.confirmed:
                return
            await asyncio.sleep(self._timeouts.tick_seconds / 10)
