"""A pod's GPUs and NICs are planned together, whichever the kubelet asks for first."""

import json
import math

import pytest

from devplugin.model import PodName, Role
from devplugin.tools.simulator import Rejected
from tests.support.daemon import any_node, bench, ids, node
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod

either_order = pytest.mark.parametrize("order", [(GPU, NIC), (NIC, GPU)], ids=["gpu", "nic"])


async def fragment(n):
    """Has pods hold GPU0 and mlx5_1 alone, which strands mlx5_0 and GPU1.

    On an empty node any orderly choice pairs up. Here, a choice for one resource that ignores the
    other takes a stranded device first, since that leaves the most pairs for later pods.
    """
    assert await n.admit(gpus=1) == {"GPU0"}
    others = []
    while await n.admit(nics=1, name=(name := f"nic-{len(others)}")) != {"mlx5_1"}:
        others.append(name)
    for name in others:
        n.kubelet.delete(PodName("default", name))


@either_order
@in_loop
async def test_pairs_gpu_and_nic_on_a_fragmented_node(order):
    async with node() as n:
        await fragment(n)
        assert await n.admit(gpus=2, nics=2, order=order) == {"GPU2", "GPU3", "mlx5_2", "mlx5_3"}


@in_loop
async def test_a_pod_of_one_resource_takes_a_device_whose_partner_is_gone():
    async with node() as n:
        await fragment(n)
        assert await n.admit(gpus=1) | await n.admit(nics=1) == {"GPU1", "mlx5_0"}


@either_order
@in_loop
async def test_fetches_the_spec_when_the_watch_lags(order, caplog):
    async with node() as n:
        await fragment(n)
        await eventually(lambda: "watch" in n.api.requests)
        n.api.hold_watches()
        n.api.requests.clear()
        assert n.quality(await n.admit(gpus=2, nics=2, order=order)).gpudirect_pairs == 2
        assert "get" in n.api.requests
        await n.status()  # which reports the answers at once
        assert "no_pod_spec" not in caplog.text


@either_order
@pytest.mark.parametrize(("api", "listing"), [(False, True), (True, False), (False, False)])
@in_loop
async def test_pairs_without_the_api_server_or_pod_resources(order, api, listing):
    async with node(api=api) as n:
        await fragment(n)
        assert n.quality(await n.admit(1, 1, order)).gpudirect_pairs == 1
        n.kubelet.list_gone = not listing
        for size in 1, 4:
            assert n.quality(await n.admit(size, size, order)).gpudirect_pairs == size


@in_loop
async def test_without_a_spec_it_guesses_the_last_containers_ratio():
    async with node("dgx-1", api=False) as n:
        await n.admit(gpus=2, nics=1, order=(GPU, NIC))
        got = n.quality(await n.admit(gpus=4, nics=2, order=(NIC, GPU)))
        assert (got.nvlink_pairs, got.gpudirect_pairs) == (6, 2)


@in_loop
async def test_retries_a_throttled_list_and_survives_one_that_stays_so(caplog):
    async with node() as n:
        n.kubelet.throttled_lists = 2
        await n.admit(gpus=1, nics=1)
        await n.status()  # which reports the answers at once
        assert "no_pod_resources" not in caplog.text
        n.kubelet.throttled_lists = math.inf
        assert len(await n.admit(gpus=1)) == 1
        await eventually(lambda: "no_pod_resources: throttled" in caplog.text)


@in_loop
async def test_a_pod_that_fails_half_way_does_not_mislead_the_next():
    async with node() as n:
        await fragment(n)
        with pytest.raises(Rejected):
            await n.admit(gpus=2, nics=99, order=(GPU, NIC))
        assert n.quality(await n.admit(2, 2, order=(NIC, GPU))).gpudirect_pairs == 2


@in_loop
async def test_a_pod_that_takes_a_deleted_pods_name_is_planned_afresh(caplog):
    async with node() as n:
        await fragment(n)
        await n.admit(gpus=1, nics=1, name="db-0", uid="old")
        await eventually(lambda: "watch" in n.api.requests)
        n.api.hold_watches()
        n.kubelet.delete(PodName("default", "db-0"))
        assert n.quality(await n.admit(2, 2, name="db-0", uid="new")).gpudirect_pairs == 2
        await n.status()  # which reports the answers at once
        assert "no_pod_spec" not in caplog.text


@either_order
@in_loop
async def test_containers_of_one_pod_are_near_each_other_and_each_well_placed(order):
    async with node() as n:
        await fragment(n)  # alone, the first container would take a GPU of this NUMA node
        both = container("a", gpus=1, nics=1), container("b", gpus=3, nics=3)
        got = await n.kubelet.admit(pod("p", *both), order)
        assert n.quality(ids(*got.values())).numa_nodes == 1
        assert [n.quality(ids(got[name])).gpudirect_pairs for name in "ab"] == [1, 3]


@either_order
@pytest.mark.parametrize(("machine", "first"), [("dgx-1", (2, 2)), ("hgx-h100", (4, 0))])
@in_loop
async def test_no_container_is_left_with_pairs_that_span_containers(order, machine, first):
    async with node(machine) as n:
        both = container("a", Role.APP, *first), container("b", gpus=2, nics=2)
        got = await n.kubelet.admit(pod("p", *both), order)
        assert n.quality(ids(got["b"])).gpudirect_pairs == 2


@in_loop
async def test_without_a_spec_a_small_container_does_not_mislead_a_large_one():
    async with node(api=False) as n:
        both = container("a", gpus=1), container("b", gpus=4, nics=4)
        got = await n.kubelet.admit(pod("p", *both), (NIC, GPU))
        assert n.quality(ids(got["b"])).gpudirect_pairs >= 3


@in_loop
async def test_a_restarted_pod_does_not_see_its_predecessors_devices_as_held():
    async with node() as n:
        await n.admit(4, 4, name="db-0", uid="old")
        await n.admit(2, 2)
        n.kubelet.delete(PodName("default", "db-0"))
        assert n.quality(await n.admit(4, 4, (NIC, GPU), name="db-0", uid="new")).numa_nodes == 1


@in_loop
async def test_a_small_container_leaves_the_pair_to_its_sibling():
    async with node("pcie-bridged") as n:
        got = await n.kubelet.admit(pod("p", container("a", gpus=1), container("b", gpus=2)))
        assert n.quality(ids(got["b"])).nvlink_pairs == 1


@in_loop
async def test_a_sidecars_nic_follows_the_apps_gpu():
    async with node() as n:
        await fragment(n)
        both = container("proxy", Role.SIDECAR, nics=1), container("app", gpus=1)
        got = await n.kubelet.admit(pod("p", *both))
        assert n.quality(ids(*got.values())).gpudirect_pairs == 1


@either_order
@pytest.mark.parametrize("init", [{"gpus": 1}, {"nics": 1}, {"gpus": 2, "nics": 1}])
@in_loop
async def test_an_init_containers_devices_are_part_of_the_apps_set(order, init):
    async with node() as n:
        await fragment(n)
        both = container("init", Role.INIT, **init), container("app", gpus=4, nics=4)
        got = n.quality(ids((await n.kubelet.admit(pod("p", *both), order))["app"]))
        assert (got.gpudirect_pairs, got.numa_nodes) == (4, 1)


@in_loop
async def test_knows_of_devices_that_only_an_init_container_holds():
    async with node() as n:
        await n.kubelet.admit(pod("p", container("init", Role.INIT, gpus=2), container("app")))
        assert n.quality(await n.admit(2, 2, order=(NIC, GPU))).gpudirect_pairs == 2


@in_loop
async def test_learns_what_a_restart_made_it_forget_from_the_kubelets_list():
    async with bench("hgx-h100") as n:
        async with n.serving():
            await n.offered()
            await n.kubelet.admit(pod("p", container("init", Role.INIT, gpus=2), container("app")))
        await n.kubelet.restart()
        async with n.serving():
            await n.offered()
            await n.admit(gpus=1)
            assert n.quality(await n.admit(1, 1, order=(NIC, GPU))).gpudirect_pairs == 1


@pytest.mark.parametrize("order", [(GPU, NIC), (NIC, GPU)])
@in_loop
async def test_every_nic_is_on_its_gpus_switch_after_a_pod_without_nics(order):
    async with node("aws-p5") as n:
        await n.admit(gpus=1)
        for gpus in 1, 4, 2:
            assert n.quality(await n.admit(gpus, 4 * gpus, order)).near_nics == 4 * gpus


@in_loop
async def test_a_plan_made_on_a_wrong_guess_is_not_called_optimal():
    async with node("aws-p5", api=False) as n:
        await n.admit(1, 4, (GPU, NIC))  # guessed to want one NIC
        await n.admit(1, 4, (GPU, NIC))  # guessed to be like the last
        decisions = json.loads(await n.command("status", "-o", "json"))["decisions"]
        assert [each["optimal"] for each in decisions] == [False, True]


@in_loop
async def test_without_a_spec_gpu_memory_is_not_taken_for_a_count_of_gpus(caplog):
    config = {"gpus": {"memory": {"devices": "*", "unitMiB": 8192}}}
    async with any_node(config, api=False) as n:
        await n.allocate({"devplugin/gpu-memory": 9})
        [decision] = json.loads(await n.command("status", "-o", "json"))["decisions"]
        assert NIC not in json.dumps(decision)
        assert "no_pod_spec: no API server" in caplog.text
