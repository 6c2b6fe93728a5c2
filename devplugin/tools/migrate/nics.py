"""Builds our config's `nics` from the configs of Mellanox's shared plugin and the SR-IOV plugin."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from devplugin.config import NicPool, Nics, Selector
from devplugin.config.section import repeated
from devplugin.model import LinkLayer
from devplugin.tools.migrate.processes import flags_of
from devplugin.tools.migrate.values import Notes, Value

_MAX_SHARES = 10_000
_LINK_TYPES = {"ether": LinkLayer.ETHERNET, "infiniband": LinkLayer.INFINIBAND}
_DIFFERENCES = (
    "{} handed over the umad and issm nodes, with which a pod can manage the fabric, so these are "
    "kept. NCCL needs neither: to drop them, remove `nics.umad` and `nics.issm`.",
    "{} did not set NCCL_IB_HCA. To keep it unset, add `nics.env.nccl: false`.",
)
_MELLANOX_SELECTORS = "vendors", "deviceIDs", "drivers", "ifNames", "linkTypes"
_SRIOV_SELECTORS = (
    *("vendors", "devices", "drivers", "pciAddresses", "linkTypes"),
    *("pfNames", "rootDevices", "isRdma"),
)
_SRIOV_UNMATCHABLE = "acpiIndexes", "auxTypes", "ddpProfiles", "pKeys", "vdpaType"
_Flags = Mapping[str, Value]


class Kind(NamedTuple):
    """How to know one NIC plugin, and how to read its config."""

    name: str
    list_key: str
    """The key of its config that lists the resources."""
    policy_key: str
    """Its section in the Network Operator's policy."""
    images: tuple[str, ...]
    pools: Callable[[Value, _Flags, Notes], Iterator[NicPool]]


@dataclass
class NicPlugin:
    """What has been found of one NIC plugin. Each `take` returns whether it found more."""

    kind: Kind
    file: Value | None = None
    flags: dict[str, Value] = field(default_factory=dict)

    def take(self, mapping: Value) -> bool:
        """Takes its config. The SR-IOV Operator repeats one for each node, so copies may agree."""
        if not mapping[self.kind.list_key]:
            return False
        if self.file and self.file.plain() != mapping.plain():
            other = f"{self.file.source} is another config of {self.kind.name}"
            raise mapping.error(f"{other}; import one at a time")
        self.file = self.file or mapping
        return True

    def take_pod(self, pod: list[Value]) -> bool:
        flags = flags_of(pod, *self.kind.images)
        self.flags |= flags or {}
        return flags is not None

    def take_policy(self, key: str, section: Value) -> None:
        if key.lower() == self.kind.policy_key.lower() and section["useCdi"]:
            self.flags.setdefault("use-cdi", section["useCdi"])


def nics_section(plugins: Sequence[NicPlugin], notes: Notes) -> Nics | None:
    """The pools of all the plugins, or None if no config of theirs was given."""
    nics = None
    for plugin in plugins:
        if not (file := plugin.file):
            if plugin.flags:
                notes.add(plugin.kind.name, "its config was not given, so its resources are lost.")
            continue
        if not (entries := file[plugin.kind.list_key]).items():
            raise entries.error("empty; list at least one resource")
        nics = nics or Nics(pools=(), umad=True, issm=True)
        pools = *nics.pools, *plugin.kind.pools(file, plugin.flags, notes)
        if twice := repeated(pool.resource for pool in pools):
            raise entries.error(f"two resources are both named {twice!r}; rename one")
        uses_cdi = "use-cdi" in plugin.flags and plugin.flags["use-cdi"].is_on()
        via = "cdi-annotations" if uses_cdi else nics.via
        nics = entries.build(replace, nics, pools=pools, via=via)
        for difference in _DIFFERENCES:
            notes.add(file, difference.format(plugin.kind.name))
    if nics and len({pool.mode for pool in nics.pools}) > 1:
        notes.add("nics.pools", "a NIC that an exclusive pool takes is in no other pool.")
    return nics


def _mellanox_pools(file: Value, _flags: _Flags, notes: Notes) -> Iterator[NicPool]:
    file.note_others(("configList", "periodicUpdateInterval"), notes)
    if interval := file["periodicUpdateInterval"]:
        notes.add(interval, "left out; NICs are always followed as they come and go.")
    for entry in file["configList"].items():
        keys = "resourceName", "resourcePrefix", "rdmaHcaMax", "selectors", "devices"
        entry.note_others(keys, notes)
        resource, slots = _resource(entry, "rdma"), entry["rdmaHcaMax"]
        if not slots.number():
            notes.add(slots, f"0, so no pod could have {resource}; the resource is left out.")
            continue
        if slots.number() > _MAX_SHARES:
            notes.add(slots, f"cut to the limit of {_MAX_SHARES}.")
        shares, include = min(slots.number(), _MAX_SHARES), (_mellanox_selector(entry, notes),)
        yield entry.build(NicPool, resource=resource, mode="pool", shares=shares, include=include)
    notes.add(
        file,
        "Mellanox's plugin set the matched interfaces up when it started, and devplugin does not. "
        "Have the host bring them up: a NIC whose link is down counts as unhealthy.",
    )


def _mellanox_selector(entry: Value, notes: Notes) -> Selector:
    selectors, devices = entry["selectors"], entry["devices"].items()
    selectors.note_others(_MELLANOX_SELECTORS, notes)
    if bool(devices) == any(selectors[key].items() for key in _MELLANOX_SELECTORS):
        raise entry.error("give either `selectors` or `devices`, as Mellanox's plugin demands")
    netdev = tuple(map(_literal, devices or selectors["ifNames"].items()))
    return entry.build(Selector, netdev=netdev, **_common(selectors, "deviceIDs", notes))


def _sriov_pools(file: Value, flags: _Flags, notes: Notes) -> Iterator[NicPool]:
    file.note_others(("resourceList",), notes)
    prefix = flags["resource-prefix"].text() if "resource-prefix" in flags else "intel.com"
    for entry in file["resourceList"].items():
        resource, selectors = _resource(entry, prefix), entry["selectors"].items()
        if why := _beyond_us(entry, selectors):
            notes.add(entry, f"{resource} {why}, so it is left out; keep the SR-IOV plugin for it.")
            continue
        if not entry["resourcePrefix"].text() and not flags:
            notes.add(entry, f"named {resource}, unless the DaemonSet has `--resource-prefix`.")
        known = "resourceName", "resourcePrefix", "deviceType", "selectors"
        extras = [entry.others(known), *(each.others(_SRIOV_SELECTORS) for each in selectors)]
        for value in (value for extra in extras for value in extra.values()):
            if value.data and value.data != "false":
                notes.add(value, "has no counterpart; left out.")
        include = tuple(found for each in selectors for found in _sriov_selectors(each, notes))
        if not all(found and found.pf for found in include):
            notes.add(entry, "the NIC of the host's default route is no longer kept out by itself.")
        narrowing = tuple(filter(None, include)) if all(include) else ()
        yield entry.build(NicPool, resource=resource, include=narrowing, multus=True)


def _beyond_us(entry: Value, selectors: list[Value]) -> str | None:
    """Why a resource cannot be ours. Without one of its selectors, it would have other devices."""
    if entry["deviceType"].text() not in ("", "netDevice"):
        return f"is of the type {entry['deviceType'].text()}"
    if not selectors or not all(selector["isRdma"].is_on() for selector in selectors):
        return "has devices without RDMA"
    used = (key for key in _SRIOV_UNMATCHABLE for selector in selectors if selector[key].data)
    return next((f"selects by {key}" for key in used), None)


def _sriov_selectors(selector: Value, notes: Notes) -> Iterator[Selector | None]:
    """One selector for each PF, which may have VF numbers after a `#`. None matches every NIC."""
    keys = _common(selector, "devices", notes)
    keys["pci_address"] = tuple(map(_literal, selector["pciAddresses"].items()))
    lists = [pfs for key in ("pfNames", "rootDevices") if (pfs := selector[key]).items()]
    if not lists:
        yield selector.build(Selector, **keys) if any(keys.values()) else None
        return
    pfs = max(lists, key=lambda each: "#" in str(each.plain()))
    if len(lists) > 1:
        notes.add(pfs, "kept, and the other list of PFs left out. Check that they name the same.")
    for item in pfs.items():
        name, has_numbers, numbers = item.text().partition("#")
        pf = _literal(Value(name, item.source, item.line, item.path))
        yield item.build(Selector, pf=(pf,), vf=(numbers,) if has_numbers else (), **keys)


def _common(selectors: Value, models_key: str, notes: Notes) -> dict[str, tuple[str, ...]]:
    """The selectors that both plugins have, as arguments for ours."""
    vendors, models, links = (selectors[k].items() for k in ("vendors", models_key, "linkTypes"))
    for value in *vendors, *models, *links:
        if value.text() != value.text().lower().removeprefix("0x"):
            notes.add(value, "spelled so, it matched no NIC in the old plugin; now it does.")
    return {
        "vendor": tuple(value.text().lower() for value in vendors),
        "model": tuple(value.text().lower() for value in models),
        "driver": tuple(map(_literal, selectors["drivers"].items())),
        "link_layer": tuple(_LINK_TYPES[_named(link).choice(*_LINK_TYPES)] for link in links),
    }


def _resource(entry: Value, prefix: str) -> str:
    if not (name := entry["resourceName"].text()):
        raise entry["resourceName"].error("missing; name the resource that pods ask for")
    return f"{entry['resourcePrefix'].text() or prefix}/{name}"


def _named(value: Value) -> Value:
    if not value.text():
        raise value.error("empty; remove it")
    return value


def _literal(value: Value) -> str:
    """Escapes a name for a selector, since neither plugin knows patterns."""
    return re.sub(r"[*?[]", r"[\g<0>]", _named(value).text())


MELLANOX = Kind(
    "Mellanox's plugin", "configList", "rdmaSharedDevicePlugin", ("rdma-shared-d",), _mellanox_pools
)
SRIOV = Kind(
    "the SR-IOV plugin",
    "resourceList",
    "sriovDevicePlugin",
    ("sriov-network-device-plugin", "sriov-device-plugin", "sriovdp"),
    _sriov_pools,
)
