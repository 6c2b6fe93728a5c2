"""Times us beside a peer. Run, as root: python -m benchmarks.compare -- PEER [FLAG...]

Both get the same questions from the same client, in turns, over the same stand-in NVML. It exits 1
unless our median is at most 1.25 times the peer's for a whole admission on 8 GPUs, and a hundredth
of it for one call for 2 to 4 of 16.
"""

import argparse
import asyncio
import itertools
import random
import sys
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks import rig, table
from benchmarks.client import some_busy
from benchmarks.peer import running_peer
from devplugin.model.quality import Quality
from devplugin.topology.builtin import MACHINES
from tests.support.plugin import GPU, NIC

EIGHT_GPUS = "hgx-h100", "dgx-a100", "dgx-1", "pcie-bridged"
SIXTEEN_GPUS = "dgx-2"
WARM_UP = [(1, False)] * 3


class Turn(NamedTuple):
    ours: rig.Call
    peer: rig.Call
    best_links: tuple[bool, bool]
    """Whether our answer, and the peer's, has as many NVLinks as could be had."""
    admissions: tuple[float, float, float] | None
    """The seconds for all the calls of a like pod: ours, the peer's with a NIC plugin, and as
    many empty calls to us.
    """


async def take_turn(rng, machine, ours, peer, name, size, used):
    """None if the request crashed the peer."""
    gpus, nics = [gpu.id for gpu in machine.gpus], [nic.id for nic in machine.nics]
    busy = some_busy(rng, gpus, size) if used else []
    busy_nics = rng.sample(nics, len(busy) * len(nics) // len(gpus))
    wanted = size, min(size, len(nics) - len(busy_nics)), {GPU: busy, NIC: busy_nics}
    calls, whole = {}, {}
    for plugin in rng.sample([ours, peer], 2):
        calls[plugin] = await plugin.measure(name, *wanted)
    for plugin in rng.sample([ours, peer], 2) if len(gpus) <= 8 else ():
        whole[plugin] = await plugin.whole_admission(f"{name}-whole", *wanted)
    if None in (*calls.values(), *whole.values()):
        return None
    choices = itertools.combinations(set(gpus) - set(busy), size)
    most = max(Quality.of(machine, ids).nvlinks for ids in choices)
    best = tuple(Quality.of(machine, calls[p].ids).nvlinks == most for p in (ours, peer))
    admissions = (whole[ours], whole[peer], await ours.empty_calls(4)) if whole else None
    return Turn(calls[ours], calls[peer], best, admissions)


def print_turns(groups):
    table.header(
        *("Calls", "Count", "Peer p50 ms", "Our p50 ms", "Peer ÷ ours"),
        *("In our handler", "In PodResources", "In the simulator"),
        *("Our fallbacks", "Most NVLinks: ours, peer"),
    )
    for name, turns in groups.items():
        ours, peer, best, _ = zip(*turns, strict=True)
        parts = zip(*((c.handler, c.pod_resources, c.simulator) for c in ours), strict=True)
        table.row(
            *(name, len(turns), *(table.p50(c.seconds for c in each) for each in (peer, ours))),
            *(f"{lead(turns):,.2f}", *map(table.p50, parts)),
            int(sum(call.fallbacks for call in ours)),
            ", ".join(f"{sum(each) / len(turns):.0%}" for each in zip(*best, strict=True)),
        )


def print_admissions(groups):
    table.header(
        "Whole admissions",
        "Count",
        "Peers' p50 ms",
        "Our p50 ms",
        "Ours ÷ theirs",
        "Four empty calls to us",
    )
    for name, turns in groups.items():
        ours, peers, empty = zip(*(turn.admissions for turn in turns), strict=True)
        table.row(
            name,
            len(turns),
            table.p50(peers),
            table.p50(ours),
            f"{lag(turns):.2f}",
            table.p50(empty),
        )


def lag(turns):
    return median(t.admissions[0] for t in turns) / median(t.admissions[1] for t in turns)


def lead(turns):
    return median(t.peer.seconds for t in turns) / median(t.ours.seconds for t in turns)


async def main(command, samples, slow_samples, pods):
    rng, footprints = random.Random(1), []
    by_state, by_machine, sixteen = (defaultdict(list) for _ in range(3))
    plans = dict.fromkeys(EIGHT_GPUS, [*itertools.product(range(1, 9), (False, True))] * samples)
    plans[SIXTEEN_GPUS] = [(size, False) for size in (2, 3, 4)] * slow_samples
    for name, plan in plans.items():
        machine = MACHINES[name]()
        with rig.stand_in(machine) as node:
            async with (
                rig.ours(node) as ours,
                running_peer(node, command) as peer,
                running_peer(node, command) as peer.nic_plugin,
            ):
                await ours.add_pods(pods)
                crashes = 0
                for number, (size, used) in enumerate(WARM_UP + plan):
                    turn = await take_turn(rng, machine, ours, peer, f"pod-{number}", size, used)
                    crashes += turn is None
                    if turn is None or number < len(WARM_UP):
                        continue
                    if name == SIXTEEN_GPUS:
                        sixteen[f"{size} of 16, idle"].append(turn)
                    else:
                        by_state["Part used" if used and size < 8 else "Idle"].append(turn)
                        by_machine[f"`{name}`"].append(turn)
                await peer.nic_plugin.kill()  # or it would take half of the peer's shared pages
                times = peer.startup_seconds, ours.startup_seconds, ours.restart_seconds
                startups = (f"{seconds * 1e3:,.0f}" for seconds in times)
                sizes = (round(p.megabytes(kind)) for kind in ("Rss", "Pss") for p in (peer, ours))
                footprints.append((f"`{name}`", *startups, *sizes, crashes))

    eight = [turn for turns in by_state.values() for turn in turns]
    print_turns({"**All on 8 GPUs**": eight} | by_state | by_machine | sixteen)
    print_admissions({"**All on 8 GPUs**": eight} | by_state | by_machine)
    table.header(
        *("Machine", "Peer start ms", "Our first start ms", "Our restart ms"),
        *("Peer RSS MB", "Our RSS MB", "Peer PSS MB", "Our PSS MB", "Peer crashes"),
    )
    for footprint in footprints:
        table.row(*footprint)
    table.conditions()
    missed = ["a whole admission on 8 GPUs"] if lag(eight) > 1.25 else []
    missed += [name for name, turns in sixteen.items() if lead(turns) < 100]
    return f"Missed: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", help="the peer's command line")
    parser.add_argument("--samples", type=int, default=10, help="for each machine, size and state")
    parser.add_argument("--slow-samples", type=int, default=1, help="for each size on 16 GPUs")
    parser.add_argument("--pods", type=int, default=110, help="others on the node")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
