"""A second opinion on the NICs from libibverbs, which is what a pod will use."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from devplugin.hardware.child import Child, ChildGone
from devplugin.hardware.messages import ScanVerbs, Unavailable, VerbsDevices
from devplugin.hardware.settings import HardwareTimeouts
from devplugin.model import Nic


def usable(dev: Path) -> bool:
    """libibverbs looks in /dev alone, so it cannot speak for another root."""
    return dev == Path("/dev") and importlib.util.find_spec("pyverbs") is not None


async def ask(timeouts: HardwareTimeouts) -> VerbsDevices | Unavailable:
    async with Child("devplugin.hardware.verbs_child") as child:
        child.send(ScanVerbs())
        try:
            report = await child.receive(timeouts.start_s)
        except ChildGone as end:
            return Unavailable(f"the verbs process {end}")
    if isinstance(report, VerbsDevices | Unavailable):
        return report
    return Unavailable(f"the verbs process gave no answer in {timeouts.start_s:g} s")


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
