"""Keeps one resource served and registered.

Up to 1.34 at least, a kubelet remembers only the last plugin to register a resource. It leaves the
stream of the one before open, and when *either* stream ends it drops the one that it remembers.
So a live stream does not prove that we are registered. We register again when:

- our socket is deleted or the kubelet's is replaced, as happens when a kubelet starts;
- our newest stream ends;
- another instance of this resource, or any other plugin, goes away, as it may have been the one
  remembered.

A newer kubelet remembers each plugin, but keeps the list of whichever spoke last, even when that
one has gone. So we send the list again at each registration.

Every kubelet takes lists from all the streams, and calls one plugin. So while a younger instance
serves the resource we stand by: we neither register nor send updates. Otherwise the younger would
be asked for IDs that only we list, and the two of us would keep taking the resource in turn.
"""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.deviceplugin.service import OPTIONS, Service
from devplugin.node.timeouts import CALL_SECONDS
from devplugin.system.changes import Changes
from devplugin.system.sockets import dial, is_dead, serve

log = logging.getLogger(__name__)

_REGISTER_SECONDS = 15.0  # a kubelet gives itself 10 s to call back
_STREAM_SECONDS = 2.0  # for its stream to follow a registration
_HANDOFF_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 2.0
_GRACE_SECONDS = CALL_SECONDS + 0.5  # for calls under way, whose failure would fail a pod


class Endpoint:
    """One resource's socket, and its registration with the kubelet."""

    def __init__(self, service: Service, folder: Folder, changes: Changes) -> None:
        self.service = service
        self.socket: Path | None = None
        self._folder = folder
        self._changes = changes
        self._state = ""

    async def run(self) -> None:
        """Serves until the service is closed, on a new socket whenever the last is deleted."""
        while not self.service.closed:
            self.socket = socket = self._folder.new_socket(self.service.resource)
            if not os.access(self._folder.path, os.W_OK):
                self._report(logging.WARNING, f"waiting for a writable {self._folder.path}")
                await self._until_writable()
                continue
            try:
                handler = self.service.handler(functools.partial(self._folder.superseded, socket))
                server = await serve(socket, handler)
            except OSError as error:
                self._report(logging.ERROR, str(error))
                await self._changes.until(lambda: self.service.closed, _LONGEST_PAUSE_SECONDS)
                continue
            try:
                await self._use(socket)
            finally:
                await server.stop(_GRACE_SECONDS if self.service.closed else None)

    async def _until_writable(self) -> None:
        path = self._folder.path
        await self._changes.until(lambda: self.service.closed or os.access(path, os.W_OK))

    async def _use(self, socket: Path) -> None:
        service = self.service
        async with asyncio.TaskGroup() as tasks:
            registering = tasks.create_task(self._stay_registered(socket))
            await self._changes.until(
                lambda: service.closed or service.cluttered or not os.access(socket, os.F_OK)
            )
            registering.cancel()

    async def _stay_registered(self, socket: Path) -> None:
        folder, pause = self._folder, _FIRST_PAUSE_SECONDS
        while True:
            if folder.superseded(socket):
                self._report(logging.INFO, "standing by while a younger instance serves it")
                await self._changes.until(lambda: not folder.superseded(socket))
                await self.service.backend.take_over()
                if self.service.closed:
                    return
            if is_dead(folder.kubelet_socket):
                self._report(logging.WARNING, f"waiting for {folder.kubelet_socket}")
                await self._changes.until(lambda: not is_dead(folder.kubelet_socket))
                pause = _FIRST_PAUSE_SECONDS
            has_changed = functools.partial(self._has_changed, socket, folder.epoch(socket))
            if await self._register(socket):
                since = time.monotonic()
                await self._hold(has_changed)
                if time.monotonic() - since > _LONGEST_PAUSE_SECONDS:
                    pause = _FIRST_PAUSE_SECONDS
            await self._changes.until(has_changed, pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _has_changed(self, socket: Path, epoch: object) -> bool:
        return self._folder.epoch(socket) != epoch or self._folder.superseded(socket)

    async def _register(self, socket: Path) -> bool:
        """Registers once. Returns whether a stream is, or was, open as a result."""
        service, opened = self.service, self.service.streams_opened
        was_streaming = service.streaming
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=service.resource, options=OPTIONS
        )
        try:
            async with dial(self._folder.kubelet_socket) as channel:
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary("/v1beta1.Registration/Register")
                await call(request.SerializeToString(), timeout=_REGISTER_SECONDS)
        except grpc.aio.AioRpcError as error:
            if service.streaming and "already connected" in (error.details() or ""):
                return True  # a kubelet that tells instances apart has never dropped us
            self._report(logging.WARNING, f"not registered: {error.details()!r}")
            return False
        finally:
            if was_streaming:  # a new stream begins with the list anyway
                service.send_again()

        def streams_changed() -> bool:
            return service.streams_opened > opened or service.streaming != was_streaming

        # A newer kubelet that still has our stream may accept, and open no other.
        if not await self._changes.until(streams_changed, _STREAM_SECONDS) and not was_streaming:
            self._report(logging.WARNING, "registered, but the kubelet does not ask for devices")
            return False
        if was_streaming and not service.streaming:
            # The kubelet may have hung up on the old stream just before it opens the new one.
            await self._changes.until(lambda: service.streams_opened > opened, _HANDOFF_SECONDS)
        self._report(logging.INFO, f"registered at {socket.name}")
        return True

    async def _hold(self, has_changed: Callable[[], bool]) -> None:
        """Returns when it is time to register again."""
        await self._changes.until(lambda: has_changed() or not self.service.streaming)

    def _report(self, level: int, state: str) -> None:
        if state != self._state:
            self._state = state
            log.log(level, "%s: %s", self.service.resource, state)
