"""A thin binding of CUDA's driver library, which needs no toolkit.

Only for child processes: any call may hang, and a context holds GPU memory until its process ends.
Nothing is freed for the same reason. `CUDA_VISIBLE_DEVICES` is read once, by `init`.

Run as a child process, this module tries to start CUDA and sends a `CudaStart`.
"""

import ctypes
import itertools
import os
import uuid
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import NewType

import msgspec

from devplugin.hardware import driver
from devplugin.system.parent import Parent, json_codec

LIBRARY = "libcuda.so.1"
SYSTEM_NOT_READY, DRIVER_MISMATCH, COMPAT_NOT_SUPPORTED = 802, 803, 804
_NOT_FOUND, _PEER_ACCESS_ALREADY_ENABLED = 500, 704
_DMA_BUF_SUPPORTED = 124  # a device attribute
_DMA_BUF_FD = 1  # a type of handle

Context = NewType("Context", int)


class NoCuda(Exception):
    """The library cannot be loaded. The message is the loader's."""


class CudaError(Exception):
    """A call to the library has failed."""

    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(f"{call} failed with error {code} ({name})")
        self.code = code


@dataclass(frozen=True, slots=True)
class CudaDevice:
    """A GPU that CUDA lists."""

    handle: int
    id: str
    """`GPU-<uuid>`, as NVML spells it. CUDA's order of devices is not NVML's."""


@dataclass(frozen=True, slots=True)
class Memory:
    """A block of a GPU's memory."""

    context: Context
    address: int
    size: int


class Cuda:
    """The loaded library. Its methods raise CudaError."""

    def __init__(self, driver_root: Path | None) -> None:
        """Loads the root's library or, without one, what a job would: the loader's first choice."""
        nvml = driver.find_library(driver_root) if driver_root else None
        own = nvml.with_name(LIBRARY).absolute() if nvml else None  # the two are installed together
        try:
            self._library = ctypes.CDLL(str(own) if own and own.is_file() else LIBRARY)
        except OSError as error:
            raise NoCuda(str(error)) from None

    @property
    def path(self) -> Path:
        """The file that was loaded, with links followed: its name ends in the driver's version."""
        info = (c_char_p * 4)()  # a Dl_info, which begins with the file's name
        ctypes.CDLL(None).dladdr(ctypes.cast(self._library.cuInit, c_void_p), info)
        return Path((info[0] or b"").decode(errors="replace")).resolve()

    def init(self) -> None:
        self._call("cuInit", 0)

    def devices(self) -> list[CudaDevice]:
        found = []
        for ordinal in range(self._integer("cuDeviceGetCount")):
            handle, raw = self._integer("cuDeviceGet", ordinal), ctypes.create_string_buffer(16)
            self._call("cuDeviceGetUuid", raw, handle)
            found.append(CudaDevice(handle, f"GPU-{uuid.UUID(bytes=raw.raw)}"))
        return found

    def can_access_peer(self, device: CudaDevice, peer: CudaDevice) -> bool:
        """Whether `device` can reach the memory of `peer`. It needs no context."""
        return bool(self._integer("cuDeviceCanAccessPeer", device.handle, peer.handle))

    def supports_dma_buf(self, device: CudaDevice) -> bool:
        try:
            return bool(self._integer("cuDeviceGetAttribute", _DMA_BUF_SUPPORTED, device.handle))
        except CudaError:  # a driver older than the attribute
            return False

    def context(self, device: CudaDevice) -> Context:
        """Returns the device's primary context: the same one at each call."""
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), device.handle)
        return Context(context.value or 0)

    def enable_peer_access(self, context: Context, peer: Context) -> None:
        self._enter(context)
        try:
            self._call("cuCtxEnablePeerAccess", c_void_p(peer), 0)
        except CudaError as error:
            if error.code != _PEER_ACCESS_ALREADY_ENABLED:
                raise

    def allocate(self, context: Context, size: int) -> Memory:
        self._enter(context)
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return Memory(context, address.value, size)

    def write(self, memory: Memory, data: bytes) -> None:
        """Copies `data` to the GPU, and waits for it to arrive, which the copy alone does not."""
        self._enter(memory.context)
        self._call("cuMemcpyHtoD_v2", c_uint64(memory.address), data, c_size_t(len(data)))
        self._call("cuCtxSynchronize")

    def read(self, memory: Memory, size: int) -> bytes:
        self._enter(memory.context)
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", data, c_uint64(memory.address), c_size_t(size))
        return data.raw

    def dma_buf(self, memory: Memory) -> int:
        """Returns a file descriptor through which a NIC can register the memory."""
        self._enter(memory.context)
        address, size = c_uint64(memory.address), c_size_t(memory.size)
        call = "cuMemGetHandleForAddressRange"
        return self._integer(call, address, size, _DMA_BUF_FD, c_uint64(0))

    def copy_to_peer(self, source: Memory, target: Memory, times: int = 1) -> float:
        """Copies between two GPUs, and returns the seconds that took by the GPU's clock."""
        self._enter(source.context)
        to = c_uint64(target.address), c_void_p(target.context)
        out_of = c_uint64(source.address), c_void_p(source.context)
        start, end, milliseconds = c_void_p(), c_void_p(), c_float()
        for event in start, end:
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", start, None)
        for _ in range(times):
            self._call("cuMemcpyPeerAsync", *to, *out_of, c_size_t(source.size), None)
        self._call("cuEventRecord", end, None)
        self._call("cuEventSynchronize", end)
        self._call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def _enter(self, context: Context) -> None:
        self._call("cuCtxSetCurrent", c_void_p(context))

    def _integer(self, call: str, *arguments: object) -> int:
        answer = c_int()
        self._call(call, byref(answer), *arguments)
        return answer.value

    def _call(self, call: str, *arguments: object) -> None:
        function = getattr(self._library, call, None)
        code = function(*arguments) if function else _NOT_FOUND
        if code:
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise CudaError(call, code, (name.value or b"unknown").decode(errors="replace"))


@dataclass(frozen=True)
class GpuBuffer:
    """A block of a GPU's memory for a NIC to register, with the library that can reach it."""

    cuda: Cuda
    memory: Memory
    exportable: bool
    """CUDA says that it can export the memory as a dma-buf."""


class CudaStart(msgspec.Struct, frozen=True):
    """How a trial of CUDA went. `library` is None if none could be loaded."""

    library: str | None = None
    error: str | None = None
    code: int | None = None
    gpus: tuple[str, ...] = ()
    """The IDs of those that it lists."""
    no_peer_access: tuple[tuple[str, str], ...] = ()
    dma_buf: bool = False


def _try_to_start(driver_root: Path) -> CudaStart:
    """Starts CUDA. It makes no context, so a job that starts meanwhile is unhurt."""
    try:
        # On a host, the loader's choice is the point: it is how stale libraries get into jobs.
        cuda = Cuda(None if driver_root == Path("/") else driver_root)
    except NoCuda as error:
        return CudaStart(error=str(error))
    try:
        cuda.init()
        devices = cuda.devices()
        pairs = itertools.permutations(devices, 2)
        return CudaStart(
            library=str(cuda.path),
            gpus=tuple(device.id for device in devices),
            no_peer_access=tuple((a.id, b.id) for a, b in pairs if not cuda.can_access_peer(a, b)),
            dma_buf=all(map(cuda.supports_dma_buf, devices)),
        )
    except CudaError as error:
        return CudaStart(library=str(cuda.path), error=str(error), code=error.code)


if __name__ == "__main__":
    parent = Parent(json_codec())
    root, *gpus = parent.arguments
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    parent.send(_try_to_start(Path(root)))
