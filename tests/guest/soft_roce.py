"""The real command against a real kernel's RDMA devices. `make guest` runs this in boot.sh's guest.

The file's name keeps `make test` from collecting it: it takes links down and removes a device.
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from devplugin.hardware import verbs
from tests.support.daemon import bench
from tests.support.plugin import NIC, container, pod

NUMA_NODES = {"rxe0": 0, "rxe1": 0, "rxe2": 1, "rxe3": 1}
LIMIT_SECONDS = 2
START_SECONDS = 180  # every instruction is emulated


@pytest.fixture(scope="module", autouse=True)
def in_the_guest():
    assert Path("/out/.job").exists(), "this changes the machine's NICs; run it with `make guest`"
    assert verbs.usable(Path("/dev")), "pyverbs is missing; install tests/guest/packages.txt"


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def node(run):
    """One daemon for all the tests, since starting it takes longest."""

    async def start():
        made = await stack.enter_async_context(bench(config="health: {holdDownSeconds: 0}"))
        stack.callback(lambda: print(f"\nThe daemon's log:\n{made.log}"))
        await stack.enter_async_context(made.process())
        await made.kubelet.wait_for(NIC, seconds=START_SECONDS)
        return made

    stack = AsyncExitStack()
    try:
        yield run(start())
    finally:
        run(stack.aclose())


def output_of(*command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


async def reaches_the_kubelet(node, what, command, healthy):
    """The time includes the command's own, so the figure errs on the slow side."""
    assert set(node.kubelet.free(NIC)) != healthy
    started = time.monotonic()
    process = await asyncio.create_subprocess_shell(command)
    await node.kubelet.wait_for(NIC, lambda nics: {n.id for n in nics if n.healthy} == healthy)
    seconds = time.monotonic() - started
    print(f"\n{what} reached ListAndWatch in {seconds:.2f} s")
    assert await process.wait() == 0
    assert seconds < LIMIT_SECONDS


def test_four_nics_are_found_with_their_numa_nodes_and_switches(node, run):
    listed = run(node.kubelet.wait_for(NIC))
    assert {nic.id: nic.numa_nodes for nic in listed if nic.healthy} == {
        name: (numa_node,) for name, numa_node in NUMA_NODES.items()
    }
    topo = output_of(sys.executable, "-m", "devplugin", "topo", "-o", "json")
    levels = {level["name"]: level["groups"] for level in topo["levels"]}
    assert levels["pcie_switch"] == levels["numa_node"] == [["rxe0", "rxe1"], ["rxe2", "rxe3"]]
    assert [warning for warning in topo["warnings"] if "verbs" in warning.lower()] == []


def test_allocates_device_nodes_suffice_for_an_rdma_write_and_open_no_other_nic(node, run):
    spec = pod("writer", container(nics=1))
    got = run(node.kubelet.admit(spec))["main"]
    node.kubelet.delete(spec.name)
    nodes = [f"{each.host_path}:{each.container_path}" for each in got.device_nodes]
    script = Path(__file__).with_name("container.py")
    arrived = output_of("unshare", "--mount", sys.executable, script, *nodes)
    [name] = got.ids[NIC]
    assert arrived == dict.fromkeys(NUMA_NODES) | {name: f"written by {name}"}
    assert got.env["NCCL_IB_HCA"] == f"={name}"


def test_a_link_going_down_and_up_reaches_the_kubelet(node, run):
    before = set(node.kubelet.free(NIC))
    run(reaches_the_kubelet(node, "Link down", "ip link set net1 down", before - {"rxe1"}))
    run(reaches_the_kubelet(node, "Link up", "ip link set net1 up", before))


def test_a_removed_nic_reaches_the_kubelet(node, run):
    unplug = "echo 1 >/sys/bus/pci/devices/0000:84:00.0/remove"
    run(reaches_the_kubelet(node, "Removal", unplug, set(node.kubelet.free(NIC)) - {"rxe3"}))
