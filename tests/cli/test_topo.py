import json

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.topology import topo_json
from devplugin.topology.builtin import MACHINES
from tests.support.machines import with_vfs

PASTE = """\
       GPU0  GPU1  GPU2  NIC0  NIC1  CPU Affinity  NUMA Affinity
GPU0    X    NV4   SYS   PIX   NODE  0-7           0
GPU1   NV4    X    SYS   PXB   NODE  0-7           0
GPU2   SYS   SYS    X    SYS   SYS   8-15          1
NIC0   PIX   PXB   SYS    X    NODE
NIC1   NODE  NODE  SYS   NODE   X
NIC0: mlx5_0
NIC1: mlx5_1
"""


def topo(*arguments, charset="utf-8", exit_code=0):
    runner = CliRunner(charset=charset, env={"COLUMNS": "80", "FORCE_COLOR": None})
    result = runner.invoke(main, ["topo", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def assert_tidy(output):
    for line in output.splitlines():
        assert len(line) <= 80 and line == line.rstrip() and line.isprintable(), line


@pytest.fixture
def saved(tmp_path):
    def save(text, name="node.txt"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_the_tree_and_the_matrix_come_from_distances_alone(saved):
    assert topo("--topology", saved(PASTE)).startswith("""\
3 GPUs, 2 NICs

NUMA node 0 (CPUs 0-7)
├─ PCIe switches (PXB)
│  ├─ PCIe switch (PIX)
│  │  ├─ GPU0
│  │  └─ mlx5_0
│  └─ GPU1
└─ mlx5_1
NUMA node 1 (CPUs 8-15)
└─ GPU2

        GPU0  GPU1  GPU2
GPU0       X   NV4   SYS
GPU1     NV4     X   SYS
GPU2     SYS   SYS     X
mlx5_0   PIX   PXB   SYS
mlx5_1  NODE  NODE   SYS
""")


@pytest.mark.parametrize("name", MACHINES)
def test_a_built_in_machine_fits_80_columns(name):
    output = topo("--topology", name)
    assert_tidy(output)
    assert all(f"─ {device.name} " in output for device in MACHINES[name]().devices.values())


def test_real_machines_fit_80_columns(corpus):
    for path in (corpus / "smi").iterdir():
        assert_tidy(topo("--topology", path))


def test_its_json_describes_the_same_machine(saved):
    text = topo("--topology", "dgx-a100", "-o", "json")
    assert [len(json.loads(text)[key]) for key in ("gpus", "nics")] == [8, 10]
    assert topo("--topology", saved(text), "-o", "json") == text


def test_nics_that_are_not_offered_come_with_their_reason(saved):
    flags = "--topology", "hgx-h100", "--config", saved("nics: {include: [rails]}", "c.yaml")
    left_out = json.loads(topo(*flags, "-o", "json"))["left_out"]
    storage = [nic for nic in MACHINES["hgx-h100"]().nics if nic.rate_gbps == 100]
    assert [entry["id"] for entry in left_out] == [nic.id for nic in storage]
    output = topo(*flags)
    assert_tidy(output)
    assert f"Not offered - mlx5_4, mlx5_9: {left_out[0]['reason']}" in " ".join(output.split())


def test_warnings_are_shown_in_both_outputs(saved):
    path = saved(PASTE.partition("NIC0:")[0])
    [warning] = json.loads(topo("--topology", path, "-o", "json"))["warnings"]
    assert f"Warnings - {warning}" in " ".join(topo("--topology", path).split())


def test_a_name_that_looks_like_markup_stays_text(saved):
    assert "└─ [/red]:smile:\n" in topo(
        "--topology", saved(PASTE.replace("mlx5_1", "[/red]:smile:"))
    )


def test_an_ascii_terminal_gets_an_ascii_tree():
    assert "`- mlx5_3" in topo("--topology", "gb200", charset="ascii")


def test_a_machine_without_devices_says_so(saved):
    path = saved('{"version": 1, "gpus": [], "nics": [], "links": []}')
    assert topo("--topology", path).startswith("0 GPUs, 0 NICs\n")


def test_a_damaged_file_exits_2_with_its_row(saved):
    path = saved(PASTE.replace("NV4", "NV2", 1))
    assert f"{path}: line 2: row GPU0" in topo("--topology", path, exit_code=2)


def test_it_names_dma_functions_and_vfs(saved):
    machine = with_vfs(MACHINES["gb300"](), 2, keep_pfs=True)
    output = topo("--topology", saved(topo_json.dump(machine, {}, ())))
    assert f"  - mlx5_1: {machine.find('mlx5_1').dma_function.pci_address}\n" in output
    assert "  - mlx5_1: mlx5_1v0 mlx5_1v1\n" in output
    assert "mlx5_2, mlx5_3: its VFs are offered" in output
