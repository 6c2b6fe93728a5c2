"""The faults that `benchmarks.faults` injects, and the log pipe that one of them needs."""

import asyncio
import contextlib
import math
import os
import random
import re
import shutil
import signal
import threading
from collections import Counter
from dataclasses import replace
from http import HTTPStatus

from devplugin.system.sockets import is_dead
from tests.support.node import DRIVER_NOT_LOADED, GPU_IS_LOST, HANG, UNKNOWN_ERROR, hanging
from tests.support.plugin import GPU, NIC, eventually, foreign_plugin

UNRULY = {how: {"binder": {"name": "unruly", "options": {"how": how}}} for how in ("raise", "loop")}
BASE_CONFIG = {"strategies": UNRULY, "health": {"holdDownSeconds": 0.2, "maxHoldDownSeconds": 1}}
NO_LIST = {"list_empty", "list_throttled", "list_gone"}


class Faults:
    """Each is a context manager that breaks something, and mends it at the end."""

    def __init__(self, rig, node, seed, env, log):
        self.rig, self.node, self.env, self.log = rig, node, env, log
        # Not shared with the pods, whose draws depend on timing: one seed, one series of faults.
        self.rng = random.Random(f"faults {seed}")
        self.active, self.injected = {}, Counter()
        self.port = int(re.search(r"Listening on .*:(\d+)", rig.log)[1])
        self.mode, self.strategy = {}, None

    async def maybe_inject(self, now, chance):
        """`now` counts the pods that have been tried."""
        fault, longest = self.rng.choice(self.every())
        if self.rng.random() < chance and fault.__name__ not in self.active:
            until, broken = now + self.rng.randint(1, longest), fault()
            self.active[fault.__name__] = until, broken
            self.injected[fault.__name__] += 1
            await broken.__aenter__()

    async def mend(self, now):
        for name in [name for name, (until, _) in self.active.items() if now >= until]:
            await self._end(name)

    async def _end(self, name):
        if name in self.active:
            await self.active[name][1].__aexit__(None, None, None)
            del self.active[name]

    def every(self):
        """Each fault, with the most admissions that it lasts. Slow ones are kept short."""
        return [
            (self.xid, 200),
            (self.lost_gpu, 400),
            (self.gpu_hangs, 1000),
            (self.nvml_hangs, 1000),
            (self.nvml_does_not_start, 200),
            (self.reading_fails, 400),
            (self.sysfs_hangs, 1000),
            (self.link_down, 200),
            (self.config_edit, 200),
            (self.mode_change, 200),
            (self.stage_loops, 5),
            (self.log_unread, 3000),
            (self.state_folder_gone, 400),
            (self.scrape_flood, 50),
            (self.kubelet_restart, 1),
            (self.second_instance, 100),
            (self.other_plugin, 1),
            (self.list_empty, 5),
            (self.list_throttled, 5),
            (self.list_slow, 5),
            (self.list_gone, 60),
            (self.api_slow, 5),
            (self.api_gone, 30),
            (self.api_overloaded, 30),
        ]

    @contextlib.asynccontextmanager
    async def xid(self):
        gpu = self.rng.choice(self.node.machine.gpus)
        self.node.xid(gpu.index, self.rng.choice([13, 48, 74, 79, 94, 109, 999]))
        yield
        await self.rig.command("clear", gpu.id)

    def lost_gpu(self):
        return self._failing(self.rng.choice(self.node.machine.gpus).index, GPU_IS_LOST)

    def gpu_hangs(self):
        return self._failing(self.rng.choice(self.node.machine.gpus).index, HANG)

    @contextlib.asynccontextmanager
    async def nvml_hangs(self):
        async with contextlib.AsyncExitStack() as every_gpu:
            for gpu in self.node.machine.gpus:
                await every_gpu.enter_async_context(self._failing(gpu.index, HANG))
            yield

    @contextlib.asynccontextmanager
    async def link_down(self):
        nic = self.rng.choice(self.node.machine.nics)
        self.node.set_port(nic.name, replace(nic.ports[0], state="DOWN"))
        yield
        self.node.set_port(nic.name, nic.ports[0])

    @contextlib.asynccontextmanager
    async def nvml_does_not_start(self):
        await self.rig.command("nvml", "release")
        async with self._failing("nvml", DRIVER_NOT_LOADED):
            await self.rig.command("nvml", "resume")
            yield
        await self.rig.command("nvml", "resume")  # in case the state folder was gone

    def reading_fails(self):
        index = self.rng.choice(self.node.machine.gpus).index
        return self._failing(index, UNKNOWN_ERROR, "nvmlDeviceGetRemappedRows")

    @contextlib.asynccontextmanager
    async def sysfs_hangs(self):
        nic = self.rng.choice(self.node.machine.nics)
        files = f"class/infiniband/{nic.name}/ports/1/rate", "module/nvidia/version"
        with hanging(self.node.roots.sysfs / self.rng.choice(files)):
            yield

    @contextlib.asynccontextmanager
    async def config_edit(self):
        stage = {"name": "link-layer", "options": {"layer": "\ud800"}}
        edits = [{"strategy": "affinity"}, {"nics": {"include": "rails"}}, {"no": "such key"}]
        edits.append({"strategies": {"mine": {"filters": [stage]}}})
        self.rig.configure(BASE_CONFIG | self.mode | self.rng.choice(edits))
        yield
        self.rig.configure(BASE_CONFIG | self.mode)

    @contextlib.asynccontextmanager
    async def mode_change(self):
        """Gives the GPUs other IDs, which is when one could be granted twice."""
        self.mode = {"gpus": {"timeSlicing": {"replicas": 2}}}
        self.rig.configure(BASE_CONFIG | self.mode)
        yield
        self.mode = {}
        self.rig.configure(BASE_CONFIG)

    def stage_loops(self):
        return _set(self, "strategy", "loop")

    @contextlib.asynccontextmanager
    async def log_unread(self):
        self.log.flowing.clear()
        yield
        self.log.flowing.set()

    @contextlib.asynccontextmanager
    async def state_folder_gone(self):
        folder = self.rig.root / "state"
        aside = folder.rename(folder.with_name("aside"))
        while not folder.is_file():  # the plugin may make it again
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.write_text("")
        yield
        folder.unlink()
        with contextlib.suppress(OSError):
            aside.rename(folder)
        shutil.rmtree(aside, ignore_errors=True)

    @contextlib.asynccontextmanager
    async def scrape_flood(self):
        _, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 24)
        with contextlib.closing(writer):
            writer.write(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 300)
            yield

    @contextlib.asynccontextmanager
    async def kubelet_restart(self):
        await self.rig.kubelet.restart()
        for resource in GPU, NIC:
            await self.rig.kubelet.wait_for(resource, lambda devices: devices)
        yield

    @contextlib.asynccontextmanager
    async def second_instance(self):
        """An upgrade that is called off, so that one process is measured from start to end."""
        first = set(self.rig.root.glob("device-plugins/*.sock"))
        ending = self.rng.choice([signal.SIGTERM, signal.SIGKILL])
        # With neither its records nor the kubelet's list, an instance rightly offers nothing.
        must_wait = "state_folder_gone" in self.active and not NO_LIST.isdisjoint(self.active)
        async with self.rig.process(env=self.env) as process:
            if not must_wait:
                await eventually(lambda: set(self._serving()) - first or process.returncode)
            yield
            if process.returncode != 2:  # a bad config, with the last good one out of reach
                process.send_signal(ending)
            await process.wait()
        if not await self.rig.kubelet.registry.changes.until(self._is_served, 2):
            for name in NO_LIST:  # the first instance may be waiting in the same way
                await self._end(name)
        await eventually(self._is_served)

    @contextlib.asynccontextmanager
    async def other_plugin(self):
        async with foreign_plugin(self.rig.root, GPU, "theirs"):
            await self.rig.kubelet.wait_for(GPU, lambda devices: devices[0].id == "theirs")
        await eventually(self._is_served)
        yield

    def _serving(self):
        return [client.socket for client in self.rig.kubelet.registry.clients.values()]

    def _is_served(self):
        """Whether the kubelet has dropped whoever left, and has our resources back."""
        registry = self.rig.kubelet.registry
        gpus = [device.id for device in registry.devices.get(GPU, ())]
        is_stale = any(is_dead(client.socket) for client in registry.watches)
        return not is_stale and len(self._serving()) == 2 and gpus not in ([], ["theirs"])

    def list_empty(self):
        return _set(self.rig.kubelet, "empty_lists", math.inf)

    def list_throttled(self):
        return _set(self.rig.kubelet, "throttled_lists", math.inf)

    def list_slow(self):
        return _set(self.rig.kubelet, "list_delay_seconds", self.rng.choice([0.045, 0.3, 2]))

    def list_gone(self):
        return _set(self.rig.kubelet, "list_gone", True)

    @contextlib.asynccontextmanager
    async def api_slow(self):
        self.rig.api.hold_watches()
        async with _set(self.rig.api, "delay_seconds", self.rng.choice([0.3, 2])):
            yield
        self.rig.api.hold_watches(False)

    @contextlib.asynccontextmanager
    async def api_gone(self):
        await self.rig.api.stop()
        yield
        await self.rig.api.start()

    @contextlib.asynccontextmanager
    async def api_overloaded(self):
        api = self.rig.api
        api.refusal, api.retry_after_seconds = HTTPStatus.TOO_MANY_REQUESTS, 1
        api.drop_connections()
        yield
        api.refusal = None

    @contextlib.asynccontextmanager
    async def _failing(self, index, outcome, function="*"):
        self.node.fail(index, outcome, function)
        yield
        self.node.fail(index, None, function)


@contextlib.asynccontextmanager
async def _set(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


class LogPipe:
    """A pipe that is copied to a file while `flowing` is set."""

    def __init__(self, file):
        self._source, self.end = os.pipe()
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._copy, args=(file,), daemon=True).start()

    def _copy(self, file):
        with file.open("ab", buffering=0) as copy:
            while self.flowing.wait() and (data := os.read(self._source, 1 << 16)):
                copy.write(data)
