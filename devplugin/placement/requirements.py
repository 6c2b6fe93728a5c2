"""The annotation `devplugin/require`: its words, and which of them a pod's devices meet."""

from collections.abc import Mapping

from devplugin.model import Container, InputError, PodSpec, Role
from devplugin.model.errors import printable, unknown
from devplugin.model.machine import components
from devplugin.model.quality import matched_nics
from devplugin.placement.companions import Ids, all_devices
from devplugin.resources import Resources

REQUIREMENTS = {
    "nvlink": "its GPUs would not all be joined by NVLink",
    "same-numa": "its devices would not all be on one NUMA node",
    "gpudirect": "its GPUs and NICs would not pair up on PCIe switches",
}
"""Each word, with the reason why a node fails it."""


def parse_requirements(
    text: str, source: str = "the annotation devplugin/require"
) -> frozenset[str]:
    """Returns the words of `devplugin/require`. Raises InputError for an unknown one."""
    words = frozenset(text.lower().replace(",", " ").split())
    if strangers := words - REQUIREMENTS.keys():
        message = unknown("word", printable(min(strangers)[:40]), REQUIREMENTS)
        raise InputError(f"{source}: {message}")
    return words


def pod_devices(resources: Resources, spec: PodSpec, held: Mapping[str, Ids]) -> frozenset[str]:
    """The devices of the containers that keep running. `held` has each one's IDs, by its name."""
    running = [c for c in spec.containers if c.wants and c.role is not Role.INIT] or spec.containers
    devices: frozenset[str] = frozenset()
    for each in running:
        container = Container(wants=each.wants, pod_spec=spec)
        devices |= all_devices(resources, container, held.get(each.name, {}))
    return devices


def requirements_met(
    resources: Resources, spec: PodSpec, devices: frozenset[str]
) -> frozenset[str]:
    """The words that hold for a pod with these devices of ours."""
    machine = resources.machine
    gpus = [gpu.id for gpu in machine.gpus if gpu.id in devices]
    nics = len(devices) - len(gpus)
    others = {r for each in spec.containers for r in each.wants} - resources.advertised.keys()
    # If it has no GPU of ours, another plugin may choose them, and we cannot tell how they pair.
    has_unknown_gpus = not gpus and any(resource.startswith("nvidia.com/") for resource in others)
    holds = {
        "nvlink": len(components(gpus, lambda a, b: machine.nvlinks(a, b) > 0)) <= 1,
        "same-numa": len({machine.numa_domain(machine.devices[d]) for d in devices}) <= 1,
        "gpudirect": has_unknown_gpus
        or 0 < matched_nics(machine, devices, 1) == min(len(gpus), nics),
    }
    return frozenset(word for word in holds if holds[word])
