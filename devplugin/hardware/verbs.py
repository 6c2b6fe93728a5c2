"""A second opinion on the NICs from libibverbs, which is what a pod will use."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from devplugin.hardware.child import Child, NoReport, Patience
from devplugin.hardware.messages import ScanVerbs, Unavailable, VerbsDevices
from devplugin.model import Nic


def usable(dev: Path) -> bool:
    """libibverbs looks in /dev alone, so it cannot speak for another root."""
    return dev == Path("/dev") and importlib.util.find_spec("pyverbs") is not None


async def check(nics: list[Nic], patience: Patience, warnings: list[str]) -> list[Nic]:
    async with Child("devplugin.hardware.verbs_child") as child:
        child.send(ScanVerbs())
        try:
            report = await child.receive(patience.report_s)
        except NoReport as silence:
            report = Unavailable(f"the verbs process {silence}")
    if isinstance(report, Unavailable):
        warnings.append(f"NICs are known from sysfs alone: {report.reason}.")
        return nics
    assert isinstance(report, VerbsDevices)
    return merge(nics, report, warnings)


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
