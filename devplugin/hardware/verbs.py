"""A second opinion on the NICs from libibverbs, which is what a pod will use.

pyverbs holds the GIL in its calls, so `ask` runs this module as a child process.
"""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from devplugin.hardware.settings import HardwareTimeouts
from devplugin.model import LinkLayer, Nic, Port
from devplugin.system.child import Child, ChildGone
from devplugin.system.parent import Parent, json_codec

# The numbers are the kernel's ABI, and the names are sysfs's. pyverbs has moved its own enums.
_STATES = {0: "NOP", 1: "DOWN", 2: "INIT", 3: "ARMED", 4: "ACTIVE", 5: "ACTIVE_DEFER"}
_PHYSICAL_STATES = {
    1: "Sleep",
    2: "Polling",
    3: "Disabled",
    4: "PortConfigurationTraining",
    5: "LinkUp",
    6: "LinkErrorRecovery",
    7: "Phy Test",
}
_LINK_LAYERS = {1: LinkLayer.INFINIBAND, 2: LinkLayer.ETHERNET}
_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100, 256: 200}


class VerbsDevices(msgspec.Struct, frozen=True, tag=True):
    """The RDMA devices that libibverbs lists, by name."""

    ports: dict[str, tuple[Port, ...]]
    """The ports of each device that opened."""
    errors: dict[str, str]
    """Why each of the others did not."""


class NoVerbs(msgspec.Struct, frozen=True, tag=True):
    """Why libibverbs gave no list."""

    reason: str


VerbsAnswer = VerbsDevices | NoVerbs


def usable(dev: Path) -> bool:
    """Whether pyverbs is there and can speak for this device root: libibverbs knows only /dev."""
    return dev == Path("/dev") and importlib.util.find_spec("pyverbs") is not None


async def ask(timeouts: HardwareTimeouts) -> VerbsAnswer:
    """Lists the devices in a child process."""
    async with Child[VerbsAnswer](__name__, codec=json_codec(VerbsAnswer)) as child:
        try:
            answer = await child.receive(timeouts.start_s)
        except ChildGone as end:
            return NoVerbs(f"the verbs process {end}")
    return answer or NoVerbs(f"the verbs process gave no answer in {timeouts.start_s:g} s")


def merge(nics: list[Nic], seen: VerbsDevices, warnings: list[str]) -> list[Nic]:
    """Adds the ports that sysfs lacks. A NIC that we cannot open stays: a pod may be able to."""
    merged = []
    closed: dict[str, list[str]] = {}
    for nic in nics:
        if nic.uverbs and nic.name not in seen.ports:
            cause = seen.errors.get(nic.name, "not listed; is its provider library installed?")
            closed.setdefault(cause, []).append(nic.name)
        ports = {port.number: port for port in (*seen.ports.get(nic.name, ()), *nic.ports)}
        merged.append(replace(nic, ports=tuple(ports[number] for number in sorted(ports))))
    warnings += (
        f"Verbs cannot open {', '.join(names)} from the plugin ({cause})."
        for cause, names in closed.items()
    )
    return merged


def _scan() -> VerbsAnswer:
    try:
        from pyverbs.device import Context, get_device_list

        names = [device.name.decode() for device in get_device_list()]
    except Exception as error:
        return NoVerbs(f"pyverbs failed ({error})")
    ports, errors = {}, {}
    for name in names:
        try:
            # An open context blocks the removal of its device, so it is closed at once.
            with Context(name=name) as context:
                numbers = range(1, context.query_device().phys_port_cnt + 1)
                ports[name] = tuple(_port(n, context.query_port(n)) for n in numbers)
        except Exception as error:
            errors[name] = str(error)
    return VerbsDevices(ports, errors)


def _port(number: int, port: Any) -> Port:
    return Port(
        number=number,
        state=_STATES.get(port.state, "UNKNOWN"),
        physical_state=_PHYSICAL_STATES.get(port.phys_state, "UNKNOWN"),
        link_layer=_LINK_LAYERS.get(port.link_layer),
        rate_gbps=_LANES.get(port.active_width, 0) * _LANE_GBPS.get(port.active_speed, 0),
    )


if __name__ == "__main__":
    Parent(json_codec()).send(_scan())
