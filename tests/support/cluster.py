"""Many nodes with their reports, on an API server that lists and watches them and their pods."""

import asyncio
import contextlib
import json
import re
import sys
import time
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import parse_qsl, urlsplit

import httpx2

from devplugin.config import loads
from devplugin.model import Condition, NoFit, Snapshot, TopologyManager
from devplugin.node.allocations import Allocation
from devplugin.placement.forecast import forecast
from devplugin.publish import report
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.system.changes import Changes
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, pod, short_folder

RAILS = "nics: {include: rails}"
NODES, PODS = "/api/v1/nodes", "/api/v1/pods"
_SICK = Condition(healthy=False, reason="xid", detail="Xid 79", since=time.time() - 3 * 3600)


@cache
def _plugin(machine, config, sick):
    snapshot, config = Snapshot(machine=by_name(MACHINES[machine]())), loads(config, "config")
    return build_resources(snapshot, config, dict.fromkeys(sick, _SICK)), config, Strategies(config)


@dataclass
class Plugin:
    """One node's plugin, as far as its report goes."""

    machine: str = "hgx-h100"
    config: str = RAILS
    policy: str = "none"
    scope: str = "container"
    sick: tuple = ()
    held: dict = field(default_factory=dict)
    """IDs by pod and resource. The pod "" is one that the plugin cannot name."""

    @property
    def parts(self):
        return _plugin(self.machine, self.config, self.sick)

    @property
    def manager(self):
        return TopologyManager(policy=self.policy, scope=self.scope)

    @property
    def free(self):
        taken = {(r, i) for grants in self.held.values() for r in grants for i in grants[r]}
        return {
            r: frozenset(i for i, e in each.entries.items() if e.healthy and (r, i) not in taken)
            for r, each in self.parts[0].placeable.items()
        }

    def forecast(self, spec):
        """Each container's units by its name, or a NoFit."""
        resources, _, strategies = self.parts
        free = {r: resources.placeable[r].count(ids) for r, ids in self.free.items()}
        found = forecast(spec, resources, strategies, self.manager, free)
        return found if isinstance(found, NoFit) else found.held

    def report(self):
        specs = {name: pod(name) for name in self.held if name}
        allocations = [
            Allocation(resource, frozenset(ids), specs[name].name if name else None, name or None)
            for name, grants in self.held.items()
            for resource, ids in grants.items()
        ]
        return report.write(
            *self.parts, self.manager, allocations, {s.name: s for s in specs.values()}
        )


def busy(*gpus, **settings):
    """With these GPUs, by index, held by a pod that is not in the API server's list."""
    return Plugin(held={"": {GPU: [f"GPU{n}" for n in gpus]}}, **settings)


def node_manifest(name, plugin, labels=()):
    """`plugin` may also be the annotation's text, or None."""
    text = plugin.report() if isinstance(plugin, Plugin) else plugin
    annotations = {report.ANNOTATION: text} if text else {}
    metadata = {"name": name, "labels": dict(labels), "annotations": annotations}
    return {"metadata": metadata, "status": {"allocatable": {GPU: "8"}}}


def pod_manifest(
    name,
    gpus=0,
    nics=0,
    node="",
    started=None,
    require=None,
    limits=(),
    rails=None,
    nominated="",
    **spec,
):
    limits = {r: str(n) for r, n in {GPU: gpus, NIC: nics, **dict(limits)}.items() if n}
    annotations = {"devplugin/require": require, "devplugin/rails": rails}
    annotations = {key: text for key, text in annotations.items() if text}
    waiting = {"phase": "Pending", "nominatedNodeName": nominated}
    containers = [{"name": "main", "resources": {"limits": limits}}]
    return {
        "metadata": {"name": name, "namespace": "default", "uid": name, "annotations": annotations},
        "spec": {"nodeName": node, "containers": containers, **spec},
        "status": {"phase": "Running", "startTime": started} if started else waiting,
    }


class Cluster:
    def __init__(self):
        self.objects, self.events, self.changes = {NODES: {}, PODS: {}}, [], Changes()
        self.watches_held, self.connections = False, set()
        self.page_size = 500  # a server may send fewer than the client's limit

    def put(self, manifest, kind="MODIFIED"):
        path = PODS if "spec" in manifest else NODES
        manifest["metadata"]["resourceVersion"] = str(len(self.events) + 1)
        self.objects[path][manifest["metadata"]["name"]] = manifest
        self.events.append((path, json.dumps({"type": kind, "object": manifest}) + "\n"))
        self.changes.notify()

    def delete(self, path, name):
        self.put(self.objects[path][name], "DELETED")
        del self.objects[path][name]

    def hold_watches(self, held):
        self.watches_held = held
        self.changes.notify()

    def go_down(self):
        self.server.close()
        for connection in self.connections:
            connection.cancel()

    async def converse(self, reader, writer):
        self.connections.add(task := asyncio.current_task())
        task.add_done_callback(self.connections.discard)
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.CancelledError),
        ):
            url = urlsplit((await reader.readuntil(b"\r\n\r\n")).decode().split()[1])
            query = dict(parse_qsl(url.query))
            if url.path in self.objects:
                items, start = [*self.objects[url.path].values()], int(query.get("continue", 0))
                end = start + (
                    min(int(query["limit"]), self.page_size) if "limit" in query else len(items)
                )
                metadata = {"resourceVersion": str(len(self.events))}
                metadata |= {"continue": str(end)} if end < len(items) else {}
                body = {"metadata": metadata, "items": items[start:end]}
            else:
                body = self.objects[PODS].get(url.path.rpartition("/")[2])
            writer.write(b"HTTP/1.1 %d X\r\nConnection: close\r\n\r\n" % (200 if body else 404))
            if "watch" in query:
                await self._watch(writer, url.path, int(query["resourceVersion"]))
            writer.write(json.dumps(body or {"message": "not found"}).encode())
            await writer.drain()

    async def _watch(self, writer, path, seen):
        def has_news():
            return len(self.events) > seen and not self.watches_held

        while await self.changes.until(has_news):
            writer.write("".join(line for at, line in self.events[seen:] if at == path).encode())
            seen = len(self.events)
            await writer.drain()


@contextlib.asynccontextmanager
async def cluster(**nodes):
    made = Cluster()
    for name, plugin in nodes.items():
        made.put(node_manifest(name, plugin))
    server = made.server = await asyncio.start_server(made.converse, "127.0.0.1", 0)
    with contextlib.closing(server), short_folder() as folder:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        made.kubeconfig = folder / "kubeconfig"
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        made.kubeconfig.write_text(json.dumps(config))
        yield made
    made.go_down()
    await asyncio.gather(*made.connections)


@dataclass
class Extender:
    """As kube-scheduler calls it."""

    http: httpx2.AsyncClient
    cluster: Cluster

    async def call(self, verb, manifest, names=None):
        names = list(self.cluster.objects[NODES]) if names is None else names
        body = {"Pod": manifest, "Nodes": None, "NodeNames": names}
        return (await self.http.post(f"/{verb}", json=body)).raise_for_status().json()

    async def passed(self, manifest):
        return (await self.call("filter", manifest))["NodeNames"]

    async def refused(self, manifest):
        return (await self.call("filter", manifest))["FailedAndUnresolvableNodes"]

    async def preempts(self, manifest, **victims):
        """The nodes that are kept, given the victims' names on each."""
        listed = {
            node: {"Pods": [{"UID": uid} for uid in uids], "NumPDBViolations": 1}
            for node, uids in victims.items()
        }
        body = {"Pod": manifest, "NodeNameToVictims": None, "NodeNameToMetaVictims": listed}
        kept = (await self.http.post("/preempt", json=body)).json()["NodeNameToMetaVictims"]
        assert kept == {node: listed[node] for node in kept}
        return list(kept)

    async def scores(self, manifest, names=None):
        return {e["Host"]: e["Score"] for e in await self.call("prioritize", manifest, names)}


@contextlib.asynccontextmanager
async def client(port, made):
    url = f"http://127.0.0.1:{port}"
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        while (await http.get("/readyz")).is_error:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield Extender(http, made)


@contextlib.asynccontextmanager
async def extender_process(made):
    """The real command. Yields it, and a client once it is ready."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "devplugin", "scheduler", "--listen=127.0.0.1:0"),
        *("--kubeconfig", made.kubeconfig),
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        port = re.search(rb"Listening on \S+:(\d+)", await process.stderr.readline())[1]
        async with client(int(port), made) as extender:
            yield process, extender
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
