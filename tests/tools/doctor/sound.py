"""A stand-in node with all that `doctor` reads, and nothing wrong."""

import asyncio
import random
import struct
from pathlib import Path

from devplugin.config import Config
from devplugin.model import LinkLayer
from devplugin.tools.doctor import DoctorOptions
from devplugin.tools.doctor.examination import gather, judge
from devplugin.tools.simulator import Kubelet
from devplugin.topology.builtin import MACHINES
from tests.support.cuda import StandInCuda
from tests.support.node import StandInNode, write
from tests.support.plugin import short_folder

DRIVER = "580.95.05"
ROUTABLE, LINK_LOCAL = "0000:0000:0000:0000:0000:ffff:0a00:0001", "fe80:0000:0000:0000:1:2:3:4"


def pci_config(acs_control):
    """ACS comes second in the chain, after advanced error reporting."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 0x148 << 20)
    struct.pack_into("<IHH", space, 0x148, 0x000D, 0x5F, acs_control)
    return space


class SoundNode(StandInNode):
    def __init__(self, directory, machine="hgx-h100"):
        super().__init__(directory, MACHINES[machine]())
        self.cuda = StandInCuda(self.library.parent, self.machine)
        self.directory, self.proc, sysfs = directory, directory / "proc", self.roots.sysfs
        self.set_memlock("unlimited")
        write(self.proc / "sys/kernel", osrelease="6.8.0-45-generic")
        write(self.proc / "sys/kernel/random", boot_id="first")
        write(sysfs / "module/nvidia", version=DRIVER, taint="POE")
        write(sysfs / "module/nvidia_peermem")
        write(sysfs / "module/ib_core/parameters", netns_mode="Y")
        self.add_dev_node("nvidia-caps-imex-channels/channel0")
        for device in self.machine.devices.values():
            way = [*device.pci_bridges, device.pci_address]
            for depth in range(1, len(way)):
                path = self.add_function(way[depth], way[:depth], device.numa_node)
                (path / "config").write_bytes(pci_config(0))
                # An idle GPU's link is slow.
                speed = "2.5" if device in self.machine.gpus else "32.0"
                write(path, current_link_speed=f"{speed} GT/s PCIe", max_link_speed="32.0 GT/s")
                write(path, current_link_width=16, max_link_width=16)
        for nic in self.machine.nics:
            write(self.port(nic.name) / "counters", link_downed=1, symbol_error=3)
            write(sysfs / "class/net" / nic.netdevs[0], mtu=9000, operstate="up")
            if LinkLayer.ETHERNET in nic.link_layers:
                self.set_gids(nic.name, ROUTABLE)

    def port(self, name):
        return self.roots.sysfs / "class/infiniband" / name / "ports/1"

    def set_gids(self, name, last):
        write(self.port(name) / "gids", **{"0": ROUTABLE, "1": LINK_LOCAL, "2": last})
        types = {"0": "IB/RoCE v1", "1": "RoCE v2", "2": "RoCE v2"}
        write(self.port(name) / "gid_attrs/types", **types)

    def set_memlock(self, limit, process="self"):
        write(self.proc / process, limits=f"Max locked memory         {limit}   unlimited  bytes")

    def options(self, **given):
        usual = {"kubelet_dir": Path("/nonexistent"), "state_dir": self.directory}
        return DoctorOptions(roots=self.roots, proc=self.proc, **usual | given)

    def facts(self, **given):
        """With a kubelet that has no pods."""

        async def beside_a_kubelet():
            with short_folder() as root:
                async with Kubelet(root, random.Random(1)):
                    return await gather(self.options(kubelet_dir=root, **given), Config(), None)

        return asyncio.run(beside_a_kubelet())


def results(facts):
    return {result.id: result for result in judge(facts).checks}


def troubles(facts):
    return {check: r.status for check, r in results(facts).items() if r.status in ("warn", "fail")}


def text(result):
    return " ".join(f"{' '.join(f.subjects)}: {f.seen}: {f.cure}" for f in result.findings)
