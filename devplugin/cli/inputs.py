"""Turns the shared flags into a config and a snapshot of the hardware."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from devplugin.config import Config, fleet, loads
from devplugin.hardware import Roots, discover
from devplugin.model import InputError, Machine, Snapshot
from devplugin.model.errors import unknown
from devplugin.strategy.registry import Strategies
from devplugin.system.files import read_folder, read_text
from devplugin.topology import nccl_tree, parse
from devplugin.topology.builtin import MACHINES
from devplugin.topology.overlay import overlay


def load_config(path: Path | None) -> Config:
    """Of a folder of named configs, the default."""
    if path and path.is_dir():
        path /= fleet.pick(read_folder(path), fleet.DEFAULT, str(path))
    return loads(read_text(path), str(path), Strategies) if path else Config()


def load_snapshot(
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
) -> Snapshot:
    tree = load_nccl_tree(nccl_topology)
    roots = Roots(sysfs=sysfs_root, dev=dev_root, driver=driver_root)
    return overlay(described(topology) if topology else asyncio.run(discover(roots)), tree)


def load_nccl_tree(path: Path | None) -> nccl_tree.NcclTree | None:
    return nccl_tree.read(read_text(path), str(path)) if path else None


def find_devices(machine: Machine, lists: Sequence[str], flag: str) -> set[str]:
    """The IDs of the devices that a flag's comma-separated values name."""
    found = set()
    for reference in " ".join(lists).replace(",", " ").split():
        if (device := machine.find(reference)) is None:
            names = (device.name for device in machine.devices.values())
            raise InputError(f"{flag}: {unknown('device', reference, names)}")
        found.add(device.id)
    return found


def described(topology: str) -> Snapshot:
    if build := MACHINES.get(topology.lower()):
        return Snapshot(machine=build(), described=True)
    if not Path(topology).exists():
        names = ", ".join(MACHINES)
        raise InputError(f"{topology}: no such file, and no such built-in machine; valid: {names}")
    return parse(read_text(Path(topology)), topology)
