"""NICs: their device nodes, directly or through our own CDI spec, and the variables naming them."""

import json
import re
from collections.abc import Iterable, Sequence, Set

from devplugin.config import Config, Nics
from devplugin.edits import multus
from devplugin.edits.grant import Grant
from devplugin.edits.values import ContainerEdits, DeviceNode, cdi_edits
from devplugin.model import Nic, Snapshot

CDI_KIND = "devplugin/rdma"
_NCCL_MAX_HCAS = 32


def edits_for(
    grant: Grant, snapshot: Snapshot, config: Config, resolvable: Set[str]
) -> ContainerEdits:
    settings = config.nics
    made = ContainerEdits(env=_env(grant.all_nics, settings) if grant.all_nics else {})
    if not grant.nics:
        return made
    if grant.multus:
        made |= ContainerEdits(
            env=multus.env(grant.resource, grant.nics, settings, snapshot.rdma_cm)
        )
    names = [f"{CDI_KIND}={_cdi_device(nic)}" for nic in grant.nics]
    # Until our spec is on the host, plain device nodes give the same.
    if settings.via != "device-specs" and all(name in resolvable for name in names):
        prefix = config.gpus.handover.cdi_annotation_prefix
        return made | cdi_edits(names, [settings.via], prefix, f"{grant.resource} nics")
    paths = _paths(grant.nics, settings, snapshot)
    return made | ContainerEdits(
        device_nodes=tuple(DeviceNode(container_path=path, host_path=path) for path in paths)
    )


def cdi_spec(snapshot: Snapshot, settings: Nics) -> str:
    """Our CDI spec, as JSON.

    It has every NIC, advertised or not: a container that restarts is given its old names again.
    """
    devices = []
    for nic in snapshot.machine.nics:
        paths = _paths([nic], settings, snapshot)
        edits: dict[str, object] = {
            "deviceNodes": [{"path": p, "permissions": "rw"} for p in paths]
        }
        if not paths:  # a runtime rejects the whole spec if one device changes nothing
            edits = {"env": [f"DEVPLUGIN_CDI_{re.sub('[^A-Z0-9]', '_', nic.name.upper())}=1"]}
        devices.append({"name": _cdi_device(nic), "containerEdits": edits})
    return json.dumps({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": devices}, indent=2)


def _cdi_device(nic: Nic) -> str:
    return re.sub(r"[^-\w.:]|^[-_.:]|[-_.:]$", "x", nic.id, flags=re.ASCII)


def _env(nics: Sequence[Nic], settings: Nics) -> dict[str, str]:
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


def _paths(nics: Sequence[Nic], settings: Nics, snapshot: Snapshot) -> list[str]:
    if snapshot.described:
        return []
    names = [nic.uverbs for nic in nics if nic.uverbs]
    if settings.umad:
        names += [name for nic in nics for name in nic.umad]
    if settings.issm:
        names += [name for nic in nics for name in nic.issm]
    if snapshot.rdma_cm:
        names.append("rdma_cm")
    return [f"/dev/infiniband/{name}" for name in names]


def nccl_selection(value: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that a pod's own `NCCL_IB_HCA`, which overrides ours, makes NCCL use.

    `^` inverts, `=` matches exactly, and otherwise an entry is a prefix.
    """
    inverted = value.startswith("^")
    value = value.removeprefix("^")
    exact = value.startswith("=")
    entries = [entry.partition(":")[0] for entry in value.removeprefix("=").split(",") if entry]

    def listed(name: str) -> bool:
        return not entries or any(name == e if exact else name.startswith(e) for e in entries)

    return [name for name in names if listed(name) != inverted]
