"""The annotation `devplugin/require`: what must hold of the devices that a pod runs with."""

from devplugin.model import InputError, Machine
from devplugin.model.errors import printable, unknown
from devplugin.model.machine import components
from devplugin.model.quality import Quality

LACKING = {
    "nvlink": "its GPUs would not all be joined by NVLink",
    "same-numa": "its devices would not all be on one NUMA node",
    "gpudirect": "its GPUs and NICs would not pair up on PCIe switches",
}


def parse(text: str, source: str = "the annotation devplugin/require") -> frozenset[str]:
    words = frozenset(text.lower().replace(",", " ").split())
    if strangers := words - LACKING.keys():
        message = unknown("word", printable(min(strangers)[:40]), LACKING)
        raise InputError(f"{source}: {message}")
    return words


def met(machine: Machine, devices: frozenset[str], quality: Quality) -> frozenset[str]:
    gpus = [gpu.id for gpu in machine.gpus if gpu.id in devices]
    nics = len(devices) - len(gpus)
    holds = {
        "nvlink": len(components(gpus, lambda a, b: machine.nvlinks(a, b) > 0)) <= 1,
        "same-numa": len({machine.numa_domain(machine.devices[d]) for d in devices}) <= 1,
        "gpudirect": 0 < quality.gpudirect_pairs == min(len(gpus), nics),
    }
    return frozenset(word for word in holds if holds[word])
