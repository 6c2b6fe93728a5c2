"""Grades each strategy while pods come and go. Run: python -m benchmarks.placement

It drives the real `serve`, and grades by trying every set of free devices. It exits 1 if
`topology` is ever beaten.
"""

import argparse
import asyncio
import functools
import itertools
import random
import sys
from collections import Counter

from benchmarks import table
from devplugin.config import Config
from devplugin.model import PodName
from devplugin.model.quality import Quality
from devplugin.strategy.registry import Strategies
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import bench
from tests.support.plugin import GPU, NIC


def nic_sets(machine, gpus, nics, size):
    """Every set of `size` NICs, but only one of those that nothing about these GPUs tells apart."""
    kinds = {}
    for nic in nics:
        link = nic.link if any(nic.id in each for each in machine.shared_links) else None
        distances = tuple(machine.distance(gpu, nic.id) for gpu in gpus)
        kinds.setdefault((distances, nic.link_layers, nic.rate_gbps, link), []).append(nic.id)
    sets, left = [()], len(nics)
    for alike in kinds.values():
        left -= len(alike)
        sets = [
            (*some, *alike[:n])
            for some in sets
            for n in range(len(alike) + 1)
            if size - left <= len(some) + n <= size
        ]
    return sets


@functools.cache
def best(machine, free, gpus, nics):
    """The best quality that the `free` devices can give, and the most GPUDirect pairs."""
    free_nics = [nic for nic in machine.nics if nic.id in free]
    qualities = {
        Quality.of(machine, some + more)
        for some in itertools.combinations([g.id for g in machine.gpus if g.id in free], gpus)
        for more in nic_sets(machine, some, free_nics, nics)
    }
    return max(qualities, key=lambda q: q.rank), max(q.gpudirect_pairs for q in qualities)


def grade(machine, free, gpus, nics, ids):
    got, (now, pairs) = Quality.of(machine, ids), best(machine, free, gpus, nics)
    idle, _ = best(machine, frozenset(machine.devices), gpus, nics)
    return Counter(
        pods=1,
        unbeaten=got.rank >= now.rank,
        as_on_idle=got.locality >= idle.locality,
        pairs=got.gpudirect_pairs,
        possible_pairs=pairs,
        near_nics=got.near_nics,
        nics=nics,
    )


async def churn(rig, rng, pods):
    """Yields what each pod found free, asked for and got. Only `rng` decides who comes and goes."""
    live, free = [], rig.kubelet.free
    nics_per_gpu = max(1, len(rig.machine.nics) // len(rig.machine.gpus))
    for number in range(pods):
        gpus = rng.choice([n for n in (1, 1, 1, 2, 2, 4, 8) if n <= len(rig.machine.gpus)])
        nics = min(rng.choice([0, 1, gpus, gpus * nics_per_gpu]), len(rig.machine.nics))
        while live and (rng.random() < 0.2 or len(free(GPU)) < gpus or len(free(NIC)) < nics):
            rig.kubelet.delete(PodName("default", live.pop(rng.randrange(len(live)))))
        live.append(f"pod-{number}")
        before = frozenset(free(GPU) + free(NIC))
        yield before, gpus, nics, await rig.admit(gpus, nics, name=live[-1])


def print_row(machine, strategy, tally, seconds):
    table.row(
        *(machine, f"`{strategy}`", f"{tally['unbeaten'] / tally['pods']:.1%}"),
        f"{tally['pairs']} of {tally['possible_pairs']}",
        f"{tally['near_nics']} of {tally['nics']}",
        *(f"{tally['as_on_idle'] / tally['pods']:.1%}", table.p50(seconds), table.p99(seconds)),
    )


async def main(pods, seed, by_machine):
    totals = {strategy: (Counter(), []) for strategy in Strategies(Config())}
    table.header(
        *("Machine", "Strategy", "Unbeaten", "GPUDirect pairs", "Near NICs"),
        *("As on an idle node", "p50 ms", "p99 ms"),
    )
    for name, build in MACHINES.items():
        machine = build()
        for strategy, (total, all_seconds) in totals.items():
            async with (
                bench(machine, {"strategy": strategy}) as rig,
                rig.process("--topology", name),
            ):
                await rig.offered()
                placed = [each async for each in churn(rig, random.Random(f"{seed} {name}"), pods)]
            tally = sum((grade(machine, *each) for each in placed), Counter())
            if by_machine:
                print_row(f"`{name}`", strategy, tally, rig.kubelet.preferred_seconds)
            total.update(tally)
            all_seconds.extend(rig.kubelet.preferred_seconds)
    for strategy, total in totals.items():
        print_row("All", strategy, *total)
    table.conditions()
    tally, _ = totals["topology"]
    return "`topology` was beaten" if tally["unbeaten"] < tally["pods"] else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=100, help="for each machine and strategy")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--by-machine", action="store_true", help="a row for each machine too")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
