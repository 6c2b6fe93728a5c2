import contextlib

from msgspec.structs import replace

from devplugin.kube import podresources_pb2 as pb
from devplugin.kube.objects import NODES, TOPOLOGIES
from devplugin.model import PodName
from devplugin.publish.zones import fingerprint
from tests.support.node import hanging
from tests.support.plugin import GPU, eventually, in_loop
from tests.support.publishing import (
    HURRIED,
    amounts,
    attributes,
    cluster,
    metadata,
    numa_sysfs,
    publishing,
    rounds,
    warnings,
)


def keeping(n, **wanted):
    wanted = wanted or {"policy": "single-numa-node"}
    return publishing(n, topology=True, sysfs=numa_sysfs(n.root / "sys"), **wanted)


def published(n):
    return n.api.objects.get(TOPOLOGIES)


@in_loop
async def test_the_object_waits_for_its_crd_follows_pods_and_costs_a_restart_nothing(caplog):
    async with cluster() as n:
        n.kubelet.allocatable.cpu_ids.extend([1, 2, 3])
        n.kubelet.allocatable.memory.add(
            memory_type="memory", size=9, topology=pb.TopologyInfo(nodes=[pb.NUMANode(ID=1)])
        )
        async with keeping(n):
            await eventually(lambda: "404" in caplog.text)
            await eventually(lambda: n.api.requests.count("watch") == 2)
            await rounds()
            assert "CRD" in (await warnings(n))[0]
            n.api.objects[TOPOLOGIES] = None
            await eventually(lambda: published(n))
            assert (amounts(published(n), "cpu"), amounts(published(n), "memory")) == (
                [1, 2],
                [0, 9],
            )
            assert published(n)["metadata"]["ownerReferences"][0]["uid"] == metadata(n, "uid")
            await n.admit(gpus=3, name="job")
            await n.admit(name="plain")
            both = fingerprint([PodName("default", "job"), PodName("default", "plain")])
            await eventually(lambda: both in attributes(published(n)).values())
            assert sorted(amounts(published(n), GPU)) == [1, 4]
        n.api.writes.clear()
        async with keeping(n):
            await rounds()
            assert not n.api.writes
            n.kubelet.delete(PodName("default", "job"))
            await eventually(lambda: amounts(published(n), GPU) == [4, 4])


@in_loop
async def test_another_writers_object_is_left_until_it_is_deleted():
    async with cluster() as n:
        n.api.objects[TOPOLOGIES] = None
        async with keeping(n):
            await eventually(lambda: published(n))
            n.api.patch(TOPOLOGIES, {"zones": []}, "nfd-topology-updater")
            await n.admit(gpus=1)
            await rounds()
            assert published(n)["zones"] == []
            assert "left to nfd-topology-updater" in (await warnings(n))[0]
            n.api.remove(TOPOLOGIES)
            await eventually(lambda: published(n))
            n.api.remove(NODES)
            await rounds()
            n.api.remove(TOPOLOGIES)
            await rounds()
            assert not published(n)


@in_loop
async def test_the_object_is_removed_while_it_cannot_be_whole():
    eager = replace(HURRIED, inventory_seconds=0.01, retry_seconds=0.01)
    async with cluster() as n:
        n.api.objects[TOPOLOGIES] = None
        async with keeping(n, timeouts=eager, policy="none"):
            await eventually(lambda: published(n))
            n.kubelet.list_gone = True
            await rounds()
            assert published(n)
        async with keeping(n, timeouts=replace(eager, stale_seconds=0), policy="none"):
            await eventually(lambda: not published(n))
            n.kubelet.list_gone = False
            await eventually(lambda: published(n))
        async with keeping(n, scope="pod"):
            await eventually(lambda: not published(n))
            await rounds(2)
            assert "policy is unknown" in (await warnings(n))[0]


@in_loop
async def test_a_read_of_sysfs_that_hangs_is_told_until_it_returns(caplog):
    async with cluster() as n:
        n.api.objects[TOPOLOGIES] = None
        daemon = keeping(
            n, policy="none", timeouts=replace(HURRIED, sysfs_seconds=0.05, inventory_seconds=0.01)
        )
        async with contextlib.AsyncExitStack() as stack:
            with hanging(n.root / "sys/devices/system/node/node0/distance"):
                await stack.enter_async_context(daemon)
                await eventually(lambda: "hangs" in caplog.text)
            await eventually(lambda: published(n))
