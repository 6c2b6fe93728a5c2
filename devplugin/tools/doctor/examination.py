"""Gathers and judges; on a node that is still starting, again and again."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic

from devplugin.config import Config
from devplugin.hardware.cuda import SYSTEM_NOT_READY
from devplugin.kube import Api
from devplugin.tools.doctor.facts import CudaTrial, Facts
from devplugin.tools.doctor.findings import Status
from devplugin.tools.doctor.gathering import Options, gather
from devplugin.tools.doctor.report import PortReport, Report
from devplugin.tools.doctor.table import CHECKS, CUDA_START, RDMA_PORTS

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 15
_FAILED, _NO_CUDA = 1, 3


async def examine(options: Options, config: Callable[[], Config], api: Api | None) -> Report:
    """The config is asked for each time: at boot, the node's label may be heard of late."""
    end, trial = monotonic() + options.wait_s, None
    while True:
        facts = await gather(options, config(), api, trial)
        report = judge(facts)
        if isinstance(facts.cuda, CudaTrial):
            outcome = facts.cuda.outcome
            # A start that worked need not be repeated, and each that hangs may leave a process.
            trial = facts.cuda if outcome.library is not None and outcome.code is None else None
        if not (awaited := _awaited(facts, report)) or (left := end - monotonic()) <= 0:
            return report
        log.warning("Waiting up to %.0f s more for %s", left, ", ".join(awaited))
        await asyncio.sleep(min(_PAUSE_SECONDS, left))


def _awaited(facts: Facts, report: Report) -> list[str]:
    """The checks that may pass once the node has finished starting."""
    status = {result.id: result.status for result in report.checks}
    awaited = [c.id for c in CHECKS if c.comes_late and status[c.id] is Status.FAIL]
    if status[RDMA_PORTS] is Status.WARN and not report.ports:  # a card awaits its driver
        awaited.append(RDMA_PORTS)
    if isinstance(facts.cuda, CudaTrial) and facts.cuda.outcome.code == SYSTEM_NOT_READY:
        awaited.append(CUDA_START)
    return awaited


def judge(facts: Facts) -> Report:
    results = [check.run(facts) for check in CHECKS]
    failed = {result.id for result in results if result.status is Status.FAIL}
    return Report(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        exit_code=_NO_CUDA if CUDA_START in failed else _FAILED if failed else 0,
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
