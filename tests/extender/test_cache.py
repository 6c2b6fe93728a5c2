import asyncio
import time

import msgspec

from devplugin.extender.cache import ClusterCache, NodeManifest
from devplugin.extender.in_flight import InFlight
from devplugin.extender.verdict import CannotTell, Fit
from devplugin.kube.manifests import Pod
from devplugin.model import NoFit
from tests.support.cluster import Plugin, busy, node_manifest, pod_manifest
from tests.support.plugin import in_loop

LONG_AGO = "2000-01-01T00:00:00Z"
NO_TIME = NoFit(reason="there was no time to judge this node")


def node(name, plugin):
    return msgspec.convert(node_manifest(name, plugin), NodeManifest)


def pod(*arguments, **settings):
    return msgspec.convert(pod_manifest(*arguments, **settings), Pod)


def cache_of(*pods, node_seconds=60, **nodes):
    cache = ClusterCache(node_seconds)
    cache.node_store.replace([node(name, plugin) for name, plugin in nodes.items()])
    cache.pod_store.replace(list(pods))
    return cache


def free_gpus(cache, name="a"):
    free = cache.free(name, time.time())
    return free.reason if isinstance(free, CannotTell) else sum(free.units[0])


def verdicts(cache, asking, seconds=60):
    return cache.verdicts(asking.to_model(), list(cache.nodes), seconds)


def test_a_node_that_there_was_no_time_for_is_refused_unless_its_verdict_is_remembered():
    cache = cache_of(
        pod("p", 3, node="uncounted"), new=busy(1, 6), known=busy(7), uncounted=busy(5)
    )
    four = pod("four", 4, 4)
    known = cache.verdicts(four.to_model(), ["known"], 60)
    assert verdicts(cache, four, seconds=-1) == {"new": NO_TIME, "uncounted": NO_TIME, **known}


def test_one_node_with_many_new_pods_cannot_take_all_the_time():
    cache = cache_of(pod("p", 3, 2, node="a"), a=busy(2, 3), b=Plugin(), node_seconds=-1)
    found = verdicts(cache, pod("one", 1))
    assert (found["a"], type(found["b"])) == (NO_TIME, Fit)


async def exists(spec):
    return spec.uid != "deleted"


async def waits_for(in_flight, name, nodes="ab"):
    """Whether the pod after this one would wait for its binding."""
    in_flight.passed(pod(name, 1).to_model(), list(nodes))
    settling = asyncio.create_task(in_flight.settle("next", 60))
    await asyncio.sleep(0)
    return settling.cancel()


async def time_out_on(in_flight, name, nodes="ab"):
    in_flight.passed(pod(name, 1).to_model(), list(nodes))
    await in_flight.settle("next", 0)


@in_loop
async def test_two_slow_bindings_end_the_waiting_until_a_pod_is_bound():
    cache = cache_of(a=Plugin(), b=Plugin())
    in_flight = InFlight(cache, exists)
    await time_out_on(in_flight, "first")
    assert await waits_for(in_flight, "p")
    await time_out_on(in_flight, "second")
    assert not await waits_for(in_flight, "q")
    cache.pod_store.put(pod("first", 1, node="b"))
    assert await waits_for(in_flight, "r")
