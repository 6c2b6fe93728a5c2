"""When the store believes the kubelet's list, and whom it tells."""

import asyncio
import contextlib
from dataclasses import replace
from unittest.mock import Mock

import pytest
from msgspec import structs

from devplugin.model import PodName
from devplugin.node.allocations import Allocation
from devplugin.node.holders import read_allocations
from devplugin.node.idle_gate import IdleGate
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.locks import locked
from tests.node.test_store_model import ApiModel, KubeletModel, Pod
from tests.support.daemon import bench
from tests.support.plugin import GPU, container, eventually, in_loop, pod, running

RUNS = pod("runs", awaiting_admission=False)
FIRST = frozenset({"GPU0"})
LISTED, HOLDS = Pod(RUNS), Pod(RUNS, {"main": {GPU: FIRST}})


@contextlib.asynccontextmanager
async def store_on(folder, kubelet, api=None, **timeouts):
    async with AllocationStore(folder, kubelet, api, NodeTimeouts(**timeouts)) as store:
        yield store


def kubelet_with(*pods, settled=False):
    kubelet = KubeletModel()
    kubelet.settled, kubelet.pods = settled, {each.spec.name: each for each in pods}
    return kubelet


@pytest.mark.parametrize(
    ("listed", "settled", "known", "believed"),
    [
        ([], False, [], True),
        ([], False, [RUNS], False),
        ([], True, [RUNS], True),  # or a pod that the API server has wrong would stop the node
        ([LISTED], False, [RUNS], True),
        ([], False, None, False),  # the API server may yet tell of pods
        ([LISTED], False, None, False),  # so does a kubelet that has only its static pods
        ([HOLDS], False, None, True),
    ],
)
@in_loop
async def test_a_first_list_is_believed_unless_it_may_lack_pods(
    listed, settled, known, believed, tmp_path
):
    api, told = ApiModel({spec.name: spec for spec in known or ()}), Mock()
    if known is None:
        api.tried.clear()
    async with store_on(tmp_path, kubelet_with(*listed, settled=settled), api) as store:
        store.subscribe(told)
        await store.reconcile()
        assert store.reconciled == told.called == believed


@in_loop
async def test_a_restart_of_the_kubelet_does_not_undo_the_reconciling(tmp_path):
    kubelet = kubelet_with(Pod(RUNS))
    async with store_on(tmp_path, kubelet, ApiModel({RUNS.name: RUNS})) as store:
        await store.reconcile()
        kubelet.answers = "emptily"
        await store.reconcile()
        assert store.reconciled


@in_loop
async def test_the_start_waits_for_the_pod_watch_only_if_an_empty_list_needs_it(tmp_path):
    api = ApiModel({})
    api.tried.clear()
    async with store_on(tmp_path, kubelet_with(HOLDS), api, first_list_seconds=600) as store:
        await store.start()
        assert store.reconciled
    async with store_on(tmp_path, kubelet_with(), api, first_list_seconds=600) as store:
        asyncio.get_running_loop().call_later(0.01, api.tried.set)
        await store.start()
        assert store.reconciled
        store.verify({"fingerprint": GPU})
    api.tried.clear()
    async with store_on(tmp_path, kubelet_with(), api, first_list_seconds=600) as store:
        await store.start()
        assert not store.reconciled
        assert store.verify({"fingerprint": GPU, "new": "a/b"}) == {"a/b"}


@in_loop
async def test_a_listed_pod_holds_its_ids_though_its_spec_asks_for_none(tmp_path):
    namesake = pod("runs", container())
    kubelet = kubelet_with(HOLDS)
    async with store_on(tmp_path, kubelet, ApiModel({RUNS.name: namesake})) as store:
        await store.reconcile()
        assert store.allocations.held_ids(GPU) == FIRST


@in_loop
async def test_a_slow_list_that_a_later_one_has_overtaken_is_dropped(tmp_path):
    kubelet = kubelet_with(HOLDS)
    async with store_on(tmp_path, kubelet) as store:
        delivery = kubelet.delivery = asyncio.Event()
        slow = asyncio.create_task(store.reconcile())
        await eventually(lambda: kubelet.delivery is None)
        kubelet.pods.clear()
        await store.reconcile()
        delivery.set()
        await slow
        assert not store.allocations.records


@in_loop
async def test_a_record_with_no_uid_is_not_taken_for_a_deleted_pods(tmp_path):
    async with store_on(tmp_path, kubelet_with(), ApiModel({})) as store:
        await store.grant(Allocation(GPU, FIRST, RUNS.name))
        await store.reconcile()
        assert store.allocations.held_ids(GPU) == FIRST


@in_loop
async def test_a_disk_that_is_overdue_is_not_waited_for_again(tmp_path):
    async with store_on(tmp_path, kubelet_with(), disk_seconds=0.01) as store:
        with locked(tmp_path / "allocations.lock", 1):
            await store.grant(Allocation(GPU, FIRST))
            second = store.grant(Allocation(GPU, frozenset({"GPU1"})))
            with pytest.raises(StopIteration):  # it ends without once yielding to the loop
                second.send(None)


@in_loop
async def test_an_instance_that_is_stopped_while_it_saves_keeps_the_others_grant(tmp_path):
    async with store_on(tmp_path, kubelet_with()) as other:
        async with store_on(tmp_path, kubelet_with()) as stopped:
            await other.grant(Allocation(GPU, FIRST))
            with locked(tmp_path / "allocations.lock", 1):
                async with running(stopped.save()):
                    await asyncio.sleep(0.02)  # by when its thread waits for the lock
        await other.save()
        assert other.allocations.held_ids(GPU) == FIRST


@in_loop
async def test_a_pods_end_is_followed_at_once_but_not_during_a_call(tmp_path):
    kubelet, api, gate = kubelet_with(HOLDS), ApiModel({RUNS.name: RUNS}), IdleGate()
    async with store_on(tmp_path, kubelet, api, tick_seconds=0, poll_seconds=600) as store:
        await store.reconcile()
        async with running(store.keep_reconciled(gate)):
            with gate.call():
                await asyncio.sleep(0)
                api.specs[RUNS.name] = replace(RUNS, finished=True)
                await asyncio.sleep(0.05)
                assert store.allocations.records
            await eventually(lambda: not store.allocations.records)


@in_loop
async def test_a_tool_looks_twice_before_it_counts_a_saved_holder_as_gone():
    timeouts = NodeTimeouts(kubelet_start_seconds=0, absence_seconds=0.01)
    async with bench("gb200") as n:
        async with store_on(n.root / "state", kubelet_with()) as store:
            await store.grant(Allocation(GPU, FIRST, PodName("default", "ended")))
        starting = structs.replace(timeouts, kubelet_start_seconds=600)
        assert (await read_allocations(n.root, n.root / "state", starting))[0].records
        assert not (await read_allocations(n.root, n.root / "state", timeouts))[0].records
