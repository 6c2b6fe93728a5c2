"""Whether CUDA starts, and whether GPUs that NVLink joins can reach each other."""

import itertools
from pathlib import PurePath

from devplugin.hardware import cuda
from devplugin.hardware.cuda import CudaStart
from devplugin.tools.doctor.checks.gpus import fabric_cure
from devplugin.tools.doctor.facts import Facts, Kernel, need
from devplugin.tools.doctor.findings import Findings, Skip, fail, ok

_DROP_COMPAT = "take it off LD_LIBRARY_PATH and ld.so.conf, or remove the cuda-compat package"


def start(facts: Facts) -> Findings:
    trial = need(facts.cuda)
    outcome, devices = trial.outcome, facts.machine.devices
    if outcome.library is None:
        if facts.in_pod:
            raise Skip("this pod has no libcuda; add `compute` to NVIDIA_DRIVER_CAPABILITIES")
        cure = "install the driver's compute libraries, or check --driver-root"
        yield fail(f"libcuda cannot be loaded: {outcome.error}", cure)
    elif outcome.error:
        yield fail(f"CUDA does not start: {outcome.error}", _cure(outcome, facts))
    elif unlisted := [devices[gpu].name for gpu in trial.tried if gpu not in outcome.gpus]:
        yield fail("CUDA does not list the GPU", "reset it; see the kernel's log", *unlisted)
    untried = [gpu.name for gpu in facts.machine.gpus if gpu.id not in trial.tried]
    left = f"; not tried on {', '.join(untried)}" if untried else ""
    yield ok(f"CUDA starts on {len(trial.tried)} GPUs{left}")


def _cure(outcome: CudaStart, facts: Facts) -> str:
    library = PurePath(outcome.library or cuda.LIBRARY)
    loaded = facts.kernel.nvidia_version if isinstance(facts.kernel, Kernel) else ""
    module = f"the kernel module {loaded}".strip()
    match outcome.code:
        case cuda.SYSTEM_NOT_READY:
            return f"the NVLink fabric is not ready: {fabric_cure(facts)}"
        case cuda.DRIVER_MISMATCH if any("compat" in part for part in library.parts[-3:-1]):
            return f"{library} is a stale compat library, unfit for {module}: {_DROP_COMPAT}"
        case cuda.DRIVER_MISMATCH:
            return (
                f"{library} does not match {module}: reboot after a driver upgrade, "
                "and look for stale compat libraries with `ldconfig -p`"
            )
        case cuda.COMPAT_NOT_SUPPORTED:
            return (
                f"{library} is newer than {module}, and these GPUs have no forward "
                f"compatibility: {_DROP_COMPAT}; after a driver upgrade, reboot"
            )
    if isinstance(facts.kernel, Kernel) and "nvidia_uvm" not in facts.kernel.modules:
        return "load nvidia_uvm (`nvidia-modprobe -u -c 0`), and look for Xids in the kernel's log"
    return "look for Xids in the kernel's log; reset the GPUs or reboot the node"


def peer_access(facts: Facts) -> Findings:
    outcome, machine = need(facts.cuda).outcome, facts.machine
    if not outcome.gpus:
        raise Skip("CUDA did not start")
    started = [gpu for gpu in machine.gpus if gpu.id in outcome.gpus]
    # Only NVLink promises it: over PCIe, many GPUs and chipsets have none by design.
    pairs = [(a, b) for a, b in itertools.combinations(started, 2) if machine.nvlinks(a.id, b.id)]
    if not pairs:
        raise Skip("NVLink joins no two of the GPUs that were tried")
    denied = set(map(frozenset, outcome.no_peer_access))
    if cut := [f"{a.name}-{b.name}" for a, b in pairs if {a.id, b.id} in denied]:
        cure = "check `nvidia-smi nvlink -s` and Fabric Manager's log; reset the GPUs"
        yield fail("NVLink joins them, but CUDA allows no peer access", cure, *cut)
    yield ok(f"all {len(pairs)} NVLink pairs have peer access")
