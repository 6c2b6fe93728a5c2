"""What a container receives for the devices that it was granted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devplugin.config import Config, Nics
from devplugin.model import Device, Gpu, Nic, Snapshot

_NCCL_MAX_HCAS = 32


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceNode:
    container_path: str
    host_path: str
    permissions: str = "rw"


@dataclass(frozen=True, kw_only=True, slots=True)
class Handover:
    env: Mapping[str, str]
    device_nodes: tuple[DeviceNode, ...] = ()


def hand_over(devices: Sequence[Device], snapshot: Snapshot, config: Config) -> Handover:
    """`devices` are one resource's, in PCI order, so that equal nodes list their rails alike."""
    if gpus := [device for device in devices if isinstance(device, Gpu)]:
        return Handover(env={"NVIDIA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus)})
    nics = [device for device in devices if isinstance(device, Nic)]
    nodes = () if snapshot.described else _rdma_nodes(nics, config.nics, snapshot.rdma_cm)
    return Handover(env=_rdma_env(nics, config.nics), device_nodes=nodes)


def _rdma_env(nics: Sequence[Nic], settings: Nics) -> dict[str, str]:
    # A pod sees every HCA in sysfs but can open only its own, so libraries must be told which.
    names = [nic.name for nic in nics]
    ports = ",".join(f"{nic.name}:{port}" for nic in nics for port in _port_numbers(nic))
    env = {"DEVPLUGIN_RDMA_DEVICES": ",".join(names)}
    if settings.env.nccl:
        # Without the "=", mlx5_1 would match mlx5_10 too.
        env["NCCL_IB_HCA"] = "=" + ",".join(names[:_NCCL_MAX_HCAS])
    if settings.env.ucx:
        env["UCX_NET_DEVICES"] = ports
    if settings.env.nvshmem:
        env["NVSHMEM_HCA_LIST"] = ports
    return env


def _port_numbers(nic: Nic) -> list[int]:
    active = [port.number for port in nic.ports if port.active]
    return active or [nic.ports[0].number if nic.ports else 1]


def _rdma_nodes(nics: Sequence[Nic], settings: Nics, rdma_cm: bool) -> tuple[DeviceNode, ...]:
    names = [nic.uverbs for nic in nics if nic.uverbs]
    if settings.umad:
        names += [name for nic in nics for name in nic.umad]
    if settings.issm:
        names += [name for nic in nics for name in nic.issm]
    if rdma_cm:
        names.append("rdma_cm")
    paths = (f"/dev/infiniband/{name}" for name in names)
    return tuple(DeviceNode(container_path=path, host_path=path) for path in paths)
