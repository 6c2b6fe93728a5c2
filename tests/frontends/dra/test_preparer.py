"""NodePrepareResources and NodeUnprepareResources, over real sockets to the whole daemon."""

import asyncio
import shutil

import pytest

from devplugin.node.timeouts import NodeTimeouts
from devplugin.topology.builtin import MACHINES
from tests.support.dra import CLAIMS, PODS, RAILS, Refusal, dra_bench, dra_node
from tests.support.node import BRISK, StandInNode
from tests.support.plugin import GPU, eventually, in_loop

IN_ORDER = [("FromClaim", {"strategy": "first-fit"})]
IMPATIENT = NodeTimeouts(predecessor_seconds=0)


def names(*devices):
    return {device.device_name for device in devices}


@in_loop
async def test_a_pods_claims_are_placed_together_and_their_variables_are_whole():
    async with dra_node() as n:
        assert await n.run("a", gpus=1, nics=3, config=IN_ORDER) == {
            "GPU0",
            "mlx5_0",
            "mlx5_1",
            "mlx5_2",
        }
        claims = n.claim("one", gpus=1), n.claim("nics", nics=2), n.claim("two", gpus=1)
        answer = await n.prepare(*n.pod("b", main=claims))
        devices = [device for each in answer.values() for device in each]
        assert names(*devices) == {"GPU4", "GPU5", "mlx5_5", "mlx5_6"}
        assert n.env(*devices) == {
            "DEVPLUGIN_GPUS": "GPU4,GPU5",
            "NVIDIA_VISIBLE_DEVICES": "GPU4,GPU5",
            "DEVPLUGIN_NUMA_NODES": "1",
            "DEVPLUGIN_RDMA_DEVICES": "mlx5_5,mlx5_6",
            "NCCL_IB_HCA": "=mlx5_5,mlx5_6",
        }
        named = n.api.documents[f"{CLAIMS}/nics"]["status"]["devices"]
        assert [entry["data"]["name"] for entry in named] == ["mlx5_5", "mlx5_6"]
        assert "GPUDirect pairs 2/2" in (await n.event("DevicesPlaced", "b"))["message"]
        assert len(n.api.writes) == 2  # a healthy node's slices never change


@in_loop
async def test_each_container_gets_pairs_of_its_own_and_an_init_container_spoils_none():
    async with dra_node() as n:
        await n.run("a", nics=1, config=IN_ORDER)
        for name in "one", "two":
            n.claim(name, gpus=2, nics=2, request="gpus/subrequest" if name == "one" else "all")
        n.claim("late", gpus=1, nics=1)
        n.claim("unused", gpus=1)
        uses = {"first": ["one/gpus"], "second": ["two"], "third": ["late"]}
        n.pod("b", init=["late/gpus", "unused/other"], **uses)
        answer = await n.prepare("one", "two", "late", "unused")
        pairs = [n.quality(names(*answer[claim])).gpudirect_pairs for claim in answer]
        assert pairs == [2, 2, 1, 0]
        assert len(names(*(device for each in answer.values() for device in each))) == 11
        assert {tuple(device.request_names) for device in answer["one"]} == {("gpus",)}
        assert set(n.env(*answer["two"])["DEVPLUGIN_GPUS"].split(",")) < names(*answer["two"])


@in_loop
async def test_a_pods_containers_stay_together_where_the_first_alone_would_fill_a_gap():
    async with dra_node() as n:
        await n.run("a", gpus=3, config=IN_ORDER)
        claims = n.pod("b", one=[n.claim("one", gpus=1)], two=[n.claim("two", gpus=1)])
        answer = await n.prepare(*claims)
        assert names(*answer["one"], *answer["two"]) == {"GPU4", "GPU5"}


@in_loop
async def test_a_shared_claim_keeps_its_devices_and_lists_none_of_a_pods_own():
    async with dra_node() as n:
        await n.run("a", gpus=4, config=IN_ORDER)
        first = await n.prepare(
            *n.pod("b", main=[n.claim("s", gpus=1, shared=True), n.claim("b", gpus=1)])
        )
        [shared], [own] = first["s"], first["b"]
        assert n.env(shared)["DEVPLUGIN_GPUS"] == shared.device_name
        assert set(n.env(own)["DEVPLUGIN_GPUS"].split(",")) == names(shared, own)
        del n.api.documents[f"{PODS}/b"]
        n.pod("c", main=["s", n.claim("c", nics=1)])
        assert (await n.prepare("s"))["s"] == [shared]
        [nic] = (await n.prepare("c"))["c"]
        assert n.quality(names(shared, nic)).gpudirect_pairs == 1


@in_loop
async def test_overlapping_calls_to_two_instances_grant_nothing_twice():
    async with dra_bench() as n, n.driver() as old, n.driver() as new:
        await n.until_slots(8, 8)
        sockets = [old, new] * 4
        got = await asyncio.gather(
            *(n.run(f"p{i}", s, gpus=1, nics=1) for i, s in enumerate(sockets))
        )
        assert len(set().union(*got)) == 16
        assert {n.quality(each).gpudirect_pairs for each in got} == {1}
        await n.end("p0", new)
        assert await n.run("next", old, gpus=1, nics=1) == got[0]


@pytest.mark.parametrize("lost", ["cdi", "state"])
@in_loop
async def test_the_answer_is_the_same_after_a_restart_whatever_was_lost(lost):
    async with dra_bench() as n:
        async with n.driver():
            await n.until_slots(8, 8)
            await n.run("spacer", gpus=4, nics=4)
            held = await n.run("a", gpus=2, nics=2)
            await n.end("spacer")
            await n.run("better", gpus=1, nics=1)
            await n.end("better")
            answer = await n.prepare("a")
            env = n.env(*answer["a"])
        shutil.rmtree(n.root / lost)
        async with n.driver():
            assert held.isdisjoint(await n.run("b", gpus=3, nics=3))
            assert await n.prepare("a") == answer
            assert n.env(*answer["a"]) == env
            await n.until_slots(8, 8)


@in_loop
async def test_a_successor_waits_for_its_predecessors_unprepare():
    async with dra_node() as n:
        await n.run("spacer", gpus=3, config=IN_ORDER)
        best = await n.run("old", gpus=2, config=IN_ORDER)  # GPU3 and GPU4
        n.force_delete("old")
        lists = n.kubelet.lists
        successor = asyncio.create_task(n.run("new", gpus=1, config=IN_ORDER))
        await eventually(lambda: n.kubelet.lists > lists)
        await n.status()
        assert not successor.done()
        for _ in range(2):
            await n.unprepare("old")
        assert await successor == {min(best)}
        assert [path.name for path in n.root.glob("cdi/*old*")] == []


@in_loop
async def test_a_claim_that_is_never_unprepared_is_held_until_it_is_proven_gone():
    async with dra_node(timeouts=NodeTimeouts(predecessor_seconds=0, orphan_seconds=0.05)) as n:
        await n.run("unlisted", gpus=2)
        del n.kubelet.prepared["unlisted"]  # as one that only an init container uses
        await n.run("listed", gpus=2)
        del n.api.documents["/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/listed"]
        await n.run("gone", gpus=4)
        n.force_delete("gone")
        await n.status()
        await eventually(lambda: not list(n.root.glob("cdi/*gone*")))
        await n.until_slots(8, 8)
        with pytest.raises(
            Refusal, match=f"only 4 of {GPU} are free and healthy, and the pod needs 5"
        ):
            await n.run("new", gpus=5)


@in_loop
async def test_a_claims_strategy_outranks_the_pods_and_that_the_classes():
    of_class = ("FromClass", {"strategy": "spread"})
    async with dra_node() as n:
        await n.run("a", gpus=1, config=[of_class])
        await n.run("b", gpus=1, config=[of_class], strategy="affinity")
        await n.run("c", gpus=1, config=[of_class, *IN_ORDER], strategy="affinity")
        decisions = (await n.status())["decisions"]
        assert [each["strategy"] for each in decisions] == ["spread", "affinity", "first-fit"]


@in_loop
async def test_a_claim_that_cannot_be_served_is_told_why_and_holds_nothing():
    refusals = {
        "unknown strategy 'sprad' .did you mean": {
            "config": [("FromClaim", {"strategy": "sprad"})]
        },
        "unknown field `stratgy`; write": {"config": [("FromClaim", {"stratgy": "spread"})]},
        "adminAccess": {"adminAccess": True},
        "no longer offers the pool simulated/other": {"pool": "simulated/other"},
    }
    async with dra_node(timeouts=IMPATIENT) as n:
        for number, (why, claim) in enumerate(refusals.items()):
            with pytest.raises(Refusal, match=why):
                await n.run(f"p{number}", gpus=1, **claim)
        spread = n.claim("b", nics=1, config=[("FromClaim", {"strategy": "spread"})])
        with pytest.raises(Refusal, match="name 'first-fit' and 'spread'; keep one"):
            await n.prepare(*n.pod("p", main=[n.claim("a", gpus=1, config=IN_ORDER), spread]))
        twice = [("FromClaim", {"strategy": "nonsense"}), *IN_ORDER]
        with pytest.raises(Refusal, match="name 'first-fit' and 'nonsense'"):
            await n.run("twice", gpus=1, config=twice)
        with pytest.raises(Refusal, match="is no UID"):
            await n.prepare("../x")
        await n.unprepare("../x")
        with pytest.raises(Refusal, match="the API server: status 404"):
            await n.prepare("absent")
        assert [each["free"] for each in (await n.status())["resources"]] == [8, 8]


@in_loop
async def test_real_gpus_go_by_nvidias_cdi_names_and_nics_by_their_nodes(tmp_path):
    host = StandInNode(tmp_path, MACHINES["hgx-h100"]())
    gpu, nic = host.machine.gpus[0], host.machine.nics[0]
    async with dra_bench(host.machine) as n, n.driver(host.roots, hardware_timeouts=BRISK):
        await n.until_slots(8, 8)
        of_gpu, of_nic = (await n.prepare(*n.pod("a", main=[n.claim("a", gpus=1, nics=1)])))["a"]
        assert of_gpu.cdi_device_ids[1:] == [f"k8s.device-plugin.nvidia.com/gpu={gpu.id}"]
        assert "NVIDIA_VISIBLE_DEVICES" not in n.env(of_gpu)
        paths = [node["path"] for node in n.edits(of_nic)["deviceNodes"]]
        assert paths == [f"/dev/infiniband/{nic.uverbs}", "/dev/infiniband/rdma_cm"]

        host.xid(0, 119)
        await n.until_slots(7, 8)
        health = await n.health()
        assert [device for device in health if not health[device]] == [of_gpu.device_name]


@in_loop
async def test_a_described_machine_needs_no_spec_of_nvidias():
    config = RAILS | {"gpus": {"handover": {"via": ["cdi-annotations"]}}}
    async with dra_bench(config=config) as n, n.driver():
        await n.until_slots(8, 8)
        [device] = (await n.prepare(*n.pod("a", main=[n.claim("a", gpus=1)])))["a"]
        assert device.cdi_device_ids == ["devplugin/claim=uid-a-0"]


@in_loop
async def test_lost_records_are_made_again_claim_by_claim_and_their_slots_count():
    async with dra_bench() as n:
        async with n.driver():
            await n.until_slots(8, 8)
            await n.run("spacer", gpus=2)
            shared = await n.run("s", gpus=1, shared=True)
            await n.end("spacer")
            own = await n.run("own", gpus=1, config=IN_ORDER)
            assert min(own) < min(shared)
        shutil.rmtree(n.root / "state")
        n.api.wipe_slices()
        async with n.driver():
            await n.until_slots(8, 8)
            answer = await n.prepare(*reversed(n.pod("both", main=["s", "own"])))
            assert (names(*answer["s"]), names(*answer["own"])) == (shared, own)


@in_loop
async def test_without_a_state_folder_only_a_claim_that_the_kubelet_will_list_is_granted():
    async with dra_bench() as n:
        (n.root / "state/allocations.lock").mkdir(parents=True)
        async with n.driver():
            await n.until_slots(8, 8)
            assert len(await n.run("app", gpus=2)) == 2
            with pytest.raises(Refusal, match=r"Cannot write .*allocations\.json"):
                await n.prepare(*n.pod("init", init=[n.claim("init", gpus=2)]))


@in_loop
async def test_a_containers_own_variable_is_left_to_it():
    async with dra_node() as n:
        n.pod("a", main=[n.claim("a", nics=1)], init=["a"])
        spec = n.api.documents[f"{PODS}/a"]["spec"]
        spec["containers"][0]["env"] = [{"name": "NCCL_IB_HCA", "value": "^mlx5_7"}]
        spec["initContainers"][0]["env"] = [{"name": "DEVPLUGIN_RDMA_DEVICES"}]
        assert set(n.env(*(await n.prepare("a"))["a"])) == {"DEVPLUGIN_RDMA_DEVICES"}
