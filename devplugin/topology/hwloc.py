"""Reads a machine from hwloc's XML, which `lstopo --of xml` writes, in versions 1 to 3.

The file is one tree of `<object>`s. Those with CPUs hold host bridges, then come PCI bridges and
PCI functions, and a function holds the devices that the OS made of it (`OSDev`).
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from devplugin.model import Device, Distance, Gpu, Machine, Nic
from devplugin.model.devices import pci_address, pci_distance
from devplugin.model.machine import check_count, check_name
from devplugin.model.numa import cpu_list
from devplugin.topology.elements import Element, check_devices
from devplugin.topology.overlay import FLAT, is_flat

_NVIDIA = "10de"
_DISPLAY, _INFINIBAND, _ACCELERATORS = "03", "0207", ("0302", "0380", "1200")  # PCI classes
# What each version's `osdev_type` means. Version 3 has flags, and there 3 is CXL memory.
_NUMBERED, _FLAGS = {2: "netdev", 3: "rdma"}, {16: "netdev", 32: "rdma", 48: "rdma"}
_OS_DEVICES = {"1": _NUMBERED, "2": _NUMBERED, "3": _FLAGS}
# hwloc counts one NVLink as so many MB/s: from Volta to Hopper, on Pascal, and on Blackwell.
_NVLINK_RATES, _MOST_NVLINKS = (25_000, 20_000, 50_000), 18
_SWITCHES = "switches"

_PCI_TYPE = re.compile(r"([0-9a-f]{4})\s+\[([0-9a-f]{4}):([0-9a-f]{4})\]")
_BITMAP = re.compile(r"(?:(?:0x[0-9a-f]{1,8})?,){0,255}0x[0-9a-f]{1,8}")


@dataclass(frozen=True, kw_only=True, slots=True)
class _Object:
    """An `<object>`, and where it is."""

    element: Element
    kind: str
    """Its type in lower case, or for some OS devices `netdev` or `rdma`."""
    cpus: Element
    """The nearest object with CPUs, at or above it."""
    bridges: tuple[str, ...] = ()
    function: Element | None = None
    """The PCI function that it is, or is in."""


class _PciType(NamedTuple):
    kind: str
    vendor: str
    model: str


def read(topology: Element) -> tuple[Machine, list[str]]:
    """Returns the machine that the XML describes, and warnings."""
    version = topology.attributes.get("version", "1")
    if not (os_devices := _OS_DEVICES.get(version.partition(".")[0])):
        raise topology.error(f"version is {version[:20]!r}; give hwloc's XML of version 1, 2 or 3")
    objects = list(_below(_Object(element=topology, kind="", cpus=topology), os_devices))
    functions = [each for each in objects if each.kind == "pcidev"]
    gpu_objects = [each for each in functions if _is_gpu(each.element)]
    nic_objects = [each for each in objects if each.kind == "rdma"]
    if not gpu_objects and not nic_objects:
        raise topology.error("it has no NVIDIA GPU and no RDMA device; run lstopo without --no-io")
    check_count(gpu_objects + nic_objects)

    nodes = _nodes_with_cpus(objects)
    gpus = list(_gpus(gpu_objects, nodes))
    devices: list[tuple[Device, _Object]] = [*gpus, *_nics(objects, nodes)]
    check_devices([(device, each.element) for device, each in devices])
    cpus = {device.id: each.cpus for device, each in devices}
    nvlinks = _nvlinks(topology, objects, {each.function: gpu.id for gpu, each in gpus})

    def distance(a: Device, b: Device) -> Distance:
        # The file may place a device only in a package, and that may have several NUMA nodes.
        apart = a.numa_node is None and cpus[a.id] is not cpus[b.id]
        return Distance.SYS if apart else pci_distance(a, b)

    machine = Machine.build(
        (gpu for gpu, _ in gpus),
        (nic for nic, _ in devices if isinstance(nic, Nic)),
        distance=distance,
        nvlinks=lambda a, b: (
            nvlinks[a.id, b.id] or min(nvlinks[a.id, _SWITCHES], nvlinks[b.id, _SWITCHES])
        ),
    )
    used = {each.function for _, each in devices}
    others = [each.element for each in functions if each.element not in used]
    return machine, list(_warnings(machine, others))


def _below(parent: _Object, os_devices: Mapping[int, str]) -> Iterator[_Object]:
    for element in parent.element.all("object"):
        here = replace(parent, element=element, kind=_value(element, "type"))
        if here.kind == "bridge":
            here = replace(here, bridges=(*here.bridges, _bridge(element)))
        elif here.kind == "pcidev":
            here = replace(here, function=element)
        elif here.kind == "osdev":
            here = replace(here, kind=os_devices.get(element.number("osdev_type") or 0, "osdev"))
        elif "cpuset" in element.attributes:
            here = replace(here, cpus=element)
        yield here
        yield from _below(here, os_devices)


def _value(element: Element, name: str) -> str:
    return element.attributes.get(name, "").lower()


def _address(element: Element) -> str:
    busid = _value(element, "pci_busid")
    if address := pci_address(busid):
        return address
    raise element.error(f"pci_busid is {busid[:20]!r}; spell it like 0000:1b:00.0")


def _bridge(element: Element) -> str:
    """A bridge as sysfs names it: by its address, or a host bridge by its first bus."""
    if not _value(element, "bridge_type").startswith("0"):
        return _address(element)
    buses = _value(element, "bridge_pci")
    if found := re.match(r"([0-9a-f]{4,8}):\[([0-9a-f]{2})-", buses):
        return f"pci{found[1]}:{found[2]}"
    raise element.error(f"bridge_pci is {buses[:20]!r}; spell it like 0000:[10-14]")


def _pci_type(function: Element) -> _PciType:
    text = _value(function, "pci_type")
    if found := _PCI_TYPE.match(text):
        return _PciType(*found.groups())
    raise function.error(f"pci_type is {text[:20]!r}; start it like 0302 [10de:2330]")


def _bitmap(element: Element, name: str) -> int:
    """A set of CPUs or nodes, which hwloc writes in words of 32 bits. 0 if it is not known."""
    text = _value(element, name)
    if not text or text.startswith("0xf...f"):
        return 0
    if not _BITMAP.fullmatch(text):
        raise element.error(f"{name} is {text[:20]!r}; give up to 256 words like 0x00ff,0xffffffff")
    return int("".join(word[2:].zfill(8) for word in text.split(",")), 16)


def _nodes_with_cpus(objects: Iterable[_Object]) -> int:
    """The NUMA nodes that have CPUs, as a bitmap.

    hwloc gives a node of GPU or CXL memory the CPUs that are near it. Such a node has a subtype, or
    in older releases only a higher number than the CPUs' own.
    """
    by_cpus: dict[int, list[int]] = {}
    for each in objects:
        if each.kind == "numanode" and _value(each.element, "subtype") in ("", "dram"):
            cpus = _bitmap(each.element, "complete_cpuset") or _bitmap(each.element, "cpuset")
            by_cpus.setdefault(cpus, []).append(_bitmap(each.element, "nodeset"))
    return sum({min(nodes) for nodes in by_cpus.values()})


def _numa_node(device: _Object, nodes_with_cpus: int) -> int | None:
    near = _bitmap(device.cpus, "nodeset") & nodes_with_cpus
    return near.bit_length() - 1 if near.bit_count() == 1 else None


def _cpu_list(cpus: Element) -> str | None:
    """An object's CPUs, spelled like `0-47,96-143`."""
    bits = reversed(f"{_bitmap(cpus, 'cpuset'):b}")
    return cpu_list({cpu for cpu, bit in enumerate(bits) if bit == "1"}) or None


def _is_gpu(function: Element) -> bool:
    kind, vendor, _ = _pci_type(function)
    return vendor == _NVIDIA and kind.startswith(_DISPLAY)


def _gpus(functions: list[_Object], nodes: int) -> Iterator[tuple[Gpu, _Object]]:
    """Numbers the GPUs in PCI order, as NVML does."""
    for index, each in enumerate(sorted(functions, key=lambda f: _address(f.element).zfill(16))):
        infos = each.element.all("object", "info")
        models = (i.attributes.get("value", "") for i in infos if _value(i, "name") == "gpumodel")
        gpu = Gpu(
            id=f"GPU{index}",
            name=f"GPU{index}",
            index=index,
            pci_address=_address(each.element),
            pci_bridges=each.bridges,
            numa_node=_numa_node(each, nodes),
            cpu_affinity=_cpu_list(each.cpus),
            product=next((model for model in models if model and model.isprintable()), None),
        )
        yield gpu, each


def _nics(objects: list[_Object], nodes: int) -> Iterator[tuple[Nic, _Object]]:
    """The RDMA devices. One with a PCI function to itself has that function's address as its ID."""
    devices = [each for each in objects if each.kind == "rdma"]
    sharing = Counter(each.function for each in devices)
    netdevs = [each for each in objects if each.kind == "netdev"]
    for each in devices:
        name = _name(each.element)
        nic = Nic(id=name, name=name, pci_bridges=each.bridges, numa_node=_numa_node(each, nodes))
        if function := each.function:
            _, vendor, model = _pci_type(function)
            nic = replace(nic, vendor=vendor, model=model)
            if sharing[function] == 1:
                own = tuple(_name(net.element) for net in netdevs if net.function is function)
                address = _address(function)
                nic = replace(nic, id=address, pci_address=address, netdevs=own)
        yield nic, each


def _name(device: Element) -> str:
    name = device.attributes.get("name", "")
    check_name(name, f"line {device.line}: <object>")
    return name


def _nvlinks(
    topology: Element, objects: list[_Object], gpus: Mapping[Element | None, str]
) -> Counter[tuple[str, str]]:
    """The links from one GPU's ID to another's, and to all the NVSwitches together."""
    matrices = (each for each in topology.children if _value(each, "name") == "nvlinkbandwidth")
    if not (matrix := next(matrices, None)):
        return Counter()
    names = {  # An end that is in no PCI function is a CPU.
        _value(each.element, "gp_index"): gpus.get(each.function, _SWITCHES)
        for each in objects
        if each.function
    }
    ends = [names.get(word.rpartition(":")[2]) for word in _words(matrix, "indexes")]
    values = _words(matrix, "u64values")
    if len(values) != len(ends) ** 2 or not all(re.fullmatch("[0-9]{1,9}", v) for v in values):
        raise matrix.error(f"its {len(ends)} indexes need {len(ends) ** 2} whole numbers as values")
    rates: Counter[tuple[str, str]] = Counter()
    for (ours, theirs), value in zip(itertools.product(ends, ends), values, strict=True):
        if ours and theirs and ours not in (theirs, _SWITCHES):
            rates[ours, theirs] += int(value)
    for link in _NVLINK_RATES:
        if all(rate % link == 0 and rate <= link * _MOST_NVLINKS for rate in rates.values()):
            return Counter({pair: rate // link for pair, rate in rates.items()})
    return Counter()


def _words(matrix: Element, tag: str) -> list[str]:
    return [word for each in matrix.all(tag) for word in "".join(each.text).split()]


def _warnings(machine: Machine, other_functions: list[Element]) -> Iterator[str]:
    devices = machine.devices.values()
    if any(machine.nvlinks(a.id, b.id) for a in machine.gpus for b in machine.gpus):
        yield "it has only the NVLinks' bandwidth, so their numbers are inferred"
    elif len(machine.gpus) > 1:
        yield "it has no NVLink data to use, so the GPUs are taken to be joined by PCIe alone"
    if unplaced := [device.name for device in devices if device.numa_node is None]:
        yield f"it puts these in no single NUMA node: {', '.join(unplaced)}"
    if not any(device.pci_bridges for device in devices):
        yield "it has no PCI bridges, so no devices share a switch; run lstopo without --no-bridges"
    elif is_flat(machine):
        yield FLAT
    for kinds, cause in (_INFINIBAND, "have no RDMA device"), (_ACCELERATORS, "are not NVIDIA's"):
        if left := [_address(f) for f in other_functions if _pci_type(f).kind.startswith(kinds)]:
            yield f"these {cause}, and are left out: {', '.join(left)}"
