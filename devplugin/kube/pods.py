"""The specs of this node's pods, kept by a watch and topped up by direct gets."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote

from msgspec import DecodeError

from devplugin.kube.api import Api, ApiError
from devplugin.kube.manifests import PodManifest
from devplugin.kube.watch import Watch
from devplugin.model import PodName, PodSpec
from devplugin.model.errors import decode_json

log = logging.getLogger(__name__)

_HEAD_START_SECONDS = 0.002
_CONCURRENT_GETS = 8


def pod_path(name: PodName) -> str:
    return "/api/v1/namespaces/{}/pods/{}".format(*(quote(part, safe="") for part in name))


async def get_pod(api: Api, name: PodName, seconds: float) -> PodManifest:
    return decode_json(await api.get(pod_path(name), {}, seconds), PodManifest)


@dataclass(eq=False)
class _Fetch:
    """One call of `Pods.fetch`. Either the watch or a get may settle each name."""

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
    """A cache of this node's pods, kept while `watch` runs."""

    def __init__(self, api: Api, fetched_life_seconds: float = 60) -> None:
        """A pod that only a get has shown expires, since no watch may ever report its deletion."""
        self._api, self._fetched_life_seconds = api, fetched_life_seconds
        query = {"fieldSelector": f"spec.nodeName={api.node_name}"}
        what = f"the pods of node {api.node_name}"
        self.watch = Watch(api, "/api/v1/pods", query, PodManifest, self, what=what)
        self._specs: dict[PodName, PodSpec] = {}
        self.without_devices: set[PodName] = set()
        """The pods that request none, which are most of them."""
        self._expiries: dict[PodName, asyncio.TimerHandle] = {}
        self._fetches: set[_Fetch] = set()
        self._gets: set[asyncio.Task[None]] = set()

    @property
    def specs(self) -> Mapping[PodName, PodSpec]:
        return self._specs

    @property
    def watching(self) -> bool:
        """Whether a watch is open. While none is, `specs` may be out of date."""
        return self.watch.live

    @property
    def current(self) -> bool:
        """Whether `specs` has been listed, and nothing has failed since."""
        return self.watch.current

    async def fetch(self, names: Collection[PodName], seconds: float) -> bool:
        """Brings these pods' specs up to date. False if `seconds` ran out first. Never raises."""
        if not names:
            return True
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
        return time.monotonic() < deadline

    async def gone(self, pods: Mapping[str, PodName], seconds: float) -> frozenset[str]:
        """Those of these UIDs that the API server denies having. Never raises.

        A pod that the cache lacks may only be newer than the cache, so each is asked for.
        """
        cached = {spec.uid for spec in self._specs.values()}
        found = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for uid in pods.keys() - cached:
                    if await self._is_gone(pods[uid], uid, seconds):
                        found.add(uid)
        return frozenset(found)

    async def _is_gone(self, name: PodName, uid: str, seconds: float) -> bool:
        try:
            return (await get_pod(self._api, name, seconds)).metadata.uid != uid
        except ApiError as error:
            return error.code == HTTPStatus.NOT_FOUND
        except DecodeError:
            return False

    async def answers_about(self, name: PodName, seconds: float) -> bool:
        """Whether a get of this pod has an answer in time, even if that is a refusal."""
        try:
            async with asyncio.timeout(seconds):
                await get_pod(self._api, name, seconds)
        except ApiError as error:
            return error.code is not None
        except (TimeoutError, DecodeError):
            return False
        return True

    async def _get_each(self, queue: list[PodName], fetch: _Fetch, seconds: float) -> None:
        while queue:
            if (name := queue.pop()) in fetch.missing:
                pod = await self._get(name, seconds)
                # Whatever the watch has delivered meanwhile may be newer.
                if pod and name in fetch.missing and pod.uid not in fetch.deleted_uids:
                    self._store_fetched(pod)
                fetch.settle(name)

    async def _get(self, name: PodName, seconds: float) -> PodSpec | None:
        try:
            pod = await get_pod(self._api, name, seconds)
        except (ApiError, DecodeError) as error:
            log.debug("No spec for %s: %s", name, error)  # a static pod has none yet
            return None
        return pod.to_model() if pod.spec.node_name == self._api.node_name else None

    def replace(self, objects: list[PodManifest]) -> None:
        listed = {spec.name: spec for spec in map(PodManifest.to_model, objects)}
        for name in self._specs.keys() - listed.keys() - self._expiries.keys():
            self._delete(self._specs[name])
        for spec in listed.values():
            self._store(spec)

    def put(self, changed: PodManifest) -> None:
        self._store(changed.to_model())

    def delete(self, gone: PodManifest) -> None:
        self._delete(gone.to_model())

    def _store(self, spec: PodSpec) -> None:
        if expiry := self._expiries.pop(spec.name, None):
            expiry.cancel()
        self._specs[spec.name] = spec
        if spec.wants_devices:
            self.without_devices.discard(spec.name)
        else:
            self.without_devices.add(spec.name)
        for fetch in self._fetches:
            fetch.settle(spec.name)

    def _store_fetched(self, spec: PodSpec) -> None:
        is_watched = spec.name in self._specs and spec.name not in self._expiries
        self._store(spec)
        if not is_watched:
            loop = asyncio.get_running_loop()
            self._expiries[spec.name] = loop.call_later(
                self._fetched_life_seconds, self._delete, spec
            )

    def _delete(self, spec: PodSpec) -> None:
        for fetch in self._fetches:
            fetch.deleted_uids.add(spec.uid)
        # A get may already have brought a successor with the same name.
        if (known := self._specs.get(spec.name)) and known.uid == spec.uid:
            del self._specs[spec.name]
            self.without_devices.discard(spec.name)
            if expiry := self._expiries.pop(spec.name, None):
                expiry.cancel()
