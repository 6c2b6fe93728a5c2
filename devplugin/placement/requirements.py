"""The annotation `devplugin/require`: its words, and which of them a pod's devices meet."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from devplugin.model import Container, ContainerSpec, InputError, PodSpec, Role
from devplugin.model.errors import printable, unknown
from devplugin.model.machine import components
from devplugin.model.quality import matched_nics
from devplugin.placement.candidates import Counts
from devplugin.placement.companions import Ids, all_devices
from devplugin.placement.rails import parse_rails, rail_devices
from devplugin.resources import Resources

REQUIREMENTS = {
    "nvlink": "its GPUs would not all be joined by NVLink",
    "same-numa": "its devices would not all be on one NUMA node",
    "gpudirect": "its GPUs and NICs would not pair up on PCIe switches",
    "rails": "its devices would not all be on the rails that it names",
}
"""Each word, with the reason why a node fails it."""


def check_requirements(spec: PodSpec, source: str = "the annotation devplugin/require") -> None:
    """Raises InputError if the pod's `devplugin/require` cannot be understood."""
    if strangers := spec.required - REQUIREMENTS.keys():
        message = unknown("word", printable(min(strangers)[:40]), REQUIREMENTS)
        raise InputError(f"{source}: {message}")
    if "rails" in spec.required and not parse_rails(spec.rails):
        raise InputError(f"{source}: 'rails' needs devplugin/rails or --rails, such as 0-3")


def pod_devices(resources: Resources, spec: PodSpec, held: Mapping[str, Ids]) -> frozenset[str]:
    """The devices of the containers that keep running. `held` has each one's IDs, by its name."""
    devices: frozenset[str] = frozenset()
    for each in _running(spec):
        container = Container(wants=each.wants, pod_spec=spec)
        devices |= all_devices(resources, container, held.get(each.name, {}))
    return devices


def requirements_met(
    resources: Resources, spec: PodSpec, held: Mapping[str, Ids]
) -> frozenset[str]:
    """The words that hold for a pod whose containers have these IDs of ours."""
    machine, devices = resources.machine, pod_devices(resources, spec, held)
    gpus = [gpu.id for gpu in machine.gpus if gpu.id in devices]
    nics = len(devices) - len(gpus)
    others = {r for each in spec.containers for r in each.wants} - resources.advertised.keys()
    # If it has no GPU of ours, another plugin may choose them, and we cannot tell how they pair.
    has_unknown_gpus = not gpus and any(resource.startswith("nvidia.com/") for resource in others)
    # The NICs that only come along, as a pool's do, may be on any rail.
    chosen = (resources.devices(held.get(each.name, {})) for each in _running(spec))
    on_rails = rail_devices(resources, spec) or frozenset()
    holds = {
        "nvlink": len(components(gpus, lambda a, b: machine.nvlinks(a, b) > 0)) <= 1,
        "same-numa": len({machine.numa_domain(machine.devices[d]) for d in devices}) <= 1,
        "gpudirect": has_unknown_gpus
        or 0 < matched_nics(machine, devices, 1) == min(len(gpus), nics),
        "rails": all(map(on_rails.issuperset, chosen)),
    }
    return frozenset(word for word in holds if holds[word])


def requirements_ruled_out(resources: Resources, spec: PodSpec, free: Counts) -> frozenset[str]:
    """Words that no strategy could meet, since no fitting group of devices has enough free."""
    machine, placeable = resources.machine, resources.placeable
    wants = sum((Counter(each.wants) for each in _running(spec)), Counter[str]())

    def lacks_room(groups: Iterable[Collection[str]], of: Collection[str] = placeable) -> bool:
        def room(group: Collection[str], resource: str) -> int:
            candidates = placeable[resource].candidates
            return sum(n for c, n in free[resource].items() if candidates[c].device.id in group)

        wanted = [resource for resource in of if wants[resource]]
        return bool(wanted) and not any(all(room(g, r) >= wants[r] for r in wanted) for g in groups)

    free_devices = resources.devices(free)
    free_gpus = [gpu.id for gpu in machine.gpus if gpu.id in free_devices]
    islands = components(free_gpus, lambda a, b: machine.nvlinks(a, b) > 0)
    domain = {device: machine.numa_domain(machine.devices[device]) for device in free_devices}
    fails = {
        "nvlink": lacks_room(islands, resources.gpu_resources),
        "same-numa": lacks_room(components(list(domain), lambda a, b: domain[a] == domain[b])),
        "rails": lacks_room([rail_devices(resources, spec) or ()]),
    }
    return frozenset(word for word in fails if fails[word])


def _running(spec: PodSpec) -> Collection[ContainerSpec]:
    return [c for c in spec.containers if c.wants and c.role is not Role.INIT] or spec.containers
