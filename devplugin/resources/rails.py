"""The rails: the GPUs' own NICs, as against those for storage or management."""

from collections.abc import Sequence, Set

from msgspec import Struct

from devplugin.model import Device, Distance, Machine, Nic


class Rails(Struct, frozen=True):
    """Tells one machine's rails from its other NICs."""

    machine: Machine
    hidden: Set[str]
    """The GPUs that the config hides. Such a one keeps its rail, but need not have one."""
    gpus_on_bus: bool

    @property
    def awaited(self) -> bool:
        """Whether the rails cannot be told yet, for want of the GPUs."""
        return self.gpus_on_bus and not self.machine.gpus

    def others(
        self, nics: Sequence[Device], without_rails: dict[str, str], warnings: list[str]
    ) -> dict[str, str]:
        """Why each of `nics` is not a rail, by ID. A machine with none gets `without_rails`."""
        if self.awaited:  # a storage NIC that a pod got meanwhile could not be taken back
            warnings.append(
                "no rails are offered until NVML lists the GPUs that are on the PCI bus"
            )
            return {nic.id: "not known to be a rail: no GPU is known yet" for nic in nics}
        # The second try is so that excluding one rail does not make the storage NICs rails.
        for among in nics, self.machine.nics:
            if (reasons := self._off_rail([n for n in among if isinstance(n, Nic)])) is not None:
                return reasons
        if not without_rails:
            warnings.append("no rails here (not every GPU has a NIC at PXB): offering all NICs")
        return without_rails

    def by_position(self, left_out: Set[str]) -> tuple[frozenset[str], ...]:
        """The IDs of each rail, in the GPUs' order: one link's NICs, and the GPUs that they serve.

        Positions must agree between nodes. So health plays no part, and selectors only where the
        whole machine shows no rails, as with a storage NIC that is just like them.
        """
        nics = self.machine.nics
        return self._in_order(nics) or self._in_order([n for n in nics if n.id not in left_out])

    def _in_order(self, nics: Sequence[Nic]) -> tuple[frozenset[str], ...]:
        machine, others = self.machine, self._off_rail(nics) or {}
        nics = [nic for nic in nics if nic.id not in others]
        gpus_by_links: dict[tuple[str, ...], list[str]] = {}
        for gpu in machine.gpus if nics else ():
            least = min(machine.distance(gpu.id, nic.id) for nic in nics)
            nearest = {nic.link: None for nic in nics if machine.distance(gpu.id, nic.id) == least}
            gpus_by_links.setdefault(tuple(nearest), []).append(gpu.id)
        # An uneven machine may lack a NIC, and its later positions would be other nodes' next.
        sizes = {(len(links), len(gpus)) for links, gpus in gpus_by_links.items()}
        if len(sizes) != 1 or any(max(size) % min(size) for size in sizes):
            return ()
        rails: dict[str, set[str]] = {}
        for links, gpus in gpus_by_links.items():  # these GPUs share these links out in order
            for n in range(len(links) * len(gpus)):
                rails.setdefault(links[n // len(gpus)], set()).add(gpus[n // len(links)])
        return tuple(
            frozenset(gpus.union(nic.id for nic in nics if nic.link == link))
            for link, gpus in rails.items()
        )

    def _off_rail(self, nics: Sequence[Nic]) -> dict[str, str] | None:
        """Why each NIC is not some GPU's own; None if the machine has no rails.

        A storage NIC may share a switch with a rail. It is told apart by being of a kind that not
        every GPU has. State and rate play no part, since both change when a link goes down.
        """
        machine = self.machine

        def kind(nic: Nic) -> object:
            card = machine.devices.get(nic.link)  # the VFs of many models have one model ID
            card = card if isinstance(card, Nic) else nic
            return card.vendor, card.model, card.link_layers

        near = {
            gpu.id: [nic for nic in nics if machine.distance(gpu.id, nic.id) <= Distance.PXB]
            for gpu in machine.gpus
        }
        deciding = near.keys() - self.hidden or near.keys()
        if not near or not all(near[gpu] for gpu in deciding):
            return None
        common = set.intersection(*({kind(nic) for nic in near[gpu]} for gpu in deciding))
        reasons = {nic.id: "not a rail: no GPU is at PXB or nearer" for nic in nics}
        rails = set()
        for gpu, own in near.items():
            alike = [nic for nic in own if kind(nic) in common] or (own if gpu in deciding else [])
            least = min((machine.distance(gpu, nic.id) for nic in alike), default=None)
            rails |= {nic.id for nic in alike if machine.distance(gpu, nic.id) == least}
            for nic in own:
                cause = (
                    "its GPUs have nearer NICs" if nic in alike else "not every GPU has its kind"
                )
                reasons[nic.id] = f"not a rail: {cause}"
        return {nic: reason for nic, reason in reasons.items() if nic not in rails}
