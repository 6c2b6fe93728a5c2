"""The only process of the probe that calls verbs or CUDA."""

import contextlib
import errno
import os
from pathlib import Path
from typing import TYPE_CHECKING

from devplugin.hardware.cuda import CudaError, NoCuda
from devplugin.system.parent import Parent, json_codec
from devplugin.tools.probe import messages as m
from devplugin.tools.probe.gpus import Gpus
from devplugin.tools.probe.results import MAX_WORDS_LENGTH, Blocked, Obstacle

if TYPE_CHECKING:
    from devplugin.tools.probe.verbs_end import End

_DOCTOR = "Run `devplugin doctor`."
_NO_ROUTE = "Check that the two ports' addresses can reach each other."
_CURES = {
    errno.ENOMEM: "Raise the memlock limit (`ulimit -l`), or add the capability IPC_LOCK.",
    errno.ETIMEDOUT: _NO_ROUTE,
    errno.ENETUNREACH: _NO_ROUTE,
    errno.EHOSTUNREACH: _NO_ROUTE,
}


class _Bench:
    """The open ends and the GPUs, which last from one request to the next."""

    def __init__(self, driver_root: Path) -> None:
        self._gpus = Gpus(driver_root)
        self._cpus = os.sched_getaffinity(0)
        self._ends: list[End] = []

    def answer(self, request: m.Request) -> m.Answer:
        try:
            return self._do(request)
        except Exception as error:
            return m.Answer(obstacle=_explained(error))

    def _do(self, request: m.Request) -> m.Answer:
        match request:
            case m.Open():
                return self._open(request)
            case m.Connect(end, to):
                self._ends[end].connect(to)
            case m.Write(end, seconds):
                latency_us = self._ends[end].latency_us(seconds / 10)
                return m.Answer(gbps=self._ends[end].gbps(seconds), latency_us=latency_us)
            case m.Verify(end):
                self._ends[end].verify()
            case m.Close():
                while self._ends:
                    self._ends.pop().close()
            case m.StartCuda(gpu):
                self._gpus.start(gpu)
            case m.Copy(source, target):
                return m.Answer(gbps=self._gpus.copy_gbps(source, target))
        return m.Answer()

    def _open(self, request: m.Open) -> m.Answer:
        from devplugin.tools.probe.verbs_end import End  # pyverbs may be missing

        # Memory comes from the NUMA node of the CPU that first touches it.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, request.cpus & self._cpus or self._cpus)
        memory = self._gpus.buffer(request.gpu, len(self._ends)) if request.gpu else None
        end = End(request, memory)
        self._ends.append(end)
        return m.Answer(address=end.address, via=end.via)


def _explained(error: Exception) -> Obstacle:
    said = str(error)[:MAX_WORDS_LENGTH]
    match error:
        case Blocked():
            return error.obstacle
        case ImportError():
            cure = "Use the plugin's image, or the distribution's Python with python3-pyverbs."
            return Obstacle(f"pyverbs cannot be imported ({said[:200]})", cure)
        case NoCuda():
            cure = "Give --driver-root, or the container the `compute` driver capability."
            return Obstacle(f"CUDA cannot be loaded ({said[:200]})", cure)
        case CudaError():
            return Obstacle(said, _DOCTOR)
    return Obstacle(said, _CURES.get(getattr(error, "error_code", 0), _DOCTOR))


if __name__ == "__main__":
    parent = Parent(json_codec(m.Request))
    root, visible_gpus = parent.arguments
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    bench = _Bench(Path(root))
    for request in parent.requests():
        parent.send(bench.answer(request))
