"""Publishes the node's NodeResourceTopology, unless another program does."""

from typing import Any

from devplugin.kube import objects
from devplugin.kube.writes import MANAGER, TOPOLOGIES, Write
from devplugin.model import InputError
from devplugin.publish.publisher import Plan, seen, seen_node
from devplugin.publish.zone_source import ZoneSource

_CURE = "cannot list NodeResourceTopology; check that its CRD is installed, and the role"


class Topology:
    kind = "topology"

    def __init__(
        self,
        mirror: objects.Mirrored[objects.NodeResourceTopology],
        node_mirror: objects.Mirrored[objects.Node],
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
    owners = [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}]
    body = {"metadata": {"name": node.name, "ownerReferences": owners}, **content}
    if present is None:
        kind = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology"}
        return Write("POST", TOPOLOGIES, kind | body)
    there = {"attributes": present.attributes, "zones": present.zones}
    if (there, present.metadata.owner_references) == (content, owners):
        return None
    return Write("PATCH", TOPOLOGIES, body, present.metadata.resource_version)
