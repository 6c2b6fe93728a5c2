"""What is wrong with a device at this moment, by its readings and its Xids."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import median_low

from msgspec import Struct, structs

from devplugin.config import Health, XidAction, Xids
from devplugin.model import LinkLayer, Nic, Port, RecoveryAction, Vitals
from devplugin.model.snapshot import UnixTime

CONTAINED_MEMORY_ERROR = 94

# What each Xid means for its GPU, after the immediate actions in NVIDIA's Xid catalogue.
_XID_ROWS: tuple[tuple[XidAction, str, tuple[int, ...]], ...] = (
    ("ignore", "an application's work failed", (8, 11, 13, 25, 31, 32, 43, 69, 80)),
    ("ignore", "a copy engine failed a job", (39, 40, 41, 70, 71, 72, 75, 76, 77, 85)),
    ("ignore", "a copy engine failed a job", tuple(range(126, 136))),
    ("ignore", "a media engine failed a job", (60, 68, 82, 83, 84, 86, 88, 89, 139)),
    ("ignore", "a media engine failed a job", tuple(range(96, 106))),
    ("ignore", "a memory error was confined to one application", (CONTAINED_MEMORY_ERROR,)),
    ("ignore", "a notice of memory wear or repair", (63, 92, 93, 157, 160, 161)),
    ("ignore", "a notice that needs no action", (37, 38, 44, 66, 67, 106, 107, 121, 137, 141)),
    ("ignore", "a notice that needs no action", (152, 153, 162, 163, 164, 165, 168, 174, 176)),
    # The Xid that these accompany, or the polled recovery action, decides.
    ("ignore", "a sequel to another event", (45, 154, 171, 172)),
    # Whether these are fatal is in registers that NVML's event leaves out. If one is, the
    # recovery action says so before the hold-down ends.
    ("hold", "an NVLink error", (74, *range(144, 151))),
    ("hold", "an error on the link to the CPU", (159,)),
    ("hold", "an error on an encrypted NVLink", (170,)),
    ("reset", "memory is corrupt or cannot be repaired", (48, 64, 95, 140, 175)),
    ("reset", "the GPU timed out", (46, 109, 158, 167)),
    ("reset", "the GPU's firmware stopped or failed", (62, 119, 120, 143, 169)),
    ("reset", "the GPU dropped off the PCIe bus", (79,)),
    ("reset", "a power cable is not connected", (54,)),
    ("reset", "a security or key fault", (110, 151, 166)),
    ("reset", "a link cannot be used", (136, 155, 173)),
    ("reset", "part of the GPU is being retired", (156,)),
)
XIDS = {number: (action, meaning) for action, meaning, numbers in _XID_ROWS for number in numbers}


def xid_action(number: int, overrides: Xids) -> XidAction:
    """What an Xid does to its GPU: the config's choice, or else the table's."""
    if number in overrides.ignore:
        return "ignore"
    if number in overrides.hold:
        return "hold"
    if number in overrides.reset:
        return "reset"
    return XIDS[number][0] if number in XIDS else overrides.unknown


def describe_xid(number: int) -> str:
    return f"Xid {number} ({XIDS[number][1]})" if number in XIDS else f"Xid {number}"


_RESETS = (RecoveryAction.RESET, RecoveryAction.REBOOT, RecoveryAction.DRAIN_AND_RESET)


class GpuHistory(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """What has happened to one GPU since its last reset."""

    xids: dict[int, UnixTime] = {}
    """Those that need a reset, each with the Unix time of its first occurrence."""
    contained: bool = False
    """It had a contained memory error, which accounts for an ECC count."""
    had_ecc: bool = False
    had_reset_action: bool = False

    def after(self, vitals: Vitals) -> "GpuHistory":
        """Returns the history once `vitals` are seen. It starts afresh if they show a reset.

        NVML has no event for a reset. It shows as a symptom that was there and is gone.
        """
        if vitals.lost or vitals.error:
            return self
        was_reset = (self.had_ecc and vitals.uncorrected_ecc == 0) or (
            self.had_reset_action and vitals.recovery_action is RecoveryAction.NONE
        )
        history = GpuHistory() if was_reset else self
        return structs.replace(
            history,
            had_ecc=history.had_ecc or bool(vitals.uncorrected_ecc),
            had_reset_action=history.had_reset_action or vitals.recovery_action in _RESETS,
        )


class Symptom(Struct, frozen=True):
    """One thing that is wrong with a device: a short reason, what was seen, and the cure."""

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


MISSING = Symptom("missing", "the device has gone from this node")
NO_DRIVER = Symptom("no_driver", "NVML does not start, or lists no GPUs", "check NVIDIA's driver")
HIDDEN = Symptom("hidden", "the host cannot see it, and no pod holds it", "check its namespace")

_RESET = "reset the GPU"
_RECOVERY = {
    RecoveryAction.RESET: _RESET,
    RecoveryAction.REBOOT: "reboot the node",
    RecoveryAction.DRAIN_P2P: "stop the jobs that use its peer-to-peer links",
    RecoveryAction.DRAIN_AND_RESET: "let its jobs end, then reset the GPU",
}


def of_gpu(vitals: Vitals, history: GpuHistory) -> Iterator[Symptom]:
    """Yields what is wrong with a GPU, gravest first."""
    if vitals.lost:
        yield Symptom("lost", "the driver cannot reach the GPU", "reset it or reboot the node")
    for number, since in history.xids.items():
        cure = f"{_RESET}, then run `devplugin clear` if it stays out"
        yield Symptom("xid", describe_xid(number), cure, xid=number, since=since)
    if vitals.error:
        yield Symptom("unresponsive", f"NVML cannot poll the GPU: {vitals.error}")
        return
    if vitals.remap_failed:
        yield Symptom("remap_failed", "a bad memory row could not be remapped", "replace the GPU")
    if (action := vitals.recovery_action) in _RECOVERY:
        yield Symptom("recovery_action", f"the driver asks for {action}", _RECOVERY[action])
    # A contained error is counted like any other; yet the GPU is sound.
    if vitals.uncorrected_ecc:
        seen = f"{'contained' if history.contained else 'uncorrected'} ECC errors"
        yield Symptom("ecc", f"{seen} since the last reset", _RESET, fault=not history.contained)
    if vitals.remap_pending:  # until the reset, the driver keeps work off the row
        yield Symptom("remap_pending", "a memory row awaits remapping", _RESET, fault=False)
    if vitals.fabric_ready is False:
        yield Symptom("fabric_not_ready", "not yet on the NVLink fabric", "check Fabric Manager")
    yield from of_fabric(vitals.fabric_health)
    if vitals.nvlinks < vitals.most_nvlinks:
        seen = f"{vitals.nvlinks} of {vitals.most_nvlinks} NVLinks are active"
        yield Symptom("nvlink_down", seen, fault=False)


# The fields of NVML's fabric health mask: the bits of each, its bad values, what those mean, and
# whether they are a fault. Zero is "not supported". The verdicts are those of NVIDIA's driver.
_FABRIC_FIELDS = (
    (range(4, 6), (1,), "a route of the NVLink fabric is unhealthy", True),
    (range(6, 8), (1,), "the NVLink fabric is recovering from an access time-out", True),
    (range(8, 12), range(2, 16), "the NVLink fabric is wrongly configured", True),
    (range(12, 14), (2,), "it is in no NVLink partition", True),
    (range(2), (1,), "its NVLink bandwidth is reduced", False),
    (range(2, 4), (1,), "a route of the NVLink fabric is being recovered", False),
)


def of_fabric(mask: int) -> Iterator[Symptom]:
    """Yields what a GPU's fabric health mask shows, gravest first."""
    for bits, bad, seen, fault in _FABRIC_FIELDS:
        if (mask % 2**bits.stop) >> bits.start in bad:
            reason = "fabric_unhealthy" if fault else "fabric_degraded"
            yield Symptom(reason, seen, "read Fabric Manager's log", fault=fault)


_NicKind = tuple[str | None, str | None, frozenset[LinkLayer]]


def of_nic(
    nic: Nic,
    settings: Health,
    *,
    described: bool,
    best: Mapping[int, float],
    usual: Mapping[_NicKind, float],
) -> Iterator[Symptom]:
    """Yields what is wrong with a NIC, gravest first.

    `best` is the highest rate seen on each of its ports; `usual` is from `usual_rates`.
    """
    down = [port for port in nic.ports if not port.active]
    if down and len(down) == len(nic.ports):
        yield Symptom("link_down", _states(down), "check the cable and the switch")
    if not nic.uverbs and not described:
        yield Symptom("no_uverbs", "it has no uverbs device", "load the ib_uverbs module")
    if 0 < len(down) < len(nic.ports):
        yield Symptom("port_down", _states(down), fault=settings.port_down == "unhealthy")
    for port in nic.ports:
        was = best.get(port.number, 0)
        if port.active and 0 < port.rate_gbps < was:
            seen = f"port {port.number} runs at {port.rate_gbps:g} Gb/s, down from {was:g}"
            yield Symptom("low_rate", seen, fault=False)
    rate, others = _rate(nic), usual.get(_kind(nic), 0)
    if 0 < rate < others:
        seen = f"it runs at {rate:g} Gb/s, and most NICs of its model at {others:g}"
        yield Symptom("low_rate", seen, fault=False)


def usual_rates(nics: Iterable[Nic]) -> dict[_NicKind, float]:
    """For each model and link layer, the rate that more than half of the working NICs reach."""
    rates: dict[_NicKind, list[float]] = {}
    for nic in nics:
        if nic.model and (rate := _rate(nic)):
            rates.setdefault(_kind(nic), []).append(rate)
    return {kind: median_low(each) for kind, each in rates.items()}


def _kind(nic: Nic) -> _NicKind:
    return nic.vendor, nic.model, nic.link_layers


def _rate(nic: Nic) -> float:
    return max((port.rate_gbps for port in nic.ports if port.active), default=0)


def _states(down: list[Port]) -> str:
    first, more = down[0], len(down) - 1  # a switchdev device has hundreds
    seen = f"port {first.number} is {first.state} ({first.physical_state})"
    return f"{seen}, and {more} more not active" if more else seen
