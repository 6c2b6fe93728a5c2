"""What NVML says of one GPU. Only the NVML child may import this."""

import ctypes
import uuid
from collections.abc import Callable
from typing import Any

import pynvml

from devplugin.hardware.messages import FarEnd, Identity, Link
from devplugin.model import RecoveryAction, Vitals
from devplugin.model.devices import pci_address

_GPU_IS_SICK = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NO_SUCH_THING = (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_SUPPORTED)
_NOT_TOLD = (
    *_NO_SUCH_THING,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_HIDDEN_ADDRESS = "ffff:ff:ff.0"  # the domain is four or eight Fs
_FAR_ENDS = {
    pynvml.NVML_NVLINK_DEVICE_TYPE_GPU: FarEnd.GPU,
    pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU: FarEnd.CPU,
    pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH: FarEnd.SWITCH,
}
_RECOVERY_ACTIONS = {
    0: RecoveryAction.NONE,
    1: RecoveryAction.RESET,
    2: RecoveryAction.REBOOT,
    3: RecoveryAction.DRAIN_P2P,
    4: RecoveryAction.DRAIN_AND_RESET,
    6: RecoveryAction.RESET,  # of the bus; 5 concerns the IMEX domain, not this GPU
    7: RecoveryAction.REBOOT,  # of the whole system
}


def identity(handle: object, gpu_id: str) -> Identity:
    memory = _detail(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Identity(
        uuid=gpu_id,
        pci_address=_address(vital(pynvml.nvmlDeviceGetPciInfo, handle)),
        minor=vital(pynvml.nvmlDeviceGetMinorNumber, handle),
        product=_detail(pynvml.nvmlDeviceGetName, handle),
        memory_mib=memory.total >> 20 if memory else None,
    )


def active_links(handle: object) -> tuple[list[int], set[str]]:
    """Their numbers, and why the state of any others could not be read."""
    active, errors = [], set()
    for number in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            if pynvml.nvmlDeviceGetNvLinkState(handle, number):
                active.append(number)
        except pynvml.NVMLError as error:
            if error.value in _GPU_IS_SICK:
                raise
            if error.value not in _NO_SUCH_THING:
                errors.add(str(error))
    return active, errors


def link(handle: object, number: int) -> Link:
    kind = _detail(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, number)
    remote = _detail(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, number)
    return Link(_FAR_ENDS.get(kind, FarEnd.UNKNOWN), _address(remote))


def reaches(index: int, other: int) -> bool:
    """Over NVLink."""
    try:
        a, b = map(pynvml.nvmlDeviceGetHandleByIndex, (index, other))
        status = pynvml.nvmlDeviceGetP2PStatus(a, b, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError:
        return False
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def vitals(handle: object, nvlinks: int, fabric_ready: bool | None) -> Vitals:
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    rows = vital(pynvml.nvmlDeviceGetRemappedRows, handle)
    return Vitals(
        uncorrected_ecc=vital(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        remap_pending=bool(rows[2]) if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
        recovery_action=_recovery_action(handle),
        fabric_ready=fabric_ready,
        nvlinks=nvlinks,
    )


def _recovery_action(handle: object) -> RecoveryAction | None:
    field = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    values = vital(pynvml.nvmlDeviceGetFieldValues, handle, [field])
    if not values or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return _RECOVERY_ACTIONS.get(values[0].value.uiVal)


def fabric(handle: object) -> tuple[bool | None, str | None]:
    """Whether the GPU has joined its fabric, if it has one, and then its clique."""
    for call, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),  # older drivers
    ):
        if vital(call, handle, ctypes.byref(info)) is None:
            continue
        state = info.state & 0xFF  # one byte in C; pynvml reads the padding too
        if state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
            break
        if state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status != pynvml.NVML_SUCCESS:
            return False, None
        cluster = uuid.UUID(bytes=bytes(info.clusterUuid))  # zero if the fabric ends in this node
        return True, f"{cluster}.{info.cliqueId}" if cluster.int else None
    return None, None


def vital(call: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU or driver never tells. Any other error fails the poll."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_TOLD:
            raise
        return None


def _detail(call: Callable[..., Any], *arguments: object) -> Any:
    """None after any error that leaves the GPU usable."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _GPU_IS_SICK:
            raise
        return None


def _address(pci_info: Any) -> str | None:
    address = pci_address(pci_info.busId) if pci_info else None
    return None if address and address.endswith(_HIDDEN_ADDRESS) else address
