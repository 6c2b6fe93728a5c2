"""The node and the cluster around the released interfaces, and every import of an internal name.

The recorder runs this file on the release too, with the release's own `tests/support`.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import httpx2
import msgspec
import yaml
from click.testing import CliRunner
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.json_format import MessageToDict

from devplugin.cli import main
from devplugin.model import ContainerSpec, Role
from devplugin.strategy import Gpu, LinkLayer, Machine, MigInstance, Nic, Port
from devplugin.tools.probe.meter import MeterAnswer, MeterRequest
from devplugin.tools.simulator import ApiServer, Kubelet
from tests.support.cluster import cluster, node_manifest, pod_manifest
from tests.support.cuda import StandInCuda
from tests.support.node import StandInNode
from tests.support.plugin import GPU, NIC, pod, short_folder

__all__ = ["GPU", "NIC", "StandInCuda", "StandInNode", "cluster", "node_manifest", "pod_manifest"]

GOLDEN = Path(__file__).with_name("golden")
WRITTEN = GOLDEN / "written"
CONFIGS = Path(__file__).with_name("configs")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
NODES = "/api/v1/nodes"
_AMBIENT = "DEVPLUGIN_", "KUBERNETES_", "NVIDIA_"


def golden(name):
    return yaml.load((GOLDEN / f"{name}.yaml").read_text(), yaml.CSafeLoader)


def machine(gpus=6):
    """GPUs in NVLink pairs, the last in MIG mode, and four NICs that differ in every respect."""

    def place(number, function):
        switch = min(number, 3)
        host, bus = f"pci0000:{switch + 1}0", f"0000:{switch + 1}"
        return {
            "pci_address": f"{bus}{function}:{number:02}.0",
            "pci_bridges": (host, f"{bus}0:00.0", f"{bus}1:00.0", f"{bus}2:{function}{number:x}.0"),
            "numa_node": switch // 2,
        }

    def gpu(n):
        caps = [f"nvidia-caps/nvidia-cap{135 * (n + 1) + each}" for each in (12, 13)]
        mig = (MigInstance(id="MIG-0", index=0, profile="1g.10gb", capabilities=tuple(caps)),)
        return Gpu(
            id=f"GPU-{n}",
            name=f"GPU{n}",
            index=n,
            minor=n + 1,
            **place(n, 3),
            product="NVIDIA H100",
            memory_mib=81920,
            cpu_affinity="0-7",
            mig=mig if n == gpus - 1 else None,
            clique="00000000-0000-0000-0000-000000000001.7",
        )

    def nic(n, vendor, model, driver, layer, rate, *more_ports):
        return Nic(
            id=place(n, 4)["pci_address"],
            name=f"nic_{n}",
            **place(n, 4),
            vendor=vendor,
            model=model,
            driver=driver,
            netdevs=(f"net{n}",),
            uverbs=f"uverbs{n}",
            umad=(f"umad{n}",),
            issm=(f"issm{n}",),
            ports=(Port(number=1, link_layer=LinkLayer(layer), rate_gbps=rate), *more_ports),
        )

    down = Port(number=2, state="DOWN", physical_state="Polling", link_layer=LinkLayer.ETHERNET)
    nics = [
        nic(0, "15b3", "1021", "mlx5_core", "infiniband", 400),
        nic(1, "15b3", "1021", "mlx5_core", "infiniband", 400),
        nic(2, "15b3", "101b", "mlx5_core", "infiniband", 200),
        nic(3, "8086", "1592", "ice", "ethernet", 100, down),
    ]
    return Machine.build(
        map(gpu, range(gpus)),
        nics,
        nvlinks=lambda a, b: 12 if a.index // 2 == b.index // 2 and b.mig is None else 0,
    )


def pod_spec(name, wants, in_init=False, **fields):
    if not in_init:
        return pod(name, ContainerSpec(name="main", wants=wants), **fields)
    first = ContainerSpec(name="first", role=Role.INIT, wants=wants)
    return pod(name, first, ContainerSpec(name="main", wants={}), **fields)


def through_the_probes_codec(line):
    """A message between the probe and its child, read and written again."""
    kind = MeterRequest if "type" in json.loads(line) else MeterAnswer
    return msgspec.json.encode(msgspec.json.decode(line, type=kind))


def run(*arguments):
    """Runs `devplugin` in this process. Exit code 2, for refused input, is an error."""
    unset = {name: None for name in os.environ if name.startswith(_AMBIENT)}
    result = CliRunner().invoke(main, [*map(str, arguments)], env=unset, catch_exceptions=False)
    assert result.exit_code != 2, result.stderr
    return result


def printed(*arguments):
    return json.loads(run(*arguments, "-o", "json").stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def until(look, what):
    """Returns the first true value of `look()`, which may be a coroutine."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(20):
            while True:
                with contextlib.suppress(OSError, httpx2.TransportError):
                    found = look()
                    if found := await found if asyncio.iscoroutine(found) else found:
                        return found
                await asyncio.sleep(0.02)
    raise AssertionError(f"waited in vain for {what}")


@contextlib.asynccontextmanager
async def started(*arguments):
    """`devplugin serve` or `scheduler` as a process. Yields it and an HTTP client, once ready."""
    address = f"127.0.0.1:{free_port()}"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "devplugin", *arguments, f"--listen={address}"),
        env={name: value for name, value in os.environ.items() if not name.startswith(_AMBIENT)},
    )
    try:
        async with httpx2.AsyncClient(
            base_url=f"http://{address}", trust_env=False, timeout=20
        ) as http:

            async def is_ready():
                assert process.returncode is None, f"`{arguments[0]}` has exited"
                return (await http.get("/readyz")).is_success

            await until(is_ready, "/readyz")
            yield process, http
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


@dataclass
class Node:
    """A stand-in host with its kubelet and API server. `config/` in `root` has named configs."""

    root: Path
    host: StandInNode
    kubelet: Kubelet
    api: ApiServer
    process: asyncio.subprocess.Process | None = None
    http: httpx2.AsyncClient | None = None
    numbers: itertools.count = field(default_factory=itertools.count)

    @contextlib.asynccontextmanager
    async def serving(self, *flags):
        folders = [f"--{name}-dir={self.root / name}" for name in ("state", "cdi", "devinfo")]
        async with started(
            *("serve", *flags, *folders, *self.host.flags, f"--config={self.root / 'config'}"),
            *(f"--kubelet-dir={self.root}", f"--kubeconfig={self.api.kubeconfig}"),
            f"--node-name={self.api.node_name}",
        ) as (self.process, self.http):
            await until(self.status, "the control socket")
            yield

    def configure(self, text, name="default"):
        (self.root / "draft").write_text(text)
        (self.root / "draft").replace(self.root / f"config/{name}.yaml")
        if self.process:
            self.process.send_signal(signal.SIGHUP)

    async def ask(self, request):
        reader, writer = await asyncio.open_unix_connection(self.root / "state/control.sock")
        with contextlib.closing(writer):
            writer.write(request + b"\n")
            return json.loads(await reader.read())

    async def status(self, is_wanted=bool, what="a status"):
        async def look():
            reply = await self.ask(b'{"type":"GetStatus"}')
            assert reply["status"], reply
            return is_wanted(reply["status"]) and reply["status"]

        return await until(look, what)

    async def listed(self, status):
        """What ListAndWatch says of each resource, once that agrees with `status`."""
        lists = {}
        for resource in status["resources"]:

            def agrees(devices, resource=resource):
                counts = len(devices), sum(device.healthy for device in devices)
                return counts == (resource["total"], resource["healthy"])

            lists[resource["name"]] = await self.kubelet.wait_for(resource["name"], agrees)
        return lists

    async def answers(self, wants):
        """Admits a `first-fit` pod and deletes it. Returns Allocate's answers, off the wire."""
        descriptor = descriptor_pool.Default().FindMessageTypeByName("v1beta1.AllocateResponse")
        response, found = message_factory.GetMessageClass(descriptor), {}
        kind = type(self.kubelet.registry.clients[next(iter(wants))])

        async def overheard(client, method, request, call=kind.call):
            encoded = await call(client, method, request)
            if method == "Allocate":
                [answer] = response.FromString(encoded).container_responses
                found[client.resource] = MessageToDict(answer, preserving_proto_field_name=True)
            return encoded

        spec = pod_spec(f"pod-{next(self.numbers)}", wants, strategy="first-fit")
        with mock.patch.object(kind, "call", overheard):
            await self.kubelet.admit(spec, [*wants])
        self.kubelet.delete(spec.name)
        await self.status()  # which looks at PodResources now, not at the next poll
        return found

    def metadata(self, key):
        return self.api.objects[NODES]["metadata"].get(key, {})

    async def printed_status(self):
        return await asyncio.to_thread(printed, "status", f"--state-dir={self.root / 'state'}")

    def report(self):
        return json.loads(self.metadata("annotations").get("devplugin/report", "{}"))


@contextlib.asynccontextmanager
async def node(folder, gpus=6):
    host = StandInNode(folder, machine(gpus))
    for name in "nvidia-uvm", "nvidia-caps-imex-channels/channel0":
        host.add_dev_node(name)
    with short_folder() as root:
        for name in "config", "cdi":
            (root / name).mkdir()
        async with (
            ApiServer(root / "kubeconfig") as api,
            Kubelet(root, random.Random(1), api) as kubelet,
        ):
            api.objects[NODES] = None
            yield Node(root, host, kubelet, api)
