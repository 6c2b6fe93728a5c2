"""The plugin's state as one value, which `status` prints and the gauges are read from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from devplugin.daemon.shadow import Shadow
from devplugin.daemon.status import DeviceStatus, ResourceStatus, Status
from devplugin.frontends.deviceplugin import Plugins
from devplugin.node.config_source import ConfigSource
from devplugin.node.conflicts import holders
from devplugin.node.holdings import Holdings
from devplugin.node.node import Node
from devplugin.resources import ACCOMPANYING, AdvertisedResource


@dataclass(frozen=True)
class View:
    node: Node
    holdings: Holdings
    plugins: Plugins
    source: ConfigSource
    shadow: Shadow | None
    more_warnings: Callable[[], Iterable[str]] = tuple

    def not_ready(self) -> str | None:
        if self.shadow:
            return None if self.holdings.listed else "the kubelet's PodResources does not answer"
        streaming = self.plugins.streaming
        if not streaming:
            return "there is no device to offer"
        if unwatched := [resource for resource, live in streaming.items() if not live]:
            return f"the kubelet is not watching {', '.join(unwatched)}"
        return None

    def status(self) -> Status:
        return Status(
            not_ready=self.not_ready(),
            config_source=self.source.current.source,
            config_error=self.source.error,
            nvml=None if self.node.snapshot.described else self.node.snapshot.nvml,
            resources=list(self._resources(self.plugins.streaming)),
            devices=list(self._devices()),
            warnings=[*self.node.resources.warnings, *self.more_warnings()],
            shadow=self.shadow.comparisons if self.shadow else None,
        )

    def _resources(self, streaming: Mapping[str, bool]) -> Iterator[ResourceStatus]:
        for name, advertised in self.node.resources.advertised.items():
            yield ResourceStatus(
                name=name,
                mode=advertised.mode,
                strategy=advertised.strategy
                if isinstance(advertised, AdvertisedResource)
                else None,
                watched=streaming.get(name, False),
                total=len(advertised.entries),
                healthy=sum(entry.healthy for entry in advertised.entries.values()),
                free=len(self.holdings.free(advertised)),
            )

    def _devices(self) -> Iterator[DeviceStatus]:
        resources = self.node.resources
        members = {name: advertised.members for name, advertised in resources.advertised.items()}
        members[ACCOMPANYING] = resources.accompanying
        claims = holders(self.holdings.claims(), resources.machine)
        for device in resources.machine.devices.values():
            condition = resources.conditions.get(device.id)
            yield DeviceStatus(
                id=device.id,
                name=device.name,
                resources=[name for name in members if device in members[name]],
                left_out=resources.left_out.get(device.id),
                healthy=condition is None or condition.healthy,
                condition=condition,
                holders=sorted({str(c.pod) for c in claims.get(device.id, ()) if c.pod}),
            )
