"""The specs of this node's pods, kept by a watch and topped up by direct gets."""

import asyncio
import logging
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote

from msgspec import DecodeError
from msgspec.json import decode

from devplugin.cluster.api import Api, ApiError, Status
from devplugin.cluster.manifests import Pod, PodList, WatchEvent
from devplugin.model import PodName, PodSpec

log = logging.getLogger(__name__)

_LIST_SECONDS = 30.0
_WATCH_SECONDS = 120  # the server then ends it, so a longer silence is a dead connection
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_HEAD_START_SECONDS = 0.002
_CONCURRENT_GETS = 8
# No watch may ever tell us that a fetched pod was deleted.
_FETCHED_LIFE_SECONDS = 60.0


@dataclass(eq=False)
class _Fetch:
    missing: set[PodName]
    deleted_uids: set[str] = field(default_factory=set)
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, name: PodName) -> None:
        self.missing.discard(name)
        if not self.missing:
            self.done.set()

    async def wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.done.set)
        try:
            await self.done.wait()
        finally:
            timer.cancel()
            self.done.clear()


class Pods:
    def __init__(self, api: Api) -> None:
        self.watching = False
        """Whether a watch is open. While none is, `specs` may be out of date."""
        self._api = api
        self._selector = {"fieldSelector": f"spec.nodeName={api.node_name}"}
        self._specs: dict[PodName, PodSpec] = {}
        self._expiries: dict[PodName, asyncio.TimerHandle] = {}
        self._fetches: set[_Fetch] = set()
        self._gets: set[asyncio.Task[None]] = set()
        self._trouble: str | None = None

    @property
    def specs(self) -> Mapping[PodName, PodSpec]:
        return self._specs

    async def run(self) -> None:
        """Lists and watches until cancelled, whatever the API server does."""
        pause, version = _FIRST_PAUSE_SECONDS, None
        while True:
            started = time.monotonic()
            try:
                version = await self._watch(version or await self._list())
            except (ApiError, DecodeError) as error:
                version = None
                self._report(error)
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
                if version:
                    continue
            await asyncio.sleep(pause * random.uniform(0.5, 1))  # all nodes lost it at once
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def fetch(self, names: Collection[PodName], seconds: float) -> None:
        """Brings these pods' specs up to date, as far as `seconds` allow. Never raises."""
        if not names:
            return
        deadline = time.monotonic() + seconds
        fetch = _Fetch(set(names))
        self._fetches.add(fetch)
        getters: list[asyncio.Task[None]] = []
        try:
            if self.watching:
                await fetch.wait(min(_HEAD_START_SECONDS, seconds))
            if fetch.missing and (left := deadline - time.monotonic()) > 0:
                queue = [name for name in names if name in fetch.missing][::-1]
                for _ in queue[:_CONCURRENT_GETS]:
                    getters.append(asyncio.create_task(self._get_each(queue, fetch, left)))
                    self._gets.add(getters[-1])
                    getters[-1].add_done_callback(self._gets.discard)
                await fetch.wait(left)
        finally:
            self._fetches.discard(fetch)
            fetch.missing.clear()
            for getter in getters:
                getter.cancel()

    async def _get_each(self, queue: list[PodName], fetch: _Fetch, seconds: float) -> None:
        while queue:
            if (name := queue.pop()) in fetch.missing:
                pod = await self._get(name, seconds)
                # Whatever the watch has delivered meanwhile may be newer.
                if pod and name in fetch.missing and pod.uid not in fetch.deleted_uids:
                    self._store_fetched(pod)
                fetch.settle(name)

    async def _get(self, name: PodName, seconds: float) -> PodSpec | None:
        path = "/api/v1/namespaces/{}/pods/{}".format(*(quote(part, safe="") for part in name))
        try:
            pod = decode(await self._api.get(path, {}, seconds), type=Pod)
        except (ApiError, DecodeError) as error:
            log.debug("No spec for %s: %s", name, error)  # a static pod has none yet
            return None
        return pod.to_model() if pod.spec.node_name == self._api.node_name else None

    async def _list(self) -> str:
        # Version 0 is served from the API server's cache; any other may scan all pods in etcd.
        query = {**self._selector, "resourceVersion": "0"}
        pods = decode(await self._api.get("/api/v1/pods", query, _LIST_SECONDS), type=PodList)
        listed = {spec.name: spec for spec in map(Pod.to_model, pods.items or ())}
        for name in self._specs.keys() - listed.keys() - self._expiries.keys():
            self._delete(self._specs[name])
        for spec in listed.values():
            self._store(spec)
        return pods.metadata.resource_version

    async def _watch(self, version: str) -> str:
        """Follows one watch to its end, and returns the version to resume from."""
        query = self._selector | {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        try:
            async with self._api.stream("/api/v1/pods", query, _WATCH_SECONDS + 15) as lines:
                self.watching = True
                if self._trouble != "":
                    self._trouble = ""
                    log.info("Watching the pods of node %s", self._api.node_name)
                async for line in lines:
                    version = self._apply(decode(line, type=WatchEvent))
        finally:
            self.watching = False
        return version

    def _apply(self, event: WatchEvent) -> str:
        if event.type == "ERROR":
            raise decode(event.object, type=Status).error()
        pod = decode(event.object, type=Pod)
        if event.type == "DELETED":
            self._delete(pod.to_model())
        elif event.type != "BOOKMARK":
            self._store(pod.to_model())
        return pod.metadata.resource_version

    def _store(self, spec: PodSpec) -> None:
        if expiry := self._expiries.pop(spec.name, None):
            expiry.cancel()
        self._specs[spec.name] = spec
        for fetch in self._fetches:
            fetch.settle(spec.name)

    def _store_fetched(self, spec: PodSpec) -> None:
        is_watched = spec.name in self._specs and spec.name not in self._expiries
        self._store(spec)
        if not is_watched:
            loop = asyncio.get_running_loop()
            self._expiries[spec.name] = loop.call_later(_FETCHED_LIFE_SECONDS, self._delete, spec)

    def _delete(self, spec: PodSpec) -> None:
        for fetch in self._fetches:
            fetch.deleted_uids.add(spec.uid)
        # A get may already have brought a successor with the same name.
        if (known := self._specs.get(spec.name)) and known.uid == spec.uid:
            del self._specs[spec.name]
            if expiry := self._expiries.pop(spec.name, None):
                expiry.cancel()

    def _report(self, error: ApiError | DecodeError) -> None:
        code = error.code if isinstance(error, ApiError) else None
        if code != HTTPStatus.GONE and self._trouble != str(code):
            self._trouble = str(code)
            log.warning("Cannot watch this node's pods, and will keep trying: %s", error)
