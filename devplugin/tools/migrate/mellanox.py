"""What the config.json of Mellanox's shared RDMA plugin becomes."""

import re

from devplugin.config import NicPool, Nics, Selector
from devplugin.config.section import repeated
from devplugin.model import LinkLayer
from devplugin.tools.migrate.values import Notes, Value

_MAX_SHARES = 10_000
_LINK_TYPES = {"ether": LinkLayer.ETHERNET, "infiniband": LinkLayer.INFINIBAND}
_SELECTORS = "vendors", "deviceIDs", "drivers", "ifNames", "linkTypes"
_DIFFERENCES = (
    "Mellanox's plugin set the matched interfaces up when it started, and devplugin does not. "
    "Have the host bring them up: a NIC whose link is down counts as unhealthy.",
    "Mellanox's plugin handed over the umad and issm nodes, with which a pod can manage the "
    "fabric, so these are kept. NCCL needs neither: to drop them, remove `nics.umad` and "
    "`nics.issm`.",
    "Mellanox's plugin set no variables. To keep NCCL_IB_HCA unset, add `nics.env.nccl: false`.",
)


def is_config(document: Value) -> bool:
    return isinstance(document.data, dict) and bool(document["configList"])


def nics(file: Value, cdi: bool, notes: Notes) -> Nics:
    file.note_others(("configList", "periodicUpdateInterval"), notes)
    if interval := file["periodicUpdateInterval"]:
        notes.add(interval, "left out; NICs are always followed as they come and go.")
    entries = file["configList"]
    if not entries.items():
        raise entries.error("empty; list at least one resource")
    pools = tuple(pool for entry in entries.items() if (pool := _pool(entry, notes)))
    if twice := repeated(pool.resource for pool in pools):
        raise entries.error(f"two resources are both named {twice!r}; rename one")
    for difference in _DIFFERENCES:
        notes.add(file, difference)
    via = "cdi-annotations" if cdi else "device-specs"
    return entries.build(Nics, pools=pools, via=via, umad=True, issm=True)


def _pool(entry: Value, notes: Notes) -> NicPool | None:
    keys = "resourceName", "resourcePrefix", "rdmaHcaMax", "selectors", "devices"
    entry.note_others(keys, notes)
    if not (name := entry["resourceName"].text()):
        raise entry["resourceName"].error("missing; name the resource that pods ask for")
    resource = f"{entry['resourcePrefix'].text() or 'rdma'}/{name}"
    slots = entry["rdmaHcaMax"]
    if not slots.number():
        notes.add(slots, f"0, so no pod could have {resource}; the resource is left out.")
        return None
    if slots.number() > _MAX_SHARES:
        notes.add(slots, f"cut to the limit of {_MAX_SHARES}.")
    return entry.build(
        NicPool,
        resource=resource,
        mode="pool",
        shares=min(slots.number(), _MAX_SHARES),
        include=(_selector(entry, notes),),
    )


def _selector(entry: Value, notes: Notes) -> Selector:
    selectors, devices = entry["selectors"], entry["devices"].items()
    selectors.note_others(_SELECTORS, notes)
    vendors, models, drivers, netdevs, links = (selectors[key].items() for key in _SELECTORS)
    if bool(devices) == any((vendors, models, drivers, netdevs, links)):
        raise entry.error("give either `selectors` or `devices`, as Mellanox's plugin demands")
    for value in *vendors, *models, *links:
        if value.text() != value.text().lower().removeprefix("0x"):
            notes.add(value, "spelled so, it matched no NIC in Mellanox's plugin; now it does.")
    return entry.build(
        Selector,
        netdev=tuple(map(_literal, devices or netdevs)),
        vendor=tuple(value.text().lower() for value in vendors),
        model=tuple(value.text().lower() for value in models),
        driver=tuple(map(_literal, drivers)),
        link_layer=tuple(_LINK_TYPES[_named(link).choice(*_LINK_TYPES)] for link in links),
    )


def _named(value: Value) -> Value:
    if not value.text():
        raise value.error("empty; remove it")
    return value


def _literal(value: Value) -> str:
    """Mellanox's plugin knows no patterns."""
    return re.sub(r"[*?[]", r"[\g<0>]", _named(value).text())
