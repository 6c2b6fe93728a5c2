"""Admits the same pods under several configs, with the real `serve` as a child process."""

import asyncio
import contextlib
import math
import os
import random
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from devplugin.config import Config
from devplugin.model import ContainerSpec, PodName, PodSpec
from devplugin.tools.simulator.apiserver import ApiServer
from devplugin.tools.simulator.kubelet import Kubelet


class DemoPod(NamedTuple):
    """A pod of the demo, and how many devices it requests."""

    name: str
    gpus: int
    nics: int

    @property
    def pairs(self) -> int:
        """The most GPUDirect pairs that it could have."""
        return min(self.gpus, self.nics)


def workload(gpus: int, nics: int) -> list[DemoPod]:
    """Returns a mix of small and large pods, as many as the machine holds."""
    ratio, pods = nics / max(1, gpus), []
    nics_per_gpu = max(1, int(ratio))
    for name, wanted_gpus, wanted_nics in (
        ("notebook", 1, 0),
        ("finetune", 2, 2),
        ("train", 4, 4),
        ("inference", 1, 1),
        ("pretrain", 8, 4),
    ):
        share = min(wanted_nics * nics_per_gpu, nics, math.ceil(wanted_gpus * ratio))
        if wanted_gpus <= gpus:
            pods.append(DemoPod(name, wanted_gpus, share))
            gpus, nics = gpus - wanted_gpus, nics - share
    return pods or [DemoPod("storage", 0, 1)][:nics]


async def placements(
    topology: str, config: Config, limits: Mapping[str, Mapping[str, int]]
) -> list[list[str]]:
    """Admits pods, given as their limits by name, and returns the IDs that each gets."""
    placed = []
    async with _node(topology, config) as kubelet:
        for name, wants in limits.items():
            for resource in wants:
                await kubelet.wait_for(resource)
            containers = (ContainerSpec(name="main", wants=wants),)
            spec = PodSpec(name=PodName("demo", name), uid=name, containers=containers)
            got = (await kubelet.admit(spec))["main"].ids
            placed.append([device for resource in wants for device in got[resource]])
    return placed


@contextlib.asynccontextmanager
async def _node(topology: str, config: Config) -> AsyncIterator[Kubelet]:
    # A socket's path is limited to 107 bytes, which a long TMPDIR would use up.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        root = Path(folder)
        (root / "config.yaml").write_bytes(msgspec.yaml.encode(config))
        async with (
            ApiServer(root / "kubeconfig") as api,
            Kubelet(root, random.Random(1), api) as kubelet,
        ):
            plugin = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "devplugin", "serve", "--topology", topology),
                *("--config", root / "config.yaml", "--kubelet-dir", root, "--state-dir", root),
                *("--cdi-dir", root / "cdi", "--devinfo-dir", root / "devinfo"),
                *("--kubeconfig", api.kubeconfig, "--node-name", api.node_name),
                env={k: v for k, v in os.environ.items() if not k.startswith("DEVPLUGIN_")},
                stderr=asyncio.subprocess.DEVNULL,
            )
            try:
                yield kubelet
            finally:
                with contextlib.suppress(ProcessLookupError):
                    plugin.terminate()
                await plugin.wait()
