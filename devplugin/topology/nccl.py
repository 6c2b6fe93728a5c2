"""The machine that NCCL's topology XML describes: a provider's hints, or a dump."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from devplugin.model import Device, Gpu, InputError, Machine, Nic, Port, Snapshot
from devplugin.model.pci import pci_address
from devplugin.topology import nccl_tree
from devplugin.topology.limits import MAX_NVLINKS, check_count, check_name
from devplugin.topology.nccl_tree import Leaf, hex_digits, pci_class
from devplugin.topology.xml_tree import Element

# The leading digits of PCI classes. NCCL made up the last, for a CPU that has NVLink.
_NETWORK, _INFINIBAND, _DISPLAY, _CPU = "02", "0207", "03", "068001"
_SWITCHES = "switches"


def parse(text: str, source: str) -> Snapshot:
    leaves = nccl_tree.read(text, source).leaves
    try:
        machine = _machine(leaves)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    warnings = tuple(f"{source}: {warning}" for warning in _warnings(leaves, machine))
    return Snapshot(machine=machine, described=True, warnings=warnings)


def _machine(leaves: Sequence[Leaf]) -> Machine:
    gpus = _gpus(leaves)
    nics = [(nic, leaf) for leaf in leaves for nic in _nics(leaf)]
    devices: list[tuple[Device, Leaf]] = [*gpus, *nics]
    check_count(devices)
    if not devices:
        raise InputError(
            "no class, <gpu> or RDMA <net> says which devices are GPUs or NICs, so it describes "
            "no machine; lay it over a discovered one with --nccl-topology"
        )
    taken: set[str] = set()
    for device, leaf in devices:
        if twice := taken & {device.id, device.name}:
            raise leaf.element.error(f"an earlier device is {min(twice)} too; make them differ")
        taken |= {device.id, device.name}
    places = {device.id: leaf.place for device, leaf in devices}
    ids = {gpu.pci_address: gpu.id for gpu, _ in gpus}
    ends = {gpu.id: _nvlink_ends(leaf.element, ids) for gpu, leaf in gpus}

    def nvlinks(a: Gpu, b: Gpu) -> int:
        ours, theirs = ends[a.id], ends[b.id]
        direct = [count for count in (ours[b.id], theirs[a.id]) if count]
        return min(direct or (ours[_SWITCHES], theirs[_SWITCHES]))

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
    return any(pci.all("gpu")) or pci_class(pci).startswith(_DISPLAY)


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
        elif (kind := pci_class(link, "tclass")) and not kind.startswith((_DISPLAY, _CPU)):
            ends[_SWITCHES] += count
    if max(ends.values(), default=0) > MAX_NVLINKS:
        raise pci.error(f"it has more than the limit of {MAX_NVLINKS} NVLinks")
    return ends


def _nics(leaf: Leaf) -> Iterator[Nic]:
    pci, kind = leaf.element, pci_class(leaf.element)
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
    digits = hex_digits(pci, name)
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
        if leaf.address and not (leaf.element.children or pci_class(leaf.element))
    ]:
        yield f"these have no class, and are left out: {', '.join(blank)}"
