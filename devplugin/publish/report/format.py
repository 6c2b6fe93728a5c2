"""The report's JSON. Devices go by their number: the GPUs in PCI order, then the NICs.

The shape holds nothing that is unique to a node, so equal nodes publish equal bytes, and the
scheduler does its work once for all of them.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from devplugin.config import Pipeline
from devplugin.config.gpus import ReplicasOn
from devplugin.model import LinkLayer, TopologyManager
from devplugin.model.machine import MAX_NVLINKS
from devplugin.resources import Mode

ANNOTATION = "devplugin/report"
VERSION = 1
MAX_BYTES = 128 << 10  # a Node's annotations may have 256 KiB in all
MAX_DEVICES = 256
MAX_IDS = 32_768
MAX_CHARACTERS = 320
MAX_WARNINGS = 16

Number = Annotated[int, Meta(ge=0, lt=1 << 20)]
_Devices = Annotated[list[Number], Meta(max_length=MAX_DEVICES)]
_Name = Annotated[str, Meta(max_length=MAX_CHARACTERS)]


class _Record(Struct, rename="camel", omit_defaults=True):
    """Unknown keys are passed over, so that a later release may add some."""


class GpuRecord(Struct, array_like=True):
    """One GPU."""

    index: Number
    numa_node: Number | None
    numa_domain: Number
    """Equal for GPUs that share a NUMA node, even where its number is unknown."""


class NicRecord(Struct, array_like=True):
    """One NIC."""

    index: Number
    """Its place in the order of names."""
    numa_node: Number | None
    rate_gbps: Annotated[float, Meta(ge=0, le=1e6)]
    link_layers: Annotated[list[LinkLayer], Meta(max_length=2)]


class ResourceRecord(_Record):
    """A resource whose IDs name devices."""

    resource: _Name
    strategy: _Name
    candidates: Annotated[
        list[tuple[Number, Annotated[int, Meta(ge=1)]]], Meta(min_length=1, max_length=1024)
    ]
    """A device, and its units."""
    mode: Mode = Mode.EXCLUSIVE
    one_only: bool = False
    replicas_on: ReplicasOn | None = None


class PoolRecord(_Record):
    """A resource whose IDs name no device."""

    resource: _Name
    nics: _Devices
    near: bool = False


class ShapeRecord(_Record):
    """The machine, and what the config makes of it."""

    gpus: list[GpuRecord]
    nics: list[NicRecord]
    distances: Annotated[str, Meta(pattern=r"\A[1-5]*\Z")]
    """A digit for each pair of devices, in the order of `itertools.combinations`."""
    nvlinks: list[Annotated[int, Meta(ge=0, le=MAX_NVLINKS)]]
    """Likewise for each pair of GPUs, or one number if all are equal."""
    offers: Annotated[list[ResourceRecord], Meta(max_length=128)]
    topology_manager: TopologyManager
    pools: Annotated[list[PoolRecord], Meta(max_length=64)] = []
    accompanying: _Devices = []
    shared_links: Annotated[list[list[Number]], Meta(max_length=MAX_DEVICES)] = []
    """The NICs of each PF that has several functions."""
    levels: Annotated[list[list[list[Number]]], Meta(max_length=32)] | None = None
    """Unless they are the derived ones."""
    strategies: dict[_Name, Pipeline | None] = {}
    """None for one with a third-party stage, which the scheduler must never load."""
    equivalents: dict[_Name, Pipeline] = {}
    """For those whose third-party stages only break ties, the pipeline without these stages."""
    rails: Annotated[list[_Devices], Meta(max_length=MAX_DEVICES)] = []


class ConditionRecord(_Record):
    """What is wrong with one device, for people. Placement goes by `unhealthy` alone."""

    name: _Name
    id: _Name
    healthy: bool
    reason: _Name
    detail: _Name
    since: Annotated[int, Meta(ge=0, lt=1 << 36)]
    """Unix time; 0 if it is not known."""
    holders: list[_Name] = []
    """Pod UIDs. Names stay out, since more people may read Nodes than pods."""


class ReportRecord(_Record):
    """The whole annotation."""

    version: Literal[1]
    shape: Raw
    unhealthy: list[Number] = []
    held: dict[str, dict[str, list[tuple[Number, Number]]]] = {}
    """By pod UID, or "" if it is unknown, and by resource: a candidate's number, and its units."""
    conditions: Annotated[list[ConditionRecord], Meta(max_length=MAX_DEVICES)] = []
    warnings: Annotated[list[_Name], Meta(max_length=MAX_WARNINGS)] = []
    """Devices that cannot be watched, a refused config, or a cordon of no device."""
