"""The whole daemon between a simulated kubelet and API server."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

from click.testing import CliRunner

from devplugin.cli import main
from devplugin.daemon.core import ServeOptions
from devplugin.daemon.main import serve
from devplugin.kube.objects import NODES
from devplugin.model import ContainerSpec, Machine, PodName, Snapshot
from devplugin.model.quality import Quality
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.files import write_atomically
from devplugin.tools.simulator import ApiServer, Kubelet
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, container, eventually, pod, running, short_folder

TRUSTING = NodeTimeouts(kubelet_start_seconds=0, absence_seconds=0)


@dataclass
class Bench:
    root: Path
    kubelet: Kubelet
    api: ApiServer
    machine: Machine | None = None
    numbers: itertools.count = field(default_factory=itertools.count)

    def configure(self, config):
        text = config if isinstance(config, str) else json.dumps(config)
        write_atomically(self.root / "config.yaml", text)

    async def offered(self):
        for resource in GPU, NIC:
            await self.kubelet.wait_for(resource)

    async def admit(self, gpus=0, nics=0, order=None, name=None, **fields):
        """The IDs that a pod of one container gets."""
        name = name or f"pod-{next(self.numbers)}"
        got = await self.kubelet.admit(pod(name, container(gpus=gpus, nics=nics), **fields), order)
        return ids(got["main"])

    async def allocate(self, wants, order=None, name=None):
        """What a pod of one container receives, for any resources."""
        for resource in wants:
            await self.kubelet.wait_for(resource)
        spec = pod(name or f"pod-{next(self.numbers)}", ContainerSpec(name="main", wants=wants))
        return (await self.kubelet.admit(spec, order))["main"]

    async def delete(self, name):
        self.kubelet.delete(PodName("default", name))
        await self.command("status")  # looks at PodResources now, not at the next poll

    async def command(self, *arguments):
        """What an operator's command prints."""
        arguments = [*arguments, "--state-dir", str(self.root / "state")]
        return (await asyncio.to_thread(CliRunner().invoke, main, arguments)).output

    def cordon(self, device, reason):
        """As `kubectl annotate` would. A reason of None lifts it."""
        self.api.patch(NODES, {"metadata": {"annotations": {f"cordon.devplugin/{device}": reason}}})

    async def status(self):
        return json.loads(await self.command("status", "-o", "json"))

    def events(self, kind="Warning"):
        """The reason and the object's name of each Event of this type."""
        posted = (event for event in self.api.posted_events if event["type"] == kind)
        return [(event["reason"], event["involvedObject"]["name"]) for event in posted]

    async def event(self, reason, about):
        """Waits for an Event, and returns the latest such."""

        def found():
            posted = self.api.posted_events
            return [
                e for e in posted if (e["reason"], e["involvedObject"]["name"]) == (reason, about)
            ]

        await eventually(found)
        return found()[-1]

    def quality(self, devices):
        return Quality.of(self.machine, devices)

    @contextlib.asynccontextmanager
    async def serving(self, hardware=None, api=True, **options):
        """In this process, so that `caplog` sees its log."""
        options.setdefault("config", self.root / "config.yaml")
        if not api:  # then only the kubelet can tell that a pod has gone, and a test is short
            options.setdefault("timeouts", TRUSTING)
        options = ServeOptions(
            hardware=hardware or Snapshot(machine=self.machine, described=True),
            kubelet_dir=self.root,
            state_dir=self.root / "state",
            cdi_dirs=(self.root / "cdi",),
            devinfo_dir=self.root / "devinfo",
            kubeconfig=self.api.kubeconfig if api else None,
            node_name=self.api.node_name,
            **options,
        )
        async with running(serve(options)) as task:
            yield task

    @contextlib.asynccontextmanager
    async def process(self, *flags, env=(), stderr=None):
        """As the real command. Its log is the file `log`."""
        with (self.root / "log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "devplugin", "serve", *flags),
                *("--kubelet-dir", self.root, "--state-dir", self.root / "state"),
                *("--cdi-dir", self.root / "cdi", "--devinfo-dir", self.root / "devinfo"),
                *("--config", self.root / "config.yaml"),
                *("--kubeconfig", self.api.kubeconfig, "--node-name", self.api.node_name),
                env=os.environ | dict(env),
                stderr=stderr or log,
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    @property
    def log(self):
        return (self.root / "log").read_text()


def ids(*allocations):
    return {device for got in allocations for each in got.ids.values() for device in each}


@contextlib.asynccontextmanager
async def bench(machine=None, config="version: 1", api_server=ApiServer, simulated=Kubelet):
    """Without the daemon. A built-in machine's devices go by their names."""
    machine = by_name(MACHINES[machine]()) if isinstance(machine, str) else machine
    with short_folder() as root:
        async with (
            api_server(root / "kubeconfig") as api,
            simulated(root, random.Random(1), api) as kubelet,
        ):
            made = Bench(root, kubelet, api, machine)
            made.configure(config)
            yield made


@contextlib.asynccontextmanager
async def node(machine="hgx-h100", config="version: 1", api=True):
    async with bench(machine, config) as made, made.serving(api=api):
        await made.offered()
        yield made


@contextlib.asynccontextmanager
async def any_node(config, machine="hgx-h100", api=True):
    """For a config that may not offer the two usual resources."""
    async with bench(machine, config) as made, made.serving(api=api):
        yield made
