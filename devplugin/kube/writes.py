"""Writes as values, so that a caller can plan one, compare it with the last, and send it."""

from dataclasses import dataclass, field
from typing import Any

from devplugin.kube.api import Api

MANAGER = "devplugin"
NODES = "/api/v1/nodes"
TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
_SECONDS = 10


@dataclass(frozen=True)
class Write:
    """To the object of `collection` that is named after this node."""

    method: str
    collection: str
    body: dict[str, Any]
    version: str | None = field(default=None, compare=False)
    """If the object has moved on from this one, the write fails with a conflict."""

    async def send(self, api: Api) -> None:
        path = self.collection if self.method == "POST" else f"{self.collection}/{api.node_name}"
        body, query = dict(self.body), {"fieldManager": MANAGER}
        if self.version:
            key = "preconditions" if self.method == "DELETE" else "metadata"
            body[key] = {**body.get(key, {}), "resourceVersion": self.version}
        await api.send(self.method, path, query, body, _SECONDS)
