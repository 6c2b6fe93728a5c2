"""The single objects that we follow and write: this Node, its topology, and the ConfigMap."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec

from devplugin.kube.api import MANAGER, Api
from devplugin.kube.watch import Watch
from devplugin.system.changes import Changes

T = TypeVar("T")

NODES = "/api/v1/nodes"
TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
_WRITE_SECONDS = 10


def timestamp() -> str:
    """The present, as the API server writes times."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ManagedFields(msgspec.Struct, rename="camel"):
    """The fields that one writer has set."""

    manager: str = ""
    fields_v1: dict[str, Any] = {}


class Metadata(msgspec.Struct, rename="camel"):
    """What we read of an object's metadata."""

    name: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[dict[str, Any]] = []
    managed_fields: list[ManagedFields] = []

    def managers(self, *field: str) -> set[str]:
        """Those whom the API server records as having set this field."""
        found = set()
        for entry in self.managed_fields:
            fields: Any = entry.fields_v1
            for step in field:
                fields = fields.get(f"f:{step}") if isinstance(fields, dict) else None
            if fields is not None:
                found.add(entry.manager)
        return found - {"ancient-changes"}  # what it calls the oldest, beyond ten managers


class _NodeInfo(msgspec.Struct, rename="camel"):
    kubelet_version: str = ""


class _NodeStatus(msgspec.Struct, rename="camel"):
    allocatable: dict[str, str] = {}
    conditions: list[dict[str, Any]] = []
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)


class NodeObject(msgspec.Struct):
    """What we read of a Node."""

    metadata: Metadata
    status: _NodeStatus = msgspec.field(default_factory=_NodeStatus)


def owned_by(node: Metadata) -> list[dict[str, Any]]:
    """The `ownerReferences` of an object that is to be deleted with its Node."""
    return [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}]


class NodeResourceTopology(msgspec.Struct):
    """The object that NUMA-aware schedulers read."""

    metadata: Metadata
    attributes: Any = None
    zones: Any = None


class ConfigMap(msgspec.Struct):
    """What we read of a ConfigMap."""

    data: dict[str, str] = {}


class Followed(Generic[T]):
    """One object, kept up to date while `watch` runs."""

    def __init__(self, api: Api, path: str, name: str, shape: type[T]) -> None:
        self.latest: T | None = None
        """As last seen. It stays when the object is deleted, or the API server goes."""
        self.changes = Changes()
        """Notified of each new version."""
        query = {"fieldSelector": f"metadata.name={name}"}
        self.watch = Watch(
            api, path, query, shape, self, what=f"{shape.__name__.removesuffix('Object')} {name}"
        )

    def replace(self, objects: list[T]) -> None:
        for only in objects:
            self.put(only)

    def put(self, changed: T) -> None:
        self.latest = changed
        self.changes.notify()

    def delete(self, gone: T) -> None:
        pass


class Mirrored(Followed[T]):
    """A followed object whose absence matters: `latest` is None while there is none."""

    listed = False

    def replace(self, objects: list[T]) -> None:
        self.latest, self.listed = next(iter(objects), None), True
        self.changes.notify()

    def delete(self, gone: T) -> None:
        self.latest = None


def follow_node(api: Api) -> Mirrored[NodeObject]:
    return Mirrored(api, NODES, api.node_name, NodeObject)


def follow_config_map(api: Api, namespace: str, name: str) -> Followed[ConfigMap]:
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/configmaps"
    return Followed(api, path, name, ConfigMap)


@dataclass(frozen=True)
class Write:
    """A write to one object of `collection`.

    It is a value, so that a caller can plan one, compare it with the last, and send it.
    """

    method: str
    collection: str
    body: dict[str, Any]
    version: str | None = field(default=None, compare=False)
    """If the object has moved on from this one, the write fails with a conflict."""
    subresource: str = ""
    name: str | None = None
    """By default, this node's."""

    async def send(self, api: Api) -> None:
        name = self.name or api.node_name
        path = self.collection if self.method == "POST" else f"{self.collection}/{name}"
        body, query = dict(self.body), {"fieldManager": MANAGER}
        if self.version:
            key = "preconditions" if self.method == "DELETE" else "metadata"
            body[key] = {**body.get(key, {}), "resourceVersion": self.version}
        await api.send(self.method, path + self.subresource, query, body, _WRITE_SECONDS)
