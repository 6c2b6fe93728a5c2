"""Every setting, declared once. The reader, the schema and the reference derive from this file.

A `__post_init__` raises ValueError for what the types cannot say; the reader adds the place.
"""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from devplugin.model import LinkLayer
from devplugin.model.errors import unknown
from devplugin.model.machine import DERIVED_LEVELS
from devplugin.model.pci import pci_address

_RESOURCE = re.compile(
    r"[a-z0-9]([-a-z0-9.]{0,242}[a-z0-9])?/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)


def _doc(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


def _check_resource(name: str) -> None:
    if not _RESOURCE.fullmatch(name) or "kubernetes.io/" in name or name.startswith("requests."):
        raise ValueError(f"the kubelet would refuse the resource {name!r}; write it as domain/name")


class _Section(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class Stage(_Section, frozen=True, kw_only=True):
    """A stage with options. One without is written as just its name."""

    name: Annotated[str, _doc("A built-in stage, or one that an installed package adds.")]
    options: Annotated[dict[str, Any], _doc("Passed to the stage as keyword arguments.")] = {}


class Pipeline(_Section, frozen=True, kw_only=True):
    """A strategy, composed of stages."""

    filters: Annotated[tuple[str | Stage, ...], _doc("Each drops candidates.")] = ()
    sorters: Annotated[
        tuple[str | Stage, ...], _doc("Each breaks the ties of those before it.")
    ] = ()
    binder: Annotated[str | Stage, _doc("Picks the placement.")] = "topology"


class Selector(_Section, frozen=True, kw_only=True):
    """Matches a NIC that meets every key given. A list matches if any entry does."""

    name: Annotated[tuple[str, ...], _doc("RDMA names; `*`, `?` and `[0-3]` match.")] = ()
    netdev: Annotated[tuple[str, ...], _doc("Network interfaces, with the same patterns.")] = ()
    pci_address: Annotated[tuple[str, ...], _doc("PCI addresses, with the same patterns.")] = ()
    vendor: Annotated[tuple[str, ...], _doc("PCI vendor IDs, such as `15b3`.")] = ()
    driver: Annotated[tuple[str, ...], _doc("Kernel drivers, such as `mlx5_core`.")] = ()
    link_layer: Annotated[tuple[LinkLayer, ...], _doc("The link layer of any of its ports.")] = ()
    min_rate_gbps: Annotated[float | None, _doc("Its fastest port is at least this fast.")] = None
    max_rate_gbps: Annotated[float | None, _doc("Its fastest port is at most this fast.")] = None

    def __post_init__(self) -> None:
        if all(getattr(self, key) in ((), None) for key in self.__struct_fields__):
            raise ValueError("this selector has no keys, so it would match every NIC")
        for address in self.pci_address:
            if not pci_address(address) and not set(address) & set("*?["):
                raise ValueError(f"{address!r} is no PCI address, such as 0000:1b:00.0")
        for vendor in self.vendor:
            if not re.fullmatch(r"(0x)?[0-9a-f]{4}", vendor.lower()):
                raise ValueError(f"the vendor {vendor!r} is not four hex digits, such as 15b3")


class Gpus(_Section, frozen=True, kw_only=True):
    """How GPUs are offered."""

    enabled: Annotated[bool, _doc("Whether to offer them at all.")] = True
    resource: Annotated[str, _doc("The name that pods ask for.")] = "nvidia.com/gpu"
    strategy: Annotated[str | None, _doc("In place of the top-level `strategy`.")] = None

    def __post_init__(self) -> None:
        _check_resource(self.resource)


class NicEnv(_Section, frozen=True, kw_only=True):
    """Variables that name the granted NICs. `DEVPLUGIN_RDMA_DEVICES` is always set."""

    nccl: Annotated[bool, _doc("Set `NCCL_IB_HCA`.")] = True
    ucx: Annotated[bool, _doc("Set `UCX_NET_DEVICES`.")] = False
    nvshmem: Annotated[bool, _doc("Set `NVSHMEM_HCA_LIST`.")] = False


class Nics(_Section, frozen=True, kw_only=True):
    """How RDMA NICs are offered."""

    enabled: Annotated[bool, _doc("Whether to offer them at all.")] = True
    resource: Annotated[str, _doc("The name that pods ask for.")] = "rdma/hca"
    strategy: Annotated[str | None, _doc("In place of the top-level `strategy`.")] = None
    include: Annotated[
        tuple[Literal["rails"] | Selector, ...],
        _doc("Offer only NICs that match one of these; all, if empty. `rails`: the GPUs' own."),
    ] = ()
    exclude: Annotated[tuple[Selector, ...], _doc("Never offer a NIC that matches one.")] = ()
    umad: Annotated[bool, _doc("Also hand over `umad` nodes: a pod can manage the fabric.")] = False
    issm: Annotated[bool, _doc("Also hand over `issm` nodes: a pod can be subnet manager.")] = False
    env: NicEnv = field(default_factory=NicEnv)

    def __post_init__(self) -> None:
        _check_resource(self.resource)


class Level(_Section, frozen=True, kw_only=True):
    """A level of affinity groups that the links do not show."""

    name: Annotated[str, _doc("Shown by `topo`.", min_length=1, max_length=63)]
    groups: Annotated[
        tuple[tuple[str, ...], ...], _doc("Disjoint lists of device names, IDs or PCI addresses.")
    ]

    def __post_init__(self) -> None:
        if twice := _repeated([member.lower() for group in self.groups for member in group]):
            raise ValueError(f"{twice!r} is listed twice; the groups of a level are disjoint")


XidAction = Literal["ignore", "hold", "reset"]
_XidNumbers = tuple[Annotated[int, Meta(ge=0)], ...]


class Xids(_Section, frozen=True, kw_only=True):
    """Overrides of the built-in table of Xid actions."""

    ignore: Annotated[_XidNumbers, _doc("These leave the GPU in service.")] = ()
    hold: Annotated[_XidNumbers, _doc("These take it out for one hold-down.")] = ()
    reset: Annotated[_XidNumbers, _doc("These take it out until it is reset.")] = ()
    unknown: Annotated[XidAction, _doc("For a number in no list and not in the table.")] = "hold"

    def __post_init__(self) -> None:
        if twice := _repeated([str(n) for n in (*self.ignore, *self.hold, *self.reset)]):
            raise ValueError(f"Xid {twice} is listed twice; give it one action")


class Health(_Section, frozen=True, kw_only=True):
    """When a device is taken out of service, and when it returns."""

    hold_down_seconds: Annotated[
        float, _doc("How long a device stays out after its fault has cleared.")
    ] = 30
    max_hold_down_seconds: Annotated[
        float,
        _doc("Each relapse doubles the hold-down, up to this; this long in service halves it."),
    ] = 600
    port_down: Annotated[
        Literal["degraded", "unhealthy"], _doc("A NIC with some of its ports down, but not all.")
    ] = "degraded"
    cordon: Annotated[
        tuple[str, ...], _doc("Names, IDs or PCI addresses of devices to keep from new pods.")
    ] = ()
    xids: Xids = field(default_factory=Xids)


class Config(_Section, frozen=True, kw_only=True):
    """The whole file."""

    version: Annotated[Literal[1], _doc("The version of this format.")] = 1
    strategy: Annotated[str, _doc("A built-in strategy, or a key of `strategies`.")] = "topology"
    strategies: Annotated[dict[str, Pipeline], _doc("Your own strategies, by name.")] = {}
    gpus: Gpus = field(default_factory=Gpus)
    nics: Nics = field(default_factory=Nics)
    health: Health = field(default_factory=Health)
    affinity_levels: Annotated[
        tuple[str | Level, ...],
        _doc("What `affinity` works on, tightest first: derived levels by name, and your own."),
    ] = DERIVED_LEVELS

    def __post_init__(self) -> None:
        if self.gpus.resource == self.nics.resource:
            raise ValueError(f"gpus and nics are both named {self.gpus.resource!r}; rename one")
        for level in self.affinity_levels:
            if isinstance(level, str) and level.lower() not in DERIVED_LEVELS:
                raise ValueError(f"affinityLevels: {unknown('level', level, DERIVED_LEVELS)}")
        names = [lv.lower() if isinstance(lv, str) else lv.name for lv in self.affinity_levels]
        if twice := _repeated(names):
            raise ValueError(f"affinityLevels: two levels are named {twice!r}")


def _repeated(names: list[str]) -> str | None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None
