"""Grades sets of devices, given by name, on the machine's links and nothing else."""

import itertools
from dataclasses import dataclass, replace

from devplugin.model import Machine
from devplugin.model.quality import Quality


@dataclass(frozen=True)
class Free:
    """The devices that a pod could have been given."""

    machine: Machine
    names: frozenset[str]

    def without(self, names):
        return replace(self, names=self.names - names)

    def on_numa_node(self, node):
        return self.without({d.name for d in self.machine.devices.values() if d.numa_node != node})

    def quality(self, names):
        return Quality.of(self.machine, [self.machine.find(name).id for name in names])

    def choices(self, gpus, nics):
        """Every set of this size; the first is the first in PCI order."""
        free_gpus, free_nics = (
            [device.name for device in kind if device.name in self.names]
            for kind in (self.machine.gpus, self.machine.nics)
        )
        halves = itertools.combinations(free_gpus, gpus), itertools.combinations(free_nics, nics)
        return [{*a, *b} for a, b in itertools.product(*halves)]

    def assert_best(self, got, gpus=0, nics=0):
        """No free set of this size is better connected, by brute force."""
        choices = self.choices(gpus, nics)
        grades = [self.quality(choice).locality for choice in choices]
        best = max(grades)
        assert grades[0] < best, "a weak case: taking the first free devices would pass it"
        assert 4 * grades.count(best) <= len(grades), "a weak case: luck would often pass it"
        assert got in choices, f"{sorted(got)} is not {gpus} + {nics} of {sorted(self.names)}"
        better = choices[grades.index(best)]
        assert self.quality(got).locality == best, f"got {sorted(got)}, not {sorted(better)}"

    def assert_paired(self, got, pairs):
        """It is exactly so many free GPUs, each with a free NIC of its own for GPUDirect."""
        assert got <= self.names, f"{sorted(got - self.names)} were not free"
        assert (len(got), self.quality(got).gpudirect_pairs) == (2 * pairs, pairs), sorted(got)
