"""A node made of files: sysfs, /dev and a driver root with a stand-in NVML, from any machine."""

import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

from devplugin.hardware import Roots
from devplugin.host.files import write_atomically
from devplugin.model import LinkLayer

LIBRARY = "libnvidia-ml.so.1"
HIDDEN = "FFFFFFFF:FF:FF.0"
NVSWITCH = "0000:fe:00.0"
TO_GPU, TO_SWITCH, TO_UNKNOWN = 0, 2, 0xFF
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, UNKNOWN_ERROR = 3, 4, 9, 15, 999
HANG, CRASH = "hang", "crash"

_STATES = {"DOWN": 1, "INIT": 2, "ARMED": 3, "ACTIVE": 4}
_PHYSICAL_STATES = {"Sleep": 1, "Polling": 2, "Disabled": 3, "LinkUp": 5}
_LINK_LAYERS = {LinkLayer.INFINIBAND: "InfiniBand", LinkLayer.ETHERNET: "Ethernet", None: "Unknown"}


@functools.cache
def _compiled():
    source = Path(__file__).with_name("nvml_standin.c")
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, LIBRARY)
        flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{LIBRARY}"]
        subprocess.run(["cc", *flags, "-o", library, source, "-ldl"], check=True)
        return library.read_bytes()


def write(directory, **attributes):
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in attributes.items():
        (directory / name).write_text(f"{value}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    if not path.is_symlink():
        path.symlink_to(target)


def _bus_id(address):
    return address.upper().zfill(16)


class StandInNode:
    """Changes take effect at once, also in a process that has the library loaded.

    A device without a place on the PCI tree is put directly under a host bridge.
    """

    def __init__(self, directory, machine):
        self.machine = machine
        self.roots = Roots(
            sysfs=directory / "sys", dev=directory / "dev", driver=directory / "driver"
        )
        self.library = self.roots.driver / "usr/lib64" / LIBRARY
        self.library.parent.mkdir(parents=True)
        self.library.write_bytes(_compiled())
        self.nvml = {}
        write(self.roots.dev)
        nodes = [device.numa_node or 0 for device in machine.devices.values()]
        for node in range(max(nodes, default=0) + 1):
            self.add_numa_node(node, cpulist=f"{node * 8}-{node * 8 + 7}")
        self._add_gpus()
        for nic in machine.nics:
            self.add_nic(nic)
        if machine.nics:
            write(self.roots.dev / "infiniband", rdma_cm="")

    @property
    def env(self):
        return {
            "DEVPLUGIN_SYSFS_ROOT": str(self.roots.sysfs),
            "DEVPLUGIN_DEV_ROOT": str(self.roots.dev),
            "DEVPLUGIN_DRIVER_ROOT": str(self.roots.driver),
        }

    @property
    def flags(self):
        roots = self.roots
        return [
            f"--sysfs-root={roots.sysfs}",
            f"--dev-root={roots.dev}",
            f"--driver-root={roots.driver}",
        ]

    def set_nvml(self, values):
        """Changes keys of the library's state; None removes one."""
        self.nvml = {key: v for key, v in (self.nvml | values).items() if v is not None}
        text = "".join(f"{key} {value}\n" for key, value in self.nvml.items())
        write_atomically(self.library.with_name(f"{LIBRARY}.state"), text)

    def fail(self, index, outcome, function="*"):
        """Calls on a GPU (or on "nvml" itself) give a code, HANG or CRASH; None heals them."""
        self.set_nvml({f"fault.{index}.{function}": outcome})

    def set_links(self, field, value):
        """Gives every NVLink this `type`, `bus_id` or `active`."""
        keys = [key for key in self.nvml if ".link" in key and key.endswith(f".{field}")]
        self.set_nvml(dict.fromkeys(keys, value))

    def function(self, address):
        return (self.roots.sysfs / "bus/pci/devices" / address).resolve()

    def add_numa_node(self, number, **attributes):
        write(self.roots.sysfs / f"devices/system/node/node{number}", **attributes)

    def add_function(self, address, bridges=(), numa_node=None, **attributes):
        path = self.roots.sysfs.joinpath("devices", *(bridges or ["pci0000:00"]), address)
        write(path, numa_node=-1 if numa_node is None else numa_node, **attributes)
        link(self.roots.sysfs / "bus/pci/devices" / address, path)
        return path

    def add_netdev(self, name, device=None, **attributes):
        path = (device or self.roots.sysfs / "devices/virtual") / "net" / name
        write(path, **attributes)
        link(self.roots.sysfs / "class/net" / name, path)
        if device:
            link(path / "device", device)
        return path

    def add_nic(self, nic):
        """Returns its directory. One without an address is virtual, as soft-RoCE is."""
        sysfs, device = self.roots.sysfs, None
        if nic.pci_address:
            device = self.add_function(nic.pci_address, nic.pci_bridges, nic.numa_node)
            ids = {"vendor": nic.vendor, "device": nic.model, "class": "020700"}
            write(device, **{name: f"0x{value}" for name, value in ids.items() if value})
            if nic.driver:
                link(device / "driver", sysfs / "bus/pci/drivers" / nic.driver)
        path = (device or sysfs / "devices/virtual") / "infiniband" / nic.name
        link(sysfs / "class/infiniband" / nic.name, path)
        if device:
            link(path / "device", device)
        for netdev in nic.netdevs:
            self.add_netdev(netdev, device)
        for port in nic.ports:
            self.set_port(nic.name, port)
        for node in filter(None, (nic.uverbs, *nic.umad, *nic.issm)):
            kind = "infiniband_verbs" if node == nic.uverbs else "infiniband_mad"
            write(sysfs / "class" / kind / node, ibdev=nic.name)
            write(self.roots.dev / "infiniband", **{node: ""})
        return path

    def set_port(self, name, port):
        write(
            self.roots.sysfs / "class/infiniband" / name / "ports" / str(port.number),
            state=f"{_STATES[port.state]}: {port.state}",
            phys_state=f"{_PHYSICAL_STATES[port.physical_state]}: {port.physical_state}",
            link_layer=_LINK_LAYERS[port.link_layer],
            rate=f"{port.rate_gbps:g} Gb/sec (4X NDR)",
        )

    def _add_gpus(self):
        machine = self.machine
        addresses = {g.id: g.pci_address or f"0001:{g.index:02x}:00.0" for g in machine.gpus}
        counts = {machine.nvlinks(a, b) for a, b in itertools.combinations(addresses, 2)}
        switched = len(machine.gpus) > 2 and len(counts) == 1 and 0 not in counts
        if switched:
            self.add_function(NVSWITCH, vendor="0x10de", **{"class": "0x068000"})
        state = {"count": len(machine.gpus)}
        for gpu in machine.gpus:
            path = self.add_function(addresses[gpu.id], gpu.pci_bridges, gpu.numa_node)
            write(path, vendor="0x10de", local_cpulist=gpu.cpu_affinity or "")
            write(path, **{"class": "0x030200"})
            if gpu.minor is not None:
                write(self.roots.dev, nvidiactl="", **{f"nvidia{gpu.minor}": ""})
            values = {
                "uuid": gpu.id,
                "name": gpu.product,
                "minor": gpu.minor,
                "memory_mib": gpu.memory_mib,
                "bus_id": _bus_id(addresses[gpu.id]),
            }
            far_ends = []
            for peer in machine.gpus:
                if count := machine.nvlinks(gpu.id, peer.id):
                    values[f"peer{peer.index}"] = 1
                    far_ends += [(TO_GPU, addresses[peer.id])] * count
            if switched:
                far_ends = [(TO_SWITCH, NVSWITCH)] * max(counts)
            for number, (kind, address) in enumerate(far_ends):
                fields = {"active": 1, "type": kind, "bus_id": _bus_id(address)}
                values |= {f"link{number}.{field}": value for field, value in fields.items()}
            state |= {f"{gpu.index}.{key}": value for key, value in values.items()}
        self.set_nvml(state)
