"""The whole config, and its smaller sections: strategies, affinity levels, health and NRI."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from devplugin.config.gpus import MIG_PREFIX, Gpus
from devplugin.config.nics import Nics
from devplugin.config.section import Section, doc, repeated
from devplugin.model.errors import unknown
from devplugin.model.machine import DERIVED_LEVELS


class Stage(Section, frozen=True, kw_only=True):
    """A stage with options. One without is written as just its name."""

    name: Annotated[str, doc("A built-in stage, `module:Class`, or one that a package adds.")]
    options: Annotated[dict[str, Any], doc("Passed to the stage as keyword arguments.")] = field(
        default_factory=dict
    )


class Pipeline(Section, frozen=True, kw_only=True):
    """A strategy, composed of stages."""

    filters: Annotated[tuple[str | Stage, ...], doc("Each drops candidates.")] = ()
    sorters: Annotated[
        tuple[str | Stage, ...], doc("Each breaks the ties of those before it.")
    ] = ()
    binder: Annotated[str | Stage, doc("Picks the placement.")] = "topology"


class Level(Section, frozen=True, kw_only=True):
    """A level of affinity groups that the links do not show."""

    name: Annotated[str, doc("Shown by `topo`.", min_length=1, max_length=63)]
    groups: Annotated[
        tuple[tuple[str, ...], ...], doc("Disjoint lists of device names, IDs or PCI addresses.")
    ]

    def __post_init__(self) -> None:
        if twice := repeated([member.lower() for group in self.groups for member in group]):
            raise ValueError(f"{twice!r} is listed twice; the groups of a level are disjoint")


XidAction = Literal["ignore", "hold", "reset"]
_XidNumbers = tuple[Annotated[int, Meta(ge=0)], ...]


class Xids(Section, frozen=True, kw_only=True):
    """Overrides of the built-in table of Xid actions."""

    ignore: Annotated[_XidNumbers, doc("These leave the GPU in service.")] = ()
    hold: Annotated[_XidNumbers, doc("These take it out for one hold-down.")] = ()
    reset: Annotated[_XidNumbers, doc("These take it out until it is reset.")] = ()
    unknown: Annotated[XidAction, doc("For a number in no list and not in the table.")] = "hold"

    def __post_init__(self) -> None:
        if twice := repeated([str(n) for n in (*self.ignore, *self.hold, *self.reset)]):
            raise ValueError(f"Xid {twice} is listed twice; give it one action")


# The reasons that `status` gives, but for those of a device that is absent, held or cordoned.
Check = Literal[
    "lost",
    "unresponsive",
    "xid",
    "ecc",
    "remap_pending",
    "remap_failed",
    "recovery_action",
    "fabric_not_ready",
    "fabric_unhealthy",
    "fabric_degraded",
    "nvlink_down",
    "no_cdi_spec",
    "mps_down",
    "link_down",
    "port_down",
    "no_uverbs",
    "low_rate",
]


class Health(Section, frozen=True, kw_only=True):
    """When a device is taken out of service, and when it returns."""

    hold_down_seconds: Annotated[
        float, doc("How long a device stays out after its fault has cleared.")
    ] = 30
    max_hold_down_seconds: Annotated[
        float,
        doc("Each relapse doubles the hold-down, up to this; this long in service halves it."),
    ] = 600
    port_down: Annotated[
        Literal["degraded", "unhealthy"], doc("A NIC with some of its ports down, but not all.")
    ] = "degraded"
    cordon: Annotated[
        tuple[str, ...], doc("Names, IDs or PCI addresses of devices to keep from new pods.")
    ] = ()
    ignore: Annotated[
        tuple[Check, ...], doc("The checks to switch off, by the reason that `status` gives.")
    ] = ()
    xids: Xids = field(default_factory=Xids)


class Nri(Section, frozen=True, kw_only=True):
    """What containers get through NRI. It applies only with `--nri-socket`."""

    memlock_mib: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 30)] | None,
        doc("The locked memory that a container with a NIC may have. By default, unlimited."),
    ] = field(name="memlockMiB", default=None)
    cpus: Annotated[
        Literal["any", "near"], doc("`near` keeps a container on its GPUs' NUMA nodes.")
    ] = "any"


class Config(Section, frozen=True, kw_only=True):
    """The whole file."""

    version: Annotated[Literal[1], doc("The version of this format.")] = 1
    strategy: Annotated[str, doc("A built-in strategy, or a key of `strategies`.")] = "topology"
    strategies: Annotated[dict[str, Pipeline], doc("Your own strategies, by name.")] = field(
        default_factory=dict
    )
    gpus: Gpus = field(default_factory=Gpus)
    nics: Nics = field(default_factory=Nics)
    health: Health = field(default_factory=Health)
    nri: Nri = field(default_factory=Nri)
    affinity_levels: Annotated[
        tuple[str | Level, ...],
        doc("What `affinity` works on, tightest first: derived levels by name, and your own."),
    ] = DERIVED_LEVELS

    def __post_init__(self) -> None:
        resources = [pool.resource for pool in self.gpus.all_pools]
        resources += (pool.resource for pool in self.nics.pools)
        if twice := repeated(resources):
            raise ValueError(f"two resources are both named {twice!r}; rename one")
        if taken := [name for name in resources if name.startswith(MIG_PREFIX)]:
            raise ValueError(f"{taken[0]!r} is a name for MIG instances; choose another")
        for level in self.affinity_levels:
            if isinstance(level, str) and level.lower() not in DERIVED_LEVELS:
                raise ValueError(f"affinityLevels: {unknown('level', level, DERIVED_LEVELS)}")
        names = [lv.lower() if isinstance(lv, str) else lv.name for lv in self.affinity_levels]
        if twice := repeated(names):
            raise ValueError(f"affinityLevels: two levels are named {twice!r}")
