"""Every GPU that we know of, with the last that was heard of it. GPUs go by their ID."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from devplugin.hardware.messages import GpuFailure, GpuReading
from devplugin.hardware.nvlink import Wiring
from devplugin.hardware.pci import PciTree
from devplugin.model import Gpu, Machine, Vitals

_MAX_MISSING = 64


@dataclass(frozen=True, kw_only=True, slots=True)
class Survey:
    """The GPUs that one NVML child has read, placed on the PCI tree."""

    gpus: tuple[Gpu, ...] = ()
    nvlinks: tuple[tuple[frozenset[str], int], ...] = ()
    in_doubt: tuple[int, ...] = ()
    cut_by_mig: frozenset[int] = frozenset()
    warnings: tuple[str, ...] = ()


def survey(
    readings: Sequence[GpuReading], peers: Mapping[int, frozenset[int]], tree: PciTree
) -> Survey:
    warnings: list[str] = []
    unique: dict[str, GpuReading] = {}
    for reading in readings:
        if (first := unique.setdefault(reading.identity.uuid, reading)) is not reading:
            warnings.append(
                f"GPU{reading.index} is left out: it has the same UUID as GPU{first.index}."
            )
    wiring = Wiring(list(unique.values()), tree)
    wiring.settle(peers, warnings)
    gpus = tuple(_placed(reading, tree, warnings) for reading in unique.values())
    warnings += _mig_warnings(unique.values())
    return Survey(
        gpus=gpus,
        nvlinks=tuple(
            (frozenset((a.id, b.id)), wiring.between(a.index, b.index))
            for a, b in itertools.combinations(gpus, 2)
        ),
        in_doubt=tuple(wiring.in_doubt()),
        cut_by_mig=frozenset(wiring.cut_by_mig()),
        warnings=tuple(warnings),
    )


def _mig_warnings(readings: Iterable[GpuReading]) -> list[str]:
    unread: dict[str, list[str]] = {}
    for reading in readings:
        if reading.mig and reading.mig.error:
            unread.setdefault(reading.mig.error, []).append(f"GPU{reading.index}")
    return [
        f"MIG instances of {', '.join(names)} cannot be read and are left out: {cause}."
        for cause, names in unread.items()
    ]


def _placed(reading: GpuReading, tree: PciTree, warnings: list[str]) -> Gpu:
    identity = reading.identity
    place = tree.place(tree.function(identity.pci_address))
    if not place.bridges:
        warnings.append(
            f"GPU{reading.index} is not in the PCI tree under {tree.sysfs}, so its distances are "
            "unknown; check --sysfs-root."
        )
    return Gpu(
        id=identity.uuid,
        name=f"GPU{reading.index}",
        pci_address=identity.pci_address,
        pci_bridges=place.bridges,
        numa_node=place.numa_node,
        index=reading.index,
        minor=identity.minor,
        product=identity.product,
        memory_mib=identity.memory_mib,
        cpu_affinity=place.cpus if place.numa_node is None else None,
        mig=reading.mig.instances if reading.mig else None,
        clique=reading.clique,
    )


class GpuRoster:
    def __init__(self, known: Machine, vitals: Mapping[str, Vitals]) -> None:
        self.gpus = {gpu.id: gpu for gpu in known.gpus}
        self.nvlinks = {
            frozenset(pair): known.nvlinks(*pair) for pair in itertools.combinations(self.gpus, 2)
        }
        self.vitals = {gpu_id: vitals.get(gpu_id, Vitals()) for gpu_id in self.gpus}
        self.missing: list[str] = []
        self.warnings: tuple[str, ...] = ()

    def update(
        self, found: Survey, vitals: Mapping[int, Vitals], troubles: Mapping[int, GpuFailure]
    ) -> None:
        """`vitals` and `troubles` go by index; a troubled index may never have named its GPU."""
        unseen = self._unseen(found.gpus)
        nameless = {index: each for index, each in troubles.items() if index not in vitals}
        # Whichever is which, all of these GPUs are unwell, so a wrong guess costs little.
        failures = {gpu.id: nameless.pop(gpu.index) for gpu in unseen if gpu.index in nameless}
        for gpu in unseen:
            if nameless and gpu.id not in failures and gpu.id not in self.missing:
                failures[gpu.id] = nameless.pop(min(nameless))
        self.missing = [gpu.id for gpu in unseen if gpu.id not in failures]

        for gpu in found.gpus:
            fresh = vitals[gpu.index]
            before = fresh if gpu.index in found.cut_by_mig else self.vitals.get(gpu.id, fresh)
            most = max(fresh.nvlinks, before.most_nvlinks)
            self.vitals[gpu.id] = replace(fresh, most_nvlinks=most)
            if gpu.index in troubles:
                failures[gpu.id] = troubles[gpu.index]
        for gpu_id, failure in failures.items():
            error = None if failure.lost else failure.reason
            self.vitals[gpu_id] = replace(self.vitals[gpu_id], lost=failure.lost, error=error)
        self.nvlinks.update(found.nvlinks)
        self.gpus = {gpu.id: gpu for gpu in (*unseen, *found.gpus)}
        self.warnings = (
            *(f"GPU{index} is left out: {failure.reason}." for index, failure in nameless.items()),
            *found.warnings,
        )
        self._drop(set(self.missing[:-_MAX_MISSING]))

    def _unseen(self, live: Sequence[Gpu]) -> list[Gpu]:
        """Those that no live GPU is or has replaced, without what a live one now goes by."""
        places = {gpu.id for gpu in live} | {gpu.pci_address for gpu in live if gpu.pci_address}
        names, minors = {gpu.name for gpu in live}, {gpu.minor for gpu in live}
        return [
            replace(
                gpu,
                name=gpu.id if gpu.name in names else gpu.name,
                minor=None if gpu.minor in minors else gpu.minor,
            )
            for gpu in self.gpus.values()
            if places.isdisjoint((gpu.id, gpu.pci_address))
        ]

    def doubt_all(self, error: str) -> None:
        self.vitals = {gpu_id: replace(old, error=error) for gpu_id, old in self.vitals.items()}

    def accept_nvlinks(self, gpu_id: str) -> None:
        if old := self.vitals.get(gpu_id):
            self.vitals[gpu_id] = replace(old, most_nvlinks=old.nvlinks)

    def forget(self, gpu_id: str) -> None:
        if gpu_id in self.missing:
            self._drop({gpu_id})

    def _drop(self, ids: set[str]) -> None:
        self.gpus = {gpu_id: gpu for gpu_id, gpu in self.gpus.items() if gpu_id not in ids}
        self.missing = [gpu_id for gpu_id in self.missing if gpu_id not in ids]
        self.vitals = {gpu_id: self.vitals[gpu_id] for gpu_id in self.gpus}
        self.nvlinks = {pair: n for pair, n in self.nvlinks.items() if pair <= self.gpus.keys()}
