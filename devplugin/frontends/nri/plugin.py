"""Stays connected to the runtime, and answers its calls from memory.

The runtime creates no container while it waits for us, and an error from us would fail one. While
we are away, containers start unadjusted, and nothing can mend that afterwards.
"""

import asyncio
import contextlib
import logging
import os
import resource
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from devplugin.frontends.nri import NriStatus
from devplugin.frontends.nri import nri_pb2 as pb
from devplugin.frontends.nri.adjustment import (
    UNLIMITED,
    adjustment,
    described,
    preset_memlock,
    size,
    wanted_memlock,
)
from devplugin.frontends.nri.runtime import highest_memlock, peer_process
from devplugin.frontends.nri.ttrpc import Connection, ProtocolError
from devplugin.kube import Events
from devplugin.model import PodName
from devplugin.model.errors import printable
from devplugin.node.state import Node

log = logging.getLogger(__name__)

# We come last, to see what other plugins have set.
_US = pb.RegisterPluginRequest(plugin_name="devplugin", plugin_idx="99")
_REGISTER = pb.Call(
    service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=_US.SerializeToString()
)
_CREATE_CONTAINER = 4  # the event's number
_HANDSHAKE_SECONDS = 30
_DIAL_PAUSE_SECONDS = 0.05  # the kubelet creates containers soon after the runtime is back
_REFUSED_PAUSE_SECONDS = 2


class NriPlugin:
    """Adjusts containers while `run` runs."""

    def __init__(self, socket: Path, node: Node, events: Events | None) -> None:
        self._socket, self._node, self._events = socket, node, events
        self._runtime = ""
        self._highest_memlock: int | None = None
        self._why_away: str | None = "it has not been tried yet"
        self._handshake: asyncio.Timeout
        self._listed = pb.SynchronizeRequest()
        """The parts so far of the runtime's list of its containers."""

    def status(self) -> NriStatus:
        if self._why_away:
            away = f"NRI is not connected at {self._socket}: {self._why_away}"
            return NriStatus(trouble=f"{away}; enable NRI in the runtime, or correct the socket")
        memlock = self._memlock()
        return NriStatus(
            connected=True,
            runtime=self._runtime,
            memlock_bytes=None if memlock == UNLIMITED else memlock,
            trouble=self._memlock_trouble(),
        )

    async def run(self) -> None:
        await self._node.until_discovered()
        while True:
            try:
                await self._converse()
            except (OSError, EOFError, ProtocolError, DecodeError) as error:
                was_connected, why = self._why_away is None, _cause(error)
                if why != self._why_away:
                    log.warning("NRI: %s: %s, so containers start unadjusted", self._socket, why)
                self._why_away = why
                is_absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
                is_soon = was_connected or is_absent
                await asyncio.sleep(_DIAL_PAUSE_SECONDS if is_soon else _REFUSED_PAUSE_SECONDS)

    async def _converse(self) -> None:
        async with asyncio.timeout(_HANDSHAKE_SECONDS) as self._handshake:
            reader, writer = await asyncio.open_unix_connection(self._socket)
            with contextlib.closing(writer):
                runtime = peer_process(writer.get_extra_info("socket"))
                self._highest_memlock = highest_memlock(runtime)
                self._listed.Clear()
                await Connection(reader, writer).serve(_REGISTER, self._answer)

    def _answer(self, method: str, payload: bytes) -> bytes:
        """An empty answer changes nothing, and is valid for every call."""
        calls = {
            "Configure": self._configure,
            "Synchronize": self._synchronize,
            "CreateContainer": self._create_container,
        }
        try:
            return calls[method](payload).SerializeToString() if method in calls else b""
        except Exception:
            log.exception("A bug of ours: NRI's %s got an empty answer", method)
            return b""

    def _configure(self, payload: bytes) -> Message:
        request = pb.ConfigureRequest.FromString(payload)
        self._runtime = printable(f"{request.runtime_name} {request.runtime_version}")[:100]
        return pb.ConfigureResponse(events=1 << (_CREATE_CONTAINER - 1))

    def _synchronize(self, payload: bytes) -> Message:
        part = pb.SynchronizeRequest.FromString(payload)
        self._listed.MergeFrom(part)
        if not part.more:
            self._handshake.reschedule(None)
            self._why_away = None
            log.info("NRI: connected to %s", self._runtime)
            if trouble := self._memlock_trouble():
                log.warning("NRI: %s", trouble)
            self._report_unadjusted()
            self._listed.Clear()
        return pb.SynchronizeResponse(more=part.more)

    def _create_container(self, payload: bytes) -> Message:
        request = pb.CreateContainerRequest.FromString(payload)
        pod, container = request.pod, request.container
        if made := self._adjustment(pod, container):
            if what := described(made):
                log.info("%s/%s/%s gets %s", pod.namespace, pod.name, container.name, what)
            if (preset := preset_memlock(container)) is not None and preset < self._memlock():
                whose = "the runtime's settings or another NRI plugin"
                self._warn(pod, container, f"has only {size(preset)} locked memory, set by {whose}")
        return pb.CreateContainerResponse(adjust=made)

    def _report_unadjusted(self) -> None:
        pods = {pod.id: pod for pod in self._listed.pods}
        for container in self._listed.containers:
            pod = pods.get(container.pod_sandbox_id)
            if pod is None or container.state == pb.Container.STOPPED:
                continue
            if (missed := self._adjustment(pod, container)) and (what := described(missed)):
                when = "started while devplugin was not connected to NRI"
                self._warn(pod, container, f"{when}, and did not get {what}. Recreate the pod")

    def _warn(self, pod: pb.PodSandbox, container: pb.Container, what: str) -> None:
        name, message = PodName(pod.namespace, pod.name), f"Container {container.name} {what}."
        log.warning("%s: %s", name, message)
        if self._events:
            self._events.about_pod(name, pod.uid, "NotAdjusted", message, warning=True)

    def _adjustment(
        self, pod: pb.PodSandbox, container: pb.Container
    ) -> pb.ContainerAdjustment | None:
        state, usable_cpus = self._node.state, os.sched_getaffinity(0)
        settings, memlock = state.config.nri, self._memlock()
        return adjustment(pod, container, settings, state.snapshot, memlock, usable_cpus)

    def _memlock(self) -> int:
        wanted, highest = wanted_memlock(self._node.state.config.nri), self._highest_memlock
        return wanted if highest is None else min(wanted, highest)

    def _memlock_trouble(self) -> str | None:
        wanted, highest = wanted_memlock(self._node.state.config.nri), self._highest_memlock
        # Out of sight of the runtime we are in one of its containers, and have its hard limit.
        if highest is None and 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < wanted:
            return (
                "the runtime's process is out of sight, and if it lacks CAP_SYS_RESOURCE containers"
                " with a NIC crash-loop; run the plugin in the host's PID namespace"
            )
        if highest is not None and highest < wanted:
            return (
                "the runtime lacks CAP_SYS_RESOURCE, so containers get only its own "
                f"{size(highest)} locked memory; run it with LimitMEMLOCK=infinity"
            )
        return None


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the runtime hung up"
    if isinstance(error, OSError):
        return error.strerror or str(error) or "the runtime does not answer"
    return str(error)
