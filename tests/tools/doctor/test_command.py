import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.kube import credentials
from devplugin.model import Port
from tests.support.node import write
from tests.tools.doctor.sound import SoundNode

NO_KUBELET = "--kubelet-dir=/nonexistent"


def doctor(*flags):
    return CliRunner().invoke(main, ["doctor", NO_KUBELET, *map(str, flags)])


def bare(sysfs, tmp_path):
    return doctor(f"--sysfs-root={sysfs}", f"--dev-root={tmp_path}", "--cuda=none", "-o", "json")


def test_a_machine_with_nothing_takes_a_few_lines(tmp_path):
    write(tmp_path / "class")
    result = doctor(f"--sysfs-root={tmp_path}", f"--dev-root={tmp_path}")
    assert result.exit_code == 0
    assert "no RDMA devices" in result.stdout
    assert len(result.stdout.splitlines()) <= 10


@pytest.mark.parametrize("name", ["gpud-h100", "procfs"])
def test_the_ports_of_real_machines_are_reported_as_their_files_say(corpus, name, tmp_path):
    sysfs = corpus / "sysfs" / name
    ports = json.loads(bare(sysfs, tmp_path).stdout)["ports"]
    assert {(p["nic"], p["port"]): (p["state"], p["rate_gbps"]) for p in ports} == {
        (port.parts[-3], int(port.name)): (
            (port / "state").read_text().split()[1],
            float((port / "rate").read_text().split()[0]),
        )
        for port in sysfs.glob("class/infiniband/*/ports/*")
    }


def test_one_report_serves_a_whole_boot(tmp_path):
    node = SoundNode(tmp_path, "gb200")
    flags = *node.flags, f"--proc-root={node.proc}", f"--state-dir={tmp_path}", "--once-per-boot"
    for name in "mlx5_1", "mlx5_2":
        node.set_port(name, Port(number=1, state="DOWN", physical_state="Polling"))
    first = doctor(*flags, "--cuda=none")
    assert first.exit_code == 1
    assert "FAIL  rdma.ports (mlx5_1, mlx5_2): the port is DOWN (Polling)" in first.stdout
    assert "gdrdrv" not in first.stdout
    assert "gdrdrv" in doctor(*flags, "-v").stdout

    node.cuda.fail("cuInit", 802)
    again = doctor(*flags)
    assert (again.exit_code, again.stdout) == (1, first.stdout)

    write(node.proc / "sys/kernel/random", boot_id="second")
    rebooted = doctor(*flags, "-o", "json")
    report = json.loads(rebooted.stdout)
    assert (rebooted.exit_code, report["exit_code"], report["version"]) == (3, 3, 1)
    assert json.loads((tmp_path / "doctor.json").read_text())["report"] == report


def test_no_report_is_kept_for_a_boot_that_cannot_be_told_from_the_next(tmp_path):
    folders = f"--proc-root={tmp_path}", f"--state-dir={tmp_path}"
    result = doctor("--topology=gb200", "--once-per-boot", *folders)
    assert (result.exit_code, "check --proc-root" in result.stderr) == (2, True)


@pytest.mark.parametrize("flag", ["--sysfs-root=/nonexistent", "--timeout=0", "--wait=nan"])
def test_bad_input_names_its_flag(flag):
    result = doctor(flag)
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.stderr


def test_a_jobs_pod_needs_no_node_name(tmp_path, monkeypatch):
    write(account := tmp_path / "serviceaccount", token="a job's")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", account)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api.invalid")
    write(tmp_path / "class")
    result = doctor(f"--sysfs-root={tmp_path}", f"--dev-root={tmp_path}")
    assert (result.exit_code, "no API server was given" in result.stdout) == (0, True)


def test_a_container_stays_even_after_an_error_and_ends_cleanly():
    command = [sys.executable, "-m", "devplugin", "doctor", "--stay", "--sysfs-root=/nonexistent"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ, text=True) as process:
        try:
            assert "--sysfs-root" in process.stderr.readline()
            while b"sigwait" not in Path(f"/proc/{process.pid}/cmdline").read_bytes():
                assert process.poll() is None
                time.sleep(0.01)
        finally:
            process.terminate()
    assert process.returncode == 0
