"""Checks of the path between a GPU's memory and a NIC: the PCI tree, its links, and the modules."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from devplugin.hardware.pci import PcieFunction
from devplugin.model import Device, Distance, Gpu, Nic
from devplugin.model.devices import CONSUMER, ON_GRACE
from devplugin.tools.doctor.facts import CudaTrial, Facts, need
from devplugin.tools.doctor.report import Findings, NotApplicable, Skip, fail, ok, warn
from devplugin.topology.overlay import is_flat

_PEER_MODULES = "nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"
_FIRST_DMA_BUF_KERNEL = 5, 12
_RESEAT = "reseat the card and its riser; check the slot's settings in the BIOS"


def is_a(kind: re.Pattern[str], device: Device) -> bool:
    """Whether the device is a GPU whose product is of this kind."""
    return isinstance(device, Gpu) and bool(kind.search(device.product or ""))


def _capable_gpus(facts: Facts) -> list[Gpu]:
    """Lists the GPUs that can do GPUDirect RDMA. Skips the check if there are none."""
    if not (gpus := [gpu for gpu in facts.gpus() if not is_a(CONSUMER, gpu)]):
        raise NotApplicable("consumer GPUs have no GPUDirect RDMA")
    return gpus


def _hidden_by_hypervisor(facts: Facts) -> bool:
    """Whether this is a VM whose flat PCI tree hides the real one."""
    return not facts.snapshot.described and is_flat(facts.machine) and need(facts.kernel).in_vm


def topology(facts: Facts) -> Findings:
    _capable_gpus(facts)
    facts.nics()
    if _hidden_by_hypervisor(facts):
        yield warn(
            "the PCI tree is flat, so it does not show which NIC is near which GPU",
            "give this instance type's NCCL topology XML to --nccl-topology and NCCL_TOPO_FILE",
        )
    yield ok("the PCI tree is not a VM's flat one")


def near_nics(facts: Facts) -> Findings:
    gpus, nics = _capable_gpus(facts), facts.nics()
    if _hidden_by_hypervisor(facts):
        raise Skip("a flat PCI tree shows no distances")
    for gpu in gpus:
        nearest = min(facts.machine.distance(gpu.id, nic.id) for nic in nics)
        if nearest > (Distance.NODE if is_a(ON_GRACE, gpu) else Distance.PXB):
            yield warn(
                f"the nearest offered NIC is at {nearest.name}, so NCCL copies through the host",
                "put a NIC under its PCIe switch, or keep it for jobs on one node",
                gpu.name,
            )
    yield ok("every GPU has a near NIC")


def acs(facts: Facts) -> Findings:
    gpus = [gpu for gpu in _capable_gpus(facts) if not is_a(ON_GRACE, gpu)]
    facts.nics()
    if need(facts.kernel).in_vm:
        raise Skip("in a VM, ACS is the hypervisor's, which needs it")
    functions = need(facts.pcie)
    between = {
        bridge
        for gpu in gpus
        for nic in facts.near_nics(gpu)
        if not nic.dma_function  # Data Direct needs some of the redirects
        for bridge in set(gpu.pci_bridges) ^ set(nic.pci_bridges)
    }
    if not between:
        raise NotApplicable("no GPU reaches a NIC through a PCIe switch")
    redirects = {b: functions.get(b, PcieFunction()).acs_redirects for b in sorted(between)}
    if on := [bridge for bridge, redirected in redirects.items() if redirected]:
        yield warn(
            "ACS sends traffic between GPU and NIC through the CPU, which slows or hangs it",
            "unless the platform's guide asks for ACS, turn it off in the BIOS, "
            "or with `setpci -s ADDRESS ECAP_ACS+0x6.w=0000` at each boot",
            *on,
        )
    if None in redirects.values():
        raise Skip("PCI configuration space needs CAP_SYS_ADMIN; run as root on the host")
    yield ok("no bridge between a GPU and its NICs redirects")


def peer_memory(facts: Facts) -> Findings:
    _capable_gpus(facts)
    nics, kernel = facts.nics(), need(facts.kernel)
    if loaded := [module for module in _PEER_MODULES if module in kernel.modules]:
        yield ok(f"{loaded[0]} is loaded")
        return
    if all(nic.driver == "efa" for nic in nics):
        raise Skip("EFA's driver may reach GPU memory by itself")
    dma_buf = kernel.nvidia_is_open
    if isinstance(facts.cuda, CudaTrial) and facts.cuda.outcome.gpus:
        dma_buf = facts.cuda.outcome.dma_buf
    if dma_buf is None:
        raise Skip("nvidia_peermem is not loaded, and the driver does not show if it has dma-buf")
    cure = "modprobe nvidia_peermem, or use NVIDIA's open kernel modules on Linux 5.12 or later"
    release = tuple(map(int, re.findall(r"\d+", kernel.release)[:2]))
    if not dma_buf:
        say = fail if facts.rails() else warn
        yield say("NICs cannot reach GPU memory: there is no nvidia_peermem and no dma-buf", cure)
    elif release and release < _FIRST_DMA_BUF_KERNEL:
        seen = f"there is no nvidia_peermem, and Linux {kernel.release} may lack dma-buf for RDMA"
        yield warn(seen, cure)
    yield ok("the driver has dma-buf")


def gdrdrv(facts: Facts) -> Findings:
    facts.gpus()
    kernel, wanted = need(facts.kernel), facts.config.gpus.handover.gdrcopy
    if "gdrdrv" not in kernel.modules:
        if not wanted:
            raise NotApplicable("GDRCopy is not installed, and the config does not ask for it")
        yield fail("gpus.handover.gdrcopy is set, but gdrdrv is not loaded", "modprobe gdrdrv")
    elif "gdrdrv" not in kernel.dev_nodes:
        say = fail if wanted else warn
        yield say("gdrdrv is loaded, but /dev/gdrdrv is missing", "start GDRCopy's gdrdrv service")
    yield ok("gdrdrv is loaded")


class _Link(NamedTuple):
    """One PCIe link on the way up from a device."""

    device: Device
    switch: str | None
    """The address of its lower end, unless that is the device itself."""
    lower: PcieFunction
    upper: PcieFunction

    @property
    def most_lanes(self) -> int:
        return min(self.lower.max_width, self.upper.max_width or self.lower.max_width)


def pcie_links(facts: Facts) -> Findings:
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
    """Judges a device's own link. `odd` says that another of its kind has a wider one."""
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
    """Returns a value that is equal for devices whose links should be equally wide.

    A storage NIC may be of the rails' model, and in a narrower slot by design.
    """
    if isinstance(device, Gpu):
        return device.product
    return (device.model, device.id in rails) if isinstance(device, Nic) else None


def _links_above(device: Device, functions: Mapping[str, PcieFunction]) -> Iterator[_Link]:
    """Yields the links up from a device. Every other step is inside a switch, and no link."""
    way = [device.pci_address or "", *reversed(device.pci_bridges)]
    for below, above in zip(way[::2], way[1::2], strict=False):
        if (lower := functions.get(below)) and lower.width and lower.max_width:
            switch = None if below == device.pci_address else below
            yield _Link(device, switch, lower, functions.get(above, PcieFunction()))
