"""The extender's speed, and what it gains. Run: python -m benchmarks.scheduler

It exits 1 unless a warm filter and prioritize over 1,000 nodes take at most 50 ms at p99, with
whole GPUs and with GPU memory, and five times the nodes take at most five times as long, give or
take a fifth.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from datetime import UTC, datetime

from benchmarks import table
from devplugin.model.quality import Quality
from tests.support.cluster import (
    PODS,
    Plugin,
    cluster,
    extender_process,
    node_manifest,
    pod_manifest,
)
from tests.support.plugin import GPU, NIC, container, pod

MACHINES = "hgx-h100", "dgx-a100"
SIZES = [1] * 8 + [2] * 6 + [4] * 4 + [8] * 2
LOAD = 0.85
MEMORY = "devplugin/gpu-memory"


def place(plugin, name, size):
    """As the node would. Returns the pod's locality."""
    resources = plugin.parts[0]
    spec = pod(name, container(gpus=size, nics=size))
    plugin.held[name] = plugin.forecast(spec)["main"]
    return Quality.of(resources.machine, resources.devices(plugin.held[name])).locality


def fragmented(rng, unit_mib):
    """Any GPUs may be held, each with its NIC: far more states than a real fleet has.

    With `unit_mib`, any part of each GPU's memory is held, so that no two nodes are alike.
    """
    if unit_mib:
        config = f"gpus: {{memory: {{devices: '*', unitMiB: {unit_mib}}}}}"
        plugin = Plugin(rng.choice(MACHINES), config)
        by_gpu = plugin.parts[0].placeable[MEMORY].ids_by_candidate.values()
        plugin.held[""] = {MEMORY: [i for ids in by_gpu for i in ids[: rng.randint(0, len(ids))]]}
        return plugin
    plugin = Plugin(rng.choice(MACHINES))
    gpus, nics = (list(advertised.entries) for advertised in plugin.parts[0].placeable.values())
    held = rng.sample(range(8), rng.randint(0, 7))
    plugin.held[""] = {GPU: [gpus[n] for n in held], NIC: [nics[n] for n in held]}
    return plugin


async def timed(extender, number, size, unit_mib):
    """Every node is sent to both calls, which is the most that the scheduler could do."""
    limits = {MEMORY: size * 4096 // unit_mib} if unit_mib else {GPU: size, NIC: size}
    manifest, started = pod_manifest(f"pod-{number}", limits=limits), time.perf_counter()
    await extender.call("filter", manifest)
    await extender.call("prioritize", manifest)
    return time.perf_counter() - started


async def speed(count, samples, unit_mib=0):
    rng = random.Random(1)
    nodes = {f"gpu-node-{n:05}": fragmented(rng, unit_mib) for n in range(count)}
    async with cluster(**nodes) as made, extender_process(made) as (_, extender):
        cold = [await timed(extender, size, size, unit_mib) for size in sorted(set(SIZES))]
        warm = []
        for number in range(samples):
            made.put(node_manifest(rng.choice(list(nodes)), fragmented(rng, unit_mib)))
            warm.append(await timed(extender, number, rng.choice(SIZES), unit_mib))
        metrics = (await extender.http.get("/metrics")).text
    resident = next(m for m in metrics.splitlines() if m.startswith("process_resident"))
    p50, p99 = statistics.median(warm), statistics.quantiles(warm, n=100)[-1]
    times = (f"{seconds * 1e3:,.1f}" for seconds in (p50, p99, max(cold)))
    kind = f"Memory in {unit_mib:,} MiB" if unit_mib else "GPUs and NICs"
    table.row(f"{count:,}", kind, *times, round(float(resident.split()[1]) / 2**20))
    return p50, p99


async def quality(scoring, count, pods):
    """Pods arrive in one order; random ones end whenever the next would exceed the load."""
    arrivals, rng = random.Random(1), random.Random(2)
    nodes = {f"node-{n}": Plugin(MACHINES[n % 2]) for n in range(count)}
    ideal = {(m, size): place(Plugin(m), "", size) for m in MACHINES for size in set(SIZES)}
    running, results, unplaced, full = {}, [], 0, False
    async with cluster(**nodes) as made, extender_process(made) as (_, extender):
        while len(results) < pods:
            name, size = f"pod-{len(made.events)}", arrivals.choice(SIZES)
            while sum(s for _, s in running.values()) + size > LOAD * 8 * count:
                node, _ = running.pop(ended := rng.choice(list(running)))
                del nodes[node].held[ended]
                made.delete(PODS, ended)
                made.put(node_manifest(node, nodes[node]))
                full = True
            room = {n: 8 - sum(len(g[GPU]) for g in p.held.values()) for n, p in nodes.items()}
            if not (fitting := [node for node in nodes if room[node] >= size]):
                unplaced += full
                continue
            rng.shuffle(fitting)
            if scoring == "extender":
                await asyncio.sleep(0.003)  # its watch catches up
                scores = await extender.scores(pod_manifest(name, size, size), fitting)
            else:
                scores = {node: room[node] * (1 if scoring == "spread" else -1) for node in fitting}
            node = max(fitting, key=scores.get)
            as_on_idle = place(nodes[node], name, size) >= ideal[nodes[node].machine, size]
            running[name] = node, size
            results += [(size, as_on_idle)] if full else []
            made.put(pod_manifest(name, size, size, node, datetime.now(UTC).isoformat()))
            made.put(node_manifest(node, nodes[node]))
    shares = ([good for size, good in results if size in sizes] for sizes in (SIZES, (2, 4)))
    return *(
        f"{statistics.mean(each):.1%}" for each in shares
    ), f"{unplaced / (pods + unplaced):.1%}"


async def main(samples, pods):
    table.header("Nodes", "Pods ask for", "Warm p50 ms", "Warm p99 ms", "Cold, worst ms", "MB")
    (p50, p99), (large_p50, _) = [await speed(count, samples) for count in (1000, 5000)]
    p99 = max(p99, *[(await speed(1000, samples, unit_mib))[1] for unit_mib in (4096, 256)])
    table.header("Node chosen by", "As on an idle node", "Of 2- and 4-GPU pods", "Found no node")
    titles = {"spread": "Most free GPUs", "pack": "Fewest free GPUs", "extender": "The extender"}
    for scoring, title in titles.items():
        table.row(title, *await quality(scoring, 100, pods))
    table.conditions()
    return "Missed" if p99 > 0.05 or large_p50 > 6 * p50 else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=300, help="warm, for each size of cluster")
    parser.add_argument("--pods", type=int, default=2000, help="once the load is reached")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
