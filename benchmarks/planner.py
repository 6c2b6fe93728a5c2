"""Times `topology` alone, on states that it has not seen. Run: python -m benchmarks.planner

It exits 1 if a machine of up to 16 GPUs is not solved exactly within 25 ms, or a larger one takes
over 50 ms. Times are CPU time, so that a busy neighbour does not count. A VM's stalls still do,
so two fresh processes meet the same states, and each state's lesser time is taken.
"""

import argparse
import gc
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks import table
from devplugin.model import Gpu, LinkLayer, Machine, Nic, Port
from devplugin.strategy.binders import TopologyBinder
from devplugin.strategy.pipeline import bind
from devplugin.strategy.search.problem import search_limits
from devplugin.topology.builtin import MACHINES
from tests.support.machines import request, with_vfs

CUBE = MACHINES["dgx-1"]()


def cube(a, b):
    return CUBE.nvlinks(CUBE.gpus[a].id, CUBE.gpus[b].id)


def machine(gpus, nics, nvlinks, numa_nodes=2, mixed=False):
    """Devices dealt evenly over NUMA nodes, host bridges and two tiers of PCIe switches."""

    def place(n, count):
        slot = n * gpus // count
        bridges = f"host{slot // 4}", "root", "up", f"port{slot // 2}", "up", f"port{slot}", "up"
        return {"pci_bridges": (*bridges, "port"), "numa_node": slot * numa_nodes // gpus}

    def port(n):
        layer = LinkLayer.ETHERNET if mixed and n % 2 else LinkLayer.INFINIBAND
        return Port(number=1, link_layer=layer, rate_gbps=[400, 200, 400][n % 3])

    return Machine.build(
        [Gpu(id=f"GPU{n}", name=f"GPU{n}", index=n, **place(n, gpus)) for n in range(gpus)],
        [Nic(id=f"n{n}", name=f"n{n}", ports=(port(n),), **place(n, nics)) for n in range(nics)],
        nvlinks=lambda a, b: nvlinks(a.index, b.index),
    )


def shapes():
    active = [18, 18, 17, 18, 18, 12, 18, 18, 18, 16, 18, 18, 17, 18, 18, 18]
    slots = random.Random(1).sample(range(16), 16)
    yield "8+16, NVSwitch", machine(8, 16, lambda a, b: 18), 1
    yield "8+16, cube mesh", machine(8, 16, cube), 1
    yield "8+32, NVSwitch", machine(8, 32, lambda a, b: 18), 1
    yield "8+32, cube mesh", machine(8, 32, cube), 1
    yield "8+32, four VFs of each PF", with_vfs(machine(8, 8, lambda a, b: 18), 4), 1
    yield "8+32, `aws-p5`", MACHINES["aws-p5"](), 1
    yield "4+4, `gb300`", MACHINES["gb300"](), 1
    for name, nvlinks in {
        "NVSwitch": lambda a, b: 18,
        "NVSwitch, 4 GPUs with lost links": lambda a, b: min(active[a], active[b]),
        "PCIe only": lambda a, b: 0,
        "two cube meshes": lambda a, b: cube(a % 8, b % 8) * (a // 8 == b // 8),
        "two cube meshes, interleaved": lambda a, b: cube(a // 2, b // 2) * (a % 2 == b % 2),
        "bridged pairs": lambda a, b: 12 * (a // 2 == b // 2),
        "bridged pairs across sockets": lambda a, b: 12 * (a % 8 == b % 8),
        "bridged pairs at random": lambda a, b: 12 * (slots[a] // 2 == slots[b] // 2),
        "islands of 4 across switches": lambda a, b: 6 * (a % 4 == b % 4),
    }.items():
        yield f"16+32, {name}", machine(16, 32, nvlinks), 1
    yield "16+32, NVSwitch, two link layers", machine(16, 32, lambda a, b: 18, mixed=True), 1
    yield "72+72, NVSwitch", machine(72, 72, lambda a, b: 18, 18), 1
    yield "72+72, bridged pairs", machine(72, 72, lambda a, b: 12 * (a // 2 == b // 2), 18), 1
    yield (
        "72+72, nine cube meshes",
        machine(72, 72, lambda a, b: cube(a % 8, b % 8) * (a // 8 == b // 8), 18),
        1,
    )
    yield "8+8, 640 GPU replicas", machine(8, 8, lambda a, b: 18), 80


def state(rng, host, replicas):
    load = rng.choice([0, 0, 0.1, 0.3, 0.5])
    busy = {device for device in host.devices if rng.random() < load}
    gpus, nics = ([d for d in kind if d.id not in busy] for kind in (host.gpus, host.nics))
    asked = request(host, rng.randint(0, len(gpus)), rng.randint(0, len(nics)), busy=busy)
    if replicas > 1 and gpus:
        shared = request(host, 1, busy=busy).demands[0]
        candidates = [
            replace(c, free=rng.randint(1, replicas), total=replicas) for c in shared.candidates
        ]
        units = rng.randint(1, sum(c.free for c in candidates))
        shared = replace(shared, units=units, candidates=tuple(candidates))
        asked = replace(
            asked, demands=(shared, *(d for d in asked.demands if d.resource != shared.resource))
        )
    return asked


@search_limits(seconds=60)  # the steps alone decide here, not the wall clock
def measure(states):
    """For each machine: its name, its GPU count, each state's seconds, and how many were proven."""
    rng, results = random.Random(1), []
    for name, host, replicas in shapes():
        bind(request(host), TopologyBinder())  # the daemon indexes a machine when it appears
        gc.collect()
        gc.freeze()
        times, proven = [], 0
        for _ in range(states):
            asked = state(rng, host, replicas)
            started = time.process_time()
            proven += bind(asked, TopologyBinder()).optimal
            times.append(time.process_time() - started)
        results.append((name, len(host.gpus), times, proven))
    return results


def main(states):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        first, second = fresh.map(measure, [states, states])
    missed = []
    table.header("GPUs+NICs", "p50 ms", "p99 ms", "Worst ms", "Proven optimal")
    for (name, gpus, once, proven), (_, _, again, _) in zip(first, second, strict=True):
        times = list(map(min, once, again))
        worst_ms = max(times) * 1e3
        cuts = table.p50(times), table.p99(times), f"{worst_ms:.2f}"
        table.row(name, *cuts, f"{proven / states:.0%}")
        small = gpus <= 16
        if worst_ms > (25 if small else 50) or (small and proven < states):
            missed.append(name)
    table.conditions()
    return f"Missed: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=500, help="for each machine")
    sys.exit(main(parser.parse_args().states))
