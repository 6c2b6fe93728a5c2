"""The parent's end of a child process that makes the calls which can hang."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from typing import Self

import msgspec

from devplugin.hardware.messages import Report, Request, encode

_MAX_REPORT_BYTES = 16 << 20
_REAP_S = 2
_reports: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


class ChildGone(Exception):
    """The message completes a sentence about the child."""


class Child:
    """Runs `python -m MODULE`; a fork would inherit gRPC's threads and locks."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = (sys.executable, "-P", "-m", module, str(os.getpid()), *arguments)
        self._process: Process | OSError

    async def __aenter__(self) -> Self:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=PIPE,
                stdout=PIPE,
                limit=_MAX_REPORT_BYTES,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        except OSError as error:
            self._process = error
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()
        try:
            await self._reap()
        except asyncio.CancelledError:
            await self._reap()  # or its pipes would outlive the loop
            raise

    async def _reap(self) -> None:
        if isinstance(self._process, Process):
            # A process stuck inside a driver outlives even SIGKILL.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REAP_S):
                    await self._process.communicate()

    @property
    def alive(self) -> bool:
        return isinstance(self._process, Process) and self._process.returncode is None

    def kill(self) -> None:
        # Not `Process.kill`, which may reap the child behind the back of asyncio's watcher.
        if isinstance(self._process, Process) and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)

    async def ended(self) -> None:
        if isinstance(self._process, Process):
            await self._process.wait()

    def send(self, request: Request) -> None:
        if isinstance(self._process, Process) and self._process.stdin:
            self._process.stdin.write(encode(request))

    async def receive(self, within_s: float) -> Report | None:
        """None if it stays silent."""
        if isinstance(self._process, OSError):
            raise ChildGone(f"could not be started: {self._process.strerror}")
        assert self._process.stdout
        try:
            async with asyncio.timeout(within_s):
                line = await self._process.stdout.readline()
                if not line.endswith(b"\n"):
                    raise ChildGone(f"ended with status {await self._process.wait()}")
            return _reports.decode(line)
        except TimeoutError:
            return None
        except ValueError:
            raise ChildGone("sent a report that cannot be read") from None
