"""`doctor` on a real kernel's RDMA devices, in boot.sh's guest. The NICs are left as they were.

It runs in this process, since starting Python takes longest where every instruction is emulated.
"""

import asyncio
import contextlib
import json
import resource
import subprocess
import time
from pathlib import Path

import pytest

from devplugin.config import Config
from devplugin.hardware import verbs
from devplugin.tools.doctor import DoctorOptions, examine


def ip(*words):
    return subprocess.run(["ip", *words], stdout=subprocess.PIPE, check=True).stdout


def until_port_is(nic, state):
    end = time.monotonic() + 10
    while state not in Path(f"/sys/class/infiniband/{nic}/ports/1/state").read_text():
        assert time.monotonic() < end
        time.sleep(0.02)


def doctor():
    options = DoctorOptions(kubelet_dir=Path("/run/no-kubelet"), state_dir=Path("/run/no-state"))
    with pytest.MonkeyPatch.context() as patch:
        # Neither child has a part in these checks: there is no GPU, and they read sysfs.
        patch.setattr(verbs, "usable", lambda _: False)
        patch.setattr("sys.executable", "/bin/false")
        report = asyncio.run(examine(options, Config, None))
    return report.exit_code, {result.id: result for result in report.checks}


@contextlib.contextmanager
def memlock(limit):
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


@pytest.fixture(scope="module", autouse=True)
def in_the_guest():
    assert Path("/out/.job").exists(), "this changes the machine's NICs; run it with `make guest`"


@pytest.fixture(scope="module")
def troubled():
    """The results with three faults at once, each of which must show in its own check alone."""
    [net2] = json.loads(ip("-j", "-4", "addr", "show", "net2"))
    address = "{local}/{prefixlen}".format_map(net2["addr_info"][0])
    with contextlib.ExitStack() as undo:
        undo.callback(until_port_is, "rxe1", "ACTIVE")
        ip("link", "set", "net1", "down")
        undo.callback(ip, "link", "set", "net1", "up")
        ip("addr", "del", address, "dev", "net2")
        undo.callback(ip, "addr", "add", address, "dev", "net2")
        until_port_is("rxe1", "DOWN")
        with memlock(64 << 10):
            return doctor()


def test_a_sound_guest_has_no_finding():
    with memlock(resource.RLIM_INFINITY):
        exit_code, results = doctor()
    assert [r for r in results.values() if r.status in ("warn", "fail")] == []
    assert exit_code == 0
    for check in "ports", "gids", "device-nodes", "memlock", "netns":
        assert results[f"rdma.{check}"].status == "pass"
    assert "net0 (rxe0), net1 (rxe1), net2 (rxe2)" in results["net.interfaces"].findings[0].seen
    assert "NCCL_SOCKET_IFNAME==net" in results["net.socket-ifname"].findings[0].cure


def test_a_downed_link_fails(troubled):
    exit_code, results = troubled
    [finding] = results["rdma.ports"].findings
    assert (exit_code, finding.status, finding.subjects) == (1, "fail", ("rxe1",))
    assert finding.seen == "the port is DOWN (Disabled)"
    assert "rxe1" not in results["net.ib-hca"].findings[0].cure


def test_a_missing_gid_fails(troubled):
    [finding] = troubled[1]["rdma.gids"].findings
    assert (finding.status, finding.subjects) == ("fail", ("rxe2",))
    assert "link-local" in finding.seen


def test_a_low_memlock_is_a_warning_for_root(troubled):
    [finding] = troubled[1]["rdma.memlock"].findings
    assert finding.status == "warn"
    assert "only 64 KiB" in finding.seen


def test_nothing_else_is_blamed(troubled):
    blamed = {check for check, result in troubled[1].items() if result.status in ("warn", "fail")}
    assert blamed == {"rdma.ports", "rdma.gids", "rdma.memlock"}
