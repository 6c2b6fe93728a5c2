"""A simulated kubelet that times each call, and our plugin started under one."""

import asyncio
import contextlib
import random
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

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
        self.pid = self.startup_seconds = self.metrics_port = None
        self._dictated, self._calls, self._list_seconds = {}, [], 0

    async def add_pods(self, count):
        """Pods without devices, as most on a node are."""
        for number in range(count):
            await self.admit(pod(f"other-{number}", container()))
        await asyncio.sleep(1)  # the plugin's watch catches up

    async def measure(self, name, gpus, nics, busy):
        """A pod's call for GPUs, while another pod holds `busy`: IDs by resource."""
        self._dictated = {resource: ids for resource, ids in busy.items() if ids}
        holder = container(gpus=len(busy[GPU]), nics=len(busy.get(NIC, ())))
        pods = pod(f"{name}-holder", holder), pod(name, container(gpus=gpus, nics=nics))
        await self.admit(pods[0])
        before = await self._scrape()
        self._calls.clear()
        try:
            await self.admit(pods[1], order=[GPU])
        finally:
            for each in pods:
                self.delete(each.name)
        ids, seconds, simulator, after = self._calls[0]
        return Call(ids, seconds, simulator=simulator, **after - before)

    def megabytes(self):
        """Resident memory with children. Pages that they share are counted in each."""
        statuses = {}
        for path in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                fields = re.findall(r"(?m)^(PPid|VmRSS):\s+(\d+)", path.read_text())
                statuses[int(path.parent.name)] = {key: int(value) for key, value in fields}
        family = [self.pid]
        for parent in family:
            family += [pid for pid, status in statuses.items() if status["PPid"] == parent]
        return sum(statuses[pid].get("VmRSS", 0) for pid in family) / 1024

    async def _choose(self, client, size, reusable):
        if dictated := self._dictated.pop(client.resource, None):
            return dictated
        # A real kubelet's call nearly always comes after the watch has delivered the pod.
        await asyncio.sleep(PAUSE_SECONDS)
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
            started = time.perf_counter()
            async with bench.process("--listen=127.0.0.1:0", env=node.env) as process:
                await rig.wait_for(GPU, seconds=60)
                rig.pid, rig.startup_seconds = process.pid, time.perf_counter() - started
                await bench.offered()
                await eventually(lambda: "watch" in api.requests)
                rig.metrics_port = int(re.search(r"Listening on \S+:(\d+)", bench.log)[1])
                try:
                    yield rig
                except PluginFault as fault:
                    fault.add_note(f"Our log ends:\n{bench.log[-2000:]}")
                    raise
