"""What is remembered of the devices that have gone."""

from dataclasses import replace

from devplugin.hardware.gpu_inventory import GpuInventory, GpuSurvey
from devplugin.hardware.nic_watch import NicInventory, NicScan
from devplugin.model import Machine, Nic, Vitals
from devplugin.topology.builtin import MACHINES

GPU, OTHER_GPU, *_ = MACHINES["gb200"]().gpus
NODES = {"uverbs": "uverbs0", "umad": ("umad0",), "issm": ("issm0",)}
NIC = Nic(id="0000:11:00.0", pci_address="0000:11:00.0", name="mlx5_0", **NODES)
OTHER_NIC = Nic(id="0000:12:00.0", pci_address="0000:12:00.0", name="mlx5_1")


def test_a_missing_gpu_gives_up_the_minor_number_that_another_takes():
    inventory = GpuInventory(Machine.build([GPU]), {})
    heir = replace(OTHER_GPU, minor=GPU.minor)
    inventory.update(GpuSurvey(gpus=(heir,)), {heir.index: Vitals()}, {})
    assert inventory.gpus[GPU.id].minor is None


def test_a_missing_nic_gives_up_the_nodes_that_one_in_a_pod_now_has():
    inventory = NicInventory([NIC, OTHER_NIC])
    in_pod = replace(OTHER_NIC, **NODES)
    inventory.update(NicScan(hidden=(in_pod,)))
    assert [*inventory.nics.values()] == [replace(NIC, uverbs=None, umad=(), issm=()), in_pod]


def test_a_nic_that_turns_out_to_manage_nvswitches_is_not_missed():
    inventory = NicInventory([NIC])
    inventory.update(NicScan(barred=frozenset({NIC.id})))
    assert not inventory.nics
