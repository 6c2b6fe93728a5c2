"""Publishes the node's NodeResourceTopology, unless another program does."""

import asyncio
import math
import time
from pathlib import Path
from typing import Any

from devplugin.hardware.numa import read_numa_nodes
from devplugin.kube import objects
from devplugin.kube.api import MANAGER
from devplugin.kube.objects import TOPOLOGIES, Write
from devplugin.kube.podresources import PodResources, Unavailable
from devplugin.model import InputError
from devplugin.model.numa import NumaNode
from devplugin.node.idle_gate import IdleGate
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.publish.kubelet_config import ManagerSource
from devplugin.publish.options import PublishTimeouts
from devplugin.publish.publisher import Plan, seen, seen_node
from devplugin.publish.zones import topology
from devplugin.system.worker import in_thread

_INVENTORY_SECONDS = 5


class ZoneSource:
    """Gathers what the object is made from, asking the kubelet as seldom as will do."""

    def __init__(
        self,
        node: Node,
        store: AllocationStore,
        idle_gate: IdleGate,
        managers: ManagerSource,
        pod_resources: PodResources,
        sysfs: Path,
        timeouts: PublishTimeouts,
    ) -> None:
        self._node, self._store, self._idle_gate = node, store, idle_gate
        self._managers, self._pod_resources = managers, pod_resources
        self._sysfs, self._timeouts = sysfs, timeouts
        self._news: object = None
        self._due = 0.0
        self._failing_since = math.inf
        self._made: dict[str, Any] | str | None = None
        self._reading: asyncio.Task[list[NumaNode]] | None = None

    async def content(self) -> dict[str, Any] | None:
        """The object's zones and attributes, or None while the kubelet may yet answer.

        Raises InputError if they cannot be whole.
        """
        specs = self._store.specs.values()
        pods = {(spec.uid, spec.awaiting_admission, spec.finished) for spec in specs}
        news = pods, self._idle_gate.calls, self._node.state.resources, self._node.state.kept
        if news != self._news or time.monotonic() >= self._due:
            self._news, self._due = news, time.monotonic() + self._timeouts.inventory_seconds
            try:
                self._made, self._failing_since = await self._make(), math.inf
            except InputError as error:
                self._made = str(error)
            except Unavailable as error:
                self._made = self._without_kubelet(error.cause)
        if isinstance(self._made, str):
            raise InputError(self._made)
        return self._made

    async def _make(self) -> dict[str, Any]:
        manager = await self._managers.current()
        if isinstance(manager, str):
            raise InputError(manager)
        nodes = await self._numa_nodes()
        inventory = await self._pod_resources.inventory(_INVENTORY_SECONDS)
        specs, state = dict(self._store.specs), self._node.state
        if not inventory.pods and any(spec.running for spec in specs.values()):
            raise Unavailable("it lists no pods")  # as a starting kubelet does
        records = state.allocations.records
        return await in_thread(
            topology, nodes, inventory, state.device_lists(), records, specs, manager
        )

    async def _numa_nodes(self) -> list[NumaNode]:
        """Reads sysfs, or raises InputError if that hangs. No read starts beside a stuck one."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(in_thread(read_numa_nodes, self._sysfs))
        await asyncio.wait([self._reading], timeout=self._timeouts.sysfs_seconds)
        if not self._reading.done():
            raise InputError(f"a read under {self._sysfs} hangs")
        return self._reading.result()

    def _without_kubelet(self, cause: str) -> str | None:
        now = time.monotonic()
        self._due, self._failing_since = (
            now + self._timeouts.retry_seconds,
            min(self._failing_since, now),
        )
        if now - self._failing_since < self._timeouts.stale_seconds:
            return None
        return f"the kubelet's PodResources fails: {cause}"


_CURE = "cannot list NodeResourceTopology; check that its CRD is installed, and the role"


class TopologyPart:
    """Makes, updates and deletes the object."""

    kind = "topology"

    def __init__(
        self,
        mirror: objects.Mirrored[objects.NodeResourceTopology],
        node_mirror: objects.Mirrored[objects.NodeObject],
        source: ZoneSource,
    ) -> None:
        self._mirror, self._node_mirror, self._source = mirror, node_mirror, source

    async def plan(self) -> Plan:
        seen_node(self._node_mirror)
        if warning := _another_writer(seen(self._mirror, _CURE)):
            return Plan(warning=warning)
        try:
            content = await self._source.content()
        except InputError as error:
            content, warning = None, f"none is published, as {error}"
        present, node = self._mirror.latest, seen_node(self._node_mirror).metadata
        if _another_writer(present):
            return Plan()
        if content:
            return Plan(_bringing_in_step(present, node, content))
        if present and warning:
            return Plan(Write("DELETE", TOPOLOGIES, {}, present.metadata.resource_version), warning)
        return Plan(warning=warning)


def _another_writer(present: objects.NodeResourceTopology | None) -> str | None:
    if present is None:
        return None
    writers = present.metadata.managers("zones") | present.metadata.managers("attributes")
    if writers == {MANAGER}:
        return None
    names = ", ".join(sorted(writers - {MANAGER})) or "another program"
    return f"the object is left to {names}; if that no longer writes it, delete the object"


def _bringing_in_step(
    present: objects.NodeResourceTopology | None, node: objects.Metadata, content: dict[str, Any]
) -> Write | None:
    owners = objects.owned_by(node)
    body = {"metadata": {"name": node.name, "ownerReferences": owners}, **content}
    if present is None:
        kind = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology"}
        return Write("POST", TOPOLOGIES, kind | body)
    there = {"attributes": present.attributes, "zones": present.zones}
    if (there, present.metadata.owner_references) == (content, owners):
        return None
    return Write("PATCH", TOPOLOGIES, body, present.metadata.resource_version)
