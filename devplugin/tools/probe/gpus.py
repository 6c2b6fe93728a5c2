"""GPU memory and copies between GPUs. Only for the child."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from devplugin.hardware.cuda import Cuda, CudaDevice, Memory
from devplugin.tools.probe.messages import MARK_BYTES, MAX_MESSAGE_BYTES
from devplugin.tools.probe.results import Blocked, Obstacle

_COPY_BYTES, _COPIES = 256 << 20, 20
_DOCTOR = "Run `devplugin doctor`."


@dataclass(frozen=True)
class GpuBuffer:
    cuda: Cuda
    memory: Memory
    exportable: bool
    """As a dma-buf."""


class Gpus:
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
