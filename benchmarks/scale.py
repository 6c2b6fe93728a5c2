"""Time and memory with ten times the pods, or devices. Run: python -m benchmarks.scale"""

import argparse
import asyncio
import random
from dataclasses import replace

from benchmarks import rig, table
from devplugin.model import LinkLayer, Machine
from devplugin.topology.builtin import MACHINES
from tests.support.plugin import GPU, NIC


def boards(count):
    """So many `hgx-h100` without the storage NICs, a PCI domain each, on one NVSwitch fabric."""
    one, gpus, nics = MACHINES["hgx-h100"](), [], []
    rails = [nic for nic in one.nics if LinkLayer.INFINIBAND in nic.link_layers]

    def moved(device, board):
        path = (*device.pci_bridges, device.pci_address)
        *bridges, address = (step.replace("0000:", f"{board:04x}:") for step in path)
        node = 2 * board + device.numa_node
        return replace(device, pci_bridges=tuple(bridges), pci_address=address, numa_node=node)

    for board in range(count):
        for gpu, nic in zip(one.gpus, rails, strict=True):
            n, gpu, nic = len(gpus), moved(gpu, board), moved(nic, board)
            gpus.append(replace(gpu, id=f"GPU-{n:036}", name=f"GPU{n}", index=n, minor=n))
            nodes = {"uverbs": f"uverbs{n}", "umad": (), "issm": (), "netdevs": ()}
            nics.append(replace(nic, id=nic.pci_address, name=f"mlx5_{n}", **nodes))
    return Machine.build(gpus, nics, nvlinks=lambda a, b: 18)


async def measure(machine, pods, samples):
    rng, calls = random.Random(1), []
    devices = {GPU: [gpu.id for gpu in machine.gpus], NIC: [nic.id for nic in machine.nics]}
    with rig.stand_in(machine) as node:
        async with rig.ours(node) as ours:
            await ours.add_pods(pods)
            for number in range(samples):
                size = rng.randint(1, 8)
                held = rng.randint(0, len(machine.gpus) - size)
                busy = {resource: rng.sample(ids, held) for resource, ids in devices.items()}
                calls.append(await ours.measure(f"pod-{number}", size, size, busy))
            seconds = [call.seconds for call in calls]
            table.row(
                *(f"{len(machine.gpus)}+{len(machine.nics)}", f"{pods:,}"),
                *(table.p50(seconds), table.p99(seconds)),
                table.p50(call.pod_resources for call in calls),
                table.p50(call.simulator for call in calls),
                int(sum(call.fallbacks for call in calls)),
                *(round(ours.startup_seconds * 1e3), round(ours.megabytes("Pss"))),
            )


async def main(samples):
    table.header(
        *("GPUs+NICs", "Pods", "p50 ms", "p99 ms", "In PodResources", "In the simulator"),
        *("Fallbacks", "Start-up ms", "PSS MB"),
    )
    for count, pods in (1, 110), (1, 1100), (10, 110):
        await measure(boards(count), pods, samples)
    table.conditions()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200, help="for each row")
    asyncio.run(main(parser.parse_args().samples))
