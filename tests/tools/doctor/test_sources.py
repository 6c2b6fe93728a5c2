"""From files and sockets to findings."""

import asyncio
import json
import os
import socket
from http import HTTPStatus

import pytest

from devplugin.config import Config
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.hardware import Roots
from devplugin.kube import connect
from devplugin.model import Machine, Port, Snapshot
from devplugin.tools.doctor import DoctorOptions, examination, host, kubernetes
from devplugin.tools.doctor.facts import UnknownFact
from devplugin.tools.simulator import ApiServer
from tests.support.node import DRIVER_NOT_LOADED, write
from tests.support.plugin import GPU, NIC, container, in_loop, pod, served, short_folder
from tests.tools.doctor.sound import SoundNode, pci_config, results, text, troubles


def test_faults_in_the_files_reach_their_checks(tmp_path):
    node = SoundNode(tmp_path)
    gpus, sysfs = node.machine.gpus, node.roots.sysfs
    ports = [gpu.pci_bridges[-1] for gpu in gpus]
    (node.function(ports[0]) / "config").write_bytes(pci_config(0x1D))
    (node.function(ports[1]) / "config").write_bytes(pci_config(0x5D))
    (node.function(ports[2]) / "config").write_bytes(pci_config(0x1D)[:64])
    write(node.function(gpus[3].pci_address), current_link_width=4)
    write(node.port("mlx5_1") / "counters", symbol_error=65535, link_downed="N/A (no PMA)")
    write(sysfs / "module/ib_core/parameters", netns_mode="N")
    (sysfs / "module/nvidia_peermem").rmdir()
    write(node.proc / "812", comm="containerd")
    node.set_memlock(8 << 20, "812")
    node.set_gids("mlx5_4", "0000:0000:0000:0000:0000:0000:0000:0000")
    node.set_link(6, 0, active=False)
    for name, device in ("nvidia0", "/dev/null"), ("nvidia1", "/dev/zero"):
        (node.roots.dev / name).unlink()
        (node.roots.dev / name).symlink_to(device)
    write(node.roots.dev / "char", **{"1:3": ""})

    facts = node.facts(cuda="none")

    found = results(facts)
    assert {check: found[check].findings[0].subjects for check in troubles(facts)} == {
        "rdma.errors": ("mlx5_1",),
        "rdma.memlock": (),
        "rdma.netns": ("rdma/hca",),
        "gpudirect.pcie-link": ("GPU3",),
        "gpudirect.acs": (ports[0],),
        "gpudirect.peer-memory": (),
        "gpu.nvlinks": ("GPU6",),
        "kube.dev-char": ("nvidia1",),
    }
    assert "containerd may lock only 8192 KiB" in text(found["rdma.memlock"])
    assert "CAP_SYS_ADMIN" in text(found["gpudirect.acs"])
    assert "host's network" in text(found["rdma.gids"])
    assert "--cuda is none" in text(found["cuda.start"])


def test_addresses_are_known_only_in_the_hosts_network_namespace(tmp_path):
    sysfs, proc = tmp_path / "sys", tmp_path / "proc"
    write(sysfs / "class/net/lo/device")
    assert isinstance(host.addresses(sysfs, proc), UnknownFact)
    write(proc / "sys/net/core", netdev_max_backlog=1000)
    write(proc / "net", if_inet6=f"{0xFD00 << 112 | 1:032x} 02 40 00 80 six0")
    write(proc / "net", route="six0\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\t0\t0\t0")
    found = host.addresses(sysfs, proc)
    assert (found.by_interface["lo"], found.by_interface["six0"]) == ("127.0.0.1", "fd00::1")
    assert found.default_routes == {"six0"}
    write(sysfs / "class/net/elsewhere0/device")
    assert isinstance(host.addresses(sysfs, proc), UnknownFact)


def test_a_read_that_hangs_skips_only_its_own_checks(tmp_path):
    os.mkfifo(fifo := tmp_path / "counter")
    fact = asyncio.run(examination._read("the ports", fifo.read_text, 0.05))
    fifo.write_text("")
    assert fact == UnknownFact("reading the ports hangs: no answer in 0.05 s")


def test_a_read_that_fails_skips_only_its_own_checks(tmp_path):
    fact = asyncio.run(examination._read("the ports", (tmp_path / "gone").read_text, 30))
    assert fact.reason.startswith("reading the ports failed")


@in_loop
async def test_it_stops_waiting_when_its_time_is_over():
    with short_folder() as root:
        write(root / "device-plugins")  # where no kubelet ever listens
        described = Snapshot(machine=Machine.build(), described=True)
        options = DoctorOptions(described=described, kubelet_dir=root, state_dir=root, wait_s=0.02)
        assert (await examination.examine(options, Config, None)).exit_code == 1


@in_loop
async def test_cuda_that_has_started_is_not_tried_again_during_the_wait(tmp_path):
    node = SoundNode(tmp_path, "gb200")
    nic = node.machine.nics[0]
    stages = [(Port(number=1, state="INIT"), 0), (nic.ports[0], 999)]

    def config():  # called before each examination
        port, cuda_error = stages.pop(0)
        node.set_port(nic.name, port)
        if cuda_error:
            node.cuda.fail("cuInit", cuda_error)
        return Config()

    report = await examination.examine(node.options(wait_s=50, pause_s=0), config, None)
    assert (stages, report.exit_code) == ([], 0)


@in_loop
async def test_it_waits_for_a_driver_that_comes_late(tmp_path, caplog):
    node = SoundNode(tmp_path, "gb200")
    faults = [DRIVER_NOT_LOADED, None]

    def config():  # called before each examination
        node.fail("nvml", faults.pop(0))
        return Config()

    report = await examination.examine(node.options(wait_s=50, pause_s=0), config, None)
    assert "s more for gpu.driver" in caplog.text
    assert {result.id: result.status for result in report.checks}["cuda.start"] == "pass"


@in_loop
async def test_the_kubelet_tells_of_holders_and_rivals(tmp_path):
    async with served() as (kubelet, _):
        await kubelet.admit(pod("job", container(gpus=1)))
        assert (await kubernetes.holders(Machine.build(), kubelet.root, tmp_path, 5)).pods == 1

        folder = Folder(kubelet.root)
        checkpoint = {"Data": {"RegisteredDevices": {NIC: ["0"], "a/b": None}}, "Checksum": 1}
        (folder.path / "kubelet_internal_checkpoint").write_text(json.dumps(checkpoint))
        with socket.socket(socket.AF_UNIX) as live, socket.socket(socket.AF_UNIX) as dead:
            live.bind(str(folder.path / "nvidia-gpu.sock"))
            live.listen()
            dead.bind(str(folder.path / "hca.sock"))
            found = kubernetes.plugin_folder(folder, [GPU, "a/b"])
        assert (found.kubelet_listens, found.served) == (True, {GPU})
        assert (found.other_sockets, found.registered) == ({"nvidia-gpu.sock"}, {NIC: {"0"}})

        await kubelet.stop()
        assert kubernetes.out_of_reach(kubelet.root, tmp_path) is None
        assert not kubernetes.plugin_folder(folder, []).kubelet_listens
        assert (
            await kubernetes.holders(Machine.build(), kubelet.root, tmp_path, 5)
        ).error == "unreachable"


def test_a_rival_is_seen_in_the_kubelets_plugin_registry():
    with short_folder() as root, socket.socket(socket.AF_UNIX) as live:
        write(registry := root / "plugins_registry")
        live.bind(str(registry / "rdma_hca.sock"))
        live.listen()
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(registry / "hca.sock"))
        assert kubernetes.plugin_folder(Folder(root), [NIC]).other_sockets == {"rdma_hca.sock"}


def test_a_checkpoint_that_cannot_be_parsed_is_passed_over():
    with short_folder() as root:
        write(Folder(root).path, kubelet_internal_checkpoint="{")
        assert kubernetes.plugin_folder(Folder(root), []).registered == {}


def test_a_kubelet_that_we_may_not_read_is_not_judged(tmp_path, monkeypatch):
    write(tmp_path / "pod-resources")
    monkeypatch.setattr(os, "access", lambda *_: False)  # no mode keeps root out
    assert "run as root" in kubernetes.out_of_reach(tmp_path, tmp_path).reason


def test_cuda_is_not_started_when_the_kubelet_has_another_folder(tmp_path):
    node = SoundNode(tmp_path, "gb200")
    write(node.proc / "700", comm="kubelite")
    found = results(asyncio.run(examination.gather(node.options(), Config(), None)))
    assert "correct --kubelet-dir" in text(found["kube.socket"])
    assert "--cuda all" in text(found["cuda.start"])


@pytest.mark.parametrize(
    ("vendor", "product", "in_vm"),
    [
        ("Amazon EC2", "p6e-gb200.36xlarge", True),
        ("Amazon EC2", "g5g.metal", False),
        ("Google", "Google Compute Engine", True),
        ("Supermicro", "ARS-111GL-NHR", False),
    ],
)
def test_an_arm_vm_is_known_by_its_maker(tmp_path, vendor, product, in_vm):
    write(tmp_path / "class/dmi/id", sys_vendor=vendor, product_name=product)
    assert host.kernel(Roots(sysfs=tmp_path, dev=tmp_path), tmp_path).in_vm is in_vm


class Reviewer(ApiServer):
    def _answer(self, method, path, query, sent):
        if self.refusal or not path.endswith("/selfsubjectaccessreviews"):
            return super()._answer(method, path, query, sent)
        asked = json.loads(sent)["spec"]["resourceAttributes"]
        allowed = asked["resource"] == "pods" or asked.get("name") == "ours"
        return HTTPStatus.CREATED, json.dumps({"status": {"allowed": allowed}}).encode()


@in_loop
async def test_the_api_server_is_asked_for_each_permission(tmp_path):
    async with Reviewer(tmp_path / "kubeconfig") as server:
        api = connect(server.kubeconfig, server.node_name)
        allowed = await kubernetes.permissions(api, ("kube-system", "ours"), 20)
        server.delay_seconds = 0.05  # each answer is in time, but not all of them
        assert isinstance(await kubernetes.permissions(api, None, 0.2), UnknownFact)
        server.delay_seconds, server.refusal = 0, HTTPStatus.FORBIDDEN
        refused = await kubernetes.permissions(api, None, 20)
        await api.close()
    assert {resource for (resource, _), yes in allowed.items() if yes} == {"pods", "configmaps"}
    assert allowed["events", "create"] is False
    assert "403" in refused.reason
