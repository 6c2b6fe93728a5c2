"""Single objects that we follow: this node, its topology, and the ConfigMap."""

from __future__ import annotations

from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec

from devplugin.kube.api import Api
from devplugin.kube.watch import Watch

T = TypeVar("T")


class ManagedFields(msgspec.Struct, rename="camel"):
    manager: str = ""
    fields_v1: dict[str, Any] = {}


class Metadata(msgspec.Struct, rename="camel"):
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
                fields = fields.get(f"f:{step}") if fields else None
            if fields is not None:
                found.add(entry.manager)
        return found - {"ancient-changes"}  # what it calls the oldest, beyond ten managers


class Node(msgspec.Struct):
    metadata: Metadata


class NodeResourceTopology(msgspec.Struct):
    metadata: Metadata
    attributes: Any = None
    zones: Any = None


class ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


class Followed(Generic[T]):
    def __init__(self, api: Api, path: str, name: str, shape: type[T]) -> None:
        self.latest: T | None = None
        """As last seen. It stays when the object is deleted, or the API server goes."""
        query = {"fieldSelector": f"metadata.name={name}"}
        self.watch = Watch(api, path, query, shape, self, what=f"{shape.__name__} {name}")

    def replace(self, objects: list[T]) -> None:
        for only in objects:
            self.put(only)

    def put(self, changed: T) -> None:
        self.latest = changed

    def delete(self, gone: T) -> None:
        pass


class Mirrored(Followed[T]):
    """For an object that we write to: `latest` is None while there is none."""

    listed = False

    def replace(self, objects: list[T]) -> None:
        self.latest, self.listed = next(iter(objects), None), True

    def delete(self, gone: T) -> None:
        self.latest = None


def follow_node(api: Api) -> Followed[Node]:
    return Followed(api, "/api/v1/nodes", api.node_name, Node)


def follow_config_map(api: Api, namespace: str, name: str) -> Followed[ConfigMap]:
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/configmaps"
    return Followed(api, path, name, ConfigMap)
