"""Checks of the GPUs: what NVML says of them and their NVLink fabric, and whether CUDA starts."""

import itertools
from collections.abc import Iterator
from pathlib import PurePath

from msgspec.structs import replace

from devplugin.hardware import cuda
from devplugin.hardware.cuda import CudaStart
from devplugin.health import findings as health
from devplugin.health.findings import GpuHistory
from devplugin.model import Gpu, Vitals
from devplugin.model.devices import ON_A_BOARD, ON_GRACE
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.tools.doctor.checks.gpudirect import is_a
from devplugin.tools.doctor.facts import DESCRIBED, Facts, Kernel, need
from devplugin.tools.doctor.report import Findings, NotApplicable, Skip, fail, ok, warn

NO_NVML = "No GPUs were found", "no GPU is known yet"
"""Parts of discovery's warnings that say why NVML lists nothing."""
_DROP_COMPAT = "take it off LD_LIBRARY_PATH and ld.so.conf, or remove the cuda-compat package"


def _fabric_cure(facts: Facts) -> str:
    if any(is_a(ON_GRACE, gpu) for gpu in facts.machine.gpus):
        return "check the rack's NVLink switch trays, which run Fabric Manager, and its partitions"
    return "start nvidia-fabricmanager, of the driver's version, and read its log"


def _vitals(facts: Facts) -> Iterator[tuple[Gpu, Vitals]]:
    gpus = facts.gpus()
    if facts.snapshot.described:
        raise Skip(DESCRIBED.reason)
    return ((gpu, facts.snapshot.vitals[gpu.id]) for gpu in gpus)


def driver(facts: Facts) -> Findings:
    kernel, listed = need(facts.kernel), {gpu.pci_address for gpu in facts.machine.gpus}
    if facts.in_job:
        yield ok(f"NVML lists {len(facts.gpus())} GPUs in this pod")
        return
    if kernel.gpu_addresses and not listed:
        causes = [text for text in facts.snapshot.warnings if any(p in text for p in NO_NVML)]
        cure = "load NVIDIA's driver; in a pod, check the runtime class or --driver-root"
        yield fail(causes[0].rstrip(".") if causes else "NVML lists no GPUs", cure)
        return
    gpus = facts.gpus()
    if None not in listed and (unlisted := [a for a in kernel.gpu_addresses if a not in listed]):
        cure = "look for NVRM in the kernel's log; reset the GPU or reboot"
        yield fail("the GPU is on the PCI bus, but NVML does not list it", cure, *unlisted)
    yield ok(f"NVML lists {len(gpus)} GPUs; driver {kernel.nvidia_version or 'version unknown'}")


def faults(facts: Facts) -> Findings:
    for gpu, vitals in _vitals(facts):
        # The links and the fabric have checks of their own.
        own = replace(vitals, fabric_ready=None, fabric_health=0, most_nvlinks=0)
        for found in health.of_gpu(own, GpuHistory()):
            say = fail if found.fault else warn
            yield say(found.seen, found.cure or "reset the GPU or reboot the node", gpu.name)
    yield ok("no GPU shows a fault")


def nvlinks(facts: Facts) -> Findings:
    """Compares each GPU's NVLinks with its siblings': NVML does not say how many it should have."""
    machine = facts.machine
    active = {g: v.nvlinks for g, v in _vitals(facts) if g.mig is None and not (v.lost or v.error)}
    # Through an NVSwitch, each link leads to every peer, so the pairs' links outnumber a GPU's own.
    switched = any(sum(machine.nvlinks(a.id, b.id) for b in active) > n for a, n in active.items())
    if any(gpu.mig is not None for gpu in machine.gpus) and not switched:
        raise NotApplicable("MIG mode turns NVLinks off")
    if not any(active.values()):
        on_a_board = [gpu.name for gpu in active if is_a(ON_A_BOARD, gpu)]
        if len(on_a_board) < 2 or need(facts.kernel).in_vm:
            raise NotApplicable("no GPU has an active NVLink")
        yield warn("no NVLink is active", _fabric_cure(facts), *on_a_board)
    for gpu, count in active.items():
        most = max(n for other, n in active.items() if other.product == gpu.product)
        seen = f"{count} of {most} NVLinks are active"
        if count < most and (count or switched):
            yield fail(seen, "reset the GPU; if they stay down, have the board checked", gpu.name)
        elif count < most:
            yield warn(seen, "if it should have an NVLink bridge, reseat that", gpu.name)
    yield ok("GPUs of one product have equally many active NVLinks")


def fabric(facts: Facts) -> Findings:
    members = {gpu: v.fabric_ready for gpu, v in _vitals(facts) if v.fabric_ready is not None}
    if not members:
        raise NotApplicable("these GPUs report no fabric state")
    if waiting := [gpu.name for gpu, ready in members.items() if not ready]:
        yield fail("it has not joined the NVLink fabric", _fabric_cure(facts), *waiting)
    for gpu, vitals in _vitals(facts):
        for found in health.of_fabric(vitals.fabric_health):
            yield (fail if found.fault else warn)(found.seen, found.cure, gpu.name)
    cliques = sorted({gpu.clique for gpu in members if gpu.clique})
    if len(cliques) > 1:
        seen = f"the GPUs are in different cliques: {', '.join(cliques)}"
        yield warn(seen, "unless that is meant, check the NVLink partitions")
    yield ok("the GPUs are on their fabric" + "".join(f", in clique {c}" for c in cliques))


def imex(facts: Facts) -> Findings:
    wanted = facts.config.gpus.handover.imex
    if not any(gpu.clique for gpu, _ in _vitals(facts)) and not wanted:
        raise NotApplicable("NVLink does not leave this node")
    if IMEX_CHANNEL not in facts.snapshot.nvidia_nodes:
        yield (fail if wanted else warn)(
            f"there is no /dev/{IMEX_CHANNEL}, so jobs cannot use NVLink between nodes",
            "load nvidia with NVreg_CreateImexChannel0=1, and start nvidia-imex",
        )
    yield ok("IMEX channel 0 exists")


def cuda_start(facts: Facts) -> Findings:
    trial = need(facts.cuda)
    outcome, names = trial.outcome, {gpu.id: gpu.name for gpu in facts.machine.gpus}
    if outcome.library is None:
        if facts.in_pod:
            raise Skip("this pod has no libcuda; add `compute` to NVIDIA_DRIVER_CAPABILITIES")
        cure = "install the driver's compute libraries, or check --driver-root"
        yield fail(f"libcuda cannot be loaded: {outcome.error}", cure)
    elif outcome.error:
        yield fail(f"CUDA does not start: {outcome.error}", _cuda_cure(outcome, facts))
    elif unlisted := [names.get(gpu, gpu) for gpu in trial.tried if gpu not in outcome.gpus]:
        yield fail("CUDA does not list the GPU", "reset it; see the kernel's log", *unlisted)
    untried = [name for gpu, name in names.items() if gpu not in trial.tried]
    left = f"; not tried on {', '.join(untried)}" if untried else ""
    yield ok(f"CUDA starts on {len(trial.tried)} GPUs{left}")


def _cuda_cure(outcome: CudaStart, facts: Facts) -> str:
    library = PurePath(outcome.library or cuda.LIBRARY)
    loaded = facts.kernel.nvidia_version if isinstance(facts.kernel, Kernel) else ""
    module = f"the kernel module {loaded}".strip()
    match outcome.code:
        case cuda.SYSTEM_NOT_READY:
            return f"the NVLink fabric is not ready: {_fabric_cure(facts)}"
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
