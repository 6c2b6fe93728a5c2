"""Keeps this node's ResourceSlices as `slots` wants them.

A kubelet deletes them when it starts, and when the driver has been away for 30 s. So they are
watched, and put right whenever they differ.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from devplugin.frontends.dra.claims import RESOURCE_API, promised_slots
from devplugin.frontends.dra.slots import attributes, slots_to_publish
from devplugin.kube import Api, ApiError
from devplugin.kube.manifests import quantity
from devplugin.kube.objects import Metadata, Mirrored, NodeObject, Write, owned_by
from devplugin.kube.watch import Watch
from devplugin.model.claims import DRIVER, Slot
from devplugin.node.state import Node
from devplugin.system.changes import Changes
from devplugin.system.locks import newest_instance

log = logging.getLogger(__name__)

_SLICES = f"{RESOURCE_API}/resourceslices"
_LAG_SECONDS = 15  # the kubelet reports the Node's allocatable every 10 s
_TICK_SECONDS = 0.5  # nothing tells of a change in the Node, or of another instance's end
_PAUSE_SECONDS = 1, 3  # after a failed write

_Devices = list[dict[str, Any]]


class _Pool(msgspec.Struct):
    name: str
    generation: int = 0


class _Spec(msgspec.Struct):
    pool: _Pool
    devices: _Devices = []


class _Slice(msgspec.Struct):
    metadata: Metadata
    spec: _Spec


class Slices:
    """Writes the slices while `run` runs. Of instances that overlap, only the newest does."""

    def __init__(self, api: Api, node: Node, node_object: Mirrored[NodeObject]) -> None:
        self._api, self._node, self._node_object = api, node, node_object
        self._live: dict[str, _Slice] = {}  # by name
        self._kept_at: dict[tuple[str, int], float] = {}
        """When our lingering device plugin last listed so many IDs of a resource."""
        self._changes = Changes()
        self._trouble: str | None = "the ResourceSlices have not been written yet"
        query = {"fieldSelector": f"spec.nodeName={api.node_name},spec.driver={DRIVER}"}
        self.watch = Watch(api, _SLICES, query, _Slice, self, what="this node's ResourceSlices")
        node.subscribe(lambda *_: self._changes.notify())

    def not_ready(self) -> str | None:
        if rivalled := ", ".join(self._rivalled()):
            return f"a device plugin offers {rivalled}, and could grant the same devices; stop it"
        return self._trouble

    async def run(self, state_dir: Path, is_registered: Callable[[], bool]) -> None:
        with newest_instance(state_dir / "slice-writers") as is_newest:
            while True:
                before = self._node.state, dict(self._live)
                if not is_newest():
                    self._trouble = None
                elif not self.watch.current or not self._node_object.latest:
                    self._trouble = "the API server does not show the Node and its ResourceSlices"
                elif is_registered():
                    await self._put_right(self._node_object.latest)
                await self._changes.until(
                    lambda: (self._node.state, self._live) != before,  # noqa: B023
                    _TICK_SECONDS,
                )

    def replace(self, objects: list[_Slice]) -> None:
        self._live = {each.metadata.name: each for each in objects}
        self._changes.notify()

    def put(self, changed: _Slice) -> None:
        self._live[changed.metadata.name] = changed
        self._changes.notify()

    def delete(self, gone: _Slice) -> None:
        self._live.pop(gone.metadata.name, None)
        self._changes.notify()

    async def _put_right(self, node_object: NodeObject) -> None:
        try:
            if any(self._writes(self._wanted(), node_object)):
                wanted = self._wanted(await self._promised())
                for write in list(self._writes(wanted, node_object)):
                    await write.send(self._api)
            self._trouble = None
        except ApiError as error:
            is_outdated = error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            if not is_outdated:  # else the watch is about to bring what we missed
                if self._trouble != (trouble := f"cannot write the ResourceSlices: {error}"):
                    log.warning("Cannot write the ResourceSlices: %s", error)
                self._trouble = trouble
                await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))

    async def _promised(self) -> set[Slot]:
        """A sick device must go even if these cannot be learned."""
        with contextlib.suppress(ApiError, msgspec.DecodeError):
            return await promised_slots(self._api)
        return set()

    def _wanted(self, promised: Collection[Slot] = ()) -> dict[str, _Devices]:
        """The devices of each slice, by the name of its pool."""
        state, node, wanted = self._node.state, self._api.node_name, {}
        published = {
            Slot(each.spec.pool.name, device["name"])
            for each in self._live.values()
            for device in each.spec.devices
        }
        offered = state.resources.placeable if state.resources.by_claims else {}
        for resource in offered.keys() - state.unverified - set(self._rivalled()):
            typed = {
                name: {"string" if isinstance(value, str) else "int": value}
                for name, value in attributes(offered[resource]).items()
            }
            slots = slots_to_publish(
                node, offered[resource], state.allocations, published, promised
            )
            for pool, members in itertools.groupby(slots, key=lambda slot: slot.pool):
                wanted[pool] = [{"name": slot.name, "attributes": typed} for slot in members]
        return wanted

    def _rivalled(self) -> list[str]:
        """The resources of which the Node offers more than running pods got from device plugins."""
        state, seen = self._node.state, self._node_object.latest
        allocatable = seen.status.allocatable if seen and state.resources.by_claims else {}
        now = time.monotonic()
        self._kept_at |= {(resource, len(ids)): now for resource, ids in state.kept.items()}
        lately = [kept for kept, then in self._kept_at.items() if now - then < _LAG_SECONDS]
        return [
            resource
            for resource in state.resources.placeable
            if quantity(allocatable.get(resource, "0"))
            > max((count for name, count in lately if name == resource), default=0)
        ]

    def _writes(self, wanted: Mapping[str, _Devices], node_object: NodeObject) -> Iterator[Write]:
        """What brings the slices to `wanted`. A write that is based on an old view is refused."""
        node = self._api.node_name
        names = {f"{DRIVER}-{pool.replace('/', '-')}": pool for pool in wanted}
        for name in self._live.keys() - names.keys():
            version = self._live[name].metadata.resource_version
            yield Write("DELETE", _SLICES, {}, version, name=name)
        for name, pool in names.items():
            live = self._live.get(name)
            if live and live.spec.devices == wanted[pool]:
                continue
            generation = live.spec.pool.generation + 1 if live else 1
            spec = {
                "driver": DRIVER,
                "nodeName": node,
                "pool": {"name": pool, "generation": generation, "resourceSliceCount": 1},
                "devices": wanted[pool],
            }
            if live:
                version = live.metadata.resource_version
                yield Write("PATCH", _SLICES, {"spec": spec}, version, name=name)
            else:
                metadata = {"name": name, "ownerReferences": owned_by(node_object.metadata)}
                yield Write("POST", _SLICES, {"metadata": metadata, "spec": spec})
