"""The node's state as one immutable value, and the one place where each new one is made."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from devplugin.config import Config
from devplugin.edits.gpus import cdi_name, extra_cdi_names
from devplugin.health import Tracker
from devplugin.model import Condition, Grants, Machine, Snapshot
from devplugin.model.snapshot import HELD_ELSEWHERE
from devplugin.node import conflicts
from devplugin.node.allocations import Allocations
from devplugin.node.config_source import LoadedConfig
from devplugin.node.device_lists import DeviceLists, device_lists, kept_ids
from devplugin.node.state_store import StateStore
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.placement import warm_up
from devplugin.resources import Resources, build_resources
from devplugin.strategy.registry import Strategies
from devplugin.system.changes import Changes
from devplugin.topology.nccl import NcclTree
from devplugin.topology.overlay import overlay

_WAITS = "a pod holds it as {}, in a way that is no longer offered; it waits for that pod"
_NO_CDI_SPEC = "no CDI spec has {}, so its pods cannot start; run `nvidia-ctk cdi generate`"
_MPS_DOWN = "no MPS control daemon serves {} in {}; check that daemon's pod, and its config"
_UNVERIFIED = (
    "{} is not offered until the kubelet's PodResources lists the running pods, "
    "since they may hold its devices under another name"
)
_OLD_KUBELET = (
    "the kubelet is {}, which can crash if PodResources is listed while it admits a pod; "
    "upgrade it to 1.30 or newer"
)
_NO_POD_RESOURCES = (
    "the kubelet's pod-resources folder is missing, so devices that running pods got from "
    "another plugin may be granted again; check --kubelet-dir and its mounts"
)


class NodeState(Struct, frozen=True, kw_only=True):
    """All that is known of the node at one moment."""

    snapshot: Snapshot
    """The machine and its readings."""
    config: Config
    strategies: Strategies
    resources: Resources
    """What new pods may get. Its `conditions` are the devices' health."""
    healthy_resources: Resources
    """The resources as they would be advertised if every device were healthy."""
    allocations: Allocations
    kept: Grants = field(default_factory=dict)
    """The IDs that no new pod may get, and that stay listed for the pods that hold them."""
    idle_cordons: tuple[str, ...] = ()
    """A warning for each cordon annotation that names no device."""
    config_error: str | None = None
    """Why the config as it now stands is not in force."""
    unverified: frozenset[str] = frozenset()
    """The resources that no front end may offer yet, for want of a list of the running pods."""
    cdi_names: frozenset[str] | None = None
    """The CDI devices that the host has specs for, once those have been read."""
    discovered: bool = True
    """False until the hardware has first been seen. The machine is empty until then."""

    @property
    def confirmed(self) -> bool:
        """Whether this process has seen the hardware for itself."""
        return self.discovered and not self.snapshot.remembered

    def device_lists(self) -> DeviceLists:
        """What the kubelet is told. A resource's healthy IDs are the node's allocatable of it."""
        return device_lists(self.resources, self.kept)

    def blind(self) -> str | None:
        """Why devices of a kind that the config enables cannot be watched, if they cannot."""
        to_gpus = self.snapshot.blind_to_gpus if self.config.gpus.enabled else None
        to_nics = self.snapshot.blind_to_nics if self.config.nics.enabled else None
        return to_gpus or to_nics

    def likely_free(self) -> Grants:
        """The IDs that the kubelet is expected to offer next, by resource."""
        placeable = self.resources.placeable.items()
        return {resource: self.allocations.likely_free(each) for resource, each in placeable}


class Node:
    """Makes a new `state` whenever one of its inputs changes, and tells the subscribers."""

    def __init__(
        self,
        config: LoadedConfig,
        store: AllocationStore,
        state_store: StateStore,
        timeouts: NodeTimeouts,
        nccl_tree: NcclTree | None,
        node_cpus: Mapping[int, frozenset[int]] | None = None,
        dra: bool = False,
    ) -> None:
        self._dra = dra
        self._store, self._state_store, self._timeouts = store, state_store, timeouts
        self._nccl_tree, self._node_cpus = nccl_tree, node_cpus or {}
        self._tracker = Tracker(state_store.faults, state_store.boot_id)
        self._subscribers: list[Callable[[NodeState, NodeState], None]] = []

        self.config, self._snapshot = config, Snapshot(machine=Machine.build())
        self._config_error: str | None = None
        self._discovered, self._changes = False, Changes()
        self._cdi_names: frozenset[str] | None = None
        self._healthy = self._build({}, frozenset())
        self._fingerprints: Mapping[str, str] = {}
        self._health: Mapping[str, Condition] = {}
        self._cdi_conditions: Mapping[str, Condition] = {}
        self._mps_down: frozenset[str] = frozenset()
        self._kubelet_warnings: tuple[str, ...] = ()
        self._built_from: object = None
        self.state = self._state_with(self._healthy, frozenset())
        store.subscribe(self._publish)

    def subscribe(self, changed: Callable[[NodeState, NodeState], None]) -> None:
        """Has `changed` called with the old state and the new. It may be called during an RPC."""
        self._subscribers.append(changed)

    def configure(self, config: LoadedConfig) -> None:
        self.config = config
        self._rebuild()

    def observe_config_error(self, error: str | None) -> None:
        self._config_error = error
        self._publish()

    def observe(self, snapshot: Snapshot) -> None:
        snapshot = replace(snapshot, node_cpus=self._node_cpus)
        self._snapshot, self._discovered = overlay(snapshot, self._nccl_tree), True
        self._rebuild()
        self._changes.notify()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Waits at most this long for a condition, which is tested again at each new state."""
        await self._changes.until(condition, seconds)

    async def until_discovered(self) -> None:
        await self.until(lambda: self._discovered)

    async def until_confirmed(self, seconds: float) -> None:
        """Waits at most this long while the machine is only remembered."""
        if self._snapshot.remembered:
            await self.until(lambda: not self._snapshot.remembered, seconds)

    def observe_cdi_names(self, names: frozenset[str] | None) -> None:
        self._cdi_names = names
        self._rebuild()

    def observe_mps_down(self, resources: frozenset[str]) -> None:
        self._mps_down = resources
        self._publish()

    def observe_annotations(self, annotations: Mapping[str, str]) -> None:
        """Takes in the Node's annotations, among which are cordons."""
        self._tracker.cordons.annotate(annotations, time.time())
        self._assess_health()

    def observe_kubelet_version(self, version: str) -> None:
        is_old = re.match(r"v?1\.[12]?\d\b", version)  # up to 1.29
        self._kubelet_warnings = (_OLD_KUBELET.format(is_old[0]),) if is_old else ()
        self._publish()

    def clear(self, device_id: str) -> None:
        """Forgets a device's faults, and any holder that it waits for and the kubelet lacks."""
        self._tracker.clear(device_id)
        waiting = conflicts.withheld(self._store.allocations, self._healthy)
        self._store.forget(waiting.get(device_id, ()))
        self._assess_health()

    async def run(self) -> None:
        """Judges health by the clock, since a hold-down ends with no news from the hardware."""
        while True:
            await asyncio.sleep(self._timeouts.tick_seconds)
            self._assess_health()

    def _rebuild(self) -> None:
        if self._discovered:
            self._healthy = self._build({}, frozenset())
            self._fingerprints = conflicts.fingerprints(self._healthy)
            self._cdi_conditions = self._without_cdi_spec()
            self._assess_health()

    def _assess_health(self) -> None:
        if not self._discovered:
            return
        snapshot, store = self._snapshot, self._store
        held = frozenset(store.allocations.by_device(snapshot.machine))
        self._health = self._tracker.assess(
            snapshot, self.config.config.health, held if store.reconciled else None, time.time()
        )
        if not snapshot.remembered:
            machine = None if snapshot.described else snapshot.machine
            self._state_store.keep(self._tracker.saved, machine)
        self._publish()

    def _publish(self) -> None:
        """This also runs on every grant, so it builds the resources only if they would differ."""
        if not self._discovered:
            return
        before, store = self.state, self._store
        faults = {device: found for device, found in self._health.items() if not found.healthy}
        conditions = {  # of a device's conditions, the last one here counts
            **self._cdi_conditions,
            **self._health,
            **self._without_mps_daemon(),
            **self._held_elsewhere(),
            **faults,
        }
        contested = conflicts.held_on_contested_links(store.allocations, self._healthy)
        unverified = store.verify(self._fingerprints)
        warnings = tuple(_UNVERIFIED.format(resource) for resource in sorted(unverified))
        warnings += self._tracker.cordons.warnings + self._kubelet_warnings
        if not store.reconciled and not store.reconcilable:
            warnings += (_NO_POD_RESOURCES,)

        resources = before.resources
        inputs = self._healthy, self.config, self._cdi_names, conditions, contested, warnings
        built_from, self._built_from = self._built_from, inputs
        if inputs != built_from:
            is_plain = not conditions and not contested
            resources = self._healthy if is_plain else self._build(conditions, contested)
            resources = replace(resources, warnings=resources.warnings + warnings)
        self.state = self._state_with(resources, unverified)
        if self.state != before:
            self._changes.notify()
            for changed in self._subscribers:
                changed(before, self.state)
        if resources is not before.resources:
            warm_up(resources)

    def _state_with(self, resources: Resources, unverified: frozenset[str]) -> NodeState:
        return NodeState(
            snapshot=self._snapshot,
            config=self.config.config,
            strategies=self.config.strategies,
            resources=resources,
            healthy_resources=self._healthy,
            allocations=self._store.allocations,
            kept=kept_ids(self._store.allocations, resources, self.config.config),
            idle_cordons=self._tracker.cordons.warnings,
            config_error=self._config_error,
            unverified=unverified,
            cdi_names=self._cdi_names,
            discovered=self._discovered,
        )

    def _build(self, conditions: Mapping[str, Condition], held: frozenset[str]) -> Resources:
        config, names = self.config.config, self._cdi_names
        built = build_resources(
            self._snapshot, config, conditions, gpus_on_bus=self._snapshot.gpus_on_bus, held=held
        )
        built = replace(built, by_claims=self._dra)
        if not config.gpus.handover.uses_cdi or names is None:
            return built
        missing = (name for name in extra_cdi_names(config.gpus.handover) if name not in names)
        warnings = (f"no CDI spec has {name}, so pods do not get it" for name in missing)
        return replace(built, warnings=(*built.warnings, *warnings))

    def _held_elsewhere(self) -> dict[str, Condition]:
        conditions = {}
        for device, records in conflicts.withheld(self._store.allocations, self._healthy).items():
            detail = _WAITS.format(max(record.resource for record in records))
            conditions[device] = self._condition(device, False, HELD_ELSEWHERE, detail)
        return conditions

    def _without_cdi_spec(self) -> dict[str, Condition]:
        """Such a GPU is only degraded: the runtime may have folders that we do not see."""
        settings, resources = self.config.config.gpus.handover, self._healthy
        is_checked = settings.uses_cdi and "no_cdi_spec" not in self.config.config.health.ignore
        if not is_checked or self._cdi_names is None:
            return {}
        entries = (
            e for r in resources.gpu_resources for e in resources.placeable[r].entries.values()
        )
        names = {cdi_name(entry, settings): entry.device.id for entry in entries}
        return {
            device: self._condition(device, True, "no_cdi_spec", _NO_CDI_SPEC.format(name))
            for name, device in names.items()
            if name not in self._cdi_names
        }

    def _without_mps_daemon(self) -> dict[str, Condition]:
        config = self.config.config
        root, is_checked = config.gpus.handover.mps_root, "mps_down" not in config.health.ignore
        return {
            gpu.id: self._condition(gpu.id, False, "mps_down", _MPS_DOWN.format(name, root))
            for name, advertised in self._healthy.placeable.items()
            if advertised.mps and is_checked and name in self._mps_down
            for gpu in advertised.members
        }

    def _condition(self, device: str, healthy: bool, reason: str, detail: str) -> Condition:
        before = self.state.resources.conditions.get(device)
        since = before.since if before and before.reason == reason else time.time()
        return Condition(healthy=healthy, reason=reason, detail=detail, since=since)
