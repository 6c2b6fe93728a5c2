"""What NVML says of the GPUs and their NVLink fabric."""

from collections.abc import Iterator
from dataclasses import replace

from devplugin.health import findings as health
from devplugin.health.findings import GpuHistory
from devplugin.model import Gpu, Vitals
from devplugin.model.devices import ON_A_BOARD, ON_GRACE
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.tools.doctor.checks.gpudirect import is_a
from devplugin.tools.doctor.facts import DESCRIBED, Facts, need
from devplugin.tools.doctor.findings import Findings, Moot, Skip, fail, ok, warn

NO_NVML = "No GPUs were found", "no GPU is known yet"
"""Parts of discovery's warnings that say why NVML lists nothing."""


def fabric_cure(facts: Facts) -> str:
    if any(is_a(ON_GRACE, gpu) for gpu in facts.machine.gpus):
        return "check the rack's NVLink switch trays, which run Fabric Manager, and its partitions"
    return "start nvidia-fabricmanager, of the driver's version, and read its log"


def _read(facts: Facts) -> Iterator[tuple[Gpu, Vitals]]:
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
    for gpu, vitals in _read(facts):
        # The links and the fabric have checks of their own.
        for found in health.of_gpu(
            replace(vitals, fabric_ready=None, most_nvlinks=0), GpuHistory()
        ):
            say = fail if found.fault else warn
            yield say(found.seen, found.cure or "reset the GPU or reboot the node", gpu.name)
    yield ok("no GPU shows a fault")


def nvlinks(facts: Facts) -> Findings:
    """NVML does not say how many links a GPU should have, so its siblings set the standard."""
    machine = facts.machine
    active = {g: v.nvlinks for g, v in _read(facts) if g.mig is None and not (v.lost or v.error)}
    switched = any(sum(machine.nvlinks(a.id, b.id) for b in active) > n for a, n in active.items())
    if any(gpu.mig is not None for gpu in machine.gpus) and not switched:
        raise Moot("MIG mode turns NVLinks off")
    if not any(active.values()):
        on_a_board = [gpu.name for gpu in active if is_a(ON_A_BOARD, gpu)]
        if len(on_a_board) < 2 or need(facts.kernel).in_vm:
            raise Moot("no GPU has an active NVLink")
        yield warn("no NVLink is active", fabric_cure(facts), *on_a_board)
    for gpu, count in active.items():
        most = max(n for other, n in active.items() if other.product == gpu.product)
        seen = f"{count} of {most} NVLinks are active"
        if count < most and (count or switched):
            yield fail(seen, "reset the GPU; if they stay down, have the board checked", gpu.name)
        elif count < most:
            yield warn(seen, "if it should have an NVLink bridge, reseat that", gpu.name)
    yield ok("GPUs of one product have equally many active NVLinks")


def fabric(facts: Facts) -> Findings:
    members = {gpu: v.fabric_ready for gpu, v in _read(facts) if v.fabric_ready is not None}
    if not members:
        raise Moot("these GPUs report no fabric state")
    if waiting := [gpu.name for gpu, ready in members.items() if not ready]:
        yield fail("it has not joined the NVLink fabric", fabric_cure(facts), *waiting)
    cliques = sorted({gpu.clique for gpu in members if gpu.clique})
    if len(cliques) > 1:
        seen = f"the GPUs are in different cliques: {', '.join(cliques)}"
        yield warn(seen, "unless that is meant, check the NVLink partitions")
    yield ok("the GPUs are on their fabric" + "".join(f", in clique {c}" for c in cliques))


def imex(facts: Facts) -> Findings:
    wanted = facts.config.gpus.handover.imex
    if not any(gpu.clique for gpu, _ in _read(facts)) and not wanted:
        raise Moot("NVLink does not leave this node")
    if IMEX_CHANNEL not in facts.snapshot.nvidia_nodes:
        yield (fail if wanted else warn)(
            f"there is no /dev/{IMEX_CHANNEL}, so jobs cannot use NVLink between nodes",
            "load nvidia with NVreg_CreateImexChannel0=1, and start nvidia-imex",
        )
    yield ok("IMEX channel 0 exists")
