"""Where NCCL's topology XML puts each PCI function, whatever the function is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from devplugin.model import Distance, InputError
from devplugin.model.pci import pci_address
from devplugin.topology import xml_tree
from devplugin.topology.limits import check_count
from devplugin.topology.xml_tree import Element

_BRIDGE = "0604"


@dataclass(frozen=True, slots=True)
class Place:
    numa_node: int | None
    switches: tuple[Element, ...] = ()
    """From the top. They go by element, for the addresses of invented ones mean nothing."""

    def distance(self, other: Place) -> Distance:
        """Unlike sysfs, NCCL writes one element for a whole switch, and no host bridges."""
        if self.numa_node != other.numa_node:
            return Distance.SYS
        if not self.switches or self.switches[:1] != other.switches[:1]:
            return Distance.NODE
        return Distance.PIX if self.switches == other.switches else Distance.PXB


@dataclass(frozen=True, slots=True)
class Leaf:
    """A `<pci>` that is no switch, or a `<cpu>` or a switch that has a `<nic>` of its own."""

    element: Element
    place: Place
    address: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class NcclTree:
    source: str
    leaves: tuple[Leaf, ...]


def recognises(text: str) -> bool:
    return bool(re.search(r"<(?:\?xml|!DOCTYPE|system|graphs|cpu)[\s>]", text, re.IGNORECASE))


def read(text: str, source: str) -> NcclTree:
    try:
        return NcclTree(source, _leaves(xml_tree.read(text)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def hex_digits(element: Element, name: str) -> str:
    return element.attributes.get(name, "").lower().removeprefix("0x")


def pci_class(element: Element, name: str = "class") -> str:
    """Six hex digits, or none."""
    digits = hex_digits(element, name)
    if not re.fullmatch(r"([0-9a-f]{5,6})?", digits):
        raise element.error(f"{name} is {element.attributes[name][:20]!r}; spell it like 0x030200")
    return digits and digits.zfill(6)


def _leaves(system: Element) -> tuple[Leaf, ...]:
    if system.tag != "system":
        raise system.error("NCCL's topology starts with <system>; give the file of NCCL_TOPO_FILE")
    if stray := next(system.all("pci"), None):
        raise stray.error("it is under no <cpu>; move it into one")
    leaves: list[Leaf] = []
    hosts = set()
    for cpu in system.all("cpu"):
        hosts.add(hex_digits(cpu, "host_hash"))
        if len(hosts - {""}) > 1:
            raise cpu.error("its host_hash is a second machine's; keep one machine in a file")
        if (node := cpu.number("numaid", least=-1)) is None:
            raise cpu.error("it has no numaid; give its NUMA node, or -1")
        leaves += _below(cpu, Place(None if node < 0 else node))
    if not leaves:
        raise system.error("it lists no device; give a file with <pci> elements under each <cpu>")
    check_count(leaves)
    seen: dict[str, Leaf] = {}
    for leaf in leaves:
        if leaf.address and (first := seen.setdefault(leaf.address, leaf)) is not leaf:
            raise leaf.element.error(
                f"{leaf.address} is on line {first.element.line} too; list each device once"
            )
    return tuple(leaves)


def _below(parent: Element, place: Place) -> Iterator[Leaf]:
    if any(parent.all("nic")):
        yield Leaf(parent, place)
    for pci in parent.all("pci"):
        busid = pci.attributes.get("busid", "")
        if any(pci.all("pci")) or pci_class(pci).startswith(_BRIDGE):
            if any(pci.all("gpu")) or pci_class(pci).startswith(("02", "03")):
                raise pci.error("a GPU or NIC holds another <pci>; close it before the next")
            yield from _below(pci, Place(place.numa_node, (*place.switches, pci)))
        elif address := pci_address(busid):
            yield Leaf(pci, place, address)
        else:
            raise pci.error(f"busid is {busid[:20]!r}; spell it like 0000:1b:00.0")
