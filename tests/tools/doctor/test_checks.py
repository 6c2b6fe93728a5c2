"""Each case changes the facts of a sound machine."""

from dataclasses import replace
from ipaddress import IPv6Address
from pathlib import Path

import pytest
import yaml
from msgspec import Struct, structs

from devplugin.config import loads
from devplugin.frontends.nri import NriStatus
from devplugin.model import LinkLayer, Machine, Port, Vitals
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.tools.doctor.checks import CHECKS
from devplugin.tools.doctor.facts import (
    NO_KUBELET,
    Addresses,
    Holders,
    Interface,
    Memlock,
    UnknownFact,
)
from devplugin.tools.doctor.kubernetes import CONFIG_MAP_VERBS, PERMISSIONS
from devplugin.topology.builtin import MACHINES
from tests.tools.doctor.sound import LINK_LOCAL, results, text, troubles

GPU, IB, ETHERNET = "nvidia.com/gpu", LinkLayer.INFINIBAND, LinkLayer.ETHERNET
GPUS = [f"GPU{n}" for n in range(8)]
DOWN = Port(number=1, state="DOWN", physical_state="Polling", link_layer=IB)


def changed(value, **values):
    return (structs.replace if isinstance(value, Struct) else replace)(value, **values)


def given(**values):
    return lambda facts: replace(facts, **values)


def part(name, **values):
    return lambda facts: replace(facts, **{name: changed(getattr(facts, name), **values)})


def config(source):
    return given(config=loads(source, "test", Strategies))


def devices(names, **values):
    def change(facts):
        old = facts.machine
        gpus, nics = (
            [replace(each, **values) if each.name in names else each for each in kind]
            for kind in (old.gpus, old.nics)
        )
        machine = Machine.build(gpus, nics, nvlinks=lambda a, b: old.nvlinks(a.id, b.id))
        return part("snapshot", machine=machine)(facts)

    return change


def entry(mapping, key, values):
    return {**mapping, key: changed(mapping[key], **values)}


def vitals(name, **values):
    return lambda f: part(
        "snapshot", vitals=entry(f.snapshot.vitals, f.machine.find(name).id, values)
    )(f)


def detail(name, **values):
    return lambda f: replace(f, ports=entry(f.ports, (f.machine.find(name).id, 1), values))


def pcie(name, steps_up=0, **values):
    def change(facts):
        device = facts.machine.find(name)
        address = [device.pci_address, *reversed(device.pci_bridges)][steps_up]
        return replace(facts, pcie=entry(facts.pcie, address, values))

    return change


def mtu(name, value):
    return lambda f: replace(
        f, interfaces=entry(f.interfaces, f.machine.find(name).netdevs[0], {"mtu": value})
    )


def network(default="eth0", **addresses):
    def change(facts):
        found = Addresses(by_interface=addresses, default_routes=frozenset([default]))
        known = {name: Interface(name=name) for name in addresses}
        return replace(facts, addresses=found, interfaces=facts.interfaces | known)

    return change


def cuda(**values):
    return lambda f: part("cuda", outcome=changed(f.cuda.outcome, **values))(f)


def no_peers(facts):
    return cuda(no_peer_access=(tuple(gpu.id for gpu in facts.machine.gpus[:2]),))(facts)


def flat(facts):
    names = [device.name for device in facts.machine.devices.values()]
    return devices(names, pci_bridges=("pci0000:00",))(facts)


def same_card(facts):
    address = facts.machine.find("mlx5_4").pci_address[:-1] + "1"
    return devices(["mlx5_9"], pci_address=address, ports=(DOWN,))(facts)


def apply(facts, *changes):
    for change in changes:
        facts = change(facts)
    return replace(facts, resources=build_resources(facts.snapshot, facts.config))


HOST = network(eth0="10.0.0.1")
IN_VM = part("kernel", in_vm=True)
NO_PEERMEM = part("kernel", modules=frozenset())
NO_CUDA = given(cuda=UnknownFact("not tried"))
RIVAL = part("plugin_folder", other_sockets=frozenset(["nvidia-gpu.sock"]))
NO_IMEX = part("snapshot", nvidia_nodes=frozenset())
GEFORCE = devices(GPUS, product="NVIDIA GeForce RTX 4090")
NO_ADDRESS = detail("mlx5_4", roce_v2_gids=(IPv6Address(LINK_LOCAL),))
NO_LINKS = [vitals(gpu, nvlinks=0) for gpu in GPUS]
IN_JOB = given(in_pod=True, holders=NO_KUBELET)

# The check, its status, words of its finding, and the changes that lead there.
# fmt: off
CASES = [
    ("rdma.ports", "fail", "mlx5_1: the port is DOWN", devices(["mlx5_1"], ports=(DOWN,))),
    ("rdma.ports", "fail", "subnet manager",
     devices(["mlx5_1"], ports=(Port(number=1, state="INIT"),))),
    ("rdma.ports", "warn", "nics.exclude", same_card, detail("mlx5_9", counters={})),
    ("rdma.ports", "fail", "mlx5_9", same_card),
    ("rdma.ports", "warn", "mlx5_4", devices(["mlx5_4"], ports=(DOWN,)),
     detail("mlx5_4", counters={})),
    ("rdma.ports", "fail", "mlx5_1", devices(["mlx5_1"], ports=(DOWN,)),
     detail("mlx5_1", counters={})),
    ("rdma.ports", "pass", "", devices(["mlx5_1"], ports=(DOWN,)),
     config("nics: {exclude: [{name: [mlx5_1]}]}")),
    ("rdma.ports", "warn", "0000:1b:00.0", part("snapshot", machine=Machine.build()),
     part("kernel", infiniband_addresses=("0000:1b:00.0",))),
    ("rdma.rate", "warn", "mlx5_2: it runs at 100",
     devices(["mlx5_2"], ports=(Port(number=1, link_layer=IB, rate_gbps=100),))),
    ("rdma.rate", "pass", "",
     devices(["mlx5_4"], model="1021", ports=(Port(number=1, link_layer=IB, rate_gbps=100),))),
    ("rdma.link-layer", "warn", "GPU2",
     devices(["mlx5_2"], ports=(Port(number=1, link_layer=ETHERNET, rate_gbps=400),))),
    ("rdma.errors", "warn", "link_downed is 40", detail("mlx5_0", counters={"link_downed": 40})),
    ("rdma.gids", "fail", "mlx5_4: its only", HOST, NO_ADDRESS),
    ("rdma.gids", "fail", "no RoCE v2 GID", HOST, detail("mlx5_4", roce_v2_gids=())),
    ("rdma.gids", "warn", "mlx5_4 mlx5_9", HOST, NO_ADDRESS,
     detail("mlx5_9", roce_v2_gids=(IPv6Address(LINK_LOCAL),))),
    ("rdma.gids", "pass", "", HOST, NO_ADDRESS, detail("mlx5_4", virtual=True)),
    ("rdma.gids", "skipped", "host's network", NO_ADDRESS),
    ("rdma.device-nodes", "fail", "ib_uverbs", devices(["mlx5_0"], uverbs=None)),
    ("rdma.device-nodes", "fail", "--dev-root", part("kernel", dev_nodes=frozenset())),
    ("rdma.device-nodes", "pass", "", IN_JOB,
     part("kernel", dev_nodes=frozenset(["infiniband/uverbs1"]))),
    ("rdma.device-nodes", "warn", "limits", IN_JOB, part("kernel", dev_nodes=frozenset())),
    ("rdma.device-nodes", "warn", "rdma_ucm", part("snapshot", rdma_cm=False)),
    ("rdma.memlock", "warn", "4 KiB", given(nri=NriStatus(connected=True, memlock_bytes=4096))),
    ("kube.nri", "warn", "not connected", given(nri=NriStatus(trouble="not connected; enable it"))),
    ("rdma.memlock", "fail", "64 KiB", given(memlock=Memlock(limit=65536))),
    ("rdma.memlock", "warn", "pods inherit", given(memlock=Memlock(limit=65536), in_pod=True)),
    ("rdma.netns", "warn", "rdma/hca", part("kernel", rdma_netns_shared=False)),
    ("net.interfaces", "warn", "MTU is 1500", mtu("mlx5_4", 1500)),
    ("net.socket-ifname", "fail", "no interface",
     network(lo="127.0.0.1", cni0="10.244.0.1", eth0="fe80::1")),
    ("net.socket-ifname", "warn", "choose cilium_host",
     network(cilium_host="10.244.0.1", eth0="10.0.0.1")),
    ("net.socket-ifname", "warn", "choose br-243c0eb3681f",
     network(**{"br-243c0eb3681f": "172.18.0.1"}, eth0="10.0.0.1")),
    ("net.socket-ifname", "pass", "IFNAME==lom1", network("lom1", lo="127.0.0.1", lom1="10.0.0.1"),
     given(nccl_env={"NCCL_SOCKET_IFNAME": "lom1"})),
    ("net.socket-ifname", "pass", "IFNAME==eth1",
     network("eth1", docker0="172.17.0.1", eth0="10.1.0.1", eth1="10.0.0.1")),
    ("net.socket-ifname", "fail", "matches no", HOST, given(nccl_env={"NCCL_SOCKET_IFNAME": "ib"})),
    ("net.ib-hca", "fail", "matches no", given(nccl_env={"NCCL_IB_HCA": "=mlx5"})),
    ("net.ib-hca", "warn", "mixes", given(nccl_env={"NCCL_IB_HCA": "mlx5"})),
    ("net.ib-hca", "pass", "HCA==mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_5,"),
    ("net.ib-hca", "skipped", "EFA", devices([f"mlx5_{n}" for n in range(10)], driver="efa")),
    ("gpudirect.topology", "warn", "--nccl-topology", flat, IN_VM),
    ("gpudirect.near-nic", "skipped", "flat", flat, IN_VM),
    ("gpudirect.near-nic", "warn", "GPU1: the nearest offered NIC is at NODE",
     config("nics: {exclude: [{name: [mlx5_1]}]}")),
    ("gpudirect.pcie-link", "fail", "GPU3: its PCIe link is x8, not x16", pcie("GPU3", width=8)),
    ("gpudirect.pcie-link", "warn", "GPU3 mlx5_3: the PCIe link of switch",
     pcie("GPU3", 2, width=4)),
    ("gpudirect.pcie-link", "warn", "16 GT/s, not 32", pcie("mlx5_4", speed_gts=16)),
    ("gpudirect.pcie-link", "warn", "GPU3: its slot has only 8", pcie("GPU3", width=8),
     pcie("GPU3", 1, max_width=8)),
    ("gpudirect.pcie-link", "warn", "x8, not x16", devices(["mlx5_4", "mlx5_9"], model="1021"),
     pcie("mlx5_4", width=8), pcie("mlx5_9", width=8)),
    ("gpudirect.pcie-link", "pass", "", pcie("mlx5_4", width=8), pcie("mlx5_4", 1, max_width=8)),
    ("gpudirect.pcie-link", "pass", "", pcie("GPU3", 2, width=1), IN_VM),
    ("gpudirect.pcie-link", "pass", "", pcie("GPU3", width=1), devices(GPUS, product="GH200")),
    ("gpudirect.acs", "warn", "setpci", pcie("GPU3", 1, acs_redirects=True)),
    ("gpudirect.acs", "pass", "", pcie("GPU3", 3, acs_redirects=True)),
    ("gpudirect.acs", "skipped", "VM", pcie("GPU3", 1, acs_redirects=True), IN_VM),
    ("gpudirect.acs", "skipped", "CAP_SYS_ADMIN", pcie("GPU3", 1, acs_redirects=None)),
    ("gpudirect.peer-memory", "fail", "modprobe nvidia_peermem", NO_PEERMEM),
    ("gpudirect.peer-memory", "pass", "dma-buf", NO_PEERMEM, cuda(dma_buf=True)),
    ("gpudirect.peer-memory", "pass", "dma-buf", NO_PEERMEM, NO_CUDA,
     part("kernel", nvidia_is_open=True)),
    ("gpudirect.peer-memory", "warn", "5.4", NO_PEERMEM, cuda(dma_buf=True),
     part("kernel", release="5.4.0")),
    ("gpudirect.peer-memory", "skipped", "consumer", NO_PEERMEM, GEFORCE),
    ("gpudirect.gdrdrv", "fail", "modprobe gdrdrv", config("gpus: {handover: {gdrcopy: true}}")),
    ("gpudirect.gdrdrv", "warn", "/dev/gdrdrv", part("kernel", modules=frozenset(["gdrdrv"]))),
    ("gpu.driver", "fail", "0000:ee:00.0", part("kernel", gpu_addresses=("0000:ee:00.0",))),
    ("gpu.driver", "pass", "", part("kernel", gpu_addresses=("0000:ee:00.0",)), IN_JOB),
    ("gpu.faults", "fail", "GPU5: a bad memory row", vitals("GPU5", remap_failed=True)),
    ("gpu.nvlinks", "fail", "GPU5: 16 of 18", vitals("GPU5", nvlinks=16)),
    ("gpu.nvlinks", "fail", "GPU5: 0 of 18", vitals("GPU5", nvlinks=0)),
    *(("gpu.nvlinks", "warn", "no NVLink is active", *NO_LINKS, devices(GPUS, product=product))
      for product in ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA B200", "A100-SXM4-80GB")),
    ("gpu.nvlinks", "skipped", "no GPU has", *NO_LINKS, devices(GPUS, product="NVIDIA H200 NVL")),
    ("gpu.nvlinks", "pass", "", vitals("GPU5", nvlinks=0), devices(["GPU5"], mig=())),
    ("gpu.fabric", "fail", "fabricmanager", vitals("GPU5", fabric_ready=False)),
    ("gpu.fabric", "fail", "switch trays", vitals("GPU5", fabric_ready=False),
     devices(GPUS, product="NVIDIA GB200")),
    ("gpu.fabric", "fail", "a route", vitals("GPU5", fabric_ready=True, fabric_health=0x9A)),
    ("gpu.fabric", "warn", "bandwidth", vitals("GPU5", fabric_ready=True, fabric_health=0xA9)),
    ("gpu.fabric", "warn", "a.1, a.2", vitals("GPU0", fabric_ready=True),
     vitals("GPU1", fabric_ready=True), devices(["GPU0"], clique="a.1"),
     devices(["GPU1"], clique="a.2")),
    ("gpu.imex", "fail", "nvidia-imex", NO_IMEX, config("gpus: {handover: {imex: true}}")),
    ("gpu.imex", "warn", "nvidia-imex", NO_IMEX, devices(GPUS, clique="a.1")),
    ("cuda.start", "fail", "does not list", cuda(gpus=())),
    ("cuda.start", "fail", "cannot be loaded", cuda(library=None, error="no such file")),
    ("cuda.start", "skipped", "compute", cuda(library=None), given(in_pod=True)),
    ("cuda.peer-access", "fail", "GPU0-GPU1", no_peers),
    ("kube.socket", "fail", "kubelet.sock", part("plugin_folder", kubelet_listens=False)),
    ("kube.pod-resources", "fail", "timeout", given(holders=Holders(error="timeout"))),
    ("kube.permissions", "fail", "watch: not allowed",
     given(permissions={("pods", "watch"): False})),
    ("kube.permissions", "warn", "Events", given(permissions={("events", "create"): False})),
    ("kube.rivals", "fail", GPU, RIVAL, part("plugin_folder", served=frozenset([GPU]))),
    ("kube.rivals", "warn", GPU, RIVAL),
    ("kube.rivals", "warn", GPU, part("plugin_folder", other_sockets=frozenset(["nvidia.sock"]))),
    ("kube.rivals", "warn", "rdma/hca",
     part("plugin_folder", registered={"rdma/hca": frozenset("012")})),
    ("kube.rivals", "pass", "", RIVAL, config("gpus: {resource: example.com/gpu}")),
    ("kube.dev-char", "warn", "nvidia0", part("kernel", char_links={"nvidia0": False})),
    ("kube.dev-char", "skipped", "job", part("kernel", char_links={"nvidia0": False}), IN_JOB),
    ("plugin.warnings", "warn", "GPU9", config("health: {cordon: [GPU9]}")),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case[:3]))
def test_a_check_says_what_is_wrong_and_what_to_do(sound, case):
    check, status, words, *changes = case
    result = results(apply(sound, *changes))[check]
    assert (result.status, words in text(result)) == (status, True), text(result)
    assert all(each.cure for each in result.findings if each.status in ("warn", "fail"))


def test_every_check_has_a_case_in_which_it_finds_fault():
    faulted = {check for check, status, *_ in CASES if status in ("warn", "fail")}
    assert sorted(faulted) == sorted(check.id for check in CHECKS)


def test_a_sound_machine_passes(sound):
    assert troubles(sound) == {}
    assert {check for check, result in results(sound).items() if result.status == "skipped"} == {
        *("net.socket-ifname", "gpudirect.gdrdrv", "gpu.fabric", "gpu.imex"),
        *("kube.permissions", "kube.nri", "kube.dev-char"),
    }


@pytest.mark.parametrize("name", MACHINES)
def test_no_built_in_machine_is_blamed_for_its_shape(sound, name):
    machine = MACHINES[name]()
    links = {g.id: max(machine.nvlinks(g.id, o.id) for o in machine.gpus) for g in machine.gpus}
    readings = {gpu: Vitals(nvlinks=count) for gpu, count in links.items()}
    unread, uverbs = UnknownFact("not read"), {f"infiniband/{nic.uverbs}" for nic in machine.nics}
    facts = apply(
        sound,
        part("snapshot", machine=machine, vitals=readings),
        part("kernel", gpu_addresses=(), dev_nodes=sound.kernel.dev_nodes | uverbs),
        given(ports=unread, pcie=unread, cuda=unread),
    )
    assert troubles(facts) == {}


def test_the_runtimes_own_memlock_limit_is_no_fault_while_nri_lifts_it(sound):
    low = given(memlock=Memlock(limit=65536, runtime="containerd"))
    assert troubles(apply(sound, low, given(nri=NriStatus(connected=True)))) == {}


def test_no_fact_that_is_unknown_makes_a_check_find_fault(sound):
    names = "kernel memlock ports pcie interfaces addresses plugin_folder holders permissions cuda"
    for name in [*names.split(), "nri"]:
        facts = replace(sound, **{name: UnknownFact("it hangs")})
        assert troubles(facts) == {}
        assert any("it hangs" in text(result) for result in results(facts).values())


def test_nics_are_not_judged_while_reading_them_hangs(sound):
    hang = "A read under /sys hangs, so the NICs are shown as they last were."
    facts = replace(sound, snapshot=changed(sound.snapshot, warnings=(hang,)))
    assert "reading the NICs hangs" in text(results(facts)["rdma.ports"])


def test_the_permissions_are_those_of_the_chart():
    chart = Path(__file__).parents[3] / "deploy/helm/devplugin/templates/rbac.yaml"
    lines = [line.strip() for line in chart.read_text().splitlines()]
    lists = [yaml.safe_load(line) for line in lines if line.startswith(("resources:", "verbs:"))]
    granted = {
        (resource, verb)
        for rule, verbs in zip(lists[::2], lists[1::2], strict=True)
        for resource in rule["resources"]
        for verb in verbs["verbs"]
    }
    asked = PERMISSIONS | {"configmaps": CONFIG_MAP_VERBS}
    assert {(resource, verb) for resource, verbs in asked.items() for verb in verbs} <= granted
