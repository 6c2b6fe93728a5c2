"""The groups that the links imply, whatever affinity levels the config declares."""

import itertools
from collections.abc import Hashable, Iterable, Mapping

from devplugin.model import Distance, Machine
from devplugin.model.machine import components, numa_domain


def within(machine: Machine, limit: Distance) -> list[frozenset[str]]:
    """Each GPU with all that is within `limit` of it. How far NICs are apart never matters."""
    gpus = {gpu.id for gpu in machine.gpus}

    def near(a: str, b: str) -> bool:
        return (a in gpus or b in gpus) and machine.distance(a, b) <= limit

    return [group for group in components(list(machine.devices), near) if len(group) > 1]


def is_tree(machine: Machine, groups: Mapping[Distance, Iterable[frozenset[str]]]) -> bool:
    """Whether each GPU is within the limit of all its group, as when nearness is transitive."""
    gpus = {gpu.id for gpu in machine.gpus}
    return all(
        machine.distance(gpu, other) <= limit
        for limit in groups
        for group in groups[limit]
        for gpu, other in itertools.product(group & gpus, group)
    )


def gpus_by_numa_node(machine: Machine) -> list[frozenset[str]]:
    nodes: dict[Hashable, set[str]] = {}
    for gpu in machine.gpus:
        nodes.setdefault(numa_domain(gpu), set()).add(gpu.id)
    return [frozenset(gpus) for gpus in nodes.values()]
