"""Turns NVML's readings into GPUs and NVLinks, and remembers the GPUs that stop answering."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from devplugin.hardware.gpu_bus import GPU_CLASSES, NVSWITCH_CLASS, GpuBus
from devplugin.hardware.nvml_messages import FarEnd, GpuFailure, GpuReading, NvLink
from devplugin.hardware.pci import PciPlace
from devplugin.model import Gpu, Machine, Vitals

_MAX_MISSING = 64


@dataclass(frozen=True, kw_only=True, slots=True)
class GpuSurvey:
    """The GPUs that one NVML child has read, placed on the PCI tree."""

    gpus: tuple[Gpu, ...] = ()
    nvlinks: tuple[tuple[frozenset[str], int], ...] = ()
    """The number of links between each pair of IDs."""
    in_doubt: tuple[int, ...] = ()
    """The indexes of the GPUs whose peers NVML has to be asked for."""
    cut_by_mig: frozenset[int] = frozenset()
    """The indexes of the GPUs that may have lost links to MIG mode."""
    warnings: tuple[str, ...] = ()


def survey(
    readings: Sequence[GpuReading], peers: Mapping[int, frozenset[int]], bus: GpuBus
) -> GpuSurvey:
    """Places the GPUs that NVML has read on the PCI tree, and counts their NVLinks."""
    warnings: list[str] = []
    unique: dict[str, GpuReading] = {}
    for reading in readings:
        first = unique.setdefault(reading.identity.uuid, reading)
        if first is not reading:
            warnings.append(
                f"GPU{reading.index} is left out: it has the same UUID as GPU{first.index}."
            )
    wiring = _Wiring(list(unique.values()), peers, bus)
    warnings += wiring.warnings()
    gpus = tuple(_placed(reading, bus, warnings) for reading in unique.values())
    warnings += _mig_warnings(unique.values())
    warnings += _unread_warnings(unique.values())
    return GpuSurvey(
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


def _unread_warnings(readings: Iterable[GpuReading]) -> list[str]:
    troubled: dict[tuple[str, str], list[str]] = {}
    for reading in readings:
        for failure in reading.unread.items():
            troubled.setdefault(failure, []).append(f"GPU{reading.index}")
    return [
        f"The {what} of {', '.join(names)} cannot be read ({cause}), so it is stale or unknown."
        for (what, cause), names in sorted(troubled.items())
    ]


def _placed(reading: GpuReading, bus: GpuBus, warnings: list[str]) -> Gpu:
    identity = reading.identity
    place = bus.places.get(identity.pci_address or "", PciPlace())
    if not place.bridges and bus.listing is not None:
        warnings.append(
            f"GPU{reading.index} is not in the PCI tree under {bus.sysfs}, so its distances are "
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


class _Wiring:
    """Counts the NVLinks between GPUs, from the far end of each link.

    A link is direct, switched or untraced. An untraced one counts only towards the `peers` that
    NVML names. GPUs go by their NVML index.
    """

    def __init__(
        self, readings: Sequence[GpuReading], peers: Mapping[int, frozenset[int]], bus: GpuBus
    ) -> None:
        self._readings, self._peers = readings, peers
        self._direct = Counter[tuple[int, int]]()
        self._switched = Counter[int]()
        self._untraced = Counter[int]()
        self._in_mig_mode = {gpu.index for gpu in readings if gpu.mig}
        index_at = {at: gpu.index for gpu in readings if (at := gpu.identity.pci_address)}
        for gpu in readings:
            for link in gpu.links:
                far_end = _far_end(link, bus)
                if link.pci_address in index_at:
                    self._direct[gpu.index, index_at[link.pci_address]] += 1
                elif far_end is FarEnd.SWITCH:
                    self._switched[gpu.index] += 1
                elif far_end is FarEnd.UNKNOWN:
                    self._untraced[gpu.index] += 1

    def in_doubt(self) -> list[int]:
        """Lists the GPUs whose peers NVML has to be asked for."""
        return sorted(self._untraced + self._switched) if self._untraced else []

    def warnings(self) -> list[str]:
        """Words a warning for each cause of links that stay unknown."""
        troubled: dict[str, list[str]] = {}
        for gpu in self._readings:
            causes = set(gpu.link_errors)
            if self._untraced[gpu.index] and not self._peers.get(gpu.index):
                causes.add("their far ends are unknown")
            for cause in sorted(causes):
                troubled.setdefault(cause, []).append(f"GPU{gpu.index}")
        return [
            f"NVLinks of {', '.join(names)} cannot be read ({cause}), so placement ignores them."
            for cause, names in troubled.items()
        ]

    def cut_by_mig(self) -> set[int]:
        """Returns the GPUs that may have lost links to MIG mode: their own, or a direct peer's."""
        if self._in_mig_mode and not (self._switched or self._untraced):
            return {gpu.index for gpu in self._readings}  # a link that is down names no peer
        return self._in_mig_mode

    def between(self, a: int, b: int) -> int:
        """Returns the number of NVLinks that join two GPUs."""
        if self._in_mig_mode & {a, b}:
            return 0
        shared = self._switched
        if b in self._peers.get(a, ()) or a in self._peers.get(b, ()):
            shared = self._switched + self._untraced
        # Both ends see a direct link, but one of them may be unable to say so.
        return max(self._direct[a, b], self._direct[b, a]) + min(shared[a], shared[b])


def _far_end(link: NvLink, bus: GpuBus) -> FarEnd:
    if link.far_end is FarEnd.GPU and not link.pci_address:
        return FarEnd.UNKNOWN
    if link.far_end is not FarEnd.UNKNOWN:
        return link.far_end
    # Older drivers cannot give the type, but the PCI class does.
    pci_class = bus.classes.get(link.pci_address or "", "")
    if pci_class.startswith(NVSWITCH_CLASS):
        return FarEnd.SWITCH
    return FarEnd.GPU if pci_class.startswith(GPU_CLASSES) else FarEnd.UNKNOWN


class GpuInventory:
    """Every GPU that we know of, by ID, with its last vitals.

    A GPU that NVML no longer lists stays as `missing`, until it is forgotten or replaced.
    """

    def __init__(self, known: Machine, vitals: Mapping[str, Vitals]) -> None:
        self.gpus = {gpu.id: gpu for gpu in known.gpus}
        self.nvlinks = {
            frozenset(pair): known.nvlinks(*pair) for pair in itertools.combinations(self.gpus, 2)
        }
        self.vitals = {gpu_id: vitals.get(gpu_id, Vitals()) for gpu_id in self.gpus}
        self.missing: list[str] = []
        self.warnings: tuple[str, ...] = ()

    def update(
        self, found: GpuSurvey, vitals: Mapping[int, Vitals], troubles: Mapping[int, GpuFailure]
    ) -> None:
        """Takes in a survey. `vitals` and `troubles` go by NVML's index.

        A troubled index may never have given its UUID. It is then matched to a known GPU that the
        survey lacks.
        """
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
            self.vitals[gpu.id] = structs.replace(fresh, most_nvlinks=most)
            if gpu.index in troubles:
                failures[gpu.id] = troubles[gpu.index]
        for gpu_id, failure in failures.items():
            error = None if failure.lost else failure.reason
            self.vitals[gpu_id] = structs.replace(
                self.vitals[gpu_id], lost=failure.lost, error=error
            )
        self.nvlinks.update(found.nvlinks)
        self.gpus = {gpu.id: gpu for gpu in (*unseen, *found.gpus)}
        self.warnings = (
            *(f"GPU{index} is left out: {failure.reason}." for index, failure in nameless.items()),
            *found.warnings,
        )
        self._drop(set(self.missing[:-_MAX_MISSING]))

    def _unseen(self, live: Sequence[Gpu]) -> list[Gpu]:
        """Lists the known GPUs that no live one is or has replaced.

        Each loses its name and its minor number if a live GPU now has them.
        """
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
        """Marks every GPU with this error."""
        self.vitals = {
            gpu_id: structs.replace(old, error=error) for gpu_id, old in self.vitals.items()
        }

    def accept_nvlinks(self, gpu_id: str) -> None:
        """Takes a GPU's active NVLinks for all that it should have."""
        if old := self.vitals.get(gpu_id):
            self.vitals[gpu_id] = structs.replace(old, most_nvlinks=old.nvlinks)

    def forget(self, gpu_id: str) -> None:
        """Drops a GPU if it is missing."""
        if gpu_id in self.missing:
            self._drop({gpu_id})

    def _drop(self, ids: set[str]) -> None:
        self.gpus = {gpu_id: gpu for gpu_id, gpu in self.gpus.items() if gpu_id not in ids}
        self.missing = [gpu_id for gpu_id in self.missing if gpu_id not in ids]
        self.vitals = {gpu_id: self.vitals[gpu_id] for gpu_id in self.gpus}
        self.nvlinks = {pair: n for pair, n in self.nvlinks.items() if pair <= self.gpus.keys()}
