import json
import random
from dataclasses import replace

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.model import Distance, Gpu, Machine, Snapshot
from devplugin.system.files import read_text
from devplugin.topology import nccl, parse
from devplugin.topology.builtin import MACHINES
from devplugin.topology.overlay import FLAT, is_flat, overlay
from tests.support.daemon import bench
from tests.support.node import StandInNode
from tests.support.plugin import in_loop
from tests.topology.test_nccl import assert_tree, system

HGX = MACHINES["hgx-h100"]()


def flattened(machine):
    """As a VM with one NUMA node shows it."""
    flat = {"pci_bridges": ("pci0000:00",), "numa_node": 0}
    return Machine.build(
        [replace(gpu, **flat) for gpu in machine.gpus],
        [replace(nic, **flat) for nic in machine.nics],
        nvlinks=lambda a, b: machine.nvlinks(a.id, b.id),
    )


def pci(*devices):
    return "".join(f'<pci busid="{device.pci_address}"/>' for device in devices)


def hints(machine):
    cpus = {0: "", 1: ""}
    for group in machine.levels[0].groups:
        devices = [machine.devices[id] for id in group]
        cpus[devices[0].numa_node] += f"<pci>{pci(*devices)}</pci>"
    for nic in machine.nics:
        cpus[nic.numa_node] += pci(nic) * (nic.pci_address not in cpus[nic.numa_node])
    return f'<system><cpu numaid="0">{cpus[0]}</cpu><cpu numaid="1">{cpus[1]}</cpu></system>'


def laid(machine, text):
    return overlay(Snapshot(machine=machine), nccl.read_tree(text, "t.xml"))


VM = flattened(HGX)


def test_the_file_restores_distances_and_groups_but_no_numa_node():
    snapshot = laid(VM, hints(HGX))
    assert not snapshot.warnings
    assert snapshot.machine == replace(
        HGX, gpus=VM.gpus, nics=VM.nics, levels=(*HGX.levels[:2], VM.levels[2])
    )


def test_the_same_machine_gives_the_same_object_and_keeps_its_news():
    tree = nccl.read_tree(hints(HGX), "t.xml")
    first = overlay(Snapshot(machine=VM), tree)
    second = overlay(Snapshot(machine=VM, rdma_cm=True, warnings=("Look out.",)), tree)
    assert second.machine is first.machine
    assert second.rdma_cm and second.warnings == ("Look out.",)


def test_an_unlisted_device_and_an_unused_address_are_named():
    nic = HGX.nics[0]
    snapshot = laid(HGX, hints(HGX).replace(nic.pci_address, "0000:ff:00.0"))
    unlisted, unused = snapshot.warnings
    assert f"does not list {nic};" in unlisted and "is at 0000:ff:00.0;" in unused
    reach = [snapshot.machine.distance(gpu.id, nic.id).name for gpu in HGX.gpus]
    assert reach == ["NODE"] * 4 + ["SYS"] * 4


def test_a_file_for_another_machine_changes_nothing():
    snapshot = laid(VM, system('<pci busid="0009:00:00.0"/>'))
    [warning] = snapshot.warnings
    assert snapshot.machine == VM and "it is not used" in warning


def test_a_nics_second_function_goes_with_its_first():
    second = replace(VM.nics[0], id="b", name="b", pci_address=VM.nics[0].id[:-1] + "1")
    snapshot = laid(Machine.build(VM.gpus, [*VM.nics, second]), hints(HGX))
    assert snapshot.machine.distance(VM.gpus[0].id, "b") is Distance.PIX


@pytest.mark.parametrize("seed", range(30))
def test_any_partial_file_leaves_a_tree(seed):
    rng = random.Random(seed)
    machine = rng.choice([VM, *(build() for build in MACHINES.values())])
    devices = rng.sample(list(machine.devices.values()), rng.randint(1, len(machine.devices)))
    a, b, c, d = (pci(*devices[n::4]) for n in range(4))
    text = system(f'<pci class="0x060400">{a}<pci class="0x060400">{b}</pci></pci>{c}')
    text = text.replace("</system>", f'<cpu numaid="1">{d}</cpu></system>')
    assert_tree(laid(machine, text).machine)


def test_only_a_discovered_flat_machine_is_pointed_to_the_flag():
    assert overlay(Snapshot(machine=VM), None).warnings == (FLAT,)
    assert not overlay(Snapshot(machine=VM, described=True), None).warnings
    assert not is_flat(Machine.build(VM.gpus, VM.nics[:1]))
    assert not any(is_flat(build()) for build in MACHINES.values())


def test_real_files_restore_their_flattened_machines(corpus):
    paths = sorted((corpus / "nccl").iterdir())
    assert paths
    for path in paths:
        text = read_text(path)
        if path.name.startswith("aws-g5"):
            gpus = [Gpu(id=s, name=s, index=0, pci_address=f"0000:00:{s}.0") for s in ("16", "1a")]
            assert laid(Machine.build(gpus), text).machine.distance("16", "1a") is Distance.SYS
            continue
        real = parse(text, path.name).machine
        found = laid(flattened(real), text).machine
        ids = [id for id, device in real.devices.items() if device.pci_address]
        assert all(found.distance(a, b) == real.distance(a, b) for a in ids for b in ids), path


def test_topo_takes_the_flag(tmp_path):
    host, file = StandInNode(tmp_path, VM), tmp_path / "t.xml"
    file.write_text(hints(HGX))

    def topo(*flags):
        return json.loads(CliRunner().invoke(main, ["topo", "-ojson", *host.flags, *flags]).stdout)

    assert FLAT in topo()["warnings"]
    report = topo(f"--nccl-topology={file}")
    assert FLAT not in report["warnings"] and len(report["levels"][0]["groups"]) == 8


@in_loop
async def test_serve_places_by_the_file(tmp_path):
    host, file = StandInNode(tmp_path, VM), tmp_path / "t.xml"
    pairs = {frozenset((g.id, n.id)) for g, n in zip(VM.gpus, VM.nics[::-1], strict=False)}
    switches = (f"<pci>{pci(*map(VM.devices.get, pair))}</pci>" for pair in pairs)
    file.write_text(system(*switches))
    async with bench(VM) as n, n.process(*host.flags, f"--nccl-topology={file}"):
        await n.offered()
        assert await n.admit(1, 1) in pairs
        await n.command("clear", "GPU0")
        assert await n.admit(1, 1) in pairs
        assert "The operator cleared" in n.log
