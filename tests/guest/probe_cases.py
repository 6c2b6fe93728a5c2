"""`devplugin probe` over real verbs. run.sh runs it in the second guest, and the matrix in both."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.hardware import verbs

GUEST = os.environ["GUEST_ID"]
HERE, FIRST, SECOND, NOBODY = (f"192.168.100.{last}" for last in (GUEST, 1, 2, 9))
NICS = "rxe0", "rxe1", "rxe2", "rxe3"


@pytest.fixture(scope="module", autouse=True)
def in_the_guest():
    assert Path("/out/.job").exists(), "this changes the machine's NICs; run it with `make guest`"


@pytest.fixture(autouse=True)
def sysfs_alone(monkeypatch):
    """Discovery's second opinion would cost one more start of Python in every run."""
    monkeypatch.setattr(verbs, "usable", lambda _: False)


def probe(*flags):
    """The exit status, and the results by their test, hosts and subject."""
    ran = CliRunner().invoke(
        main, ["probe", "-ojson", "--seconds=0.2", *flags], catch_exceptions=False
    )
    print(f"\n{ran.stderr}")
    return ran.exit_code, {
        (each["test"], *filter(None, [each["source"], each["target"]]), *each["subject"]): each
        for each in json.loads(ran.stdout)["results"]
    }


def until_active(nic):
    end = time.monotonic() + 10
    while "ACTIVE" not in Path(f"/sys/class/infiniband/{nic}/ports/1/state").read_text():
        assert time.monotonic() < end
        time.sleep(0.02)


def measured(result):
    return result["status"] == "pass" and result["gbps"] > 0 and result["latency_us"] > 0


def test_four_nics_write_in_loopback_from_host_memory_and_from_a_device_pointer():
    status, found = probe("--min-of-limit=0", "--driver-root", os.environ["STANDIN_DRIVER_ROOT"])
    pairs = zip(["GPU0", "GPU0", "GPU1", "GPU1"], NICS, strict=True)
    assert {found.pop(("nvlink", gpu))["status"] for gpu in ("GPU0", "GPU1")} == {"skipped"}
    assert found.keys() == {*(("loopback", n) for n in NICS), *(("gpudirect", *p) for p in pairs)}
    assert all(map(measured, found.values()))
    assert {each["via"] for each in found.values() if each["test"] == "gpudirect"} == {"peermem"}
    assert status == 0


def test_a_slow_link_a_downed_link_a_missing_gid_and_an_unreachable_peer_each_fail():
    subprocess.run("ip link set net1 down && ip -4 addr flush dev net2", shell=True, check=True)
    try:
        status, found = probe(f"--peers={HERE},{NOBODY}", "--wait=2", "--devices=rxe0,rxe1,rxe2")
    finally:
        undo = f"ip link set net1 up && ip addr add 192.168.102.{GUEST}/24 dev net2"
        subprocess.run(undo, shell=True, check=True)
        until_active("rxe1")
    assert {key: each["reason"].partition(":")[0] for key, each in found.items()} == {
        ("loopback", "rxe0"): "below 80% of 2.5 Gb/s (the port's rate)",  # as emulated NICs are
        ("loopback", "rxe1"): "the port is DOWN (Disabled)",
        ("loopback", "rxe2"): "the port has no RoCE v2 GID with an address",
        ("tcp", HERE, NOBODY): "not reached in 2 s",
    }
    assert (status, {each["status"] for each in found.values()}) == (1, {"fail"})


class TestWithTheOtherGuest:
    def test_each_cabled_rail_is_measured_both_ways_and_the_broken_ones_are_named(self):
        if HERE == SECOND:
            subprocess.run(["ip", "link", "set", "net3", "down"], check=True)
        status, found = probe(
            f"--peers={FIRST},{SECOND}", "--tests=none", "--wait=300", "--min-of-limit=0"
        )
        for way in (FIRST, SECOND), (SECOND, FIRST):
            assert found["tcp", *way]["status"] == "pass"
            assert measured(found["rail", *way, "rxe0"]) and measured(found["rail", *way, "rxe1"])
            uncabled, down = found["rail", *way, "rxe2"], found["rail", *way, "rxe3"]
            assert uncabled["status"] == down["status"] == "fail"
            assert "can reach each other" in uncabled["cure"]
            assert down["reason"] == f"{SECOND}: the port is DOWN (Disabled)"
        assert (status, len(found)) == (1, 10)
