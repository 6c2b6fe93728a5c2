import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from devplugin.config import Health, Xids, loads
from devplugin.health import Saved, Tracker, findings
from devplugin.health.findings import GpuHistory, of_gpu, of_nic
from devplugin.model import (
    Absence,
    Gpu,
    InputError,
    LinkLayer,
    Machine,
    Nic,
    NvmlState,
    Port,
    RecoveryAction,
    Snapshot,
    Vitals,
    Xid,
)

UP = Port(number=1, link_layer=LinkLayer.INFINIBAND, rate_gbps=400)
DOWN = replace(UP, state="DOWN", physical_state="Polling", rate_gbps=10)
SLOW = replace(UP, rate_gbps=200)
SOUND = Vitals(uncorrected_ecc=0, recovery_action=RecoveryAction.NONE)


class Node:
    """GPUs g0 and g1 and NICs n0 to n2. What the tests do happens to g0 and n0."""

    def __init__(self, **settings):
        self.settings, self.now, self.held = Health(**settings), 1000.0, frozenset()
        gpus = [Gpu(id=f"g{n}", name=f"GPU{n}", index=n) for n in range(2)]
        nic = Nic(id="", name="", ports=(UP,), model="1021", uverbs="uverbs0")
        nics = [
            replace(nic, id=f"n{n}", name=f"mlx5_{n}", pci_address=f"0000:a{n}:00.0")
            for n in range(3)
        ]
        vitals = {"g0": SOUND, "g1": SOUND}
        machine = Machine.build(gpus, nics)
        self.snapshot = Snapshot(machine=machine, vitals=vitals, nvml=NvmlState.RUNNING)
        self.tracker = Tracker(None, "boot")
        self.wait(0)

    def wait(self, seconds):
        """Returns each verdict as its reason, after a `~` if the device is only degraded."""
        self.now += seconds
        self.conditions = self.tracker.assess(self.snapshot, self.settings, self.held, self.now)
        return {each: "~" * c.healthy + c.reason for each, c in self.conditions.items()}

    def see(self, **changes):
        self.snapshot = structs.replace(self.snapshot, **changes)
        return self.wait(0)

    def gpu(self, **vitals):
        return self.see(vitals={"g0": structs.replace(SOUND, **vitals), "g1": SOUND})

    def nic(self, *ports, **changes):
        first, *rest = self.snapshot.machine.nics
        nics = [replace(first, ports=ports, **changes), *rest]
        return self.see(machine=Machine.build(self.snapshot.machine.gpus, nics))

    def xid(self, number):
        xids = self.snapshot.xids
        return self.see(xids=(*xids, Xid(serial=len(xids), gpu="g0", number=number)))

    def configure(self, **settings):
        self.settings = Health(**settings)
        return self.wait(0)

    def restart(self, boot_id="boot", **changes):
        saved = msgspec.json.decode(msgspec.json.encode(self.tracker.saved), type=Saved)
        self.tracker = Tracker(saved, boot_id)
        return self.see(xids=(), **changes)

    def seconds_out(self):
        """Flaps n0's link once."""
        self.nic(DOWN)
        self.nic(UP)
        return next(n for n in range(1, 9999) if not self.wait(1))


@pytest.mark.parametrize(
    ("number", "overrides", "at_once", "later"),
    [
        (13, {}, False, False),
        (94, {}, False, False),
        (74, {}, True, False),
        (999, {}, True, False),
        (48, {}, True, True),
        (79, {}, True, True),
        *((number, {}, True, True) for number in (109, 166, 167, 169, 173, 175)),
        *((number, {"unknown": "ignore"}, True, False) for number in (159, 170)),
        *((number, {}, False, False) for number in (168, 174, 176)),
        (109, {"ignore": (109,)}, False, False),
        (109, {"hold": (109,)}, True, False),
        (94, {"reset": (94,)}, True, True),
        (999, {"unknown": "ignore"}, False, False),
    ],
)
def test_an_xid_takes_its_action_on_its_own_gpu(number, overrides, at_once, later):
    node = Node(xids=Xids(**overrides))
    assert node.xid(number) == ({"g0": "xid"} if at_once else {})
    assert node.wait(30) == ({"g0": "xid"} if later else {})


@pytest.mark.parametrize(
    ("vitals", "verdict"),
    [
        ({"lost": True}, "lost"),
        ({"error": "a call hangs"}, "unresponsive"),
        ({"uncorrected_ecc": 1}, "ecc"),
        ({"remap_failed": True}, "remap_failed"),
        ({"remap_pending": True}, "~remap_pending"),
        ({"remap_pending": True, "recovery_action": None}, "~remap_pending"),
        ({"recovery_action": RecoveryAction.DRAIN_AND_RESET}, "recovery_action"),
        ({"fabric_ready": False}, "fabric_not_ready"),
        ({"fabric_health": 0x11A9}, "~fabric_degraded"),
        ({"fabric_health": 0x11A6}, "~fabric_degraded"),
        *(({"fabric_health": m}, "fabric_unhealthy") for m in (0x1199, 0x116A, 0x18AA, 0x21AA)),
        ({"nvlinks": 12, "most_nvlinks": 18}, "~nvlink_down"),
        ({"remap_pending": True, "fabric_ready": False}, "fabric_not_ready"),
    ],
)
def test_a_polled_state_is_judged_at_once_and_after_a_restart(vitals, verdict):
    node = Node()
    assert node.gpu(**vitals) == node.restart() == {"g0": verdict}
    node.gpu()
    assert node.wait(30) == {}


@pytest.mark.parametrize("mask", [0, 0x80, 0x11AA, 0x51AA])
def test_a_fabric_health_mask_with_bits_set_can_be_sound(mask):
    assert Node().gpu(fabric_health=mask) == {}


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ("ecc", lambda node: node.gpu(uncorrected_ecc=1)),
        ("nvlink_down", lambda node: node.gpu(most_nvlinks=18)),
        ("link_down", lambda node: node.nic(DOWN)),
        ("xid", lambda node: node.xid(79)),
        ("xid", lambda node: node.xid(74)),
    ],
)
def test_a_check_that_is_switched_off_ends_its_fault_at_once_and_finds_no_more(check, cause):
    node = Node()
    assert cause(node)
    assert node.configure(ignore=(check,)) == cause(node) == {}


def test_a_check_that_is_switched_off_hides_no_other():
    node = Node(ignore=("unresponsive",))
    assert node.gpu(error="a call hangs", remap_failed=True) == {"g0": "remap_failed"}


def test_every_check_of_a_present_device_can_be_switched_off():
    source = Path(findings.__file__).read_text()
    reasons = {*re.findall(r'Symptom\("(\w+)"', source), "fabric_unhealthy", "fabric_degraded"}
    checks = sorted(reasons - {"missing", "no_driver", "hidden"})
    assert len(loads(f"{{version: 1, health: {{ignore: {checks}}}}}", "").health.ignore) > 10


def test_a_gpu_that_an_older_release_took_out_stays_out_until_nvml_answers():
    node, pending = Node(), {"g0": Vitals(remap_pending=True)}
    node.tracker = Tracker(Saved(version=1, boot_id="boot", gpus={}, vitals=pending), "boot")
    assert node.see(vitals=pending, nvml=NvmlState.RELEASED) == {"g0": "remap_pending"}
    node.see(nvml=NvmlState.RUNNING)
    assert node.wait(30) == {"g0": "~remap_pending"}


def test_a_contained_error_leaves_the_gpu_in_service_until_the_driver_objects():
    node = Node()
    node.xid(94)
    assert node.gpu(uncorrected_ecc=1, remap_pending=True) == node.restart() == {"g0": "~ecc"}
    action = RecoveryAction.RESET
    assert node.gpu(uncorrected_ecc=2, recovery_action=action) == {"g0": "recovery_action"}


def test_a_contained_error_polled_before_its_xid_serves_no_hold_down():
    node = Node()
    node.gpu(uncorrected_ecc=1)
    assert node.xid(94) == {"g0": "~ecc"}


def test_a_contained_error_excuses_nothing_after_a_reset():
    node = Node()
    node.gpu(uncorrected_ecc=1)
    node.xid(94)
    node.gpu()
    assert node.gpu(uncorrected_ecc=1) == {"g0": "ecc"}


def test_a_fault_that_needs_a_reset_outlives_a_restart_but_not_a_reboot():
    node = Node()
    node.xid(109)
    before = node.conditions
    node.wait(5000)
    assert node.restart(machine=Machine.build(), vitals={}) == {}  # the driver is late
    node.restart(machine=Node().snapshot.machine)
    assert node.conditions == before
    assert node.restart("another boot") == {}


@pytest.mark.parametrize(
    "symptom", [{"uncorrected_ecc": 2}, {"recovery_action": RecoveryAction.RESET}]
)
def test_a_reset_is_noticed_even_if_the_plugin_was_not_running(symptom):
    node = Node()
    node.gpu(**symptom)
    node.xid(48)
    assert node.restart(vitals={"g0": SOUND}) == {}
    assert node.tracker.saved.gpus == {}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"recovery_action": RecoveryAction.DRAIN_P2P}, {}),
        ({"uncorrected_ecc": 2}, {"uncorrected_ecc": None}),
        ({"uncorrected_ecc": 2}, {"error": "a call hangs"}),
    ],
)
def test_what_only_looks_like_a_reset_ends_no_fault(first, then):
    node = Node()
    node.xid(48)
    node.gpu(**first)
    node.gpu(**then)
    assert node.wait(5000) == {"g0": "xid"}


@pytest.mark.parametrize("number", [74, 109])
def test_ignoring_an_xid_ends_its_fault_at_once(number):
    node = Node()
    node.xid(number)
    assert node.configure(xids=Xids(ignore=(number,))) == node.configure() == {}


def test_clear_forgets_faults_but_not_a_cause_that_is_still_there():
    node = Node()
    node.xid(109)
    node.nic(DOWN)
    node.tracker.clear("g0")
    node.tracker.clear("n0")
    assert node.wait(0) == {"n0": "link_down"}
    assert node.tracker.saved.gpus == {}


@pytest.mark.parametrize("state", [NvmlState.STALLED, NvmlState.RELEASED])
def test_a_late_driver_starts_no_hold_down_whatever_nvml_does_meanwhile(state):
    node = Node()
    verdicts = node.see(nvml=NvmlState.UNAVAILABLE, absent={"g0": Absence.MISSING})
    assert verdicts == node.see(nvml=state) == {"g0": "no_driver"}
    node.gpu(fabric_ready=False)
    assert node.see(nvml=NvmlState.RUNNING, absent={}) == {"g0": "fabric_not_ready"}
    assert node.gpu() == {}


def test_the_hold_down_counts_from_when_the_cause_clears_and_its_verdict_is_steady():
    node = Node(hold_down_seconds=1.5)
    node.nic(DOWN)
    node.wait(100)
    node.nic(UP)
    before = node.conditions
    assert node.wait(1.25) == {"n0": "link_down"}
    assert node.conditions == before
    assert before["n0"].since == 1000
    assert node.wait(0.25) == {}


def test_without_a_hold_down_a_device_returns_at_once():
    node = Node(hold_down_seconds=0, max_hold_down_seconds=0)
    for _ in range(3):
        assert (node.nic(DOWN), node.nic(UP)) == ({"n0": "link_down"}, {})


def test_a_flapping_link_does_not_toggle():
    node = Node()
    for port in [DOWN, UP] * 50:
        assert node.nic(port) == node.wait(20) == {"n0": "link_down"}


def test_the_hold_down_grows_to_its_cap_and_decays():
    node = Node(hold_down_seconds=10, max_hold_down_seconds=60)
    assert [node.seconds_out() for _ in range(5)] == [10, 20, 40, 60, 60]
    node.wait(3 * 60)
    assert node.seconds_out() == 20
    node.wait(5000)
    assert node.seconds_out() == 10


def test_a_clock_set_back_does_not_stretch_a_hold_down():
    node = Node()
    node.xid(74)
    assert (node.wait(-3600), node.wait(30)) == ({"g0": "xid"}, {})


def test_devices_that_are_coming_up_at_the_start_serve_no_hold_down():
    node = Node()
    node.nic(replace(UP, state="INIT"))
    node.gpu(fabric_ready=False)
    assert node.restart() == {"g0": "fabric_not_ready", "n0": "link_down"}
    node.nic(UP)
    assert node.gpu(fabric_ready=True) == {}
    assert node.seconds_out() == 30


def test_one_port_of_two_down_is_degraded_unless_the_operator_says_otherwise():
    node = Node()
    assert node.nic(UP, replace(DOWN, number=2)) == {"n0": "~port_down"}
    assert node.configure(port_down="unhealthy") == {"n0": "port_down"}


def test_only_a_discovered_nic_needs_a_uverbs_device():
    node = Node()
    assert node.nic(UP, uverbs=None) == {"n0": "no_uverbs"}
    node.nic()
    assert node.restart(described=True) == {}


def test_a_rate_is_compared_with_its_own_best_and_with_nics_of_its_kind():
    node = Node()
    assert node.nic(SLOW) == node.restart() == {"n0": "~low_rate"}
    assert node.nic(replace(SLOW, link_layer=LinkLayer.ETHERNET)) == {}
    assert node.nic(UP, model="101b") == {}
    assert node.nic(SLOW) == {"n0": "~low_rate"}
    assert node.restart() == {}


def test_a_missing_device_is_a_fault_even_if_a_pod_holds_it():
    node = Node()
    node.held = frozenset({"n0"})
    assert node.see(absent={"n0": Absence.MISSING}) == node.see(absent={}) == {"n0": "missing"}
    assert node.wait(30) == {}


@pytest.mark.parametrize(
    ("held", "verdicts"), [(None, {}), (frozenset({"n0"}), {}), (frozenset(), {"n0": "hidden"})]
)
def test_a_hidden_nic_is_a_fault_only_if_no_pod_is_known_to_hold_it(held, verdicts):
    node = Node()
    node.held = held
    assert node.see(absent={"n0": Absence.HIDDEN}) == verdicts
    assert node.see(absent={}) == {}


def test_a_cordon_takes_effect_and_is_lifted_at_once():
    node = Node()
    verdicts = node.configure(cordon=("gpu1", "n0", "0000:A2:00.0", "elsewhere"))
    assert verdicts == dict.fromkeys(["g1", "n0", "n2"], "cordoned")
    node.nic(DOWN)
    assert node.configure() == {"n0": "link_down"}


def test_the_settings_are_read_and_checked():
    health = loads("health: {holdDownSeconds: 0.5, xids: {reset: 94}}", "c.yaml").health
    assert health == Health(hold_down_seconds=0.5, xids=Xids(reset=(94,)))
    with pytest.raises(InputError, match=r"health\.xids: Xid 94 is listed twice"):
        loads("health: {xids: {reset: 94, ignore: 94}}", "c.yaml")
    with pytest.raises(InputError, match="zero or more"):
        loads("health: {holdDownSeconds: -1}", "c.yaml")


def test_a_cap_below_the_first_hold_down_does_not_shorten_it():
    assert Node(hold_down_seconds=10, max_hold_down_seconds=5).seconds_out() == 10


def test_a_burst_of_xids_is_one_relapse():
    node = Node()
    for _ in range(5):
        node.xid(74)
    assert node.wait(30) == {}


def test_endless_relapses_without_a_hold_down_do_not_overflow():
    node = Node(hold_down_seconds=0)
    for serial in range(1100):
        verdicts = node.see(xids=(Xid(serial=serial, gpu="g0", number=74),))
    assert verdicts == {}


def test_a_repeated_xid_keeps_the_time_of_its_first_occurrence():
    node = Node()
    node.xid(109)
    node.wait(100)
    node.xid(109)
    node.restart()
    assert node.conditions["g0"].since == 1000


def test_a_cordon_stays_with_its_gpu_when_the_names_shift():
    node = Node(cordon=("GPU0",))
    first, second = node.snapshot.machine.gpus
    swapped = Machine.build([replace(first, name="GPU1"), replace(second, name="GPU0")])
    assert node.see(machine=swapped) == node.restart() == {"g0": "cordoned"}


def test_a_missing_nic_is_not_blamed_on_nvidias_driver():
    verdicts = Node().see(nvml=NvmlState.UNAVAILABLE, absent={"n0": Absence.MISSING})
    assert verdicts == {"n0": "missing"}


def test_the_readings_of_a_gpu_that_cannot_be_polled_are_not_judged():
    vitals = Vitals(error="a call hangs", uncorrected_ecc=1)
    assert [finding.reason for finding in of_gpu(vitals, GpuHistory())] == ["unresponsive"]


def test_the_rate_of_a_port_that_is_down_is_neither_judged_nor_remembered():
    node = Node()
    node.nic(replace(DOWN, rate_gbps=800))
    node.nic(UP)
    assert node.wait(30) == {}
    nic = replace(node.snapshot.machine.nics[0], ports=(DOWN,))
    found = of_nic(nic, Health(), described=False, best={1: 400}, usual={})
    assert [finding.reason for finding in found] == ["link_down"]


def test_a_nic_is_not_slow_for_lack_of_a_rate_a_model_or_present_peers():
    node = Node()
    assert node.nic(replace(UP, rate_gbps=0)) == {}
    node.nic(SLOW)
    assert "n0" not in node.restart(absent=dict.fromkeys(["n1", "n2"], Absence.MISSING))
    unnamed = [replace(nic, model=None) for nic in node.snapshot.machine.nics]
    assert node.restart(machine=Machine.build([], unnamed), absent={}) == {}
