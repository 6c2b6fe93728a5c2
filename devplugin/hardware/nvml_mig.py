"""What NVML says of one GPU's MIG instances. Only the NVML child may import this."""

import math
import re
from typing import Any

import pynvml

from devplugin.hardware.messages import MigLayout
from devplugin.hardware.nvml_calls import vital
from devplugin.model import MigInstance

# A gap in the indexes, or an instance that was destroyed between two calls.
_GONE = pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT
_NO_ACCESS = "the container needs both SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all"
_PROFILE_IN_NAME = re.compile(r"mig ((?:\d+c\.)?\d+g\.\d+gb(?:[+-][a-z]+(?:\.[a-z]+)*)?)$")
# By NVML_GPU_INSTANCE_PROFILE_*, as numbers because older bindings lack the later names.
_SUFFIXES = {
    **dict.fromkeys((0, 1, 2, 3, 4, 5, 6, 9), ""),
    **dict.fromkeys((7, 8), "+me"),
    **dict.fromkeys((10, 11, 12, 17), "+gfx"),
    **dict.fromkeys((13, 14), "-me"),
    **dict.fromkeys((15, 16), "+me.all"),
}
# The shape of /proc/driver/nvidia-caps/mig-minors, which lists every instance that could exist.
_FIRST_MINOR, _GPUS, _GPU_INSTANCES, _COMPUTE_INSTANCES = 3, 32, 15, 8


class MigReader:
    """Reads one GPU at each poll. Naming an instance takes many calls, so names are kept."""

    def __init__(self) -> None:
        self._profiles: dict[object, str] = {}

    def read(self, gpu: object, minor: int | None) -> MigLayout | None:
        """None unless the GPU is in MIG mode. A mode that is only pending does not count."""
        mode = vital(pynvml.nvmlDeviceGetMigMode, gpu)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
        known, self._profiles = self._profiles, {}
        instances, error = [], None
        for index in range(vital(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
            try:
                instances.append(self._instance(gpu, minor, index, known))
            except pynvml.NVMLError_NoPermission:
                error = _NO_ACCESS
            except pynvml.NVMLError_NotSupported:
                error = "NVML does not describe them"
            except pynvml.NVMLError as failure:
                if failure.value not in _GONE:
                    raise
        if not instances and _kept_from_us(gpu):
            error = _NO_ACCESS
        return MigLayout(tuple(instances), error)

    def _instance(
        self, gpu: object, minor: int | None, index: int, known: dict[object, str]
    ) -> MigInstance:
        handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
        shape = pynvml.nvmlDeviceGetAttributes(handle)
        key = uuid, gpu_instance, bytes(shape)  # nothing promises a new UUID for a new shape
        profile = known.get(key) or _profile(gpu, gpu_instance, shape) or _profile_in_name(handle)
        self._profiles[key] = profile
        return MigInstance(
            id=uuid,
            index=index,
            profile=profile,
            capabilities=capabilities(minor, gpu_instance, compute_instance),
        )


def capabilities(minor: int | None, gpu_instance: int, compute_instance: int) -> tuple[str, ...]:
    """The nodes of a GPU instance and of a compute instance in it; none if the driver has none."""
    if minor is None or minor >= _GPUS:
        return ()
    if gpu_instance >= _GPU_INSTANCES or compute_instance >= _COMPUTE_INSTANCES:
        return ()
    first = _FIRST_MINOR + (minor * _GPU_INSTANCES + gpu_instance) * (1 + _COMPUTE_INSTANCES)
    return tuple(f"nvidia-caps/nvidia-cap{n}" for n in (first, first + 1 + compute_instance))


def nominal_gb(instance_mib: int, gpu_bytes: int) -> int:
    """The size in a profile's name: whole eighths of the GPU's whole GiB; a half rounds up."""
    eighths = math.ceil(8 * (instance_mib << 20) / gpu_bytes)
    return (eighths * math.ceil(gpu_bytes / 2**30) + 4) // 8


def _profile(gpu: object, gpu_instance: int, shape: Any) -> str | None:
    """As NVIDIA's plugin names it. None if a call that needs privileges is refused."""
    memory = vital(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    suffix = _suffix(gpu, gpu_instance)
    if not memory or suffix is None:
        return None
    slices, compute_slices = shape.gpuInstanceSliceCount, shape.computeInstanceSliceCount
    part = "" if compute_slices == slices else f"{compute_slices}c."
    return f"{part}{slices}g.{nominal_gb(shape.memorySizeMB, memory.total)}gb{suffix}"


def _suffix(gpu: object, gpu_instance: int) -> str | None:
    handle = vital(pynvml.nvmlDeviceGetGpuInstanceById, gpu, gpu_instance)
    if handle and (info := vital(pynvml.nvmlGpuInstanceGetInfo, handle)):
        for kind, suffix in _SUFFIXES.items():  # a profile's ID is not its kind, and varies by GPU
            profile = vital(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, kind, 1)
            if profile and profile.id == info.profileId:
                return suffix
    return None


def _profile_in_name(handle: object) -> str:
    """The driver's own word for it: `NVIDIA H100 80GB HBM3 MIG 1g.10gb+me`."""
    if found := _PROFILE_IN_NAME.search(pynvml.nvmlDeviceGetName(handle).lower()):
        return found[1]
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def _kept_from_us(gpu: object) -> bool:
    """Instances that we may not open look like gaps, but then the GPU's memory is refused too."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(gpu)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_NO_PERMISSION)
    return False
