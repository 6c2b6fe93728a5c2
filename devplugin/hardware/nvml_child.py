"""The only process that calls NVML. Each GPU has one thread, so a hang stops that GPU alone."""

import ctypes
import os
import platform
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pynvml

from devplugin.hardware.messages import (
    FarEnd,
    FindPeers,
    GpuCount,
    GpuFailure,
    GpuReading,
    Link,
    Peers,
    Report,
    ScanGpus,
    Unavailable,
)
from devplugin.hardware.parent import Parent
from devplugin.model.pci import pci_address

_LIBRARY = "libnvidia-ml.so.1"
_MULTIARCH = f"lib/{platform.machine()}-linux-gnu"
_LIBRARY_DIRS = ("usr/lib64", f"usr/{_MULTIARCH}", "lib64", _MULTIARCH, "usr/lib")
_MAX_SYMLINKS = 8

_GPU_IS_SICK = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NO_SUCH_LINK = (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_SUPPORTED)
_HIDDEN_ADDRESS = "ffff:ff:ff.0"  # the domain is four or eight Fs
_FAR_ENDS = {
    pynvml.NVML_NVLINK_DEVICE_TYPE_GPU: FarEnd.GPU,
    pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU: FarEnd.CPU,
    pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH: FarEnd.SWITCH,
}


class Server:
    def __init__(self, parent: Parent, driver_root: Path) -> None:
        self._parent, self._driver_root = parent, driver_root
        self._threads = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))

    def run(self) -> None:
        for request in self._parent.requests():
            match request:
                case ScanGpus():
                    self._scan()
                case FindPeers(index, among):
                    self._on_gpu(index, partial(_find_peers, index, among))

    def _scan(self) -> None:
        try:
            _preload(self._driver_root)
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError_LibraryNotFound:
            where = f"under the driver root {self._driver_root} nor on the library path"
            self._parent.send(Unavailable(f"{_LIBRARY} is neither {where}; check --driver-root"))
        except (pynvml.NVMLError, OSError) as error:
            self._parent.send(Unavailable(f"NVML did not start ({error})"))
        else:
            self._parent.send(GpuCount(count))
            for index in range(count):
                self._on_gpu(index, partial(_read_gpu, index))

    def _on_gpu(self, index: int, job: Callable[[], Report]) -> None:
        def report() -> None:
            try:
                self._parent.send(job())
            except Exception as error:  # the executor would swallow it, and look like a hang
                self._parent.send(GpuFailure(index, f"NVML failed on it ({error})"))

        self._threads[index].submit(report)


def _preload(root: Path) -> None:
    """pynvml loads the library by name, and so gets the one that is loaded already."""
    for directory in _LIBRARY_DIRS:
        path = root / directory / _LIBRARY
        for _ in range(_MAX_SYMLINKS):
            if path.is_symlink():  # Debian's are absolute, and mean the host's root
                target = path.readlink()
                path = root / target.relative_to("/") if target.root else path.parent / target
        if path.is_file():
            ctypes.CDLL(str(path.absolute()))
            return


def _read_gpu(index: int) -> GpuReading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    links, link_errors = _read_links(handle)
    return GpuReading(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        pci_address=_address(_optional(pynvml.nvmlDeviceGetPciInfo, handle)),
        minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        product=_optional(pynvml.nvmlDeviceGetName, handle),
        memory_mib=memory.total >> 20 if memory else None,
        links=tuple(links),
        link_errors=tuple(link_errors),
    )


def _read_links(handle: object) -> tuple[list[Link], list[str]]:
    links, errors = [], []
    for number in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            active = pynvml.nvmlDeviceGetNvLinkState(handle, number)
        except pynvml.NVMLError as error:
            if error.value in _GPU_IS_SICK:
                raise
            if error.value not in _NO_SUCH_LINK:
                errors.append(str(error))
            continue
        if active:
            kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, number)
            remote = _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, number)
            links.append(Link(_FAR_ENDS.get(kind, FarEnd.UNKNOWN), _address(remote)))
    return links, errors


def _find_peers(index: int, among: tuple[int, ...]) -> Peers:
    handle = pynvml.nvmlDeviceGetHandleByIndex

    def reaches(other: int) -> bool:
        nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        status = pynvml.nvmlDeviceGetP2PStatus(handle(index), handle(other), nvlink)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    return Peers(index, frozenset(filter(reaches, among)))


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU or driver does not tell."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _GPU_IS_SICK:
            raise
        return None


def _address(pci_info: Any) -> str | None:
    address = pci_address(pci_info.busId) if pci_info else None
    return None if address and address.endswith(_HIDDEN_ADDRESS) else address


if __name__ == "__main__":
    parent = Parent()
    Server(parent, Path(parent.arguments[0])).run()
    os._exit(0)  # an orderly exit would wait for threads that hang
