"""Which NICs the config's selectors let through, and why not the rest."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from devplugin.config import Nics, Selector
from devplugin.model import Distance, Machine, Nic
from devplugin.model.pci import pci_address


def select_nics(
    machine: Machine, settings: Nics, gpus_on_bus: bool
) -> tuple[dict[str, str], list[str]]:
    """The reason for each NIC left out, by ID, and warnings."""
    if not settings.enabled:
        return {nic.id: "nics.enabled is false" for nic in machine.nics}, []
    left_out: dict[str, str] = {}
    warnings = []
    for number, selector in enumerate(settings.exclude):
        matched = [nic for nic in machine.nics if matches(selector, nic)]
        for nic in matched:
            left_out.setdefault(nic.id, f"matches nics.exclude[{number}]")
        names_one = selector.name or selector.netdev or selector.pci_address
        if names_one and machine.nics and not matched:
            warnings.append(f"nics.exclude[{number}] matches no NIC on this node")
    nics = [nic for nic in machine.nics if nic.id not in left_out]
    selectors = [selector for selector in settings.include if isinstance(selector, Selector)]
    refused = dict.fromkeys((nic.id for nic in nics), "matches nothing in nics.include")
    awaits_gpus = "rails" in settings.include and gpus_on_bus and not machine.gpus
    if awaits_gpus and nics:  # a storage NIC that a pod got meanwhile could not be taken back
        refused = dict.fromkeys(refused, "not known to be a rail: no GPU is known yet")
        warnings.append("no rails are offered until NVML lists the GPUs that are on the PCI bus")
    elif "rails" in settings.include and nics:
        off_rail = _off_rail(machine, nics)
        if off_rail is None:  # excluding one rail must not make the storage NICs rails
            off_rail = _off_rail(machine, machine.nics)
        if off_rail is not None:
            refused = off_rail
        elif not selectors:
            refused = {}
            warnings.append("no rails here (not every GPU has a NIC at PXB): offering all NICs")
    elif not selectors:
        refused = {}
    for nic in nics:
        if nic.id in refused and not any(matches(selector, nic) for selector in selectors):
            left_out[nic.id] = refused[nic.id]
    if machine.nics and len(left_out) == len(machine.nics) and not awaits_gpus:
        warnings.append("nics.include and nics.exclude leave no NIC to offer")
    return left_out, warnings


def matches(selector: Selector, nic: Nic) -> bool:
    """What is unknown about a NIC matches nothing."""
    rate = max((port.rate_gbps for port in nic.ports), default=0)
    return (
        _any_match(selector.name, [nic.name])
        and _any_match(selector.netdev, nic.netdevs)
        and _any_match([pci_address(a) or a for a in selector.pci_address], [nic.pci_address])
        and _any_match([v.lower().removeprefix("0x") for v in selector.vendor], [nic.vendor])
        and _any_match(selector.driver, [nic.driver])
        and _any_match(selector.link_layer, nic.link_layers)
        and (selector.min_rate_gbps is None or rate >= selector.min_rate_gbps)
        and (selector.max_rate_gbps is None or 0 < rate <= selector.max_rate_gbps)
    )


def _any_match(patterns: Sequence[str], values: Iterable[str | None]) -> bool:
    return not patterns or any(
        fnmatchcase(value.lower(), pattern.lower())
        for value in values
        if value
        for pattern in patterns
    )


def _off_rail(machine: Machine, nics: Sequence[Nic]) -> dict[str, str] | None:
    """Why each NIC is not some GPU's own; None if the machine has no rails.

    A storage NIC may share a switch with a rail. It is told apart by being of a kind that not
    every GPU has. State and rate play no part, since both change when a link goes down.
    """

    def kind(nic: Nic) -> object:
        return nic.vendor, nic.model, nic.link_layers

    near = {
        gpu.id: [nic for nic in nics if machine.distance(gpu.id, nic.id) <= Distance.PXB]
        for gpu in machine.gpus
    }
    if not near or not all(near.values()):
        return None
    common = set.intersection(*({kind(nic) for nic in own} for own in near.values()))
    reasons = {nic.id: "not a rail: no GPU is at PXB or nearer" for nic in nics}
    rails = set()
    for gpu, own in near.items():
        alike = [nic for nic in own if kind(nic) in common] or own
        least = min(machine.distance(gpu, nic.id) for nic in alike)
        rails |= {nic.id for nic in alike if machine.distance(gpu, nic.id) == least}
        for nic in own:
            cause = "its GPUs have nearer NICs" if nic in alike else "not every GPU has its kind"
            reasons[nic.id] = f"not a rail: {cause}"
    return {nic: reason for nic, reason in reasons.items() if nic not in rails}
