"""What is wrong with a device at this moment, gravest first. Nothing here remembers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low

from devplugin.config import Health
from devplugin.health import xids
from devplugin.health.saved import History
from devplugin.model import LinkLayer, Nic, Port, RecoveryAction, Vitals


@dataclass(frozen=True, slots=True)
class Finding:
    reason: str
    seen: str
    cure: str = ""
    fault: bool = True
    """False if the device is only degraded."""
    xid: int | None = None
    since: float | None = None
    """Where the cause has a time of its own."""

    @property
    def detail(self) -> str:
        return f"{self.seen}; {self.cure}" if self.cure else self.seen


MISSING = Finding("missing", "the device has gone from this node")
NO_DRIVER = Finding("no_driver", "NVML does not start, or lists no GPUs", "check NVIDIA's driver")
HIDDEN = Finding("hidden", "the host cannot see it, and no pod holds it", "check its namespace")

_RESET = "reset the GPU"
_RECOVERY = {
    RecoveryAction.RESET: _RESET,
    RecoveryAction.REBOOT: "reboot the node",
    RecoveryAction.DRAIN_P2P: "stop the jobs that use its peer-to-peer links",
    RecoveryAction.DRAIN_AND_RESET: "let its jobs end, then reset the GPU",
}


def of_gpu(vitals: Vitals, history: History) -> Iterator[Finding]:
    if vitals.lost:
        yield Finding("lost", "the driver cannot reach the GPU", "reset it or reboot the node")
    for number, since in history.xids.items():
        cure = f"{_RESET}, then run `devplugin clear` if it stays out"
        yield Finding("xid", xids.describe(number), cure, xid=number, since=since)
    if vitals.error:
        yield Finding("unresponsive", f"NVML cannot poll the GPU: {vitals.error}")
        return
    if vitals.remap_failed:
        yield Finding("remap_failed", "a bad memory row could not be remapped", "replace the GPU")
    if (action := vitals.recovery_action) in _RECOVERY:
        yield Finding("recovery_action", f"the driver asks for {action}", _RECOVERY[action])
    # A contained error is counted, and has its row remapped, like any other; yet the GPU is sound.
    if vitals.uncorrected_ecc:
        seen = f"{'contained' if history.contained else 'uncorrected'} ECC errors"
        yield Finding("ecc", f"{seen} since the last reset", _RESET, fault=not history.contained)
    if vitals.remap_pending:
        can_wait = history.contained or action is RecoveryAction.NONE
        yield Finding("remap_pending", "a memory row awaits remapping", _RESET, fault=not can_wait)
    if vitals.fabric_ready is False:
        yield Finding("fabric_not_ready", "not yet on the NVLink fabric", "check Fabric Manager")
    if vitals.nvlinks < vitals.most_nvlinks:
        seen = f"{vitals.nvlinks} of {vitals.most_nvlinks} NVLinks are active"
        yield Finding("nvlink_down", seen, fault=False)


Kind = tuple[str | None, str | None, frozenset[LinkLayer]]


def of_nic(
    nic: Nic,
    settings: Health,
    *,
    described: bool,
    best: Mapping[int, float],
    usual: Mapping[Kind, float],
) -> Iterator[Finding]:
    """`best` is the highest rate seen on each of its ports; `usual` is from `usual_rates`."""
    down = [port for port in nic.ports if not port.active]
    if down and len(down) == len(nic.ports):
        yield Finding("link_down", _states(down), "check the cable and the switch")
    if not nic.uverbs and not described:
        yield Finding("no_uverbs", "it has no uverbs device", "load the ib_uverbs module")
    if 0 < len(down) < len(nic.ports):
        yield Finding("port_down", _states(down), fault=settings.port_down == "unhealthy")
    for port in nic.ports:
        if port.active and 0 < port.rate_gbps < (was := best.get(port.number, 0)):
            seen = f"port {port.number} runs at {port.rate_gbps:g} Gb/s, down from {was:g}"
            yield Finding("low_rate", seen, fault=False)
    if 0 < (rate := _rate(nic)) < (others := usual.get(_kind(nic), 0)):
        seen = f"it runs at {rate:g} Gb/s, and most NICs of its model at {others:g}"
        yield Finding("low_rate", seen, fault=False)


def usual_rates(nics: Iterable[Nic]) -> dict[Kind, float]:
    """For each model and link layer, the rate that more than half of the working NICs reach."""
    rates: dict[Kind, list[float]] = {}
    for nic in nics:
        if nic.model and (rate := _rate(nic)):
            rates.setdefault(_kind(nic), []).append(rate)
    return {kind: median_low(each) for kind, each in rates.items()}


def _kind(nic: Nic) -> Kind:
    return nic.vendor, nic.model, nic.link_layers


def _rate(nic: Nic) -> float:
    return max((port.rate_gbps for port in nic.ports if port.active), default=0)


def _states(down: list[Port]) -> str:
    first, more = down[0], len(down) - 1  # a switchdev device has hundreds
    seen = f"port {first.number} is {first.state} ({first.physical_state})"
    return f"{seen}, and {more} more not active" if more else seen
