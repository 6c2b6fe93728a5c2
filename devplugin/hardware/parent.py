"""A child's end of the pipes to its parent."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator

import msgspec

from devplugin.hardware.messages import Report, Request, encode

_PR_SET_PDEATHSIG = 1


class Parent:
    """Made first thing in a child, which from then on dies with its parent."""

    def __init__(self) -> None:
        pid, *self.arguments = sys.argv[1:]
        # Watching the pipe is not enough: a call that hangs may hold the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != int(pid):
            sys.exit()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a library prints must not land among the reports
        self._lock = threading.Lock()

    def requests(self) -> Iterator[Request]:
        return map(msgspec.json.Decoder(Request).decode, sys.stdin.buffer)

    def send(self, report: Report) -> None:
        with self._lock:
            self._pipe.write(encode(report))
            self._pipe.flush()
