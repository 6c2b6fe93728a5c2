"""Modules, device nodes and limits."""

import os
import re
from pathlib import Path

from devplugin.hardware import Roots, driver
from devplugin.hardware.sysfs import attribute, entries, names
from devplugin.tools.doctor.facts import Kernel, Memlock, Unknown

_INFINIBAND_CLASS = "0x0207"
_RUNTIMES = "containerd", "crio"
_CAP_IPC_LOCK = 14
_HYPERVISOR_FLAG = re.compile(r"^flags\s*:.* hypervisor\b", re.MULTILINE)
_VM_MAKERS = re.compile(  # Arm has no such flag
    r"QEMU|KVM|VMware|Virtual Machine|OpenStack|Google Compute Engine|Amazon EC2(?!.*metal)"
)


def kernel(roots: Roots, proc: Path) -> Kernel:
    modules, dmi = roots.sysfs / "module", roots.sysfs / "class/dmi/id"
    maker = attribute(dmi / "sys_vendor") + attribute(dmi / "product_name")
    netns_mode = attribute(modules / "ib_core/parameters/netns_mode")
    return Kernel(
        release=attribute(proc / "sys/kernel/osrelease"),
        in_vm=bool(
            _HYPERVISOR_FLAG.search(attribute(proc / "cpuinfo")) or _VM_MAKERS.search(maker)
        ),
        modules=frozenset(names(modules)),
        nvidia_version=attribute(modules / "nvidia/version"),
        nvidia_is_open=_nvidia_is_open(modules, proc),
        rdma_netns_shared={"Y": True, "N": False}.get(netns_mode),
        gpu_addresses=tuple(driver.gpu_addresses(roots)),
        infiniband_addresses=tuple(
            function.name
            for function in entries(roots.sysfs / "bus/pci/devices")
            if attribute(function / "class").startswith(_INFINIBAND_CLASS)
        ),
        dev_nodes=frozenset(
            {f"infiniband/{name}" for name in names(roots.dev / "infiniband")}
            | {"gdrdrv"} & (names(roots.dev) | names(roots.driver / "dev"))
        ),
        char_links={
            node.name: _has_char_link(node, roots.dev)
            for node in entries(roots.dev)
            if node.name.startswith("nvidia") and node.is_char_device()
        },
    )


def _nvidia_is_open(modules: Path, proc: Path) -> bool | None:
    if version := attribute(proc / "driver/nvidia/version"):
        return "Open Kernel Module" in version
    taint = attribute(modules / "nvidia/taint")
    return "P" not in taint if taint else None  # P is for proprietary


def _has_char_link(node: Path, dev: Path) -> bool:
    number = node.stat().st_rdev
    # Not followed: its target may be absolute, and mean the host's root.
    return os.path.lexists(dev / "char" / f"{os.major(number)}:{os.minor(number)}")


def memlock(proc: Path) -> Memlock | Unknown:
    """The container runtime's where it can be seen, since pods inherit that one."""
    running = {attribute(pid / "comm"): pid for pid in entries(proc) if pid.name.isdecimal()}
    runtime = next((name for name in _RUNTIMES if name in running), None)
    process = running[runtime] if runtime else proc / "self"
    limit = re.search(r"Max locked memory\s+(\d+|unlimited)", attribute(process / "limits"))
    if not limit:
        return Unknown(f"{process}/limits cannot be read")
    capabilities = re.search(r"CapEff:\s+([0-9a-f]+)", attribute(proc / "self/status"))
    return Memlock(
        limit=None if limit[1] == "unlimited" else int(limit[1]),
        runtime=runtime,
        exempt=bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1),
    )
