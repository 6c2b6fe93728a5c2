"""Asks each source once. One that fails or hangs gives an Unknown, and holds up no other."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

from devplugin.config import Config
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.hardware import HardwareTimeouts, Roots, discover
from devplugin.kube import Api
from devplugin.model import Snapshot
from devplugin.resources import build_resources
from devplugin.system.worker import Worker
from devplugin.tools.doctor.checks.rdma import COUNTER_LIMITS
from devplugin.tools.doctor.facts import DESCRIBED, CudaTrial, Facts, Kernel, Unknown
from devplugin.tools.doctor.findings import Skip
from devplugin.tools.doctor.sources import cuda, kernel, kubernetes, network, pcie, ports
from devplugin.topology.nccl import NcclTree
from devplugin.topology.overlay import overlay

T = TypeVar("T")
_KUBERNETES_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Options:
    roots: Roots = field(default_factory=Roots)
    proc: Path = Path("/proc")
    described: Snapshot | None = None
    nccl_tree: NcclTree | None = None
    kubelet_dir: Path
    state_dir: Path
    config_map: tuple[str, str] | None = None
    cuda: Literal["free", "all", "none"] = "free"
    timeout_s: float = 60
    wait_s: float = 0


async def gather(
    options: Options, config: Config, api: Api | None, known_cuda: CudaTrial | None = None
) -> Facts:
    roots, proc, seconds = options.roots, options.proc, options.timeout_s
    folder = Folder(options.kubelet_dir)

    async def of_host(what: str, job: Callable[[], T]) -> T | Unknown:
        return DESCRIBED if options.described else await _read(what, job, seconds)

    found = options.described or await discover(roots, HardwareTimeouts(start_s=seconds))
    snapshot = overlay(found, options.nccl_tree)
    machine = snapshot.machine
    system, memlock, details, functions, interfaces, addresses = await asyncio.gather(
        of_host("the kernel's state", lambda: kernel.kernel(roots, proc)),
        of_host("the memlock limit", lambda: kernel.memlock(proc)),
        of_host("the ports", lambda: ports.details(roots.sysfs, machine.nics, COUNTER_LIMITS)),
        of_host("the PCIe links", lambda: pcie.functions(roots.sysfs, machine.devices.values())),
        of_host("the interfaces", lambda: network.interfaces(roots.sysfs)),
        of_host("the addresses", lambda: network.addresses(roots.sysfs, proc)),
    )
    has_gpus = isinstance(system, Kernel) and bool(system.gpu_addresses)
    resources = build_resources(snapshot, config, gpus_on_bus=has_gpus)
    away = await _read(
        "the kubelet", lambda: kubernetes.out_of_reach(options.kubelet_dir, proc), seconds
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
        plugin_folder=away
        or await _read(
            str(folder.path),
            lambda: kubernetes.plugin_folder(folder, resources.advertised),
            seconds,
        ),
        permissions=await kubernetes.permissions(
            api, options.config_map, min(seconds, _KUBERNETES_SECONDS)
        ),
        holders=away
        or await kubernetes.holders(
            machine, options.kubelet_dir, options.state_dir, min(seconds, _KUBERNETES_SECONDS)
        ),  # last, so that it is fresh when CUDA starts
        cuda=Unknown("--cuda is none"),
    )
    return replace(facts, cuda=known_cuda or await _try_cuda(facts, options))


async def _try_cuda(facts: Facts, options: Options) -> CudaTrial | Unknown:
    if options.described:
        return DESCRIBED
    try:
        gpus = cuda.candidates(facts, even_held=options.cuda != "free")
    except Skip as reason:
        return Unknown(str(reason))
    if options.cuda == "none":
        return facts.cuda
    return await cuda.trial(gpus, options.roots.driver, options.timeout_s)


async def _read(what: str, job: Callable[[], T], seconds: float) -> T | Unknown:
    with Worker(what) as worker:
        try:
            return await asyncio.wait_for(worker.call(job), seconds)
        except TimeoutError:
            return Unknown(f"reading {what} hangs: no answer in {seconds:g} s")
        except (OSError, ValueError, LookupError) as error:
            return Unknown(f"reading {what} failed: {error}")
