"""Posts Kubernetes Events in the background. Excess and failures are dropped."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime
from typing import Any

from devplugin.kube.api import Api, ApiError
from devplugin.model import PodSpec
from devplugin.model.errors import printable

log = logging.getLogger(__name__)

_MOST_WAITING = 64
_MAX_MESSAGE_CHARACTERS = 1000
_POST_SECONDS = 10
_BURST = 16
_PAUSE_SECONDS = 1.0  # between posts after a burst, for every node shares the API server


class Events:
    """A queue of Events, which `run` posts."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_MOST_WAITING)

    def about_node(self, reason: str, message: str, *, warning: bool) -> None:
        # `kubectl describe node` looks for the node's name as the UID, as the kubelet writes it.
        name = self._api.node_name
        self._add("default", {"kind": "Node", "name": name, "uid": name}, reason, message, warning)

    def about_pod(self, pod: PodSpec, reason: str, message: str) -> None:
        involved = {"kind": "Pod", "uid": pod.uid, **pod.name._asdict()}
        self._add(pod.name.namespace, involved, reason, message, warning=True)

    async def run(self) -> None:
        loop, refusal, due = asyncio.get_running_loop(), "", 0.0
        while True:
            event = await self._waiting.get()
            due = max(due, loop.time() - _BURST * _PAUSE_SECONDS) + _PAUSE_SECONDS
            await asyncio.sleep(due - loop.time())
            path = f"/api/v1/namespaces/{event['metadata']['namespace']}/events"
            try:
                await self._api.post(path, event, _POST_SECONDS)
            except ApiError as error:
                if refusal != str(error.code):
                    log.warning("Cannot post Events: %s", error)
                refusal = str(error.code)
            else:
                refusal = ""

    def _add(
        self, namespace: str, involved: dict[str, str], reason: str, message: str, warning: bool
    ) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": namespace, "generateName": "devplugin-"},
            "involvedObject": {"apiVersion": "v1", **involved},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": printable(message)[:_MAX_MESSAGE_CHARACTERS],
            "source": {"component": "devplugin", "host": self._api.node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)
