"""The other end of `sandbox`: takes a config, and then decides each question that it is sent."""

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from typing import Any

from devplugin.placement import decide
from devplugin.strategy.registry import Strategies

_PR_SET_PDEATHSIG = 1


def _messages() -> Iterator[Any]:
    while length := int.from_bytes(sys.stdin.buffer.read(4)):
        yield pickle.loads(sys.stdin.buffer.read(length))


def _main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(sys.argv[1]):
        return
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stage's `print` goes to the log

    def send(message: object) -> None:
        data = pickle.dumps(message)
        pipe.write(len(data).to_bytes(4) + data)
        pipe.flush()

    messages = _messages()
    strategies = Strategies(next(messages))
    send("ready")
    resources: Any = None
    for request, news in messages:
        resources = news or resources
        send(decide(request, resources, strategies))


if __name__ == "__main__":
    _main()
