"""The parent's end of a child process that makes the calls which can hang."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE, Process
from dataclasses import dataclass
from typing import Self

import msgspec

from devplugin.hardware.messages import Report, Request, encode

_MAX_REPORT_BYTES = 16 << 20
_REAP_S = 2
_reports: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


@dataclass(frozen=True, kw_only=True, slots=True)
class Patience:
    """How long a child may be silent."""

    start_s: float = 60
    """Before its first report. Without persistence mode, NVML is slow to start."""
    report_s: float = 15
    """Between later reports."""


class NoReport(Exception):
    """The child is silent or gone. The message completes a sentence about it."""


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
        if isinstance(self._process, Process):
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            # A process stuck inside a driver outlives even SIGKILL.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.communicate(), _REAP_S)

    def send(self, request: Request) -> None:
        if isinstance(self._process, Process) and self._process.stdin:
            self._process.stdin.write(encode(request))

    async def receive(self, within_s: float) -> Report:
        if isinstance(self._process, OSError):
            raise NoReport(f"could not be started: {self._process.strerror}")
        assert self._process.stdout
        try:
            async with asyncio.timeout(within_s):
                line = await self._process.stdout.readline()
                if not line.endswith(b"\n"):
                    raise NoReport(f"ended with status {await self._process.wait()}")
        except TimeoutError:
            raise NoReport(f"gave no answer in {within_s:g} s") from None
        return _reports.decode(line)
