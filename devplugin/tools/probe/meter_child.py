"""The only process of the probe that calls verbs or CUDA. It answers the requests of `meter`."""

import contextlib
import errno
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from devplugin.hardware.cuda import Cuda, CudaDevice, CudaError, GpuBuffer, Memory, NoCuda
from devplugin.system.parent import Parent, json_codec
from devplugin.tools.probe import meter
from devplugin.tools.probe.meter import MARK_BYTES, MAX_MESSAGE_BYTES
from devplugin.tools.probe.results import MAX_WORDS_LENGTH, Blocked, Obstacle

if TYPE_CHECKING:
    from devplugin.tools.probe.verbs_end import End

_COPY_BYTES, _COPIES = 256 << 20, 20
_DOCTOR = "Run `devplugin doctor`."
_NO_ROUTE = "Check that the two ports' addresses can reach each other."
_CURES = {
    errno.ENOMEM: "Raise the memlock limit (`ulimit -l`), or add the capability IPC_LOCK.",
    errno.ETIMEDOUT: _NO_ROUTE,
    errno.ENETUNREACH: _NO_ROUTE,
    errno.EHOSTUNREACH: _NO_ROUTE,
}


class _Gpus:
    """GPU memory, and copies between GPUs. CUDA is loaded on first use."""

    def __init__(self, driver_root: Path) -> None:
        self._driver_root = driver_root
        self._allocated: dict[tuple[str, int, int], Memory] = {}

    @cached_property
    def _cuda(self) -> Cuda:
        cuda = Cuda(self._driver_root)
        cuda.init()
        return cuda

    def start(self, gpu: str | None) -> None:
        cuda = self._cuda
        if gpu:
            cuda.context(self._device(gpu))

    def buffer(self, gpu: str, number: int) -> GpuBuffer:
        memory = self._memory(gpu, MAX_MESSAGE_BYTES, number)
        return GpuBuffer(self._cuda, memory, self._cuda.supports_dma_buf(self._device(gpu)))

    def copy_gbps(self, source: str, target: str) -> float:
        cuda = self._cuda
        # Without peer access the copy would still work, by way of host memory.
        if not cuda.can_access_peer(self._device(source), self._device(target)):
            raise Blocked(Obstacle("NVLink joins them, but CUDA denies peer access", _DOCTOR))
        sent, received = self._memory(source, _COPY_BYTES), self._memory(target, _COPY_BYTES)
        cuda.enable_peer_access(sent.context, received.context)
        cuda.enable_peer_access(received.context, sent.context)
        cuda.write(sent, mark := os.urandom(MARK_BYTES))
        cuda.copy_to_peer(sent, received)  # wakes the links and the clocks
        seconds = cuda.copy_to_peer(sent, received, _COPIES)
        if cuda.read(received, MARK_BYTES) != mark:
            raise Blocked(Obstacle("the copy completed, but its data did not arrive", _DOCTOR))
        return _COPIES * _COPY_BYTES * 8 / seconds / 1e9

    def _device(self, gpu: str) -> CudaDevice:
        for device in self._cuda.devices():
            if device.id == gpu:
                return device
        raise Blocked(Obstacle("NVML lists it, but CUDA does not", _DOCTOR))

    def _memory(self, gpu: str, size: int, number: int = 0) -> Memory:
        if (key := (gpu, size, number)) not in self._allocated:
            self._allocated[key] = self._cuda.allocate(self._cuda.context(self._device(gpu)), size)
        return self._allocated[key]


class _Hardware:
    """The open ends and the GPUs, which last from one request to the next."""

    def __init__(self, driver_root: Path) -> None:
        self._gpus = _Gpus(driver_root)
        self._cpus = os.sched_getaffinity(0)
        self._ends: list[End] = []

    def answer(self, request: meter.MeterRequest) -> meter.MeterAnswer:
        try:
            return self._do(request)
        except Exception as error:
            return meter.MeterAnswer(obstacle=_explained(error))

    def _do(self, request: meter.MeterRequest) -> meter.MeterAnswer:
        match request:
            case meter.Open():
                return self._open(request)
            case meter.Connect(end, to):
                self._ends[end].connect(to)
            case meter.RdmaWrite(end, seconds):
                latency_us = self._ends[end].latency_us(seconds / 10)
                return meter.MeterAnswer(gbps=self._ends[end].gbps(seconds), latency_us=latency_us)
            case meter.Verify(end):
                self._ends[end].verify()
            case meter.Close():
                while self._ends:
                    self._ends.pop().close()
            case meter.StartCuda(gpu):
                self._gpus.start(gpu)
            case meter.Copy(source, target):
                return meter.MeterAnswer(gbps=self._gpus.copy_gbps(source, target))
        return meter.MeterAnswer()

    def _open(self, request: meter.Open) -> meter.MeterAnswer:
        from devplugin.tools.probe.verbs_end import End  # pyverbs may be missing

        # Memory comes from the NUMA node of the CPU that first touches it.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, (request.cpus & self._cpus) or self._cpus)
        memory = self._gpus.buffer(request.gpu, len(self._ends)) if request.gpu else None
        end = End(request, memory)
        self._ends.append(end)
        return meter.MeterAnswer(address=end.address, via=end.via)


def _explained(error: Exception) -> Obstacle:
    """Turns any error into an obstacle, with a cure."""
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
    parent = Parent(json_codec(meter.MeterRequest))
    root, visible_gpus = parent.arguments
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    hardware = _Hardware(Path(root))
    for request in parent.requests():
        parent.send(hardware.answer(request))
