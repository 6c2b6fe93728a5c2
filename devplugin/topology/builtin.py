"""Machines to try the plugin on, each shaped like a common server. Addresses are made up."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from devplugin.model import DmaFunction, Gpu, LinkLayer, Machine, Nic, Port

_Bridges = tuple[str, ...]


@dataclass
class _Board:
    """Lays out a PCI tree, numbering buses depth first as firmware does."""

    product: str
    memory_gib: int
    clique: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    nics: list[Nic] = field(default_factory=list)
    _bus: int = 0
    _numa_node: int = 0
    _below: dict[str, tuple[int, int]] = field(default_factory=dict)  # its bus, and slots used

    def host_bridge(self, numa_node: int) -> _Bridges:
        self._numa_node = numa_node
        return (self._open(f"pci0000:{self._bus + 1:02x}"),)

    def switch(self, parent: _Bridges) -> _Bridges:
        port = self._port(parent)
        return (*port, self._open(self._address(port)))

    def gpu(self, parent: _Bridges) -> None:
        port, index = self._port(parent), len(self.gpus)
        gpu = Gpu(
            id=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self.product} {index}')}",
            name=f"GPU{index}",
            pci_address=self._address(port),
            pci_bridges=port,
            numa_node=self._numa_node,
            index=index,
            minor=index,
            product=self.product,
            memory_mib=self.memory_gib * 1024,
            clique=self.clique,
        )
        self.gpus.append(gpu)

    def nic(self, parent: _Bridges, model: str, rate: int, layer: LinkLayer) -> None:
        """Adds a Mellanox card."""
        index = len(self.nics)
        nic = replace(
            self._bare_nic(parent),
            name=f"mlx5_{index}",
            ports=(Port(number=1, link_layer=layer, rate_gbps=rate),),
            netdevs=(f"{'ib' if layer is LinkLayer.INFINIBAND else 'en'}p{self._bus}s0",),
            vendor="15b3",
            model=model,
            driver="mlx5_core",
            umad=(f"umad{index}",),
            issm=(f"issm{index}",),
        )
        self.nics.append(nic)

    def efa(self, parent: _Bridges) -> None:
        """Adds AWS's own NIC, which has no netdev, link layer or management nodes."""
        nic, ports = self._bare_nic(parent), (Port(number=1, rate_gbps=100),)
        self.nics.append(replace(nic, ports=ports, vendor="1d0f", model="efa1", driver="efa"))

    def dma_function(self, parent: _Bridges, nic: int) -> None:
        port = self._port(parent)
        dma = DmaFunction(
            pci_address=self._address(port), pci_bridges=port, numa_node=self._numa_node
        )
        self.nics[nic] = replace(self.nics[nic], dma_function=dma)

    def machine(self, nvlinks: Callable[[int, int], int]) -> Machine:
        return Machine.build(self.gpus, self.nics, nvlinks=lambda a, b: nvlinks(a.index, b.index))

    def _bare_nic(self, parent: _Bridges) -> Nic:
        port = self._port(parent)
        address = self._address(port)
        return Nic(
            id=address,
            name=f"rdmap{self._bus}s0",
            pci_address=address,
            pci_bridges=port,
            numa_node=self._numa_node,
            uverbs=f"uverbs{len(self.nics)}",
        )

    def _port(self, parent: _Bridges) -> _Bridges:
        return (*parent, self._open(self._address(parent)))

    def _open(self, bridge: str) -> str:
        self._bus += 1
        self._below[bridge] = self._bus, 0
        return bridge

    def _address(self, parent: _Bridges) -> str:
        bus, slot = self._below[parent[-1]]
        self._below[parent[-1]] = bus, slot + 1
        return f"0000:{bus:02x}:{slot:02x}.0"


_IB, _ETHERNET = LinkLayer.INFINIBAND, LinkLayer.ETHERNET
_CX4, _CX5, _CX6, _CX6_DX, _CX7, _CX8 = "1013", "1017", "101b", "101d", "1021", "1023"
_NVL72 = f"{uuid.uuid5(uuid.NAMESPACE_OID, 'NVL72')}.1"


def _hgx_h100() -> Machine:
    """8 GPUs on NVSwitches, each with a NIC on its own PCIe switch; 2 storage NICs."""
    board = _Board("NVIDIA H100 80GB HBM3", 80)
    for numa_node in 0, 1:
        for _ in range(4):
            switch = board.switch(board.host_bridge(numa_node))
            board.gpu(switch)
            board.nic(switch, _CX7, 400, _IB)
        board.nic(board.host_bridge(numa_node), _CX6_DX, 100, _ETHERNET)
    return board.machine(lambda a, b: 18)


def _dgx_a100() -> Machine:
    """8 GPUs on NVSwitches, two with two NICs on each of 4 NUMA nodes; 2 storage NICs."""
    board = _Board("NVIDIA A100-SXM4-80GB", 80)
    for numa_node in 3, 1, 7, 5:
        switch = board.switch(board.host_bridge(numa_node))
        for _ in range(2):
            board.gpu(board.switch(switch))
            board.nic(board.switch(switch), _CX6, 200, _IB)
        if numa_node in (1, 5):
            board.nic(board.host_bridge(numa_node - 1), _CX6, 200, _ETHERNET)
    return board.machine(lambda a, b: 12)


def _dgx_1() -> Machine:
    """8 GPUs in a hybrid cube mesh, each pair with one NIC on its PCIe switch."""
    board = _Board("Tesla V100-SXM2-32GB", 32)
    for numa_node in 0, 1:
        host_bridge = board.host_bridge(numa_node)
        for _ in range(2):
            switch = board.switch(host_bridge)
            board.gpu(switch)
            board.gpu(switch)
            board.nic(switch, _CX4, 100, _IB)
    double = {(0, 3), (1, 2), (2, 3), (4, 7), (5, 6), (6, 7), (0, 4), (1, 5)}
    return board.machine(
        lambda a, b: 2 if (a, b) in double else int(a // 4 == b // 4 or b == a + 4)
    )


def _dgx_2() -> Machine:
    """16 GPUs on NVSwitches, each pair with one NIC, under two tiers of PCIe switches."""
    board = _Board("Tesla V100-SXM3-32GB", 32)
    for numa_node in 0, 0, 1, 1:
        upper = board.switch(board.host_bridge(numa_node))
        for _ in range(2):
            switch = board.switch(upper)
            board.gpu(switch)
            board.gpu(switch)
            board.nic(switch, _CX5, 100, _IB)
    return board.machine(lambda a, b: 6)


def _gb200() -> Machine:
    """One tray: 4 GPUs on NVSwitches and 4 NICs, on 2 Grace CPUs, with no shared PCIe switch."""
    board = _Board("NVIDIA GB200", 186, clique=_NVL72)
    for numa_node in 0, 0, 1, 1:
        board.gpu(board.host_bridge(numa_node))
        board.nic(board.host_bridge(numa_node), _CX7, 400, _IB)
    return board.machine(lambda a, b: 18)


def _gb300() -> Machine:
    """One tray like `gb200`'s, but each NIC has a Data Direct DMA function on a GPU's switch."""
    board = _Board("NVIDIA GB300", 278, clique=_NVL72)
    for numa_node in 0, 0, 1, 1:
        board.nic(board.switch(board.host_bridge(numa_node)), _CX8, 800, _IB)
    for numa_node, nic in (0, 1), (0, 0), (1, 3), (1, 2):  # not in the NICs' order
        switch = board.switch(board.host_bridge(numa_node))
        board.dma_function(switch, nic)
        board.gpu(board.switch(switch))
    return board.machine(lambda a, b: 18)


def _aws_p5() -> Machine:
    """8 GPUs on NVSwitches, each with four EFA NICs on its own PCIe switch."""
    board = _Board("NVIDIA H100 80GB HBM3", 80)
    for numa_node in 0, 0, 0, 0, 1, 1, 1, 1:
        switch = board.switch(board.host_bridge(numa_node))
        for _ in range(4):
            board.efa(switch)
        board.gpu(switch)
    return board.machine(lambda a, b: 18)


def _pcie_bridged() -> Machine:
    """8 PCIe GPUs in bridged pairs, four with two NICs on each of 2 PCIe switches."""
    board = _Board("NVIDIA A100 80GB PCIe", 80)
    for numa_node in 0, 1:
        switch = board.switch(board.host_bridge(numa_node))
        for _ in range(4):
            board.gpu(switch)
        for _ in range(2):
            board.nic(switch, _CX6_DX, 100, _ETHERNET)
    pairs = {(0, 2), (1, 3), (4, 7), (5, 6)}
    return board.machine(lambda a, b: 12 if (a, b) in pairs else 0)


MACHINES: Mapping[str, Callable[[], Machine]] = {
    "hgx-h100": _hgx_h100,
    "dgx-a100": _dgx_a100,
    "dgx-1": _dgx_1,
    "dgx-2": _dgx_2,
    "gb200": _gb200,
    "gb300": _gb300,
    "aws-p5": _aws_p5,
    "pcie-bridged": _pcie_bridged,
}
