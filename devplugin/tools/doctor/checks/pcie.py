"""Whether PCIe links have trained to all that they can."""

from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from devplugin.hardware.pci import PcieFunction
from devplugin.model import Device, Gpu, Nic
from devplugin.model.devices import CONSUMER, ON_GRACE
from devplugin.tools.doctor.checks.gpudirect import is_a
from devplugin.tools.doctor.facts import Facts, need
from devplugin.tools.doctor.findings import Findings, Skip, fail, ok, warn

_RESEAT = "reseat the card and its riser; check the slot's settings in the BIOS"


class _Link(NamedTuple):
    device: Device
    switch: str | None
    """The address of its lower end, unless that is the device itself."""
    lower: PcieFunction
    upper: PcieFunction

    @property
    def most_lanes(self) -> int:
        return min(self.lower.max_width, self.upper.max_width or self.lower.max_width)


def links(facts: Facts) -> Findings:
    devices = [d for d in facts.machine.devices.values() if d.id not in facts.resources.left_out]
    if not devices:
        facts.nics()
    functions, in_vm = need(facts.pcie), need(facts.kernel).in_vm
    found = [x for d in devices if not is_a(ON_GRACE, d) for x in _links_above(d, functions)]
    # A VM's bridges are made up, and so are their links.
    found = [link for link in found if not (in_vm and link.switch)]
    if not found:
        raise Skip("no PCIe link shows its width")
    rails = facts.rails() if any(isinstance(d, Nic) for d in devices) else set()
    for link in found:
        width, name = link.lower.width, link.device.name
        if link.switch and width < link.most_lanes:
            seen = f"the PCIe link of switch {link.switch} is x{width}, not x{link.most_lanes}"
            yield warn(seen, _RESEAT, name)
        elif not link.switch:
            kind = _kind(link.device, rails)
            alike = (x for x in found if not x.switch and _kind(x.device, rails) == kind)
            odd = any(other.lower.width > width for other in alike)
            yield from _judge_own(link, facts, odd and not in_vm, in_vm)
    yield ok("every PCIe link is as wide as both its ends allow")


def _judge_own(link: _Link, facts: Facts, odd: bool, in_vm: bool) -> Findings:
    """`odd` is true if another device of its kind has a wider link."""
    device, lower = link.device, link.lower
    odd = odd and not is_a(CONSUMER, device)
    if lower.width < link.most_lanes:
        # Slots may be wired with fewer lanes than their ports have, but hardly just one.
        seen = f"its PCIe link is x{lower.width}, not x{link.most_lanes}"
        yield (fail if odd else warn)(seen, _RESEAT, device.name)
    elif odd and (isinstance(device, Gpu) or device.id in facts.rails()):
        seen = f"its slot has only {lower.width} lanes, fewer than its siblings'"
        yield warn(seen, "move the card, or check the slot's bifurcation in the BIOS", device.name)
    # An idle GPU slows its link down; a NIC does not.
    fastest = min(lower.max_speed_gts, link.upper.max_speed_gts)
    if isinstance(device, Nic) and not in_vm and 0 < lower.speed_gts < fastest:
        seen = f"its PCIe link runs at {lower.speed_gts:g} GT/s, not {fastest:g}"
        yield warn(seen, _RESEAT, device.name)


def _kind(device: Device, rails: Set[str]) -> object:
    """A storage NIC may be of the rails' model, and in a narrower slot by design."""
    if isinstance(device, Gpu):
        return device.product
    return (device.model, device.id in rails) if isinstance(device, Nic) else None


def _links_above(device: Device, functions: Mapping[str, PcieFunction]) -> Iterator[_Link]:
    """Every other step of the way up is inside a switch, and no link."""
    way = [device.pci_address or "", *reversed(device.pci_bridges)]
    for below, above in zip(way[::2], way[1::2], strict=False):
        if (lower := functions.get(below)) and lower.width and lower.max_width:
            switch = None if below == device.pci_address else below
            yield _Link(device, switch, lower, functions.get(above, PcieFunction()))
