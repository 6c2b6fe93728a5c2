"""From the far end of each NVLink to the number of links between two GPUs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from devplugin.hardware.messages import FarEnd, GpuReading, Link
from devplugin.hardware.pci import PciTree

_NVSWITCH_CLASS, _DISPLAY_CLASSES = "0x0680", "0x03"


class Wiring:
    """Sorts each GPU's links into direct, switched and untraced. GPUs go by their index."""

    def __init__(self, readings: Sequence[GpuReading], tree: PciTree) -> None:
        self._readings = readings
        self._direct = Counter[tuple[int, int]]()
        self._switched = Counter[int]()
        self._untraced = Counter[int]()
        self._peers: Mapping[int, frozenset[int]] = {}
        self._in_mig_mode = {gpu.index for gpu in readings if gpu.mig}
        index_at = {at: gpu.index for gpu in readings if (at := gpu.identity.pci_address)}
        for gpu in readings:
            for link in gpu.links:
                far_end = _far_end(link, tree)
                if link.pci_address in index_at:
                    self._direct[gpu.index, index_at[link.pci_address]] += 1
                elif far_end is FarEnd.SWITCH:
                    self._switched[gpu.index] += 1
                elif far_end is FarEnd.UNKNOWN:
                    self._untraced[gpu.index] += 1

    def in_doubt(self) -> list[int]:
        """The GPUs whose peers NVML has to be asked for."""
        return sorted(self._untraced + self._switched) if self._untraced else []

    def settle(self, peers: Mapping[int, frozenset[int]], warnings: list[str]) -> None:
        """Takes NVML's word on the GPUs in doubt, and warns of the links that stay unknown."""
        self._peers = peers
        troubled: dict[str, list[str]] = {}
        for gpu in self._readings:
            causes = set(gpu.link_errors)
            if self._untraced[gpu.index] and not peers.get(gpu.index):
                causes.add("their far ends are unknown")
            for cause in sorted(causes):
                troubled.setdefault(cause, []).append(f"GPU{gpu.index}")
        warnings += (
            f"NVLinks of {', '.join(names)} cannot be read ({cause}), so placement ignores them."
            for cause, names in troubled.items()
        )

    def cut_by_mig(self) -> set[int]:
        """The GPUs that may have lost links to MIG mode: their own, or a direct peer's."""
        if self._in_mig_mode and not (self._switched or self._untraced):
            return {gpu.index for gpu in self._readings}  # a link that is down names no peer
        return self._in_mig_mode

    def between(self, a: int, b: int) -> int:
        if self._in_mig_mode & {a, b}:
            return 0
        shared = self._switched
        if b in self._peers.get(a, ()) or a in self._peers.get(b, ()):
            shared = self._switched + self._untraced
        # Both ends see a direct link, but one of them may be unable to say so.
        return max(self._direct[a, b], self._direct[b, a]) + min(shared[a], shared[b])


def _far_end(link: Link, tree: PciTree) -> FarEnd:
    if link.far_end is FarEnd.GPU and not link.pci_address:
        return FarEnd.UNKNOWN
    if link.far_end is not FarEnd.UNKNOWN:
        return link.far_end
    # Older drivers cannot give the type, but the PCI class does.
    pci_class = tree.pci_class(link.pci_address)
    if pci_class.startswith(_NVSWITCH_CLASS):
        return FarEnd.SWITCH
    return FarEnd.GPU if pci_class.startswith(_DISPLAY_CLASSES) else FarEnd.UNKNOWN
