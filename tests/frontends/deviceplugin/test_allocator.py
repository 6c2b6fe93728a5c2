"""The allocator by itself, with the container already identified."""

import contextlib
from unittest.mock import AsyncMock, Mock

import pytest

from devplugin.frontends import Denied
from devplugin.frontends.deviceplugin.allocator import Allocator
from devplugin.frontends.deviceplugin.identify import Identified
from devplugin.frontends.deviceplugin.service import Refused
from devplugin.model import Container, Snapshot, Vitals
from devplugin.node.config_source import LoadedConfig
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, in_loop, pod

ALL, FAR = ["GPU0", "GPU1", "GPU2", "GPU3"], ["GPU2", "GPU3"]
KNOWN = {"pod_spec": pod("p")}
MEMORY = "gpus: {{memory: {{devices: '*', unitMiB: {}}}}}"


@contextlib.asynccontextmanager
async def allocating(folder, follows_seconds=60, **container):
    timeouts, spy = NodeTimeouts(next_call_seconds=follows_seconds), Mock(answers=[])
    spy.add = spy.answers.append
    found = Identified(Container(wants={GPU: 2}, **container), ())
    spy.identify = AsyncMock(return_value=found)
    identifier = Mock(identify=spy.identify, record=lambda r, ids: {r: ids})
    async with AllocationStore(folder, Mock(), None, timeouts) as store:
        config, no_faults = LoadedConfig.parse("version: 1", ""), Mock(faults=None)
        node = Node(config, store, no_faults, timeouts, None)
        allocator = Allocator(node, store, identifier, Sandbox(1), spy, timeouts, set)
        node.observe(Snapshot(machine=by_name(MACHINES["gb200"]()), described=True))
        yield allocator, node, spy


@pytest.mark.parametrize(
    ("available", "required", "container", "hint", "held"),
    [
        (ALL, [], KNOWN, None, set()),
        (FAR, [], KNOWN, {1}, set()),  # a whole NUMA node is missing
        (ALL[1:], [], KNOWN, None, {"GPU0"}),  # one device is
        (ALL, FAR, KNOWN, {1}, set()),  # the hinted node has too few
        (ALL, FAR, KNOWN | {"reusable": {GPU: frozenset(FAR)}}, None, set()),
        (ALL, FAR, {}, None, set()),  # without a spec, they may be an init container's too
    ],
)
@in_loop
async def test_the_available_ids_reveal_the_hint_and_what_others_hold(
    available, required, container, hint, held, tmp_path
):
    """The kubelet never names its topology hint. It shows in the IDs that a call has."""
    async with allocating(tmp_path, **container) as (allocator, node, spy):
        await allocator.prefer(GPU, available, required, 2)
        assert spy.answers[-1].decision.request.numa_hint == hint
        assert node.state.allocations.held_ids(GPU) == held


@pytest.mark.parametrize(
    ("resource", "ids", "follows"),
    [
        (GPU, FAR, True),
        (GPU, ["GPU1", "GPU3"], True),  # the kubelet is free to ignore our answer
        (GPU, ["GPU0", "GPU3"], False),
        (GPU, ["GPU3"], False),
        (NIC, ["mlx5_0", "mlx5_1"], False),
    ],
)
@in_loop
async def test_an_allocate_belongs_to_the_last_decision_only_if_it_could_be_its_answer(
    resource, ids, follows, tmp_path
):
    async with allocating(tmp_path) as (allocator, _, spy):
        await allocator.prefer(GPU, ALL[1:], [], 2)
        await allocator.allocate(resource, ids)
        assert (spy.answers[-1].decision is not None) == follows


@in_loop
async def test_an_allocate_long_after_a_decision_is_another_containers(tmp_path):
    async with allocating(tmp_path, follows_seconds=0) as (allocator, _, spy):
        await allocator.allocate(GPU, await allocator.prefer(GPU, ALL, [], 2))
        assert spy.answers[-1].decision is None


@pytest.mark.parametrize("after", ["version: 1", MEMORY.format(8192)])
@in_loop
async def test_units_of_memory_that_have_just_been_withdrawn_are_refused(after, tmp_path):
    async with allocating(tmp_path) as (allocator, node, _):
        node.configure(LoadedConfig.parse(MEMORY.format(4096), ""))
        node.configure(LoadedConfig.parse(after, ""))
        with pytest.raises(Refused, match="has just changed its unit"):
            await allocator.allocate("devplugin/gpu-memory", ["GPU0::0x4096"])


@in_loop
async def test_a_pools_share_is_refused_once_it_would_bring_no_nic(tmp_path):
    async with allocating(tmp_path) as (allocator, node, spy):
        node.configure(LoadedConfig.parse("nics: {pools: {mode: pool, shares: 2}}", ""))
        assert await allocator.prefer(NIC, ["1", "0"], [], 1) == ["0"]
        node.configure(LoadedConfig.parse("version: 1", ""))
        with pytest.raises(Refused, match="no longer has the ID 0"):
            await allocator.allocate(NIC, ["0"])
        assert [type(answer) for answer in spy.answers] == [Denied]


@in_loop
async def test_a_pools_allocate_does_not_identify_its_container_again(tmp_path):
    """That takes a List, and one during an Allocate makes the kubelet forget its reservation."""
    async with allocating(tmp_path) as (allocator, node, spy):
        node.configure(LoadedConfig.parse("nics: {pools: {mode: pool, shares: 2}}", ""))
        ids = await allocator.prefer(NIC, ["1", "0"], [], 1)
        spy.identify.reset_mock()
        await allocator.allocate(NIC, ids)
        assert not spy.identify.called


@in_loop
async def test_a_cordoned_gpu_that_the_kubelet_still_offers_is_avoided_or_else_refused(tmp_path):
    async with allocating(tmp_path) as (allocator, node, _):
        node.observe_annotations({"cordon.devplugin/GPU0": "ECC errors"})
        assert await allocator.prefer(GPU, ALL[:3], [], 2) == ("GPU1", "GPU2")
        assert await allocator.prefer(GPU, ALL[:2], [], 2) == ("GPU0", "GPU1")
        with pytest.raises(Refused, match="GPU0 is cordoned: ECC errors"):
            await allocator.allocate(GPU, ALL[:2])


@in_loop
async def test_a_cordon_does_not_take_from_a_pod_what_its_init_container_has(tmp_path):
    async with allocating(tmp_path, reusable={GPU: frozenset(FAR)}) as (allocator, node, _):
        node.observe_annotations({"cordon.devplugin/GPU2": ""})
        assert (await allocator.allocate(GPU, FAR)).env["NVIDIA_VISIBLE_DEVICES"] == "GPU2,GPU3"


@in_loop
async def test_two_old_shares_of_one_gpu_are_not_granted_as_two_gpus(tmp_path):
    async with allocating(tmp_path) as (allocator, node, _):
        for config in "gpus: {timeSlicing: {replicas: 2}}", "version: 1":
            node.configure(LoadedConfig.parse(config, ""))
        with pytest.raises(Refused, match="shares of one device"):
            await allocator.allocate(GPU, ["GPU0::0", "GPU0::1"])
        await allocator.allocate(GPU, ["GPU0::0", "GPU1::1"])


@in_loop
async def test_a_pool_prefers_its_own_shares_and_refuses_one_that_brings_no_nic(tmp_path):
    async with allocating(tmp_path) as (allocator, node, _):
        for shares in 11, 3:
            node.configure(
                LoadedConfig.parse(f"nics: {{pools: {{mode: pool, shares: {shares}}}}}", "")
            )
        assert await allocator.prefer(NIC, ["10", "2"], [], 1) == ["2"]
        node.observe_annotations({f"cordon.devplugin/mlx5_{n}": "" for n in range(4)})
        with pytest.raises(Refused, match="every NIC of rdma/hca is out of service"):
            await allocator.allocate(NIC, ["2"])


@pytest.mark.parametrize("config", ["version: 1", "gpus: {timeSlicing: {replicas: 2}}"])
@pytest.mark.parametrize("failed", ALL[:3])
@in_loop
async def test_a_failed_gpu_on_an_old_list_is_the_last_choice_in_any_mode(failed, config, tmp_path):
    async with allocating(tmp_path) as (allocator, node, _):
        machine, vitals = node.state.snapshot.machine, {failed: Vitals(lost=True)}
        node.observe(Snapshot(machine=machine, described=True, vitals=vitals))
        node.configure(LoadedConfig.parse(config, ""))
        assert {*await allocator.prefer(GPU, ALL[:3], [], 2)} == {*ALL[:3]} - {failed}
        edits = await allocator.allocate(GPU, await allocator.prefer(GPU, ALL[:3], [], 3))
        assert edits.env["NVIDIA_VISIBLE_DEVICES"] == "GPU0,GPU1,GPU2"
