from dataclasses import replace

from devplugin.config import loads
from devplugin.edits import Grant, edits_for
from devplugin.model import Port, Snapshot
from devplugin.topology.builtin import MACHINES

HGX = MACHINES["hgx-h100"]()


def edits_with(config, nics=HGX.nics[1:3], **snapshot):
    grant = Grant(resource="rdma/hca", nics=nics, all_nics=nics)
    return edits_for(grant, Snapshot(machine=HGX, **snapshot), loads(config, "config"))


def nodes(*args, **snapshot):
    return [n.host_path.rpartition("/")[2] for n in edits_with(*args, **snapshot).device_nodes]


def test_nccl_is_told_the_exact_names():
    assert edits_with("version: 1").env == {
        "DEVPLUGIN_RDMA_DEVICES": "mlx5_1,mlx5_2",
        "NCCL_IB_HCA": "=mlx5_1,mlx5_2",
    }


def test_ucx_and_nvshmem_are_told_the_active_ports():
    nic = replace(HGX.nics[0], ports=(Port(number=1, state="DOWN"), Port(number=2)))
    assert edits_with("nics: {env: {nccl: off, ucx: on, nvshmem: on}}", [nic]).env == {
        "DEVPLUGIN_RDMA_DEVICES": "mlx5_0",
        "UCX_NET_DEVICES": "mlx5_0:2",
        "NVSHMEM_HCA_LIST": "mlx5_0:2",
    }


def test_management_nodes_come_only_by_opt_in_and_rdma_cm_only_if_it_exists():
    assert nodes("version: 1", rdma_cm=True) == ["uverbs1", "uverbs2", "rdma_cm"]
    assert nodes("nics: {umad: true}") == ["uverbs1", "uverbs2", "umad1", "umad2"]
    assert nodes("nics: {issm: true}") == ["uverbs1", "uverbs2", "issm1", "issm2"]


def test_a_described_machine_names_no_device_nodes():
    assert nodes("version: 1", rdma_cm=True, described=True) == []
