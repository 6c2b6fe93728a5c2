"""Gathers the facts and runs the checks on them; on a node that is still starting, repeatedly."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Literal, TypeVar

from devplugin.config import Config
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.nri import NriStatus
from devplugin.hardware import HardwareTimeouts, Roots, discover
from devplugin.hardware.cuda import SYSTEM_NOT_READY, CudaStart
from devplugin.kube import Api
from devplugin.model import Gpu, Snapshot
from devplugin.resources import build_resources
from devplugin.system.child import Child, ChildGone
from devplugin.system.parent import json_codec
from devplugin.system.worker import Worker
from devplugin.tools.doctor import host, kubernetes
from devplugin.tools.doctor.checks import CHECKS, CUDA_START, RDMA_PORTS
from devplugin.tools.doctor.checks.rdma import COUNTER_LIMITS
from devplugin.tools.doctor.facts import (
    DESCRIBED,
    NO_KUBELET,
    CudaTrial,
    Facts,
    Holders,
    PluginFolder,
    UnknownFact,
)
from devplugin.tools.doctor.report import CheckStatus, DoctorReport, PortReport, Skip
from devplugin.topology.nccl import NcclTree
from devplugin.topology.overlay import overlay

log = logging.getLogger(__name__)
_FAILED, _NO_CUDA = 1, 3  # exit codes
T = TypeVar("T")
_KUBERNETES_SECONDS = 10
_OVERRIDE = "--cuda all tries anyway"


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """What to examine, and how long to wait for it."""

    roots: Roots = field(default_factory=Roots)
    proc: Path = Path("/proc")
    described: Snapshot | None = None
    """A machine from a file, to examine in place of this host."""
    nccl_tree: NcclTree | None = None
    kubelet_dir: Path
    state_dir: Path
    nri: Callable[[], NriStatus | None] = lambda: None
    """Asks the running plugin."""
    config_map: tuple[str, str] | None = None
    """The namespace and name of the plugin's ConfigMap."""
    cuda: Literal["free", "all", "none"] = "free"
    """Which GPUs CUDA is tried on. `free` leaves out those that pods hold."""
    timeout_s: float = 60
    """How long each source of facts may take."""
    wait_s: float = 0
    """For how long to examine again while the node may still be starting."""
    pause_s: float = 15
    """The pause between two such examinations."""


async def examine(
    options: DoctorOptions, config: Callable[[], Config], api: Api | None
) -> DoctorReport:
    """Examines the node until nothing that fails could still come right, or `wait_s` is over.

    `config` is called each time: at boot, the node's config label may arrive late.
    """
    end, trial = monotonic() + options.wait_s, None
    while True:
        facts = await gather(options, config(), api, trial)
        report = judge(facts)
        if isinstance(facts.cuda, CudaTrial):
            outcome = facts.cuda.outcome
            # A start that worked need not be repeated, and each that hangs may leave a process.
            trial = facts.cuda if outcome.library is not None and outcome.code is None else None
        awaited, left = _awaited(facts, report), end - monotonic()
        if not awaited or left <= 0:
            return report
        log.warning("Waiting up to %.0f s more for %s", left, ", ".join(awaited))
        await asyncio.sleep(min(options.pause_s, left))


def _awaited(facts: Facts, report: DoctorReport) -> list[str]:
    """Lists the checks that may pass once the node has finished starting."""
    status = {result.id: result.status for result in report.checks}
    awaited = [c.id for c in CHECKS if c.comes_late and status[c.id] is CheckStatus.FAIL]
    if status[RDMA_PORTS] is CheckStatus.WARN and not report.ports:  # a card awaits its driver
        awaited.append(RDMA_PORTS)
    if isinstance(facts.cuda, CudaTrial) and facts.cuda.outcome.code == SYSTEM_NOT_READY:
        awaited.append(CUDA_START)
    return awaited


def judge(facts: Facts) -> DoctorReport:
    """Runs every check on the facts, and returns the report."""
    results = [check.run(facts) for check in CHECKS]
    failed = {result.id for result in results if result.status is CheckStatus.FAIL}
    exit_code = _FAILED if failed else 0
    return DoctorReport(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        exit_code=_NO_CUDA if CUDA_START in failed else exit_code,
        gpus=[gpu.product or "GPU" for gpu in facts.machine.gpus],
        ports=[
            PortReport(
                nic=nic.name,
                port=port.number,
                state=port.state,
                physical_state=port.physical_state,
                link_layer=port.link_layer,
                rate_gbps=port.rate_gbps,
                offered=nic.id not in facts.resources.left_out,
            )
            for nic in facts.machine.nics
            for port in nic.ports
        ],
        checks=results,
    )


async def gather(
    options: DoctorOptions, config: Config, api: Api | None, known_cuda: CudaTrial | None = None
) -> Facts:
    """Asks each source of facts once. One that fails or hangs gives an UnknownFact."""
    roots, proc, seconds = options.roots, options.proc, options.timeout_s
    folder = Folder(options.kubelet_dir)

    async def of_host(what: str, job: Callable[[], T]) -> T | UnknownFact:
        return DESCRIBED if options.described else await _read(what, job, seconds)

    found = options.described or await discover(roots, HardwareTimeouts(start_s=seconds))
    snapshot = overlay(found, options.nccl_tree)
    machine = snapshot.machine
    system, memlock, details, functions, interfaces, addresses = await asyncio.gather(
        of_host("the kernel's state", lambda: host.kernel(roots, proc)),
        of_host("the memlock limit", lambda: host.memlock(proc)),
        of_host("the ports", lambda: host.port_details(roots.sysfs, machine.nics, COUNTER_LIMITS)),
        of_host(
            "the PCIe links", lambda: host.pcie_functions(roots.sysfs, machine.devices.values())
        ),
        of_host("the interfaces", lambda: host.interfaces(roots.sysfs)),
        of_host("the addresses", lambda: host.addresses(roots.sysfs, proc)),
    )
    resources = build_resources(snapshot, config, gpus_on_bus=snapshot.gpus_on_bus)
    out_of_reach = await _read(
        "the kubelet", lambda: kubernetes.out_of_reach(options.kubelet_dir, proc), seconds
    )
    plugin_folder: PluginFolder | UnknownFact = out_of_reach or await _read(
        str(folder.path), lambda: kubernetes.plugin_folder(folder, resources.advertised), seconds
    )
    brief_s = min(seconds, _KUBERNETES_SECONDS)
    permissions = await kubernetes.permissions(api, options.config_map, brief_s)
    nri = await _read("the plugin's status", options.nri, seconds)
    # Last, so that it is fresh when CUDA starts.
    holders = out_of_reach or await kubernetes.holders(
        machine, options.kubelet_dir, options.state_dir, brief_s
    )
    facts = Facts(
        config=config,
        snapshot=snapshot,
        resources=resources,
        in_pod="KUBERNETES_SERVICE_HOST" in os.environ,
        nccl_env={name: value for name, value in os.environ.items() if name.startswith("NCCL_")},
        kernel=system,
        memlock=memlock,
        ports=details,
        pcie=functions,
        interfaces=interfaces,
        addresses=addresses,
        plugin_folder=plugin_folder,
        permissions=permissions,
        holders=holders,
        cuda=UnknownFact("not tried yet"),
        nri=nri,
    )
    return replace(facts, cuda=known_cuda or await _try_cuda(facts, options))


async def _read(what: str, job: Callable[[], T], seconds: float) -> T | UnknownFact:
    """Runs a job that reads files in a thread of its own, which is abandoned if it hangs."""
    with Worker(what) as worker:
        try:
            return await asyncio.wait_for(worker.call(job), seconds)
        except TimeoutError:
            return UnknownFact(f"reading {what} hangs: no answer in {seconds:g} s")
        except (OSError, ValueError, LookupError) as error:
            return UnknownFact(f"reading {what} failed: {error}")


async def _try_cuda(facts: Facts, options: DoctorOptions) -> CudaTrial | UnknownFact:
    if options.described:
        return DESCRIBED
    try:
        gpus = cuda_candidates(facts, even_held=options.cuda != "free")
    except Skip as reason:
        return UnknownFact(str(reason))
    if options.cuda == "none":
        return UnknownFact("--cuda is none")
    return await cuda_trial(gpus, options.roots.driver, options.timeout_s)


def cuda_candidates(facts: Facts, even_held: bool) -> list[Gpu]:
    """Lists the GPUs that CUDA may be tried on. Raises Skip if there are none."""
    vitals = facts.snapshot.vitals
    gpus = [gpu for gpu in facts.gpus() if not (vitals[gpu.id].lost or vitals[gpu.id].error)]
    gpus = [gpu for gpu in gpus if gpu.mig is None]
    if not gpus:
        raise Skip("every GPU is in MIG mode, or does not answer")
    if even_held or (facts.holders == NO_KUBELET and not facts.in_pod):
        return gpus
    if not isinstance(facts.holders, Holders) or facts.holders.error:
        raise Skip(f"the kubelet does not say which GPUs pods hold; {_OVERRIDE}")
    free = [gpu for gpu in gpus if gpu.id not in facts.holders.devices]
    if not free:
        raise Skip(f"pods hold every GPU, or may; {_OVERRIDE}")
    return free


async def cuda_trial(gpus: Sequence[Gpu], driver_root: Path, seconds: float) -> CudaTrial:
    """Tries to start CUDA on these GPUs, in a child process."""
    ids = tuple(gpu.id for gpu in gpus)
    arguments, codec = (str(driver_root), *ids), json_codec(CudaStart)
    async with Child[CudaStart]("devplugin.hardware.cuda", *arguments, codec=codec) as child:
        try:
            outcome = await child.receive(seconds)
        except ChildGone as end:
            outcome = CudaStart(library="", error=f"the process that tried it {end}")
    if outcome is None:
        outcome = CudaStart(library="", error=f"it hangs: no answer in {seconds:g} s")
    return CudaTrial(tried=ids, outcome=outcome)
