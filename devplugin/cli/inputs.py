"""Turns the shared flags into a config and a snapshot of the hardware."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from devplugin import hardware
from devplugin.cli.options import words
from devplugin.config import Config, loads, named
from devplugin.model import InputError, Machine, Snapshot
from devplugin.model.errors import unknown
from devplugin.strategy.registry import Strategies
from devplugin.system.files import read_folder, read_text
from devplugin.topology import nccl, parse
from devplugin.topology.builtin import MACHINES
from devplugin.topology.overlay import overlay


def load_config(path: Path | None) -> Config:
    """Loads `--config`: a file, or the default one in a folder of named configs."""
    if path and path.is_dir():
        path /= named.pick(read_folder(path), named.DEFAULT, str(path))
    return loads(read_text(path), str(path), Strategies) if path else Config()


def load_snapshot(
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
) -> Snapshot:
    """The machine that `--topology` describes, or else this one, with `--nccl-topology` applied."""
    tree = load_nccl_tree(nccl_topology)
    roots = hardware.Roots(sysfs=sysfs_root, dev=dev_root, driver=driver_root)
    snapshot = described(topology) if topology else asyncio.run(hardware.discover(roots))
    return overlay(snapshot, tree)


def load_nccl_tree(path: Path | None) -> nccl.NcclTree | None:
    return nccl.read_tree(read_text(path), str(path)) if path else None


def find_devices(machine: Machine, lists: Sequence[str], flag: str) -> set[str]:
    """The IDs of the devices that a flag's comma-separated values name."""
    found = set()
    for reference in words(*lists):
        if (device := machine.find(reference)) is None:
            names = (device.name for device in machine.devices.values())
            raise InputError(f"{flag}: {unknown('device', reference, names)}")
        found.add(device.id)
    return found


def described(topology: str) -> Snapshot:
    """The machine that `--topology` names: a built-in one, or a file."""
    if build := MACHINES.get(topology.lower()):
        return Snapshot(machine=build(), described=True)
    if not Path(topology).exists():
        names = ", ".join(MACHINES)
        raise InputError(f"{topology}: no such file, and no such built-in machine; valid: {names}")
    return parse(read_text(Path(topology)), topology)
