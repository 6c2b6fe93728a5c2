"""An API server on loopback that serves one node and its pods, and takes writes."""

import asyncio
import contextlib
import copy
import json
import re
import uuid
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from devplugin.kube.objects import NODES, TOPOLOGIES
from devplugin.model import ContainerSpec, PodName, PodSpec, Role
from devplugin.system.changes import Changes

_Json = dict[str, Any]
_PODS = "/api/v1/pods"
_EVENT_PATH = re.compile(r"/api/v1/namespaces/[^/]+/events(?:/([^/]+))?")
_POD_PATH = re.compile(r"/api/v1/namespaces/([^/]+)/pods/([^/]+)")


class ApiServer:
    """A simulated API server. As an async context manager, it starts and writes `kubeconfig`."""

    def __init__(self, kubeconfig: Path, node_name: str = "simulated") -> None:
        self.kubeconfig = kubeconfig
        self.node_name = node_name
        self.delay_seconds = 0.0
        """How long each answer takes. It says what was true when the request came."""
        self.refusal: HTTPStatus | None = None
        """The answer to every new request, such as FORBIDDEN."""
        self.retry_after_seconds = 0
        """The rest that each refusal asks for."""
        self.requests: list[str] = []
        """The verb of each request so far: "get", "list" or "watch"."""
        self.posted_events: list[_Json] = []
        self.writes: list[tuple[str, str]] = []
        """The method and the collection of each other write so far, refused or not."""
        self.write_refusal: HTTPStatus | None = None
        self.objects: dict[str, _Json | None] = {}
        """The objects other than pods, one to a collection's path; None for an empty one."""
        self._pods: dict[PodName, _Json] = {}
        self._events: list[tuple[str, bytes]] = []
        self._oldest_version = 0
        self._watches_held = False
        self._changes = Changes()
        self._port = 0
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self.start()
        name, url = "simulated", f"http://127.0.0.1:{self._port}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": {"server": url}}],
            "users": [{"name": name, "user": {}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Listens; after a `stop`, on the same port."""
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self._port)
        self._port = self._server.sockets[0].getsockname()[1]

    async def stop(self) -> None:
        """Goes away, dropping every connection. The pods are kept."""
        if self._server:
            self._server.close()
        self.drop_connections()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def drop_connections(self) -> None:
        for connection in self._connections:
            connection.cancel()

    def put(self, pod: PodSpec) -> None:
        kind = "MODIFIED" if pod.name in self._pods else "ADDED"
        self._pods[pod.name] = _manifest(pod, self.node_name)
        self._publish(_PODS, kind, self._pods[pod.name])

    def delete(self, name: PodName) -> None:
        self._publish(_PODS, "DELETED", self._pods.pop(name))

    def label_node(self, labels: dict[str, str]) -> None:
        """Replaces the Node with one that has only these labels."""
        self.objects[NODES] = None
        self.patch(NODES, {"metadata": {"labels": labels}})

    def patch(self, collection: str, patch: _Json, manager: str = "kubectl") -> None:
        """Changes the object that is named after the node, or makes it."""
        new = {"metadata": {"name": self.node_name, "uid": str(uuid.uuid4())}}
        self._set(collection, _patched(self.objects.get(collection) or new, patch, manager))

    def remove(self, collection: str) -> None:
        if gone := self.objects[collection]:
            self.objects[collection] = None
            self._publish(collection, "DELETED", gone)

    def put_config_map(self, namespace: str, name: str, data: dict[str, str]) -> None:
        config_map = {"metadata": {"name": name}, "data": data}
        self._set(f"/api/v1/namespaces/{namespace}/configmaps", config_map)

    def hold_watches(self, held: bool = True) -> None:
        """Makes watches lag: they stay open, and send nothing until released."""
        self._watches_held = held
        self._changes.notify()

    def compact(self) -> None:
        """Forgets the history, so that a watch that lags ends with 410 Gone."""
        self._oldest_version = len(self._events)

    def _set(self, path: str, value: _Json) -> None:
        self.objects[path] = value
        self._publish(path, "MODIFIED", value)

    def _publish(self, path: str, kind: str, value: _Json) -> None:
        value["metadata"]["resourceVersion"] = str(len(self._events) + 1)
        self._events.append((path, _line({"type": kind, "object": value})))
        self._changes.notify()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._converse(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, TimeoutError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                length = re.search(r"(?im)^content-length: *(\d+)", head)
                sent = await reader.readexactly(int(length[1])) if length else b""
                method, target, _ = head.split(" ", 2)
                url = urlsplit(target)
                query = dict(parse_qsl(url.query))
                status, body = self._answer(method, url.path, query, sent)
                if self.delay_seconds:
                    await asyncio.sleep(self.delay_seconds)
                start = f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                start += "Content-Type: application/json\r\n"
                if status is self.refusal and self.retry_after_seconds:
                    start += f"Retry-After: {self.retry_after_seconds}\r\n"
                if body is None:
                    writer.write(f"{start}Connection: close\r\n\r\n".encode())
                    async with asyncio.timeout(int(query.get("timeoutSeconds", 3600))):
                        await self._watch(writer, url.path, int(query.get("resourceVersion", 0)))
                    return
                writer.write(f"{start}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                await writer.drain()

    def _answer(
        self, method: str, path: str, query: dict[str, str], sent: bytes
    ) -> tuple[HTTPStatus, bytes | None]:
        """Returns the status and the body of the answer to a request. A watch has no body."""
        if (event := _EVENT_PATH.fullmatch(path)) and not self.refusal:
            return self._event(method, event[1], json.loads(sent or b"{}"))
        collection = path.removesuffix("/status").removesuffix(f"/{self.node_name}")
        if method != "GET" and collection in (NODES, TOPOLOGIES):
            self.writes.append((method, collection))
            status = self.refusal or self.write_refusal
            status = status or self._write(method, collection, query, json.loads(sent))
            return (status, b"{}") if status is HTTPStatus.OK else _failure(status)
        one = _POD_PATH.fullmatch(path)
        if method != "GET" or not (one or path == _PODS or path in self.objects):
            return _failure(HTTPStatus.NOT_FOUND if path == TOPOLOGIES else HTTPStatus.FORBIDDEN)
        verb = "get" if one else "watch" if query.get("watch") in ("1", "true") else "list"
        self.requests.append(verb)
        if self.refusal:
            return _failure(self.refusal)
        if one:
            pod = self._pods.get(PodName(unquote(one[1]), unquote(one[2])))
            return (HTTPStatus.OK, _line(pod)) if pod else _failure(HTTPStatus.NOT_FOUND)
        items, selector = list(self._pods.values()), f"spec.nodeName={self.node_name}"
        if only := self.objects.get(path):
            items, selector = [only], f"metadata.name={only['metadata']['name']}"
        elif path != _PODS:
            items, selector = [], f"metadata.name={self.node_name}"
        if query.get("fieldSelector") != selector:
            return _failure(HTTPStatus.BAD_REQUEST)
        if verb == "watch":
            return HTTPStatus.OK, None
        metadata = {"resourceVersion": str(len(self._events))}
        return HTTPStatus.OK, _line({"metadata": metadata, "items": items})

    def _event(self, method: str, name: str | None, body: _Json) -> tuple[HTTPStatus, bytes]:
        name = name or body["metadata"]["name"]
        known = next((e for e in self.posted_events if e["metadata"]["name"] == name), None)
        if method == "POST" and known is None:
            self.posted_events.append(body)
            return HTTPStatus.CREATED, _line(body)
        if method == "POST" or known is None:
            return _failure(HTTPStatus.CONFLICT if known else HTTPStatus.NOT_FOUND)
        known.update(body)
        return HTTPStatus.OK, _line(known)

    def _write(
        self, method: str, collection: str, query: dict[str, str], body: _Json
    ) -> HTTPStatus:
        old = self.objects.get(collection)
        if collection not in self.objects or not (old or method == "POST"):
            return HTTPStatus.NOT_FOUND
        expected = body.get("preconditions" if method == "DELETE" else "metadata", {})
        version = expected.pop("resourceVersion", None)
        if old and (method == "POST" or version not in (None, old["metadata"]["resourceVersion"])):
            return HTTPStatus.CONFLICT
        if method == "DELETE":
            self.remove(collection)
        else:
            self.patch(collection, body, query.get("fieldManager", "unknown"))
        return HTTPStatus.OK

    async def _watch(self, writer: asyncio.StreamWriter, path: str, seen: int) -> None:
        def has_news() -> bool:
            return len(self._events) > seen and not self._watches_held

        while await self._changes.until(has_news):
            if seen < self._oldest_version:
                writer.write(_line({"type": "ERROR", "object": _status(HTTPStatus.GONE)}))
                return
            writer.write(b"".join(line for at, line in self._events[seen:] if at == path))
            seen = len(self._events)
            await writer.drain()


def _manifest(pod: PodSpec, node_name: str) -> _Json:
    metadata: _Json = {"namespace": pod.name.namespace, "name": pod.name.name, "uid": pod.uid}
    annotations = {
        "devplugin/strategy": pod.strategy,
        "devplugin/require": pod.require or None,
        "devplugin/rails": pod.rails or None,
    }
    metadata["annotations"] = {key: text for key, text in annotations.items() if text is not None}
    metadata["labels"] = dict(pod.labels)
    spec = {
        "nodeName": node_name,
        "priority": pod.priority,
        "initContainers": [_container(c) for c in pod.containers if c.role is not Role.APP],
        "containers": [_container(c) for c in pod.containers if c.role is Role.APP],
    }
    status = {"phase": "Pending"}
    if pod.finished or not pod.awaiting_admission:
        phase = "Failed" if pod.finished else "Running"
        status = {"phase": phase, "startTime": "2000-01-01T00:00:00Z"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def _container(container: ContainerSpec) -> _Json:
    limits = {resource: str(count) for resource, count in container.wants.items()}
    policy = {"restartPolicy": "Always"} if container.role is Role.SIDECAR else {}
    hcas = container.nccl_ib_hca
    env = [] if hcas is None else [{"name": "NCCL_IB_HCA", "value": hcas}]
    return {"name": container.name, "resources": {"limits": limits}, "env": env, **policy}


def _status(status: HTTPStatus) -> _Json:
    return {"kind": "Status", "status": "Failure", "code": status.value, "message": status.phrase}


def _failure(status: HTTPStatus) -> tuple[HTTPStatus, bytes]:
    return status, _line(_status(status))


def _line(value: _Json) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode() + b"\n"


def _patched(old: _Json, patch: _Json, manager: str) -> _Json:
    """Applies a JSON merge patch, and records in managedFields who last changed each field."""
    new = copy.deepcopy(old)
    entries = new["metadata"].pop("managedFields", [])
    fields = {entry["manager"]: entry["fieldsV1"] for entry in entries}
    _merge(new, patch, fields.setdefault(manager, {}), list(fields.values()))
    new["metadata"]["managedFields"] = [{"manager": m, "fieldsV1": f} for m, f in fields.items()]
    return new


def _merge(target: _Json, patch: _Json, ours: _Json, everyones: list[_Json]) -> None:
    for key, value in patch.items():
        field = f"f:{key}"
        if isinstance(value, dict):
            inner = ours.setdefault(field, {})
            _merge(target.setdefault(key, {}), value, inner, [f.get(field, {}) for f in everyones])
        elif target.get(key) != value:
            for fields in everyones:
                fields.pop(field, None)
            if value is None:
                del target[key]
            else:
                target[key], ours[field] = value, {}
