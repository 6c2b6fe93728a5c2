"""The plugin's status as one value, which `status` prints and the gauges are read from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from devplugin.daemon.front_ends import FrontEnds
from devplugin.daemon.protocol import DeviceStatus, LiveState, PluginStatus, ResourceStatus
from devplugin.daemon.shadow import Shadow
from devplugin.frontends.nri import NriStatus
from devplugin.model import Listing
from devplugin.model.snapshot import HELD_ELSEWHERE
from devplugin.node.allocations import Allocations
from devplugin.node.config_source import ConfigSource
from devplugin.node.state import Node, NodeState
from devplugin.node.store import AllocationStore
from devplugin.resources import ACCOMPANYING, AdvertisedResource, Pool
from devplugin.system.jobs import Supervisor

_NO_NRI = "NRI adjusts no container that gets its devices through DRA; give RDMA pods IPC_LOCK"
_Counts = tuple[AdvertisedResource | Pool, int, int, int]  # total, healthy and free


@dataclass(frozen=True)
class View:
    """Reads the daemon's parts. Under `--shadow`, the shadow stands in for the front end."""

    node: Node
    store: AllocationStore
    front_end: FrontEnds | Shadow
    source: ConfigSource
    jobs: Supervisor
    warnings: Sequence[Callable[[], Iterable[str]]]
    """Of the parts that have any besides the node's."""
    nri: Callable[[], NriStatus] | None

    def not_ready(self) -> str | None:
        state = self.node.state
        waiting = "the hardware has not been read yet" if state.snapshot.remembered else None
        return self.jobs.broken() or state.blind() or waiting or self.front_end.not_ready()

    def status(self) -> PluginStatus:
        state, front_end = self.node.state, self.front_end
        nri = self.nri() if self.nri else None
        return PluginStatus(
            not_ready=self.not_ready(),
            config_source=self.source.current.source,
            config_error=self.source.error,
            nvml=None if state.snapshot.described else state.snapshot.nvml,
            resources=list(self._resources(state)),
            devices=list(_devices(state, self.store.listing or {})),
            warnings=[
                *state.resources.warnings,
                *(
                    f"{name} is no longer offered, but its {len(ids)} held IDs are allocatable"
                    for name, ids in state.kept.items()
                    if name not in state.resources.advertised
                ),
                *(
                    f"health.ignore switches the check `{c}` off"
                    for c in state.config.health.ignore
                ),
                *front_end.warnings(),
                *(warning for of_part in self.warnings for warning in of_part()),
                *([_NO_NRI] if nri and state.resources.by_claims else []),
                *([nri.trouble] if nri and nri.trouble else []),
            ],
            nri=nri,
            shadow=front_end.comparisons if isinstance(front_end, Shadow) else None,
        )

    def live_state(self) -> LiveState:
        resources = self.node.state.resources
        return LiveState(
            device_ids=frozenset(resources.machine.devices),
            config=self.source.current.text,
            conditions={
                d: c for d, c in resources.conditions.items() if c.reason != HELD_ELSEWHERE
            },
            allocations=self.node.state.allocations.records,
        )

    def _resources(self, state: NodeState) -> Iterator[ResourceStatus]:
        counted = _slots(state) if state.resources.by_claims else _ids(state)
        for advertised, total, allocatable, schedulable in counted:
            name = advertised.resource
            strategy = advertised.strategy if isinstance(advertised, AdvertisedResource) else None
            yield ResourceStatus(
                name=name,
                mode=advertised.mode,
                strategy=strategy,
                watched=self.front_end.is_watched(name),
                total=total,
                healthy=allocatable,
                free=schedulable,
                mps=isinstance(advertised, AdvertisedResource) and advertised.mps,
            )


def _ids(state: NodeState) -> Iterator[_Counts]:
    """As the device plugin lists them. A device that a claim holds is listed as unhealthy."""
    lists = state.device_lists()
    granted = Allocations(records=frozenset(r for r in state.allocations.records if not r.claimed))
    for name, advertised in state.resources.advertised.items():
        healthy = sum(entry.healthy for entry in lists[name])
        yield advertised, len(lists[name]), healthy, max(0, healthy - len(granted.held_ids(name)))


def _slots(state: NodeState) -> Iterator[_Counts]:
    """As the DRA driver publishes them."""
    for each in state.resources.advertised.values():
        yield each, len(each.entries), len(each.healthy_ids), len(state.allocations.free(each))


def _devices(state: NodeState, listing: Listing) -> Iterator[DeviceStatus]:
    resources = state.resources
    members = {name: advertised.members for name, advertised in resources.advertised.items()}
    members[ACCOMPANYING] = resources.accompanying
    held = state.allocations.by_device(resources.machine)
    for device in resources.machine.devices.values():
        condition = resources.conditions.get(device.id)
        yield DeviceStatus(
            id=device.id,
            name=device.name,
            resources=[name for name in members if device in members[name]],
            left_out=resources.left_out.get(device.id),
            healthy=condition is None or condition.healthy,
            condition=condition,
            holders=sorted({str(p) for r in held.get(device.id, ()) for p in r.holders(listing)}),
        )
