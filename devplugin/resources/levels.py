"""Lays the config's affinity levels over a machine."""

from collections.abc import Iterable
from dataclasses import replace

from devplugin.config import Level
from devplugin.model import AffinityLevel, Machine


def with_levels(machine: Machine, wanted: Iterable[str | Level]) -> tuple[Machine, list[str]]:
    """One config serves many nodes, so a device that this one lacks is only a warning."""
    derived = {level.name: level for level in machine.derived_levels()}
    levels, warnings = [], []
    for level in wanted:
        if isinstance(level, str):
            levels.append(derived[level.lower()])
            continue
        groups, placed = [], set()
        for references in level.groups:
            group = set()
            for reference in references:
                device = machine.find(reference)
                if device is None or device.id in placed:
                    cause = "is not on this node" if device is None else "is in two groups"
                    warnings.append(f"affinity level {level.name!r}: {reference!r} {cause}")
                else:
                    group.add(device.id)
            placed |= group
            groups.append(frozenset(group))
        levels.append(AffinityLevel(name=level.name, groups=tuple(filter(None, groups))))
    if tuple(levels) != machine.levels:
        machine = replace(machine, levels=tuple(levels))
    return machine, warnings
