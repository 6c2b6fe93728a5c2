"""A daemon that publishes, at a hundred times its usual pace."""

import asyncio
import contextlib
import json

import pytest

from devplugin.kube.objects import NODES
from devplugin.node.idle_gate import IdleGate
from devplugin.publish.options import PublishOptions, PublishTimeouts
from tests.support.daemon import bench
from tests.support.plugin import eventually

HURRIED = PublishTimeouts(tick_seconds=0.005, pause_seconds=0.03, quiet_seconds=0.05)


@contextlib.asynccontextmanager
async def cluster(machine="hgx-h100", labels=(), **settings):
    async with bench(machine, **settings) as n:
        n.api.label_node(dict(labels))
        configure_kubelet(n, "none")
        yield n


@contextlib.asynccontextmanager
async def publishing(n, timeouts=HURRIED, hardware=None, **wanted):
    async with n.serving(hardware, publish=PublishOptions(timeouts=timeouts, **wanted)):
        await n.offered()
        yield


def configure_kubelet(n, policy):
    (n.root / "kubelet.yaml").write_text(
        f"kind: KubeletConfiguration\ntopologyManagerPolicy: {policy}\n"
    )


def metadata(n, key):
    return n.api.objects[NODES]["metadata"].get(key, {})


async def warnings(n):
    return json.loads(await n.command("status", "-o", "json"))["warnings"]


async def rounds(count=10):
    """Waits until the publishers have had this many more chances to write."""
    left, wait = count, IdleGate.wait

    async def counted(self, seconds):
        nonlocal left
        await wait(self, seconds)
        left -= 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IdleGate, "wait", counted)
        await eventually(lambda: left <= 0)
    await asyncio.sleep(0)


def numa_sysfs(root, ids=(0, 1)):
    """Each node has 4 CPUs, 8 GiB and 2 pages of 1 GiB."""
    for place, node in enumerate(ids):
        files = {
            "cpulist": f"{2 * place}-{2 * place + 1},{100 + 2 * place},{101 + 2 * place}",
            "distance": " ".join("10" if other == node else "21" for other in ids),
            "meminfo": f"Node {node} MemTotal:  {8 << 20} kB\nNode {node} MemFree:  1 kB",
            "hugepages/hugepages-1048576kB/nr_hugepages": "2",
            "hugepages/hugepages-2048kB/nr_hugepages": "0",
        }
        for name, text in files.items():
            path = root / f"devices/system/node/node{node}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
    return root


def amounts(content, resource, key="available"):
    return [
        int(each[key])
        for zone in content["zones"]
        for each in zone["resources"]
        if each["name"] == resource
    ]


def attributes(content):
    return {each["name"]: each["value"] for each in content["attributes"]}
