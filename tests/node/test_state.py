"""How each `NodeState` follows from the config, the hardware and the allocations."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from msgspec import structs

from devplugin.edits.gpus import extra_cdi_names
from devplugin.model import Absence, Snapshot
from devplugin.node.allocations import Allocation, Allocations
from devplugin.node.config_source import LoadedConfig
from devplugin.node.state import Node
from devplugin.node.timeouts import NodeTimeouts
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU

SEEN = Snapshot(machine=by_name(MACHINES["gb200"]()), described=True)


def node_with(config="version: 1", held=None, reconciled=True, reconcilable=True):
    allocations = Allocations().after_grant(held) if held else Allocations()
    store = Mock(allocations=allocations, reconciled=reconciled, reconcilable=reconcilable)
    store.verify.return_value, disk = frozenset(), Mock(boot_id="", faults=None)
    return (
        Node(LoadedConfig.parse(config, ""), store, disk, NodeTimeouts(), None),
        store,
        disk,
    )


def test_nothing_is_saved_or_verified_before_the_hardware_is_seen():
    node, store, disk = node_with()
    node.clear("GPU0")
    store.subscribe.call_args.args[0]()
    assert not disk.keep.called
    assert not store.verify.called


@pytest.mark.parametrize(("described", "saved"), [(True, None), (False, SEEN.machine)])
def test_a_described_machine_is_not_saved_as_the_one_last_seen(described, saved):
    node, _, disk = node_with()
    node.observe(structs.replace(SEEN, described=described))
    assert disk.keep.call_args.args[1] == saved


@pytest.mark.parametrize("reconciled", [True, False])
def test_a_hidden_nic_is_at_fault_only_once_no_pod_is_known_to_hold_it(reconciled):
    node, *_ = node_with(reconciled=reconciled)
    node.observe(structs.replace(SEEN, absent={"mlx5_0": Absence.HIDDEN}))
    assert ("mlx5_0" in node.state.resources.conditions) == reconciled


def test_a_fault_is_shown_in_place_of_a_wait_and_a_wait_in_place_of_degradation():
    old = Allocation("example.com/old", frozenset({"GPU0", "mlx5_0"}))
    node, *_ = node_with("health: {cordon: [GPU0]}", old)
    node.observe(SEEN)
    nic, *others = SEEN.machine.nics
    slow = replace(nic, ports=tuple(replace(port, rate_gbps=1) for port in nic.ports))
    node.observe(structs.replace(SEEN, machine=replace(SEEN.machine, nics=(slow, *others))))
    reasons = {device: each.reason for device, each in node.state.resources.conditions.items()}
    assert reasons == {"GPU0": "cordoned", "mlx5_0": "held_elsewhere"}
    assert "GPU0" not in node.state.resources.placeable[GPU].healthy_ids


@pytest.mark.parametrize(
    ("reconciled", "reconcilable", "warns"),
    [(False, False, True), (False, True, False), (True, False, False)],
)
def test_a_missing_pod_resources_folder_is_warned_of_until_a_list_comes(
    reconciled, reconcilable, warns
):
    node, *_ = node_with(reconciled=reconciled, reconcilable=reconcilable)
    node.observe(SEEN)
    assert any("folder is missing" in each for each in node.state.resources.warnings) == warns


@pytest.mark.parametrize(("via", "warns"), [("cdi-cri", True), ("envvar", False)])
def test_a_missing_cdi_device_matters_only_if_gpus_go_by_cdi(via, warns):
    node, *_ = node_with(f"gpus: {{handover: {{via: {via}, gds: true}}}}")
    node.observe(SEEN)
    node.observe_cdi_names(frozenset())
    resources = node.state.resources
    assert (len(resources.warnings), "GPU0" in resources.conditions) == (warns, warns)
    node.observe_cdi_names(frozenset(extra_cdi_names(node.state.config.gpus.handover)))
    assert not node.state.resources.warnings
