"""A simulated kubelet that times each call, and our plugin started under one."""

import asyncio
import contextlib
import functools
import random
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmarks.client import PAUSE_SECONDS, timed
from devplugin.tools.simulator import ApiServer, Kubelet, PluginFault
from tests.support.daemon import Bench
from tests.support.node import StandInNode
from tests.support.plugin import GPU, NIC, container, eventually, pod

_METRICS = {
    "handler": r'call_seconds_sum\{call="GetPreferredAllocation"\}',
    "pod_resources": "pod_resources_seconds_sum",
    "fallbacks": r"fallbacks_total\S+",
}


@dataclass
class Call:
    """One GetPreferredAllocation. Each time, in seconds, contains those that follow it."""

    ids: list[str]
    seconds: float
    handler: float = 0
    pod_resources: float = 0
    simulator: float = 0
    """What the simulated kubelet took to build its PodResources list."""
    fallbacks: float = 0


class Rig(Kubelet):
    def __init__(self, root, api=None):
        super().__init__(root, random.Random(1), api)
        self.pid = self.startup_seconds = self.restart_seconds = self.metrics_port = None
        self._dictated, self._calls, self._list_seconds = {}, None, 0

    async def add_pods(self, count):
        """Pods without devices, as most on a node are."""
        for number in range(count):
            await self.admit(pod(f"other-{number}", container()))
        await asyncio.sleep(1)  # the plugin's watch catches up

    async def measure(self, name, gpus, nics, busy):
        """A pod's call for GPUs, while another pod holds `busy`: IDs by resource."""
        async with self._while_held(name, busy):
            before = await self._scrape()
            self._calls = []
            try:
                await self.admit(pod(name, container(gpus=gpus, nics=nics)), order=[GPU])
            finally:
                calls, self._calls = self._calls, None
        ids, seconds, simulator, after = calls[0]
        return Call(ids, seconds, simulator=simulator, **after - before)

    async def whole_admission(self, name, gpus, nics, busy):
        """The seconds that all of such a pod's calls take, made one straight after another."""
        async with self._while_held(name, busy):
            with contextlib.ExitStack() as undo:
                took = []
                for client in self._clients():
                    timing = functools.partial(_timing, client.call, took)
                    undo.enter_context(mock.patch.object(client, "call", timing))
                await self._admit_in_one_go(pod(name, container(gpus=gpus, nics=nics)))
        return sum(took)

    async def empty_calls(self, count):
        """The seconds that so many calls take when the plugin has nothing to do for them."""
        await asyncio.sleep(PAUSE_SECONDS)
        took = []
        for _ in range(count):
            await _timing(self.registry.clients[GPU].connect, took)
        return sum(took)

    def megabytes(self, kind):
        """Memory with children. `Rss` counts a page in each process that has it, `Pss` once."""
        parents = {}
        for path in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                parents[int(path.parent.name)] = _field("PPid", path)
        family = [self.pid]
        for parent in family:
            family += [pid for pid in parents if parents[pid] == parent]
        return sum(_field(kind, Path(f"/proc/{pid}/smaps_rollup")) for pid in family) / 1024

    @contextlib.asynccontextmanager
    async def _while_held(self, name, busy):
        self._dictated = {resource: ids for resource, ids in busy.items() if ids}
        holder = pod(f"{name}-holder", container(gpus=len(busy[GPU]), nics=len(busy.get(NIC, ()))))
        await self.admit(holder)
        try:
            yield
        finally:
            self.delete(holder.name)
            self.delete(holder.name._replace(name=name))

    def _clients(self):
        return self.registry.clients.values()

    async def _admit_in_one_go(self, spec):
        await self.admit(spec)

    async def _allocate_pod(self, spec, *arguments):
        # A real kubelet's first call nearly always comes after the watch has delivered the pod.
        if spec.wants_devices and not self._dictated:
            await asyncio.sleep(PAUSE_SECONDS)
        await super()._allocate_pod(spec, *arguments)

    async def _choose(self, client, size, reusable):
        if dictated := self._dictated.pop(client.resource, None):
            return dictated
        if self._calls != []:  # only a pod's first call is measured by itself
            return await super()._choose(client, size, reusable)
        self._list_seconds = 0
        ids, seconds = await timed(client, sorted(self.free(client.resource)), size)
        self._calls.append((ids, seconds, self._list_seconds, await self._scrape()))
        return ids

    async def _list(self, request, context):
        started = time.perf_counter()
        answer = await super()._list(request, context)
        self._list_seconds += time.perf_counter() - started
        return answer

    async def _scrape(self):
        if not self.metrics_port:
            return Counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.metrics_port)
        with contextlib.closing(writer):
            writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
            text = (await reader.read()).decode()
        found = {k: re.findall(rf"(?m)^devplugin_{v} (\S+)", text) for k, v in _METRICS.items()}
        if not all(found.values()):
            sys.exit(f"Metrics are missing: {found}")
        return Counter({key: sum(map(float, values)) for key, values in found.items()})


async def _timing(call, took, *arguments):
    started = time.perf_counter()
    answer = await call(*arguments)
    took.append(time.perf_counter() - started)
    return answer


def _field(name, path):
    return int(re.search(rf"(?m)^{name}:\s+(\d+)", path.read_text())[1])


@contextlib.contextmanager
def stand_in(machine):
    with tempfile.TemporaryDirectory() as folder:
        node = StandInNode(Path(folder), machine)
        node.freeze()
        yield node


@contextlib.asynccontextmanager
async def ours(node):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        root = Path(folder)
        async with ApiServer(root / "kubeconfig") as api, Rig(root, api) as rig:
            bench = Bench(root, rig, api)
            bench.configure("version: 1")
            start = functools.partial(bench.process, "--listen=127.0.0.1:0", env=node.env)
            started = time.perf_counter()
            async with start() as process:
                await rig.wait_for(GPU, seconds=60)
                rig.startup_seconds = time.perf_counter() - started
                await asyncio.sleep(1)  # it saves its state
            await rig.restart()
            api.requests.clear()
            started = time.perf_counter()
            async with start() as process:
                await rig.wait_for(GPU, seconds=60)
                rig.pid, rig.restart_seconds = process.pid, time.perf_counter() - started
                await bench.offered()
                await eventually(lambda: "watch" in api.requests)
                rig.metrics_port = int(re.findall(r"Listening on \S+:(\d+)", bench.log)[-1])
                try:
                    yield rig
                except PluginFault as fault:
                    fault.add_note(f"Our log ends:\n{bench.log[-2000:]}")
                    raise
