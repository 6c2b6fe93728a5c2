"""The only process that calls pyverbs, whose calls hold the GIL."""

from typing import Any

from devplugin.hardware.messages import Unavailable, VerbsDevices
from devplugin.hardware.parent import Parent
from devplugin.model import LinkLayer, Port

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


def _scan() -> VerbsDevices | Unavailable:
    try:
        from pyverbs.device import Context, get_device_list

        names = [device.name.decode() for device in get_device_list()]
    except Exception as error:
        return Unavailable(f"pyverbs failed ({error})")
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
    parent = Parent()
    for _ in parent.requests():
        parent.send(_scan())
