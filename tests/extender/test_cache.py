import asyncio
import time
from datetime import UTC, datetime

import msgspec
import pytest

from devplugin.extender import judging
from devplugin.extender.cache import NO_TIME, ClusterCache, NodeManifest
from devplugin.extender.in_flight import InFlight
from devplugin.extender.verdict import CannotTell, Fit
from devplugin.kube.manifests import PodManifest
from tests.support.cluster import Plugin, busy, node_manifest, pod_manifest
from tests.support.plugin import GPU, NIC, in_loop

LONG_AGO = "2000-01-01T00:00:00Z"


def node(name, plugin):
    return msgspec.convert(node_manifest(name, plugin), NodeManifest)


def pod(*arguments, **settings):
    return msgspec.convert(pod_manifest(*arguments, **settings), PodManifest)


def cache_of(*pods, node_seconds=60, **nodes):
    cache = ClusterCache(node_seconds)
    cache.node_store.replace([node(name, plugin) for name, plugin in nodes.items()])
    cache.pod_store.replace(list(pods))
    return cache


def free_gpus(cache, name="a"):
    free = cache.free(name, time.time())
    return free.reason if isinstance(free, CannotTell) else sum(free.units[0])


def verdicts(cache, asking, seconds=60):
    return judging.verdicts(cache, asking.to_model(), list(cache.nodes), seconds)


def test_a_node_that_there_was_no_time_for_is_neutral_unless_its_verdict_is_remembered():
    cache = cache_of(
        pod("p", 3, node="uncounted"), new=busy(1, 6), known=busy(7), uncounted=busy(5)
    )
    four = pod("four", 4, 4)
    known = judging.verdicts(cache, four.to_model(), ["known"], 60)
    assert verdicts(cache, four, seconds=-1) == {"new": NO_TIME, "uncounted": NO_TIME, **known}


def test_one_node_with_many_new_pods_cannot_take_all_the_time():
    cache = cache_of(pod("p", 3, 2, node="a"), a=busy(2, 3), b=Plugin(), node_seconds=-1)
    found = verdicts(cache, pod("one", 1))
    assert (found["a"], type(found["b"])) == (NO_TIME, Fit)


def test_a_report_that_lacks_a_pod_goes_stale_a_minute_after_its_start():
    just_now = datetime.now(UTC).isoformat()
    assert free_gpus(cache_of(pod("p", 2, node="a", started=just_now), a=Plugin())) == 6
    assert free_gpus(cache_of(pod("p", 2, node="a", started="unreadable"), a=Plugin())) == 6
    assert "stale" in free_gpus(cache_of(pod("p", 2, node="a", started=LONG_AGO), a=Plugin()))


def test_a_pod_that_no_report_could_list_does_not_make_one_stale():
    first = [{"name": "first", "resources": {"limits": {GPU: "2"}}}]
    init_only = pod("p", node="a", started=LONG_AGO, initContainers=first)
    foreign = pod("q", node="a", started=LONG_AGO, limits={"example.com/fpga": 1})
    assert free_gpus(cache_of(init_only, foreign, a=Plugin())) == 6


def test_a_report_from_half_way_through_an_admission_counts_only_once_the_pod_has_started():
    half = Plugin(held={"p": {NIC: ["mlx5_0"]}})
    assert free_gpus(cache_of(pod("p", 2, 1, node="a"), a=half)) == 6
    assert free_gpus(cache_of(pod("p", 2, 1, node="a", started=LONG_AGO), a=half)) == 8


def test_a_device_that_is_both_held_and_unhealthy_is_subtracted_once():
    assert free_gpus(cache_of(a=busy(0, sick=("GPU0",)))) == 7


def test_a_bound_pod_that_cannot_be_judged_leaves_its_node_unknown():
    many = [{"name": f"c{n}", "resources": {"limits": {GPU: "1"}}} for n in range(99)]
    assert "too many" in free_gpus(cache_of(pod("p", node="a", initContainers=many), a=Plugin()))


def test_a_finished_pod_holds_nothing():
    finished = pod("p", 2, node="a")
    finished.status.phase = "Succeeded"
    assert free_gpus(cache_of(finished, a=Plugin())) == 8


def test_a_new_list_drops_what_went_while_the_watch_was_down():
    cache = cache_of(pod("p", 2, node="a"), a=Plugin(), b=Plugin())
    cache.pod_store.replace([])
    cache.node_store.replace([node("a", Plugin())])
    assert (free_gpus(cache), list(cache.nodes)) == (8, ["a"])


def test_a_node_whose_reports_are_all_unreadable_alike_is_logged_once(caplog):
    cache = cache_of(a='{"version": 2}')
    cache.node_store.put(node("a", '{"version": 2, "more": 1}'))
    assert len(caplog.records) == 1


def expected(cache):
    return [each.destination for each in cache.expected_beside(pod("next", 1).to_model())]


async def exists(spec):
    return spec.uid != "deleted"


async def waits_for(in_flight, name, nodes="ab"):
    """Whether the pod after this one would wait for its binding."""
    in_flight.passed(pod(name, 1).to_model(), list(nodes))
    settling = asyncio.create_task(in_flight.settle("next", 60))
    for _ in range(5):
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


@in_loop
async def test_a_nomination_ends_the_wait_and_needs_no_guess():
    cache = cache_of(pod("p", 1), a=Plugin(), b=Plugin())
    in_flight = InFlight(cache, exists)
    in_flight.passed(pod("p", 1).to_model(), ["a", "b"])
    asyncio.get_running_loop().call_soon(cache.pod_store.put, pod("p", 1, nominated="b"))
    await in_flight.settle("next", 600)
    assert expected(cache) == ["b"]
    cache.pod_store.put(pod("p", 1))
    assert expected(cache) == []


@pytest.mark.parametrize("name", ["deleted", "next"])
@in_loop
async def test_a_pod_is_not_kept_waiting_by_a_deleted_one_or_by_itself(name):
    cache = cache_of(a=Plugin(), b=Plugin())
    assert not await waits_for(InFlight(cache, exists), name)
    assert expected(cache) == []


@in_loop
async def test_a_pod_that_is_deleted_during_the_wait_is_counted_nowhere():
    cache = cache_of(pod("p", 1), a=Plugin(), b=Plugin())
    in_flight = InFlight(cache, exists)
    in_flight.passed(pod("p", 1).to_model(), ["a", "b"])
    asyncio.get_running_loop().call_soon(cache.pod_store.delete, pod("p", 1))
    await in_flight.settle("next", 0.01)
    assert expected(cache) == []


@pytest.mark.parametrize("bound", [False, True])
@in_loop
async def test_a_guess_ends_with_the_binding_or_in_time(bound):
    cache = cache_of(a=Plugin(), b=Plugin())
    in_flight = InFlight(cache, exists, guess_seconds=-1)
    await time_out_on(in_flight, "p")
    cache.pod_store.put(pod("p", 1, node="b" if bound else ""))
    assert expected(cache) == ([] if bound else ["a"])
    await in_flight.settle("next", 0)
    assert expected(cache) == []


@in_loop
async def test_another_pods_scores_do_not_move_the_pod_in_flight():
    cache = cache_of(a=Plugin(), b=Plugin())
    in_flight = InFlight(cache, exists)
    in_flight.passed(pod("p", 1).to_model(), ["a", "b"])
    in_flight.scored(pod("other", 1).to_model(), {"a": 9, "b": 10})
    await in_flight.settle("next", 0)
    assert expected(cache) == ["a"]
