"""Reads NCCL's topology XML: a cloud provider's hints, or NCCL's own dump.

It goes in two steps: from `Element`s to the `NcclTree` that says where each PCI function is, and
from that to a machine. `overlay` needs only the first.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from devplugin.model import Device, Distance, Gpu, InputError, Machine, Nic, Port
from devplugin.model.devices import pci_address
from devplugin.model.machine import MAX_NVLINKS, check_count, check_name
from devplugin.topology.elements import Element, check_devices, read_xml

# The leading digits of PCI classes. NCCL made up the last, for a CPU that has NVLink.
_NETWORK, _INFINIBAND, _DISPLAY, _BRIDGE, _CPU = "02", "0207", "03", "0604", "068001"
_SWITCHES = "switches"


class TreePlace(Struct, frozen=True):
    """Where the XML puts a PCI function: its NUMA node, and the switches above it."""

    numa_node: int | None
    switches: tuple[Element, ...] = ()
    """From the top. They go by element, for the addresses of invented ones mean nothing."""

    def distance(self, other: TreePlace) -> Distance:
        """The PCIe distance to `other`. NCCL writes one element a switch, and no host bridges."""
        if self.numa_node != other.numa_node:
            return Distance.SYS
        if not self.switches or self.switches[:1] != other.switches[:1]:
            return Distance.NODE
        return Distance.PIX if self.switches == other.switches else Distance.PXB


class Leaf(Struct, frozen=True):
    """A `<pci>` that is no switch, or a `<cpu>` or a switch that has a `<nic>` of its own."""

    element: Element
    place: TreePlace
    address: str | None = None


class NcclTree(Struct, frozen=True, eq=False):
    """Where one XML file puts each PCI function, whatever the function is."""

    source: str
    leaves: tuple[Leaf, ...]


def read_tree(text: str, source: str) -> NcclTree:
    try:
        return NcclTree(source, _leaves(read_xml(text)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _hex_digits(element: Element, name: str) -> str:
    return element.attributes.get(name, "").lower().removeprefix("0x")


def _pci_class(element: Element, name: str = "class") -> str:
    """An element's PCI class as six hex digits, or empty if it has none."""
    digits = _hex_digits(element, name)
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
        hosts.add(_hex_digits(cpu, "host_hash"))
        if len(hosts - {""}) > 1:
            raise cpu.error("its host_hash is a second machine's; keep one machine in a file")
        if (node := cpu.number("numaid", least=-1)) is None:
            raise cpu.error("it has no numaid; give its NUMA node, or -1")
        leaves += _below(cpu, TreePlace(None if node < 0 else node))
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


def _below(parent: Element, place: TreePlace) -> Iterator[Leaf]:
    if any(parent.all("nic")):
        yield Leaf(parent, place)
    for pci in parent.all("pci"):
        busid = pci.attributes.get("busid", "")
        if any(pci.all("pci")) or _pci_class(pci).startswith(_BRIDGE):
            if any(pci.all("gpu")) or _pci_class(pci).startswith((_NETWORK, _DISPLAY)):
                raise pci.error("a GPU or NIC holds another <pci>; close it before the next")
            yield from _below(pci, TreePlace(place.numa_node, (*place.switches, pci)))
        elif address := pci_address(busid):
            yield Leaf(pci, place, address)
        else:
            raise pci.error(f"busid is {busid[:20]!r}; spell it like 0000:1b:00.0")


def read(system: Element) -> tuple[Machine, list[str]]:
    """Returns the machine that the XML describes, and warnings."""
    leaves = _leaves(system)
    machine = _machine(leaves)
    return machine, list(_warnings(leaves, machine))


def _machine(leaves: Sequence[Leaf]) -> Machine:
    gpus = _gpus(leaves)
    nics = [(nic, leaf) for leaf in leaves for nic in _nics(leaf)]
    devices: list[tuple[Device, Leaf]] = [*gpus, *nics]
    check_devices([(device, leaf.element) for device, leaf in devices])
    if not devices:
        raise InputError(
            "no class, <gpu> or RDMA <net> says which devices are GPUs or NICs, so it describes "
            "no machine; lay it over a discovered one with --nccl-topology"
        )
    places = {device.id: leaf.place for device, leaf in devices}
    ids = {gpu.pci_address: gpu.id for gpu, _ in gpus}
    ends = {gpu.id: _nvlink_ends(leaf.element, ids) for gpu, leaf in gpus}

    def nvlinks(a: Gpu, b: Gpu) -> int:
        ours, theirs = ends[a.id], ends[b.id]
        direct = [count for count in (ours[b.id], theirs[a.id]) if count]
        return min(direct) if direct else min(ours[_SWITCHES], theirs[_SWITCHES])

    return Machine.build(
        (gpu for gpu, _ in gpus),
        (nic for nic, _ in nics),
        distance=lambda a, b: places[a.id].distance(places[b.id]),
        nvlinks=nvlinks,
    )


def _gpus(leaves: Sequence[Leaf]) -> list[tuple[Gpu, Leaf]]:
    found = [leaf for leaf in leaves if leaf.address and _is_gpu(leaf.element)]
    found.sort(key=lambda leaf: str(leaf.address).zfill(16))
    stated = [next((gpu.number("dev") for gpu in leaf.element.all("gpu")), None) for leaf in found]
    indexes = [index for index in stated if index is not None]
    if len(set(indexes)) < len(found):  # Ranks that each see one GPU all call it 0.
        indexes = list(range(len(found)))
    return [(_gpu(index, leaf), leaf) for index, leaf in zip(indexes, found, strict=True)]


def _is_gpu(pci: Element) -> bool:
    return any(pci.all("gpu")) or _pci_class(pci).startswith(_DISPLAY)


def _gpu(index: int, leaf: Leaf) -> Gpu:
    name, node = f"GPU{index}", leaf.place.numa_node
    return Gpu(id=name, name=name, index=index, pci_address=leaf.address, numa_node=node)


def _nvlink_ends(pci: Element, gpus: Mapping[str | None, str]) -> Counter[str]:
    """Links by GPU ID, and to all the switches together: NCCL takes those for one fabric."""
    ends: Counter[str] = Counter()
    for link in pci.all("gpu", "nvlink"):
        if (count := link.number("count")) is None:
            raise link.error("it has no count; give the number of links")
        # The address comes first: some sandboxes give a peer GPU the class of a switch.
        if peer := gpus.get(pci_address(link.attributes.get("target", ""))):
            ends[peer] += count
        elif (kind := _pci_class(link, "tclass")) and not kind.startswith((_DISPLAY, _CPU)):
            ends[_SWITCHES] += count
    if max(ends.values(), default=0) > MAX_NVLINKS:
        raise pci.error(f"it has more than the limit of {MAX_NVLINKS} NVLinks")
    return ends


def _nics(leaf: Leaf) -> Iterator[Nic]:
    """The RDMA devices of one leaf."""
    pci, kind = leaf.element, _pci_class(leaf.element)
    ports = _rdma_ports(pci)
    tcp_only = any(pci.all("nic", "net")) and not kind.startswith(_INFINIBAND)
    card = kind.startswith(_NETWORK) or (not kind and any(pci.all("nic")))
    if not ports and leaf.address and card and not tcp_only:
        ports = {leaf.address: {}}
    # NCCL files all of a card's functions under the first one's address, and numbers their ports
    # on from one to the next. It files NICs that it cannot place under a bridge.
    address = leaf.address if card and len(ports) == 1 else None
    vendor, model = (_pci_id(pci, name) if card else None for name in ("vendor", "device"))
    for name, rates in ports.items():
        before = min(rates) - 1 if len(ports) > 1 else 0
        yield Nic(
            id=address or name,
            name=name,
            pci_address=address,
            numa_node=leaf.place.numa_node,
            ports=tuple(Port(number=n - before, rate_gbps=rates[n]) for n in sorted(rates)),
            vendor=vendor,
            model=model,
        )


def _rdma_ports(pci: Element) -> dict[str, dict[int, float]]:
    """Gb/s by device name and port."""
    ports: dict[str, dict[int, float]] = {}
    for net in pci.all("nic", "net"):
        port = net.number("port")
        if port == 0 and not net.number("gdr"):  # TCP sockets; RDMA ports count from 1
            continue
        names = net.attributes.get("name", "").split("+")  # NCCL may fuse several into one
        rate = max(net.number("speed", -1, 10**9) or 0, 0) / 1000 / len(names)
        for name in names:
            check_name(name, f"line {net.line}: <net>")
            if len(names) == 1 or name not in ports:
                ports.setdefault(name, {})[port or 1] = rate
    return ports


def _pci_id(pci: Element, name: str) -> str | None:
    digits = _hex_digits(pci, name)
    return digits if re.fullmatch(r"(?!0000|ffff)[0-9a-f]{4}", digits) else None


def _warnings(leaves: Sequence[Leaf], machine: Machine) -> Iterator[str]:
    gpus = [gpu.id for gpu in machine.gpus]
    if len(gpus) > 1 and not any(machine.nvlinks(a, b) for a in gpus for b in gpus):
        stated = any(any(leaf.element.all("gpu", "nvlink")) for leaf in leaves)
        cause = "none of its NVLinks joins two of its GPUs" if stated else "it has no NVLink data"
        yield f"{cause}, so the GPUs are taken to be joined by PCIe alone"
    if blank := [
        leaf.address
        for leaf in leaves
        if leaf.address and not (leaf.element.children or _pci_class(leaf.element))
    ]:
        yield f"these have no class, and are left out: {', '.join(blank)}"
