"""From a GPU's MIG instances to the keys of the stand-in NVML's state."""

import math
import re

_PROFILE = re.compile(r"(?:(\d+)c\.)?(\d+)g\.(\d+)gb(.*)")
# NVML_GPU_INSTANCE_PROFILE_*, by suffix and slices.
_KINDS = {
    "": {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6},
    "+me": {1: 7, 2: 8},
    "+gfx": {1: 10, 2: 11, 4: 12, 3: 17},
    "-me": {1: 13, 2: 14},
    "+me.all": {1: 15, 2: 16},
}
_ONE_SLICE_WITH_MORE_MEMORY = 9


def of(gpu):
    if gpu.mig is None:
        return {}
    state = {"mig_mode": 1}
    if gpu.mig:
        state |= dict.fromkeys(("ecc", "remap_pending", "remap_failed"))  # not supported
    for instance in gpu.mig:
        values = _shape(gpu, instance.profile) | _ids(gpu, instance)
        values |= {"uuid": instance.id, "name": f"{gpu.product} MIG {instance.profile}"}
        state |= {f"mig{instance.index}.{key}": value for key, value in values.items()}
    return state


def _shape(gpu, profile):
    compute_slices, slices, gb, suffix = _PROFILE.fullmatch(profile).groups()
    gpu_mib = gpu.memory_mib or 80 * 1024
    eighth_gb = math.ceil(gpu_mib / 1024) / 8
    eighths = round(int(gb) / eighth_gb)
    assert abs(eighths * eighth_gb - int(gb)) <= 0.5, f"{profile} is not in eighths of {gpu}"
    kind = _KINDS[suffix][int(slices)]
    return {
        "kind": _ONE_SLICE_WITH_MORE_MEMORY if kind == 0 and eighths > 1 else kind,
        "gi_slices": slices,
        "ci_slices": compute_slices or slices,
        "memory_mib": gpu_mib * eighths // 8 - 256,  # the driver keeps some
    }


def _ids(gpu, instance):
    if not instance.capabilities:
        return {"gi": instance.index + 1, "ci": 0}
    gi, ci = (int(node.rpartition("cap")[2]) for node in instance.capabilities)
    return {"gi": (gi - 3 - 135 * gpu.minor) // 9, "ci": ci - gi - 1}
