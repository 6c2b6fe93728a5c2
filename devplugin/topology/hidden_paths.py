"""The PCIe distances that `nvidia-smi topo -m` hides behind `NV#`.

On a tree, two devices are no farther apart than the longest hop of any path between them.
A hidden distance is the least such bound: the matrix proves it, and nothing nearer is claimed.
Taking every hidden distance from one nested family of groups keeps the machine a tree whenever
its visible cells are one, which the exact search depends on.
"""

import itertools
from collections.abc import Hashable, Mapping

from devplugin.model import Distance
from devplugin.model.machine import components

Pair = frozenset[str]


def infer(
    visible: Mapping[Pair, Distance], domains: Mapping[str, Hashable]
) -> dict[Pair, Distance]:
    """The distance of each pair of GPUs that is not `visible`. `domains` has every GPU."""
    # NIC-to-NIC cells prove nothing more, and VFs and bonds make them unreliable.
    cells = {pair: cell for pair, cell in visible.items() if any(end in domains for end in pair)}
    devices = sorted(set(domains).union(*cells))
    hidden = {Pair(pair) for pair in itertools.combinations(domains, 2)} - cells.keys()
    found = dict.fromkeys(hidden, Distance.SYS)
    for level in Distance.NODE, Distance.PHB, Distance.PXB, Distance.PIX:
        groups = _within(level, devices, cells)
        if level is Distance.NODE:
            groups = _joined_by_domain(groups, cells, domains)
        group_of = {device: group for group in groups for device in group}
        found |= {pair: level for pair in hidden if pair <= group_of[min(pair)]}
    return found


def _within(
    level: Distance, devices: list[str], cells: Mapping[Pair, Distance]
) -> list[frozenset[str]]:
    return components(devices, lambda a, b: cells.get(Pair((a, b)), Distance.SYS) <= level)


def _joined_by_domain(
    groups: list[frozenset[str]], cells: Mapping[Pair, Distance], domains: Mapping[str, Hashable]
) -> list[frozenset[str]]:
    """Joins the groups of one NUMA domain, unless a cell between them (a SYS) forbids it."""

    def joinable(ours: frozenset[str], theirs: frozenset[str]) -> bool:
        alike = {domains[gpu] for gpu in ours | theirs if gpu in domains}
        return len(alike) == 1 and not any(Pair((a, b)) in cells for a in ours for b in theirs)

    joined: list[frozenset[str]] = []
    for group in groups:
        for at, other in enumerate(joined):
            if joinable(group, other):
                joined[at] |= group
                break
        else:
            joined.append(group)
    return joined
