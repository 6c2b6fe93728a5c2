"""A child process for calls that can hang or crash: NVML, verbs, CUDA and third-party stages.

A thread will not do: it cannot be killed, and one that holds the GIL stalls the event loop. The
child's own end is in `parent.py`.
"""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from typing import Generic, Self, TypeVar

from devplugin.system.parent import HEADER_BYTES, Codec

MAX_MESSAGE_BYTES = 16 << 20
_REAP_SECONDS = 2
T = TypeVar("T")


class ChildGone(Exception):
    """The child is of no more use. The text completes a sentence about it: "ended with ..."."""


class Child(Generic[T]):
    """A process that runs `python -m MODULE` and sends messages of type T.

    It is not a fork, which would inherit gRPC's threads and locks. As an async context manager it
    is started and closed.
    """

    def __init__(self, module: str, *arguments: str, codec: Codec) -> None:
        self.module = module
        self._arguments, self._codec = arguments, codec
        self._process: Process | None = None
        self._start_error: str | None = None
        self._reading = asyncio.Lock()
        self._body_bytes: int | None = None
        """The length of a message whose header has been read, and whose body has not."""

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Starts the process. If that fails, `receive` says so."""
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", self.module, str(os.getpid()), *self._arguments),
                stdin=PIPE,
                stdout=PIPE,
                limit=MAX_MESSAGE_BYTES,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        except OSError as error:
            self._start_error = error.strerror

    async def close(self) -> None:
        """Kills and reaps the process. One that is stuck in a driver stays `alive` even so."""
        self.kill()
        try:
            await self._reap()
        except asyncio.CancelledError:
            await self._reap()  # or its pipes would outlive the loop
            raise

    async def _reap(self) -> None:
        if self._process:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REAP_SECONDS), self._reading:
                    await self._process.communicate()

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def kill(self) -> None:
        # Not `Process.kill`, which may reap the child behind the back of asyncio's watcher.
        if self._process and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)

    async def ended(self) -> None:
        """Returns once the process has ended, however long that takes."""
        if self._process:
            await self._process.wait()

    def send(self, message: object) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(self._codec.frame(message))

    async def receive(self, within_s: float | None = None) -> T | None:
        """Returns the next message, or None if none comes in time. Raises ChildGone.

        A call that times out or is cancelled loses nothing: the next one gets the message.
        """
        if not self._process:
            raise ChildGone(f"could not be started: {self._start_error}")
        try:
            async with asyncio.timeout(within_s), self._reading:
                body = await self._read_body(self._process)
        except TimeoutError:
            return None
        try:
            message: T = self._codec.decode(body)
        except Exception:  # unpickling may raise anything
            raise ChildGone("sent a report that cannot be read") from None
        return message

    async def _read_body(self, process: Process) -> bytes:
        assert process.stdout
        try:
            if self._body_bytes is None:
                self._body_bytes = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
            if self._body_bytes > MAX_MESSAGE_BYTES:
                raise ChildGone("sent a report that cannot be read")
            body = await process.stdout.readexactly(self._body_bytes)
        except asyncio.IncompleteReadError:
            raise ChildGone(f"ended with status {await process.wait()}") from None
        self._body_bytes = None
        return body
