"""Publishes the Node's labels."""

from devplugin.kube import objects
from devplugin.kube.writes import MANAGER, NODES, Write
from devplugin.node.node import Node
from devplugin.publish.labels import changes, describe
from devplugin.publish.publisher import Plan, seen_node


class Labels:
    kind = "labels"

    def __init__(
        self, mirror: objects.Mirrored[objects.Node], node: Node, gpus_on_bus: bool
    ) -> None:
        self._mirror, self._node, self._gpus_on_bus = mirror, node, gpus_on_bus
        self._planned: tuple[object, Plan] = None, Plan()

    async def plan(self) -> Plan:
        metadata = seen_node(self._mirror).metadata
        snapshot, resources = self._node.snapshot, self._node.healthy_resources
        if (inputs := (metadata, snapshot, resources)) != self._planned[0]:
            managers = {
                key: metadata.managers("metadata", "labels", key) for key in metadata.labels
            }
            patch = changes(
                describe(snapshot, resources, self._gpus_on_bus),
                metadata.labels,
                ours={key for key, names in managers.items() if MANAGER in names},
                foreign={key for key, names in managers.items() if names - {MANAGER}},
            )
            write = Write(
                "PATCH", NODES, {"metadata": {"labels": patch}}, metadata.resource_version
            )
            self._planned = inputs, Plan(write if patch else None)
        return self._planned[1]
